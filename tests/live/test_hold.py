"""The hold: it keeps one thread, sends no signal, and never outlasts those who made it."""

import os
import signal
import subprocess
from pathlib import Path

import psutil
import pytest

from tests.live.rig import state_of, wait_for
from tests.live.test_unnoticed import await_hold, end_hold, start_slow
from watchdogd.base.libc import MACHINE
from watchdogd.base.units import GIB
from watchdogd.kernel.placement.points import find_points

HUGE = "code_of(cuda.alloc, 400 * GIB)"
USERFAULTFD = {"x86_64": 323, "aarch64": 282}[MACHINE]
UFFDIO_API = 0xC018AA3F
UFFDIO_REGISTER = 0xC020AA00
# Touching the page at `address` waits until the job itself answers the fault, or closes `faults`.
STALLING_PAGE = f"""
    import fcntl, mmap, struct
    faults = ctypes.CDLL(None).syscall({USERFAULTFD}, 0)
    page = mmap.mmap(-1, mmap.PAGESIZE, mmap.MAP_PRIVATE)
    address = ctypes.addressof(ctypes.c_char.from_buffer(page))
    fcntl.ioctl(faults, {UFFDIO_API}, struct.pack("3Q", 0xAA, 0, 0))
    fcntl.ioctl(faults, {UFFDIO_REGISTER}, struct.pack("4Q", address, mmap.PAGESIZE, 1, 0))
    faults
"""
SIBLING = """
    import select
    seen, poll, (reader, writer) = [], select.epoll(), os.pipe()
    poll.register(reader)
    signal.signal(signal.SIGCONT, lambda *_: seen.append("SIGCONT"))
    wait = lambda: seen.append(ctypes.CDLL(None).epoll_wait(poll.fileno(), bytes(64), 1, -1))
    (sibling := threading.Thread(target=wait)).start()
"""
# Its threads ask in turn for what fits and for what does not, under a hail of signals.
CROWD = """
    #include <pthread.h>
    #include <signal.h>
    #include <stdio.h>
    #include <sys/time.h>
    int cuMemAlloc_v2(long *, long), cuMemFree_v2(long);
    static _Atomic int wrong;
    static void tick(int number) {}
    static void *ask(void *unused) {
        for (int i = 0; i < 20; i++) {
            long address = 7;
            wrong += cuMemAlloc_v2(&address, 400L << 30) != 2 || address;
            wrong += cuMemAlloc_v2(&address, 4096) || cuMemFree_v2(address);
        }
        return 0;
    }
    int main(void) {
        pthread_t threads[32];
        sigaction(SIGALRM, &(struct sigaction){.sa_handler = tick, .sa_flags = SA_RESTART}, 0);
        setitimer(ITIMER_REAL, &(struct itimerval){{0, 2000}, {0, 2000}}, 0);
        for (int i = 0; i < 32; i++) pthread_create(threads + i, 0, ask, 0);
        for (int i = 0; i < 32; i++) pthread_join(threads[i], 0);
        printf("%d wrong", wrong);
    }
"""


def cpu_seconds(pid):
    return sum(psutil.Process(pid).cpu_times()[:2])


@pytest.mark.parametrize(("config", "code"), [("", 2), ("dry_run = true", 0)], ids=["acting", "observing"])
def test_a_held_thread_sleeps_and_its_sibling_sees_nothing(rig, config, code):
    start_slow(rig, f"gate.process_limit = '1G'\n{config}")
    worker = rig.worker()
    worker.run(SIBLING)
    worker.start("code_of(cuda.alloc, 2 * GIB), os.write(writer, b'.'), sibling.join(), seen")
    await_hold(rig)
    wait_for(lambda: [state_of(thread.id) for thread in psutil.Process(worker.pid).threads()] == ["t", "S"])
    before = cpu_seconds(worker.pid)
    rig.status()
    assert cpu_seconds(worker.pid) == before
    end_hold(rig)
    assert worker.result() == [code, 1, None, [1]]


def test_every_call_of_many_signalled_threads_gets_its_verdict_and_their_parent_sees_no_stop(rig):
    rig.start(config="notices.enabled = false")
    program = rig.folder / "crowd"
    subprocess.run(["cc", "-O2", "-pthread", rig.write("crowd.c", CROWD), rig.gpu.libcuda, "-o", program], check=True)
    job = rig.spawn([program], stdout=subprocess.PIPE)
    first_change = os.waitid(os.P_PID, job.pid, os.WEXITED | os.WSTOPPED | os.WCONTINUED | os.WNOWAIT)
    assert (first_change.si_code, job.stdout.read()) == (os.CLD_EXITED, b"0 wrong")
    assert rig.status()["gate"]["refused"] == 32 * 20


def test_a_refusal_zeroes_the_callers_pointer_and_survives_a_bad_one(rig):
    rig.start()
    results = rig.worker().run("""
        def refused(name, *arguments):
            result = ctypes.c_uint64(7)
            return code_of(cuda.call, name, ctypes.byref(result), 400 * GIB, *arguments), result.value
        calls = [("cuMemAlloc_v2",), ("cuMemAllocHost_v2",), ("cuMemHostAlloc", 0), ("cuMemAllocAsync", None)]
        [refused(*call) for call in calls for _ in range(20)], code_of(cuda.call, "cuMemAlloc_v2", None, 400 * GIB)
    """)
    assert results == [[[2, 0]] * 80, 2]


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=lambda number: number.name)
@pytest.mark.parametrize("whom", [["daemon"], ["tracer"], ["daemon", "tracer"]], ids="+".join)
def test_a_held_call_runs_if_its_guard_dies_or_hangs(rig, whom, number):
    pids = start_slow(rig, "gate.process_limit = '1G'")["helpers"] | {"daemon": rig.daemon.pid}
    worker = rig.worker()
    worker.start("address = cuda.alloc(2 * GIB); cuda.live_bytes(), cuda.free(address)")
    await_hold(rig)
    for name in whom:
        os.kill(pids[name], number)
    assert worker.result() == [2 * GIB, None]
    assert state_of(worker.pid) in "RS"
    end_hold(rig)


