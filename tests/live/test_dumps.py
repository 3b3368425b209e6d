"""Dumps from end to end: the real daemon, shim, py-spy and torch, over the simulated GPU."""

import json
import os
import pickle
import signal
import subprocess
from pathlib import Path

import psutil
import pytest

from tests.live.rig import wait_for
from tests.live.test_robustness import CLIENT
from tests.shim_support.kernel_stall import stall_gate
from watchdogd.base import proc
from watchdogd.base.units import GIB, MIB
from watchdogd.protocol.control import Request, ask

ARM = "import worker_shim; worker_shim.arm()"
# The shim's thread takes the daemon's signal with sigtimedwait, where no handler would see it.
NOTE_SIGNALS_TAKEN = """
    taken, wait = [], signal.sigtimedwait
    def noting(*arguments):
        if info := wait(*arguments):
            taken.append([info.si_signo, info.si_pid])
        return info
    signal.sigtimedwait = noting
"""
HANDLER = "handled = []; signal.signal(signal.SIGUSR1, lambda *_: handled.append(1))"
# One C call both says that it has begun and never returns, so the GIL is held from the answer on.
HOLD_THE_GIL = """
    def stuck():
        ctypes.PyDLL(None).system(b'''echo '{"value": "stuck"}'; exec sleep 600''')
    stuck()
"""
TORCH = """
    import torch
    from tests.shim_support import simulated_cuda
    gpu = simulated_cuda.install(total_bytes=100 * GIB)
"""
OWNER = 54321
OTHER_USER = 54322
BECOME_OWNER = f"""
    import worker_shim.arming  # the interpreter and the checkout may be out of this user's reach
    os.setgroups([]), os.setgid({OWNER}), os.setuid({OWNER})
    ctypes.CDLL(None).prctl(4, 1)  # PR_SET_DUMPABLE, as after an exec
"""


def start_worker(rig, *snippets, env=None, **options):
    scratch = rig.folder / "tmp"
    scratch.mkdir(exist_ok=True)
    scratch.chmod(0o1777)
    worker = rig.worker(env={"TMPDIR": str(scratch)} | (env or {}), **options)
    for snippet in snippets:
        worker.run(snippet)
    return worker


def registered(rig, pid):
    wait_for(lambda: rig.process(pid).get("shim"), "the shim to register")


def shimmed(rig, *snippets, **options):
    worker = start_worker(rig, *snippets, ARM, **options)
    registered(rig, worker.pid)
    return worker


def torch_worker(rig):
    return shimmed(rig, TORCH, env={"TORCH_MEM_TRACE_DIR": str(rig.folder / "trace")})


def snapshot(rig, pid):
    answer = ask(rig.runtime, Request("snapshot", pid))
    return next(incident for incident in rig.incidents("snapshot", pid) if incident.id == answer["id"])


def stacks(rig, incident):
    return rig.artefact(incident, "stacks.txt").read_text()


def why_missing(incident, name="snapshot.pickle"):
    (artefact,) = (a for a in incident.artefacts if a.name == name and a.state == "missing")
    return artefact.reason


def pending_signals(pid):
    masks = []
    for tid in proc.threads(pid):
        status = f"/proc/{pid}/task/{tid}/status"
        masks += [proc.signal_mask(status, b"SigPnd"), proc.signal_mask(status, b"ShdPnd")]
    return [mask for mask in masks if mask]


def test_a_shim_gets_sigusr1_from_the_daemon(rig):
    rig.start()
    worker = shimmed(rig, NOTE_SIGNALS_TAKEN)
    incident = snapshot(rig, worker.pid)
    assert worker.run("taken") == [[signal.SIGUSR1, rig.daemon.pid]]
    assert "in serve" in stacks(rig, incident)
    assert "torch" in why_missing(incident)
    assert len(rig.incidents()) == 1


@pytest.mark.parametrize("history", ["never armed", "armed before an exec"])
def test_a_process_with_no_shim_gets_no_signal_and_is_read_from_outside(rig, history):
    rig.start()
    if history == "never armed":
        worker = start_worker(rig)
    else:
        worker = shimmed(rig)
        worker.start("os.execv(sys.executable, [sys.executable, *sys.argv])")
        assert worker.result() == worker.pid
    # Blocked, any signal would stay pending.
    worker.run("cuda.alloc(MIB); signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())")
    incident = snapshot(rig, worker.pid)
    assert "in serve" in stacks(rig, incident)
    assert why_missing(incident) == "the process has no shim"
    assert pending_signals(worker.pid) == []
    os.kill(worker.pid, signal.SIGUSR1)
    assert pending_signals(worker.pid)


