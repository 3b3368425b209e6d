"""A job under a debugger or a profiler is refused like any other, and both run on. strace, gdb and py-spy are real."""

import os
import shutil
import signal
import subprocess
import sys
import textwrap
import time

import pytest

from tests.live.rig import DEADLINE_S, NO_EVIDENCE, state_of, wait_for
from tests.live.test_hold import STALLING_PAGE, await_stall
from tests.live.test_unnoticed import await_hold, end_hold, start_slow
from watchdogd.daemon.incidents.collect.stacks import py_spy_path
from watchdogd.daemon.tracer.messages import LEASE_S
from watchdogd.daemon.tracer.threads import tracer_of
from watchdogd.kernel.loaders import may_write_registers
from watchdogd.protocol.control import Request, ask

BY_PTRACE = "gate.registers = false\n"
METHODS = {"ptrace": BY_PTRACE}  # the config for each way in which this kernel can refuse a call
if may_write_registers():
    METHODS["probe"] = ""
PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
STRACE = ["strace", "-f", "-o", "/dev/null"]
TOOLS = {
    "strace": STRACE,
    "strace in a container": ["unshare", "--fork", "--pid", "--mount-proc", *STRACE],
    "gdb": ["gdb", "-q", "-batch", "-return-child-result", "-ex", "run", "--args"],
}
PY_SPY = [py_spy_path(), "record", "--rate=200", "--format=raw"]
# Two threads search for a batch size under a limit of 10 GiB.
SEARCH = """
    import ctypes, sys, threading
    cuda, found = ctypes.CDLL("libcuda.so.1"), []
    def search():
        for _ in range(15):
            size, address = 24 << 30, ctypes.c_uint64(7)
            while code := cuda.cuMemAlloc_v2(ctypes.byref(address), ctypes.c_uint64(size)):
                assert (code, address.value) == (2, 0)
                size //= 8
            cuda.cuMemFree_v2(address)
            found.append(size >> 30)
    print("ready")
    input()
    (other := threading.Thread(target=search)).start()
    search(), other.join()
    open(sys.argv[1], "w").write(f"{len(found)} of {set(found)}")
"""
# The search is all refusals, and py-spy takes no sample of a thread that is stopped.
TRAINING = """
    import time
    def train():
        until = time.thread_time() + 0.5
        while time.thread_time() < until:
            pass
    train()
"""
ONE_CALL = """
    import ctypes, sys, threading, time
    for _ in range(int(sys.argv[1]) - 1):
        threading.Thread(target=time.sleep, args=(600,), daemon=True).start()
    alloc = ctypes.CDLL("libcuda.so.1").cuMemAlloc_v2
    print("It returned", alloc(ctypes.byref(ctypes.c_uint64()), ctypes.c_uint64(2 << 30)))
"""
SIGNAL_HABITS = {
    "blocks": """
        import signal
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    """,
    "handles": """
        import os, signal
        for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
            signal.signal(number, lambda *_: os._exit(1))
    """,
}
# It traces with no system call between its stops but wait() and ptrace(), as strace does.
DEBUGGER = """
    from watchdogd.kernel import ptrace
    ptrace.request(ptrace.SEIZE, {pid})
    while os.WIFSTOPPED(status := os.waitpid({pid}, ptrace.ALL_CHILDREN)[1]):
        ptrace.request(ptrace.CONT, {pid}, ptrace.signal_in(status))
"""


def needs(tool):
    if not shutil.which(tool):
        pytest.skip(f"{tool} is not installed")


def assert_backed_off(rig, result):
    assert result.read_text() == "30 of {3}"
    assert rig.incident("refused", action="backed off").line.file.endswith("job.py")
    assert {incident.kind for incident in rig.incidents()} == {"refused"}
    assert rig.status()["gate"]["refused"] == 30


@pytest.mark.parametrize("config", METHODS.values(), ids=METHODS)
@pytest.mark.parametrize("tool", TOOLS)
def test_a_search_for_a_batch_size_finishes_within_its_limit(rig, tool, config):
    needs(tool.split()[0])
    rig.start("--process-limit=10G", config=config)
    result = rig.folder / "result"
    run = rig.spawn([*TOOLS[tool], sys.executable, rig.write("job.py", SEARCH), result], **PIPES)
    run.communicate(b"\n")
    assert run.returncode == 0
    assert_backed_off(rig, result)


@pytest.mark.parametrize("config", METHODS.values(), ids=METHODS)
def test_under_py_spy_the_search_finishes_and_the_training_after_it_is_profiled(rig, config):
    needs(py_spy_path())
    rig.start("--process-limit=10G", config=config)
    result = rig.folder / "result"
    profile = rig.folder / "profile"
    job = rig.spawn([sys.executable, "-u", rig.write("job.py", SEARCH + TRAINING), result], **PIPES)
    assert job.stdout.readline() == b"ready\n"  # py-spy gives up on a Python that is slow to start
    spy = rig.spawn([*PY_SPY, f"--output={profile}", f"--pid={job.pid}"], **PIPES)
    assert b"Sampling process" in spy.stdout.readline()
    job.communicate(b"\n")
    spy.communicate()
    assert (job.returncode, spy.returncode) == (0, 0)
    assert "train (job.py" in profile.read_text()
    assert_backed_off(rig, result)


