"""A job sees nothing of the daemon but an ordinary out-of-memory error, or an ordinary SIGTERM."""

import math
import os
import shutil
import signal
import subprocess
import sys
import time

import pytest

from tests.live.altered import replace
from tests.live.rig import DEADLINE_S, NO_EVIDENCE, PUPPET, state_of, wait_for
from tests.live.terminal import Terminal
from tests.live.test_guard import AVAILABLE, GROW, TOTAL, grow_to_the_floor, grower, read_stacks_when_told, start, step
from watchdogd.base import tasks
from watchdogd.base.units import GIB, MIB
from watchdogd.daemon.stop.stopper import FREEZE_TAKES_S
from watchdogd.daemon.view.inspector import Inspector

IN_OWN_GROUP = [sys.executable, "-c", "import os, sys; os.setpgid(0, 0); os.execv(sys.argv[1], sys.argv[1:])"]


def start_slow(rig, config=""):
    slow = rig.altered(read_stacks_when_told, str(rig.folder))
    return rig.start(config=f"gate.stack_deadline = '60s'\nwarn.enabled = false\n{config}", prefix=slow)


def await_hold(rig):
    wait_for((rig.folder / "gathering").exists, "the hold")


def end_hold(rig):
    (rig.folder / "go").touch()


def under_a_script(rig):
    """A worker whose process group is orphaned when its script, which leads a group of its own, is killed."""
    return rig.worker(prefix=[*IN_OWN_GROUP, "/bin/sh", "-c", '"$@"; :', "sh"])


def test_a_job_whose_script_ends_during_a_hold_gets_no_sighup(rig):
    start_slow(rig)
    worker = under_a_script(rig)
    worker.start("code_of(cuda.alloc, 400 * GIB)")
    await_hold(rig)
    worker.process.kill()
    worker.process.wait()
    end_hold(rig)
    assert worker.result() == 2


def test_a_job_whose_script_ends_during_a_freeze_gets_no_sighup_and_runs_on_if_memory_returns(rig):
    rig.simulate(total=TOTAL, available=AVAILABLE)
    start_slow(rig)
    worker = under_a_script(rig)
    worker.run(GROW)
    grow_to_the_floor(rig, worker.pid)
    await_hold(rig)
    wait_for(lambda: state_of(worker.pid) == "t", "the freeze")
    worker.process.kill()
    worker.process.wait()
    rig.gpu.give(AVAILABLE - rig.status()["host"]["available_bytes"])
    end_hold(rig)
    rig.incident("warning", worker.pid, "runs on")
    wait_for(lambda: state_of(worker.pid) == "S", "the thaw")


@pytest.mark.parametrize("under_exec", [False, True])
@pytest.mark.parametrize(("handler", "status"), [("SIG_DFL", 143), ("SIG_IGN", 137)])
def test_a_shell_waits_for_a_stopped_job_and_gets_its_status(rig, under_exec, handler, status):
    start(rig, config=f"stop.grace = '{60 if status == 143 else 0.2}s'")
    job = f"""
        import os; from tests.cuda import Cuda
        Cuda().init(); {GROW}; signal.signal(signal.SIGTERM, signal.{handler})
        print("pid", os.getpid(), ".", flush=True); input()
    """
    terminal = Terminal(rig)
    prefix = f"{sys.executable} -m watchdogd exec {' '.join(rig.folders)} -- " * under_exec
    terminal.type(f"{prefix}{sys.executable} {rig.write('job.py', job)}; echo status $?.\n")
    grow_to_the_floor(rig, int(terminal.expect(r"pid (\d+) \.")[1]))
    assert terminal.expect(r"status \d+|Stopped")[0] == f"status {status}"
    terminal.close()


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP], ids=lambda number: number.name)
def test_a_frozen_job_thaws_when_the_daemon_dies_or_hangs(rig, number):
    rig.simulate(total=TOTAL, available=AVAILABLE)
    start_slow(rig)
    culprit = grower(rig)
    grow_to_the_floor(rig, culprit.pid)
    wait_for(lambda: state_of(culprit.pid) == "t", "the freeze")
    rig.daemon.send_signal(number)
    assert culprit.run("os.getpid()") == culprit.pid
    end_hold(rig)


