"""The shim in real processes, with real signals and no torch. A stand-in plays the daemon's end."""

import os
import re
import select
import signal
import time
from pathlib import Path

import pytest

from tests.shim_support.daemon_end import ARTEFACTS, DaemonEnd
from tests.shim_support.worker import Worker, wait_for

HOLD_THE_GIL = """
    import ctypes
    def stuck_in_c():
        while True:
            ctypes.PyDLL(None).system(b"echo stuck >&2; read line")
    stuck_in_c()
"""
COUNT_SIGNALS = "calls = []; signal.signal(signal.SIGUSR1, lambda *_: calls.append(1))"


@pytest.fixture
def worker(tmp_path):
    with Worker(tmp_path) as worker:
        yield worker


@pytest.fixture
def daemon(tmp_path):
    with DaemonEnd(tmp_path / "run") as daemon:
        yield daemon


@pytest.fixture
def peer(worker, daemon):
    worker.run("worker_shim.arm()")
    return daemon.accept()


def local_dump(worker):
    worker.wait_for_stderr("dump complete")
    return Path(re.search(r"dumping to (.*)", worker.stderr)[1])


def handler_file(worker):
    (path,) = worker.folder.glob(f"tmp/*/stacks-pid{worker.pid}.txt")
    return path


def test_hello_is_sent_before_arm_returns(worker, daemon):
    worker.start("worker_shim.arm(); os._exit(0)")
    assert worker.process.wait() == 0
    peer = daemon.accept()
    assert peer.pid == worker.pid
    assert peer.hello["version"] == 1
    assert peer.hello["tid"] not in (0, worker.pid)


def test_stacks_list_the_main_thread_first_and_keep_paths_intact(tmp_path):
    folder = tmp_path / ("données-模型-" + "x" * 120)  # Also too long for a socket address.
    with DaemonEnd(folder / "run") as daemon, Worker(folder) as worker:
        snippet = worker.start("""
            import threading
            def loader(): started.set(); threading.Event().wait()
            started = threading.Event()
            threading.Thread(target=loader, daemon=True).start()
            started.wait()
            worker_shim.arm()
        """)
        worker.result()
        dump = daemon.accept().dump()
    main, other = dump.stacks.split("\n\n")
    assert dump.signal == signal.SIGUSR1
    assert re.match(r'Thread 0x[0-9a-f]{16} \(most recent call first\):\n  File ".*worker_main.py"', main)
    assert f'  File "{snippet}", line 2 in loader\n' in other
    assert dump.missing == dict.fromkeys(ARTEFACTS[1:], "the process has not imported torch")


def test_plain_kill_without_a_daemon_dumps_locally(worker):
    worker.run("worker_shim.arm()")
    os.kill(worker.pid, signal.SIGUSR1)
    folder = local_dump(worker)
    assert os.listdir(folder) == ["stacks.txt"]
    assert "worker_main.py" in (folder / "stacks.txt").read_text()
    assert "has not imported torch" in worker.stderr
    assert folder.parent.stat().st_mode & 0o777 == 0o700
    assert worker.finish() == 0
    assert "worker_main.py" in handler_file(worker).read_text()


def test_plain_kills_never_crash_a_worker_whose_threads_are_busy(worker):
    worker.run("""
        import threading
        def deep(n): return sum(deep(n - 1) for _ in [0]) if n else 0
        def churn():
            while True:
                thread = threading.Thread(target=deep, args=[200])
                thread.start()
                thread.join()
        threading.Thread(target=churn, daemon=True).start()
        worker_shim.arm()
    """)
    for _ in range(300):
        os.kill(worker.pid, signal.SIGUSR1)
        time.sleep(0.003)  # Signals that are sent back to back merge into one.
    assert "in churn" in (local_dump(worker) / "stacks.txt").read_text()
    assert worker.process.poll() is None


def test_plain_kill_with_a_daemon_is_handed_over(worker, peer):
    os.kill(worker.pid, signal.SIGUSR1)
    assert peer.expect("signalled")
    dump = peer.dump()
    assert dump.signal == 0
    assert "worker_main.py" in dump.stacks
    assert peer.dump().signal == signal.SIGUSR1
    assert worker.finish() == 0
    assert not list(worker.folder.glob("tmp/*/dump-*"))