@pytest.mark.parametrize("habit", SIGNAL_HABITS)
def test_under_gdb_a_job_that_blocks_or_handles_every_signal_is_refused_and_gets_none(rig, habit):
    needs("gdb")
    rig.start("--process-limit=10G", config=BY_PTRACE + NO_EVIDENCE)
    result = rig.folder / "result"
    job = rig.write("job.py", textwrap.dedent(SIGNAL_HABITS[habit]) + textwrap.dedent(SEARCH))
    run = rig.spawn([*TOOLS["gdb"], sys.executable, job, result], **PIPES)
    output = run.communicate(b"\n")[0]
    assert result.read_text() == "30 of {3}"
    assert run.returncode == 0
    assert b"received signal" not in output


@pytest.mark.parametrize(
    ("gdb_options", "threads"),
    [(["-iex", "set libthread-db-search-path /nonexistent"], 2), ([], 1)],
    ids=["gdb would stop at it", "the job has no handler"],
)
def test_under_gdb_a_job_gets_no_signal_that_would_end_it(rig, gdb_options, threads):
    needs("gdb")
    rig.start("--process-limit=1G", config=BY_PTRACE + NO_EVIDENCE)
    job = rig.write("job.py", textwrap.dedent(SIGNAL_HABITS["blocks"]) + textwrap.dedent(ONE_CALL))
    gdb, *usual_options = TOOLS["gdb"]
    run = rig.spawn([gdb, *gdb_options, *usual_options, sys.executable, job, threads], **PIPES)
    assert b"It returned 0" in run.communicate()[0]
    assert "no way to stop the thread" in rig.incident("warning", action="It goes ahead").summary


def test_a_healthy_job_under_a_limit_is_never_traced(rig):
    rig.start(config='[[limit]]\nuser = "*"\nsize = "60GiB"')
    worker = rig.worker()
    worker.run("cuda.alloc(GIB)")
    assert not tracer_of(worker.pid)
    assert not rig.status()["gate"]["held"]
    assert b"serve" in subprocess.check_output([py_spy_path(), "dump", "--pid", str(worker.pid)])


def debug(rig, pid):
    debugger = rig.worker(gpu=False)
    debugger.start(DEBUGGER.format(pid=pid))
    wait_for(lambda: tracer_of(pid) == debugger.pid, "the debugger")
    return debugger


def test_a_debugger_that_leaves_during_the_hold_is_waited_out(rig):
    start_slow(rig, BY_PTRACE)
    worker = rig.worker()
    debugger = debug(rig, worker.pid)
    worker.start("code_of(cuda.alloc, 400 * GIB)")
    await_hold(rig)
    debugger.process.kill()
    debugger.process.wait()
    end_hold(rig)
    assert worker.result() == 2


def test_in_observe_mode_a_thread_sleeps_while_its_stack_is_read(rig):
    start_slow(rig, "dry_run = true")
    worker = rig.worker()
    worker.start("code_of(cuda.alloc, 99 * GIB + 1)")
    await_hold(rig)
    assert state_of(worker.pid) == "t"
    end_hold(rig)
    assert worker.result() == 0


def test_in_observe_mode_a_thread_that_could_only_spin_goes_on_before_its_stack_is_read(rig):
    start_slow(rig, "dry_run = true")
    worker = rig.worker()
    debug(rig, worker.pid)
    assert worker.run("code_of(cuda.alloc, 99 * GIB + 1)") == 0
    end_hold(rig)
    incident = rig.incident("refused", worker.pid)
    assert incident.dry_run
    assert incident.line is None  # and not the one that the job has come to since


def test_a_debugger_that_dies_as_it_is_about_to_be_used_is_waited_out(rig):
    tracer = rig.start(config=BY_PTRACE)["helpers"]["tracer"]
    worker = rig.worker()
    debugger = rig.worker(gpu=False)
    debugger.start(f"from watchdogd.kernel import ptrace; ptrace.request(ptrace.SEIZE, {worker.pid})\nwhile True: pass")
    wait_for(lambda: tracer_of(worker.pid) == debugger.pid, "the debugger")
    worker.start("code_of(cuda.alloc, 400 * GIB)")
    wait_for(lambda: tracer_of(debugger.pid) == tracer, "the tracer to wait for the debugger's next system call")
    debugger.process.kill()
    assert worker.result() == 2
    assert rig.incident("refused", worker.pid)
    assert len(rig.incidents()) == 1