@pytest.mark.parametrize("step_s", [0.2, 0])  # with no rest, it grows on just as its neighbour is paused too
def test_a_job_that_cannot_be_frozen_is_not_left_to_grow_while_its_stack_is_read(rig, step_s):
    rig.simulate(total=TOTAL, available=AVAILABLE)
    slow = rig.altered(read_stacks_when_told, str(rig.folder))
    rig.start(
        config="gate.stack_deadline = '60s'\nwarn.enabled = false",
        prefix=["setpriv", "--bounding-set=-sys_ptrace", *slow],
    )
    neighbour = grower(rig)
    culprit = grower(rig)
    grow_to_the_floor(rig, culprit.pid)
    await_hold(rig)
    time.sleep(FREEZE_TAKES_S)
    rig.caught_up()
    for _ in range(3):
        step(rig, culprit.pid)
        time.sleep(step_s)
    assert culprit.process.wait(DEADLINE_S) == -signal.SIGKILL and neighbour.alive
    end_hold(rig)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGTSTP], ids=lambda number: number.name)
def test_a_signal_during_a_hold_has_its_usual_effect(rig, number):
    start_slow(rig)
    worker = rig.worker(prefix=IN_OWN_GROUP)
    worker.run("import signal; caught = []; signal.signal(signal.SIGINT, lambda *_: caught.append(1)) and None")
    worker.start("code_of(cuda.alloc, 400 * GIB), caught")
    await_hold(rig)
    os.kill(worker.pid, number)
    end_hold(rig)
    if number == signal.SIGTERM:
        assert worker.process.wait(DEADLINE_S) == -number
        return
    if number == signal.SIGTSTP:
        wait_for(lambda: state_of(worker.pid) == "T", "the user's stop")
        os.kill(worker.pid, signal.SIGCONT)
    assert worker.result() == [2, [1] * (number == signal.SIGINT)]


@pytest.mark.parametrize(
    "config",
    [
        '[[limit]]\nuser = "*"\nsize = "8G"',
        '[[limit]]\nuser = "nobody"\nsize = "1MiB"',
        "gate.cgroup_memory_max = true",
    ],
)
def test_a_first_call_that_fits_is_not_held_whatever_the_limits(rig, config):
    rig.start("--process-limit=16G", config=config)
    for _ in range(3):
        worker = rig.worker(gpu=False)
        assert worker.run("code_of(Cuda().alloc, GIB)") == 0  # with no cuInit to announce it
    assert rig.status()["gate"]["held"] == 0


@pytest.mark.parametrize("by", ["user", "exec"])
def test_a_limit_holds_from_a_processs_very_first_call(rig, by):
    rig.start(config='[[limit]]\nuser = "root"\nsize = "8G"' * (by == "user"))
    prefix = [sys.executable, "-m", "watchdogd", "exec", *rig.folders, "--limit=8G", "--"] * (by == "exec")
    parent = rig.worker(prefix=prefix, gpu=False)
    rig.caught_up()
    first_call = "os.waitstatus_to_exitcode(os.waitpid(os.fork() or os._exit(code_of(Cuda().alloc, {} * GIB)), 0)[1])"
    assert [parent.run(first_call.format(size)) for size in (9, 7, 9)] == [2, 0, 2]
    assert rig.status()["gate"]["held"] == 2


def read_cgroups_when_told(signal_file):
    """Make the daemon wait for that file before it reads who a process is, and in which cgroup."""

    async def inspect_when_told(inspector, process):
        await tasks.until(lambda: os.path.exists(signal_file), math.inf, 0.02)
        inspect(inspector, process)

    inspect = replace(Inspector, "inspect", lambda *arguments: tasks.spawn(inspect_when_told(*arguments)))


def test_what_a_process_takes_before_the_daemon_knows_its_cgroup_counts_against_the_limit(rig):
    placed = rig.folder / "placed"
    config = 'gate.reclaim_deadline = "30s"\n[[limit]]\ncgroup = "*"\nsize = "8G"'
    rig.start(config=config, prefix=rig.altered(read_cgroups_when_told, str(placed)))
    worker = rig.worker()
    rig.caught_up()
    assert worker.run("code_of(cuda.alloc, 5 * GIB)") == 0
    rig.caught_up()
    assert worker.run("code_of(cuda.alloc, 2 * GIB)") == 0 and rig.status()["gate"]["held"] == 0
    worker.start("code_of(cuda.alloc, 5 * GIB)")
    wait_for(lambda: rig.status()["gate"]["held"] or rig.process(worker.pid)["gpu_bytes"] > 8 * GIB)
    placed.touch()
    assert worker.result() == 2