def test_an_exec_is_safe_even_while_a_child_keeps_the_shims_socket_open(rig):
    rig.start()
    worker = shimmed(rig)
    worker.start("""
        libc = ctypes.PyDLL(None)
        libc.fork() or libc.pause()  # a fork in C runs none of Python's hooks
        os.execvp("sleep", ["sleep", "600"])
    """)
    wait_for(lambda: proc.stat(worker.pid).comm == "sleep")
    incident = snapshot(rig, worker.pid)
    assert "did not answer" in why_missing(incident)
    assert "sleep" in stacks(rig, incident)
    assert worker.alive
    assert pending_signals(worker.pid) == []


@pytest.mark.parametrize("steps", [(ARM, HANDLER), (HANDLER, ARM)], ids=["set after arming", "set before arming"])
def test_an_applications_own_handler_works_and_is_never_set_off_by_the_daemon(rig, steps):
    rig.start()
    worker = shimmed(rig, NOTE_SIGNALS_TAKEN, *steps)
    assert "in serve" in stacks(rig, snapshot(rig, worker.pid))
    assert worker.run("handled + taken") == []
    assert pending_signals(worker.pid) == []
    os.kill(worker.pid, signal.SIGUSR1)
    wait_for(lambda: worker.run("handled") == [1])


def test_the_daemon_sends_the_signal_that_the_shim_was_given(rig):
    rig.start()
    worker = shimmed(rig, NOTE_SIGNALS_TAKEN, HANDLER, env={"GPU_WATCHDOGD_SIGNAL": "USR2"})
    snapshot(rig, worker.pid)
    assert worker.run("handled + taken") == [[signal.SIGUSR2, rig.daemon.pid]]


@pytest.mark.parametrize("reader", ["py-spy", "rescue signal"])
def test_stacks_arrive_while_the_gil_is_stuck(rig, reader):
    # Without that capability py-spy cannot read the worker.
    rig.start(prefix=[] if reader == "py-spy" else ["setpriv", "--bounding-set=-sys_ptrace"])
    worker = shimmed(rig)
    snapshot(rig, worker.pid)  # once the shim has answered, it has named its rescue signal too
    snippet = worker.start(HOLD_THE_GIL)
    assert worker.result() == "stuck"
    incident = snapshot(rig, worker.pid)
    assert str(incident.line) == f"{snippet}:2 in stuck"
    assert ("[MainThread]" in stacks(rig, incident)) == (reader == "py-spy")
    assert "holding the GIL" in why_missing(incident)
    assert worker.alive


def test_stacks_arrive_while_torchs_allocator_is_stuck(rig):
    rig.start()
    worker = torch_worker(rig)
    with stall_gate(rig.folder) as fifo:
        snippet = worker.start(f"gpu.allocate(MIB); gpu.stall_in_allocator({fifo!r})")
        wait_for(lambda: psutil.Process(worker.pid).children(), "the stall, which waits on a child")
        incident = snapshot(rig, worker.pid)
    assert str(snippet) in stacks(rig, incident)
    assert "allocator lock" in why_missing(incident)


def test_a_forked_child_answers_for_itself(rig):
    rig.start()
    parent = shimmed(rig)
    child = parent.run("""
        def gpu_worker():
            cuda.alloc(MIB), os.write(writer, b"."), time.sleep(600)
        reader, writer = os.pipe()
        child = os.fork() or gpu_worker()
        os.read(reader, 1) and child
    """)
    registered(rig, child)
    for pid in (child, parent.pid):
        incident = snapshot(rig, pid)
        assert ("in gpu_worker" in stacks(rig, incident)) == (pid == child)
        assert "torch" in why_missing(incident)  # the shim's own reason