def test_a_call_that_no_tracer_comes_for_runs_and_the_next_is_refused_again(rig):
    tracer = rig.start("--process-limit=1G")["helpers"]["tracer"]
    worker = rig.worker()
    os.kill(tracer, signal.SIGSTOP)
    assert worker.run("code_of(lambda: cuda.free(cuda.alloc(2 * GIB)))") == 0
    wait_for(lambda: (status := rig.status())["gate"]["armed"] and status["helpers"]["tracer"] != tracer)
    assert worker.run("code_of(cuda.alloc, 2 * GIB)") == 2


def test_a_process_that_its_user_stops_during_a_hold_stays_stopped(rig):
    start_slow(rig)
    worker = rig.worker()
    worker.start(HUGE)
    await_hold(rig)
    worker.process.send_signal(signal.SIGSTOP)
    end_hold(rig)
    wait_for(lambda: state_of(worker.pid) == "T", "the user's stop")
    worker.process.send_signal(signal.SIGCONT)
    assert worker.result() == 2


def test_a_library_that_is_probed_twice_refuses_and_counts_once(rig):
    rig.start()
    rig.gpu.libcuda.chmod(0o755)  # a changed file may be a new one
    worker = rig.worker()
    wait_for(lambda: len(rig.status()["probes"]["libraries"]) == 2, "the second link")
    assert worker.run(f"[{HUGE} for _ in range(50)], code_of(cuda.alloc, GIB)") == [[2] * 50, 0]
    assert (rig.process(worker.pid)["gpu_bytes"], rig.status()["gate"]["refused"]) == (GIB, 50)


def test_the_exit_is_a_return_clear_of_every_probe(rig):
    wanted = b"\xc3" if MACHINE == "x86_64" else bytes.fromhex("c0035fd6")
    for path in filter(Path.exists, (rig.simulate().libcuda, Path(__file__).parents[2] / ".cache/cuda/libcuda.so.1")):
        with path.open("rb") as file:
            points = find_points(file.fileno())
            assert os.pread(file.fileno(), len(wanted), points.exit.offset) == wanted
        assert not any(0 <= points.exit.offset - probe < 16 for probe in points.ops)


def test_a_containers_first_process_is_still_gated_after_a_sigkill_that_it_survives(rig):
    rig.start("--process-limit=1G")
    worker = rig.worker(prefix=["unshare", "--fork", "--pid"])
    assert worker.run("os.kill(1, signal.SIGKILL); [code_of(cuda.alloc, 2 * GIB) for _ in range(3)]") == [2] * 3


def await_stall(worker, faults):
    """Wait until the tracer has touched the STALLING_PAGE, whose userfaultfd is `faults`."""
    info = Path(f"/proc/{worker.pid}/fdinfo/{faults}")
    wait_for(lambda: "pending:\t1" in info.read_text(), "the tracer to touch the page")


def test_a_job_whose_pointer_cannot_be_written_for_a_while_keeps_nobody_else_from_a_verdict(rig):
    tracer = rig.start("--process-limit=1G", config="dump.enabled = false")["helpers"]["tracer"]
    stuck = rig.worker()
    neighbour = rig.worker()
    faults = stuck.run(STALLING_PAGE)
    stuck.run("""
        codes = []
        (held := threading.Thread(target=lambda: codes.append(cuda.lib.cuMemAlloc_v2(address, 2 * GIB)))).start()
    """)
    await_stall(stuck, faults)
    assert neighbour.run("[code_of(cuda.alloc, 2 * GIB) for _ in range(3)]") == [2] * 3
    assert stuck.run("os.close(faults), held.join(), codes")[-1] == [2]
    assert rig.status()["helpers"]["tracer"] == tracer


def test_every_thread_gets_its_verdict_when_more_come_at_once_than_the_channel_holds(rig):
    start_slow(rig)
    worker = rig.worker()
    worker.start(f"""
        codes = []
        threads = [threading.Thread(target=lambda: codes.append({HUGE})) for _ in range(600)]
        [thread.start() for thread in threads], [thread.join() for thread in threads]
        codes
    """)
    wait_for(lambda: [state_of(thread.id) for thread in psutil.Process(worker.pid).threads()].count("t") == 600)
    end_hold(rig)
    assert worker.result() == [2] * 600


def test_a_daemon_that_did_not_get_to_run_says_that_the_gate_was_open(rig):
    rig.start()
    worker = rig.worker()
    rig.known(worker.pid)
    rig.daemon.send_signal(signal.SIGSTOP)
    worker.run("code_of(cuda.alloc, 400 * GIB)")  # which returns once the lease has ended
    rig.daemon.send_signal(signal.SIGCONT)
    wait_for(lambda: "The gate was open for" in rig.log, "the warning")