def test_threads_that_retry_a_refused_call_get_it_once_there_is_room(rig):
    rig.start("--process-limit=8G")
    worker = rig.worker()
    worker.run("""
        block, got = cuda.alloc(8 * GIB), []
        def insist():
            while code_of(lambda: got.append(cuda.alloc(GIB))):
                pass
        threads = [threading.Thread(target=insist) for _ in range(8)]
        [thread.start() for thread in threads]
    """)
    wait_for(lambda: rig.status()["gate"]["refused"] > 200, "the retries")
    assert worker.run("cuda.free(block), [thread.join() for thread in threads]; cuda.live_bytes()") == 8 * GIB
    assert (rig.process(worker.pid)["gpu_bytes"], rig.process(worker.pid)["in_flight_bytes"]) == (8 * GIB, 0)
    assert rig.incident("refused", worker.pid) and len(rig.incidents()) == 1


@pytest.mark.parametrize("what", ["fork", "exec"])
def test_a_sibling_may_fork_or_exec_during_a_hold(rig, what):
    start_slow(rig)
    worker = rig.worker()
    act = "os.waitpid(os.fork() or os._exit(code_of(cuda.alloc, GIB)), 0)[1]"
    act = act if what == "fork" else f"os.execv(sys.executable, [sys.executable, {str(PUPPET)!r}])"
    worker.start(f"""
        codes = []
        held = threading.Thread(target=lambda: codes.append(code_of(cuda.alloc, 400 * GIB)))
        held.start()
        while not os.path.exists("{rig.folder}/gathering"):
            time.sleep(0.01)
        {act}, held.join(), codes
    """)
    await_hold(rig)
    time.sleep(0.2)  # where only the caller waits, this is the sibling's chance
    end_hold(rig)
    assert worker.result() == ([0, None, [2]] if what == "fork" else worker.pid)
    assert worker.run("code_of(cuda.alloc, 400 * GIB), code_of(cuda.alloc, GIB)") == [2, 0]
    assert (rig.process(worker.pid)["gpu_bytes"], rig.process(worker.pid)["in_flight_bytes"]) == (GIB, 0)


@pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")
def test_exceptions_and_backtraces_work_around_refused_and_admitted_calls(rig):
    source = """
        #include <csignal>
        #include <execinfo.h>
        #include <new>
        #include <sys/time.h>
        extern "C" int cuMemAlloc_v2(long *, long), cuMemFree_v2(long);
        static int depth() { void *frames[64]; return backtrace(frames, 64); }
        __attribute__((noinline)) long take(long size) {
            long p, before = depth();
            if (cuMemAlloc_v2(&p, size) == 2 && depth() == before) {
                sighold(SIGALRM);  // libgcc crashes on a backtrace in the middle of a throw, with no daemon too
                throw std::bad_alloc();
            }
            return p;
        }
        int main() {
            int thrown = 0;
            itimerval often = {{0, 200}, {0, 200}};
            depth(), signal(SIGALRM, [](int) { depth(); }), setitimer(ITIMER_REAL, &often, 0);  // as a profiler does
            for (int i = 0; i < 20000; i++)
                try { cuMemFree_v2(take(i % 200 ? 4096 : 400L << 30)); }
                catch (std::bad_alloc &) { thrown++, sigrelse(SIGALRM); }
            return thrown;
        }
    """
    rig.start()
    subprocess.run(
        ["g++", "-O2", "-w", rig.write("job.cc", source), rig.gpu.libcuda, "-o", rig.folder / "job"], check=True
    )
    assert rig.spawn([rig.folder / "job"]).wait() == 100


@pytest.mark.alone
@pytest.mark.stress
def test_five_hundred_gpu_processes_are_each_counted_and_gated(rig):
    rig.start("--process-limit=1G", config=NO_EVIDENCE)
    parent = rig.worker(gpu=False)
    fifty_children = """
        (reader, writer), codes = os.pipe(), []
        for index in range(50):
            if not os.fork():
                cuda = Cuda()
                os.write(writer, bytes([code_of(cuda.alloc, MIB) + (index == 49 and code_of(cuda.alloc, GIB))]))
                time.sleep(600)
            codes += os.read(reader, 1)
        codes
    """
    for _ in range(10):
        assert parent.run(fifty_children) == [0] * 49 + [2]
    assert [process["gpu_bytes"] for process in rig.status()["processes"]] == [MIB] * 500