def test_armed_twice_off_the_main_thread_before_cuda_and_before_the_daemon(rig):
    worker = start_worker(rig, TORCH, gpu=False, env={"TORCH_MEM_TRACE_DIR": str(rig.folder / "trace")})
    worker.run("""
        import worker_shim
        for _ in range(2):
            (thread := threading.Thread(target=worker_shim.arm)).start(), thread.join()
    """)
    rig.start()
    registered(rig, worker.pid)
    incident = snapshot(rig, worker.pid)
    assert "in serve" in stacks(rig, incident)
    assert "has not initialised CUDA" in why_missing(incident)
    assert worker.run("[gpu.initialised_in, *gpu.contexts]") == [None]
    snippet = worker.start("block = gpu.allocate(4 * MIB)")
    worker.result()
    line = snapshot(rig, worker.pid).line
    assert (line.file, line.bytes) == (str(snippet), 4 * MIB)


def test_a_plain_kill_becomes_an_incident(rig):
    rig.start()
    worker = shimmed(rig)
    subprocess.run(["kill", "-USR1", str(worker.pid)], check=True)
    incident = rig.incident("snapshot", worker.pid)
    assert "after a signal" in incident.summary
    assert "in serve" in stacks(rig, incident)
    assert worker.run("1 + 1") == 2
    assert len(rig.incidents()) == 1


def test_sigusr1_to_the_daemon_snapshots_every_gpu_process(rig):
    rig.start()
    workers = [shimmed(rig), *(start_worker(rig, "cuda.alloc(MIB)") for _ in range(4))]
    bystander = start_worker(rig, gpu=False)
    wait_for(lambda: all(rig.process(worker.pid) for worker in workers))
    rig.daemon.send_signal(signal.SIGUSR1)
    for worker in workers:
        assert "in serve" in stacks(rig, rig.incident("snapshot", worker.pid))
        assert worker.alive
    assert not rig.incidents(pid=bystander.pid)


def test_a_snapshot_is_listed_and_shown_even_with_no_daemon(rig):
    rig.start()
    worker = shimmed(rig, "cuda.alloc(64 * MIB)")
    assert json.loads(rig.cli("incidents", "--json").stdout) == []
    plain = rig.cli("snapshot", worker.pid, check=True)
    assert "snapshot.pickle is missing" in plain.stderr
    assert "in serve" in Path(plain.stdout.removesuffix("\n"), "stacks.txt").read_text()

    latest = json.loads(rig.cli("snapshot", worker.pid, "--json").stdout)
    assert (latest["kind"], latest["pid"], latest["process"]["gpu_bytes"]) == ("snapshot", worker.pid, 64 * MIB)
    listed = json.loads(rig.cli("incidents", "--json").stdout)
    assert [entry["path"] for entry in listed] == [latest["path"], plain.stdout.strip()]
    assert json.loads(rig.cli("show", "--json").stdout) == latest
    assert rig.cli("incidents").stdout.count(str(worker.pid)) == 2

    rig.stop()  # incidents are read from the disk
    shown = rig.cli("show", listed[1]["id"], check=True).stdout
    assert listed[1]["path"] in shown
    assert "in serve" in shown
    assert "missing" in shown


def test_each_mistake_gets_one_line(rig):
    def complaint(*words):
        result = rig.cli(*words)
        assert result.returncode
        assert not result.stdout
        (line,) = result.stderr.splitlines()
        return line

    assert "no daemon is running" in complaint("snapshot", os.getpid(), "--json")
    assert "no incidents" in complaint("show")
    rig.start()
    ended = rig.spawn(["true"])
    ended.wait()
    assert f"there is no process {ended.pid}" in complaint("snapshot", ended.pid)
    assert "outside the daemon's --only-under" in complaint("snapshot", os.getpid())
    assert "--help" in complaint("snapshot", "python")
    assert "there is no incident '7'" in complaint("show", 7, "--json")
    assert "neither an age" in complaint("incidents", "--since=soon")