def test_plain_kill_dumps_locally_when_the_daemon_stays_silent(worker, peer):
    os.kill(worker.pid, signal.SIGUSR1)
    assert peer.expect("signalled")
    assert (local_dump(worker) / "stacks.txt").exists()


def test_late_signal_starts_no_second_dump(worker, peer):
    assert "worker_main.py" in peer.dump(send_signal=False).stacks
    peer.tgkill(signal.SIGUSR1)
    peer.dump()
    peer.welcome()
    assert [message["type"] for message in peer.seen] == ["hello", "rescue"]
    assert handler_file(worker).read_text() == ""


def test_replaced_handler_is_not_offered(worker, peer):
    worker.run("signal.signal(signal.SIGUSR1, signal.SIG_DFL)")
    dump = peer.dump()
    assert dump.signal == 0
    assert "worker_main.py" in dump.stacks


def test_exec_ends_the_registration(worker, peer):
    peer.welcome()
    worker.start("os.execv('/bin/sh', ['sh', '-c', 'echo replaced >&2; read line'])")
    assert peer.expect("anything") is None
    worker.wait_for_stderr("replaced")
    assert sorted(os.listdir(f"/proc/{worker.pid}/fd")) == ["0", "1", "2"]


def test_stacks_arrive_while_the_gil_is_stuck(worker, peer):
    rescue = peer.welcome()
    worker.start(HOLD_THE_GIL)
    worker.wait_for_stderr("stuck")
    peer.tgkill(rescue)
    wait_for(lambda: "in stuck_in_c" in peer.rescued_stacks())
    os.kill(worker.pid, signal.SIGUSR1)
    wait_for(lambda: "in stuck_in_c" in handler_file(worker).read_text())
    assert signal.SIGRTMIN <= rescue <= signal.SIGRTMAX
    assert worker.process.poll() is None


def test_forked_child_answers_for_itself(worker, daemon, peer):
    peer.welcome()
    parent_fds = Path(f"/proc/{worker.pid}/fd")
    # The shim answers before it closes the descriptor that it was sent, and keeps only its copy.
    wait_for(lambda: sum("memfd" in os.path.realpath(fd) for fd in parent_fds.iterdir()) == 1)
    parent_file = handler_file(worker)
    with worker.forked():
        child = daemon.accept()
        assert child.pid == worker.pid != peer.pid
        held = [os.readlink(fd) for fd in Path(f"/proc/{child.pid}/fd").iterdir()]
        assert sum(name.startswith("socket:") for name in held) == 1
        assert not any("memfd" in name or name == str(parent_file) for name in held)

        child.tgkill(child.welcome())
        wait_for(child.rescued_stacks)
        os.kill(child.pid, signal.SIGUSR1)
        assert child.expect("signalled")
        assert "worker_main.py" in child.dump().stacks
    assert peer.dump().signal == signal.SIGUSR1
    assert peer.rescued_stacks() == parent_file.read_text() == ""


def test_existing_handler_keeps_working_and_the_daemon_does_not_set_it_off(worker, daemon):
    worker.run(f"{COUNT_SIGNALS}; worker_shim.arm()")
    peer = daemon.accept()
    assert peer.dump().signal == 0
    assert worker.run("calls") == []
    os.kill(worker.pid, signal.SIGUSR1)
    assert peer.expect("signalled")
    assert worker.run("calls") == [1]


def test_lightning_finds_the_signal_free_and_keeps_it_across_a_fork(worker, daemon, peer):
    assert worker.run("signal.getsignal(signal.SIGUSR1) == signal.SIG_DFL")
    worker.run(COUNT_SIGNALS)
    assert peer.dump().signal == 0
    with worker.forked():
        assert daemon.accept().dump().signal == 0
        assert worker.run("signal.raise_signal(signal.SIGUSR1); calls") == [1]


@pytest.mark.parametrize("arm_first", [False, True])
def test_the_applications_faulthandler_is_left_alone(worker, daemon, arm_first):
    steps = ["import faulthandler; faulthandler.register(signal.SIGUSR1)", "worker_shim.arm()"]
    if arm_first:
        steps.reverse()
    worker.run("\n".join(steps))
    assert "worker_main.py" in daemon.accept().dump().stacks
    assert "most recent call first" not in worker.stderr
    worker.run("signal.raise_signal(signal.SIGUSR1)")
    assert "most recent call first" in worker.stderr