def test_a_call_that_gets_through_as_strace_is_killed_is_warned_of(rig):
    needs("strace")
    rig.start(config=f"{BY_PTRACE}{NO_EVIDENCE}gate.process_limit = '100MiB'")
    for attempt in range(12):
        worker = rig.worker()
        strace = rig.spawn([*STRACE, "-qq", "-p", worker.pid])
        wait_for(lambda: tracer_of(worker.pid), "strace")  # noqa: B023
        assert worker.run("{code_of(cuda.alloc, 200 * MIB) for _ in range(6)}.pop()") == 2  # these make the incident
        worker.start("min(code_of(cuda.alloc, 200 * MIB) for _ in range(100))")
        time.sleep(0.02 + attempt / 1000)
        strace.kill()
        if worker.result() == 0:
            rig.incident("warning", worker.pid, "ahead, because")
        assert worker.run("code_of(cuda.alloc, 200 * MIB)") == 2
        worker.process.kill()


def test_a_call_stays_held_while_its_pointer_is_being_zeroed_even_if_the_daemon_hangs(rig):
    rig.start("--process-limit=1G", config=BY_PTRACE + NO_EVIDENCE)
    worker = rig.worker()
    faults = worker.run(STALLING_PAGE)
    debug(rig, worker.pid)
    worker.start("cuda.lib.cuMemAlloc_v2(address, 2 * GIB)")
    await_stall(worker, faults)
    rig.daemon.send_signal(signal.SIGSTOP)
    time.sleep(LEASE_S + 0.5)
    assert state_of(worker.pid) == "R"  # in the driver, it would sleep on the page
    worker.process.kill()


def test_a_job_that_waits_in_the_probe_can_be_killed(rig):
    start_slow(rig)
    worker = rig.worker()
    debug(rig, worker.pid)
    worker.start("code_of(cuda.alloc, 400 * GIB)")
    await_hold(rig)
    worker.process.kill()
    assert worker.process.wait(DEADLINE_S) == -signal.SIGKILL
    end_hold(rig)


def beyond_refusal(rig):
    """Return a worker whose debugger is being debugged, and that outer debugger."""
    worker = rig.worker()
    return worker, debug(rig, debug(rig, worker.pid).pid)


def test_a_call_that_can_be_neither_refused_nor_survived_ends_its_job_first(rig):
    rig.start(config=BY_PTRACE)
    worker, _ = beyond_refusal(rig)
    assert worker.run("code_of(cuda.alloc, 90 * GIB)") == 0
    worker.start(f"code_of(cuda.alloc, 400 * GIB), open({str(rig.folder / 'ran')!r}, 'w')")
    assert "is being traced itself" in rig.incident("stopped", worker.pid, "SIGKILL").summary
    assert worker.process.wait() == -signal.SIGKILL
    assert not (rig.folder / "ran").exists()


def test_such_a_call_that_only_passes_a_limit_goes_ahead_with_a_warning(rig):
    rig.start("--process-limit=1G", config=BY_PTRACE)
    worker, _ = beyond_refusal(rig)
    assert worker.run("code_of(cuda.alloc, 2 * GIB)") == 0
    assert "is being traced itself" in rig.incident("warning", worker.pid, "It goes ahead").summary


def test_with_stopping_off_such_a_call_goes_ahead_and_the_next_that_can_be_refused_is(rig):
    rig.start(config=f"{BY_PTRACE}stop.enabled = false")
    worker, outer = beyond_refusal(rig)
    assert worker.run("code_of(lambda: cuda.free(cuda.alloc(400 * GIB)))") == 0
    rig.incident("warning", worker.pid, "It goes ahead, because stopping is switched off")
    outer.process.kill()
    outer.process.wait()
    assert worker.run("code_of(cuda.alloc, 400 * GIB)") == 2


@pytest.mark.parametrize("paused", [True, False])
def test_a_pause_while_the_evidence_is_taken_saves_a_job_whose_call_cannot_be_refused(rig, paused):
    start_slow(rig, BY_PTRACE)
    worker, _ = beyond_refusal(rig)
    worker.start("code_of(cuda.alloc, 99 * GIB + 1)")
    await_hold(rig)
    ask(rig.runtime, Request("pause" if paused else "resume"))
    end_hold(rig)
    rig.incident("stopped", worker.pid, "not killed, because actions are paused" if paused else "ended on SIGKILL")
    if paused:
        assert worker.result() == 0


def test_a_job_that_ends_by_itself_in_such_a_pause_is_not_said_to_have_been_stopped(rig):
    start_slow(rig, BY_PTRACE)
    worker, _ = beyond_refusal(rig)
    worker.start("code_of(cuda.alloc, 99 * GIB + 1)")
    await_hold(rig)
    ask(rig.runtime, Request("pause"))
    os.kill(worker.pid, signal.SIGKILL)
    wait_for(lambda: not state_of(worker.pid), "the job to end")
    end_hold(rig)
    assert rig.incident("stopped", worker.pid, "because actions are paused").dry_run