@pytest.mark.parametrize("contained", [False, True], ids=["on_the_host", "in_a_container"])
def test_an_unprivileged_workers_evidence_is_for_root_and_its_owner_only(rig, contained):
    rig.start()
    # Like a container, it cannot see the state folder, and has the runtime folder somewhere else.
    inside = rig.folder / "inside"
    inside.mkdir()
    mounts = f'mount -t tmpfs none {rig.state} && mount --bind {rig.runtime} {inside} && exec "$@"'
    prefix = ["unshare", "--pid", "--fork", "--mount-proc", "sh", "-c", mounts, "sh"] if contained else []
    env = {"GPU_WATCHDOGD_RUNTIME_DIR": str(inside if contained else rig.runtime)}
    worker = start_worker(rig, NOTE_SIGNALS_TAKEN, "cuda.alloc(MIB)", BECOME_OWNER, ARM, prefix=prefix, env=env)
    (pid,) = wait_for(lambda: [process["pid"] for process in rig.status()["processes"] if process["shim"]])
    assert worker.pid == (1 if contained else pid)

    incident = snapshot(rig, pid)
    assert incident.uid == OWNER
    assert "torch" in why_missing(incident)
    assert [number for number, _ in worker.run("taken")] == [signal.SIGUSR1]
    path = rig.artefact(incident, "stacks.txt")

    def succeeds(uid, *command):
        return subprocess.run(command, user=uid, group=uid, extra_groups=[], capture_output=True).returncode == 0

    for file in (path, path.with_name("incident.json")):
        assert succeeds(OWNER, "cat", file)
        assert not succeeds(OTHER_USER, "cat", file)
    assert "in serve" in path.read_text()
    assert not succeeds(OTHER_USER, "ls", path.parent)
    assert not succeeds(OWNER, "truncate", "-s0", path)
    assert not succeeds(OWNER, "touch", path.with_name("new"))


def test_a_torch_job_gives_its_snapshot_its_largest_line_and_its_split(rig):
    rig.start()
    worker = torch_worker(rig)
    snippet = worker.start("""
        small = gpu.allocate(16 * MIB)
        large = gpu.allocate(64 * MIB)
        gpu.free(gpu.allocate(32 * MIB))
        cuda.alloc(torch.cuda.memory_reserved())  # the simulated allocator makes no driver call of its own
        cuda.alloc(10 * MIB)  # as NCCL would
    """)
    worker.result()
    split = {"tensors_bytes": 80 * MIB, "cache_bytes": 32 * MIB, "outside_bytes": 10 * MIB}
    wait_for(lambda: rig.process(worker.pid)["torch"] == split)
    assert "torch's tensors 80" in rig.cli("status").stdout

    incident = snapshot(rig, worker.pid)
    assert {artefact.state for artefact in incident.artefacts} == {"present"}
    assert (incident.line.file, incident.line.line, incident.line.bytes) == (str(snippet), 2, 64 * MIB)
    sites = json.loads(rig.artefact(incident, "summary.json").read_text())["sites"]
    assert [site["bytes"] for site in sites] == [64 * MIB, 16 * MIB]
    segments = pickle.loads(rig.artefact(incident, "snapshot.pickle").read_bytes())["segments"]
    assert sum(segment["total_size"] for segment in segments) == 112 * MIB
    assert "large = gpu.allocate(64 * MIB)" in rig.cli("show").stdout


def test_a_warning_names_the_line_that_leaks_and_not_the_one_that_runs(rig):
    rig.simulate(available=8 * GIB)
    rig.start()
    worker = torch_worker(rig)
    snippet = worker.start("""
        def step(history=[]):
            history.append(gpu.allocate(32 * MIB))
            cuda.alloc(32 * MIB)
    """)
    worker.result()
    (incident,) = wait_for(lambda: worker.run("step()") or rig.incidents("warning", worker.pid), "a warning")
    assert (incident.line.file, incident.line.line) == (str(snippet), 2)
    wait_for(lambda: f"most: {snippet}:2 in step, holds " in rig.log)
    assert rig.artefact(incident, "snapshot.pickle").stat().st_size


def test_a_worker_that_dies_during_its_dump_still_leaves_an_incident(rig):
    rig.start()
    worker = rig.worker(gpu=False)
    worker.run(CLIENT)
    worker.run("""(link := register()).send(b'{"type": "rescue", "signal": 40}')""")
    wait_for(lambda: rig.process(worker.pid).get("shim"))
    worker.run("answer_dump(link, lambda _: os._exit(1))")
    record = json.loads(rig.cli("snapshot", worker.pid, "--json", check=True).stdout)
    assert record["artefacts"][0]["state"] == "missing"
    assert "ended" in record["artefacts"][0]["reason"]
    wait_for(lambda: "memfd:stacks" not in subprocess.getoutput(f"ls -l /proc/{rig.daemon.pid}/fd"))