def test_a_signal_that_the_application_waits_for_is_not_stolen(worker, peer):
    received = worker.run("""
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1, signal.SIGTERM])
        os.kill(os.getpid(), signal.SIGUSR1)
        os.kill(os.getpid(), signal.SIGTERM)
        [signal.sigwait([signal.SIGUSR1]), signal.sigwait([signal.SIGTERM])]
    """)
    assert received == [signal.SIGUSR1, signal.SIGTERM]


@pytest.mark.parametrize(("name", "offered"), [("USR2", signal.SIGUSR2), ("none", 0)])
def test_signal_is_configurable(tmp_path, daemon, name, offered):
    with Worker(tmp_path, GPU_WATCHDOGD_SIGNAL=name) as worker:
        worker.run("worker_shim.arm()")
        assert daemon.accept().dump().signal == offered
        os.kill(worker.pid, signal.SIGUSR1)
        assert worker.process.wait() == -signal.SIGUSR1


def test_armed_off_the_main_thread_and_repeatedly(worker, daemon):
    worker.run("""
        import threading
        threads = [threading.Thread(target=worker_shim.arm) for _ in range(4)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        worker_shim.arm()
    """)
    assert daemon.accept().dump().signal == signal.SIGUSR1
    assert not select.select([daemon.listener], [], [], 0)[0]
    assert worker.run("[threading.active_count(), 'torch' in sys.modules]") == [2, False]
    assert worker.stderr == ""


def test_connects_to_a_daemon_that_starts_late_and_restarts(worker, tmp_path):
    worker.run("worker_shim.arm()")
    rescue_signals = []
    for _ in range(2):
        with DaemonEnd(tmp_path / "run") as daemon:
            peer = daemon.accept()
            rescue_signals.append(peer.welcome())
            peer.tgkill(rescue_signals[-1])
            assert wait_for(peer.rescued_stacks).startswith(("Thread", "Current thread"))
    assert rescue_signals[0] == rescue_signals[1]


def test_survives_bad_messages_and_a_channel_that_closes(worker, peer):
    worker.run("signal.signal(signal.SIGPIPE, signal.SIG_DFL)")
    for packet in (b"\xff{", b"[1]", b"[" * 4096, b'{"type":"dump"}', b'{"type":"newer"}'):
        peer.connection.send(packet)
    with peer.open_dump() as channel:
        assert channel.readline() == b"signal 10\n"
    peer.tgkill(signal.SIGUSR1)
    assert "worker_main.py" in peer.dump().stacks
    assert worker.finish() == 0


def test_descriptors_that_the_worker_closed_and_reused_are_left_alone(worker, daemon, peer):
    victim = worker.folder / "application.log"
    worker.run(f"os.closerange(3, 64); fds = [os.open({str(victim)!r}, os.O_CREAT | os.O_RDWR) for _ in range(9)]")
    again = daemon.accept()
    again.welcome()
    again.dump()
    os.kill(worker.pid, signal.SIGUSR1)
    assert again.expect("signalled")
    assert worker.run(f"all(os.path.samestat(os.fstat(fd), os.stat({str(victim)!r})) for fd in fds)")
    assert victim.read_bytes() == b""


def test_unused_files_go_at_exit_including_those_of_killed_children(worker):
    worker.run("worker_shim.arm()")
    with worker.forked():
        assert handler_file(worker).exists()
    assert len(list(worker.folder.glob("tmp/*/*"))) == 2
    assert worker.finish() == 0
    assert not list(worker.folder.glob("tmp/*"))


def test_a_temporary_folder_that_is_not_private_is_not_used(worker):
    shared = worker.folder / "tmp" / f"gpu-watchdogd-shim-{os.geteuid()}"
    shared.mkdir()
    shared.chmod(0o777)
    worker.run("worker_shim.arm()")
    assert handler_file(worker).parent != shared


def test_bad_values_are_named_and_the_shim_still_works(tmp_path, daemon):
    bad = {"TORCH_MEM_FRACTION": "80%", "TORCH_MEM_TRACE_DIR": "/dev/null/x", "GPU_WATCHDOGD_SIGNAL": "KILL"}
    with Worker(tmp_path, **bad) as worker:
        worker.run("worker_shim.arm(device='cpu')")
        assert daemon.accept().dump().signal == signal.SIGUSR1
        assert all(f"ignoring {name}=" in worker.stderr for name in [*bad, "device"])
