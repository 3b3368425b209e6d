"""Whom the real daemon ends on a shared host. Processes and signals are real, the GPU and the host simulated."""

import asyncio
import contextlib
import os
import signal
import sys
import threading
import time

import psutil
import pytest

from tests.live.altered import replace
from tests.live.rig import state_of, wait_for
from tests.live.test_doctor import leave_out_trials
from watchdogd.base import proc
from watchdogd.base.units import GIB, MIB
from watchdogd.daemon.gate.judge import CallJudge
from watchdogd.daemon.gate.rules import Outcome
from watchdogd.daemon.incidents.collect.collection import Collection
from watchdogd.protocol.control import Request, ask

# A host of 4 GiB: the reserve is 102 MiB, and the floor 51 MiB.
TOTAL = 4 * GIB
OWN_SHELL = ["sh", "-c", '"$@"; :', "-"]
LEAK_GPU = "while not code_of(cuda.alloc, 32 * MIB): time.sleep(0.05)"
TAKE = "kept = []\nfor _ in range({}): kept.append(b'x' * MIB); time.sleep({})"


def start(rig, available, config="", *flags, prefix=()):
    rig.simulate(total=TOTAL, available=available)
    rig.start(*flags, config=config, prefix=prefix)


@contextlib.contextmanager
def follows(rig, taken, kind="anonymous"):
    """Plays the kernel: the simulated host loses whatever `taken` says that real processes have."""
    done = threading.Event()
    base = taken()

    def follow():
        told = 0
        while not done.wait(0.004):
            rig.gpu.take(change := max(0, taken() - base) - told, kind)
            told += change

    (thread := threading.Thread(target=follow)).start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def rss(*pids):
    return lambda: sum(usage.anonymous for pid in pids if (usage := proc.usage(pid)))


def available(rig):
    return rig.status()["host"]["available_bytes"]


def refuse_after(seconds):
    """Hold each call for this long before it is refused, as a search for room can."""

    async def judge_slowly(self, process, hold, deadline):
        verdict = await judge(self, process, hold, deadline)
        if verdict.outcome == Outcome.REFUSE:
            await asyncio.sleep(seconds)
        return verdict

    judge = replace(CallJudge, "judge", judge_slowly)


@pytest.mark.parametrize("held_s", [0, 3], ids=["at once", "after a long hold"])
def test_a_leak_that_was_refused_goes_and_the_trainer_that_needed_the_last_of_the_room_lives(rig, held_s):
    start(rig, 3 * GIB, prefix=rig.altered(refuse_after, held_s) if held_s else ())
    trainer = rig.worker()
    notebook = rig.worker()
    trainer.run("cuda.alloc(1600 * MIB)")
    notebook.run(LEAK_GPU)
    time.sleep(4)  # flat, for longer than a load that has finished needs
    with follows(rig, rss(trainer.pid)):
        trainer.run(TAKE.format(110, 0.01))
    incident = rig.incident("stopped", notebook.pid, "ended")
    assert "until it was refused" in incident.summary and f"(PID {trainer.pid}) took the last" in incident.summary
    assert trainer.alive and len(rig.incidents("stopped")) == 1


def test_a_leak_whose_stop_was_called_off_is_still_the_cause_after_the_pause(rig):
    start(rig, 3 * GIB, "stop.grace = '3s'")
    trainer = rig.worker()
    notebook = rig.worker()
    trainer.run("cuda.alloc(1600 * MIB)")
    notebook.run(f"asked = []; signal.signal(signal.SIGTERM, lambda *_: asked.append(1))\n{LEAK_GPU}")
    time.sleep(4)  # flat, for longer than a load that has finished needs
    with follows(rig, rss(trainer.pid)):
        trainer.start(
            f"kept = []\nwhile not os.path.exists('{rig.folder}/enough'): kept.append(b'x' * MIB); time.sleep(0.03)"
        )
        wait_for(lambda: notebook.run("asked"), "SIGTERM")
        ask(rig.runtime, Request("pause"))
        (rig.folder / "enough").touch()
        trainer.result()
        rig.incident("stopped", notebook.pid, "not killed")
        notebook.run("signal.signal(signal.SIGTERM, signal.SIG_DFL) and None")
        trainer.run("kept.clear()")
        ask(rig.runtime, Request("resume"))
        trainer.run(TAKE.format(200, 0.01))
    rig.incident("stopped", notebook.pid, "ended on")
    assert trainer.alive


def test_a_load_that_has_finished_is_not_blamed_for_a_small_leak_after_it(rig):
    start(rig, 3 * GIB)
    server = rig.worker()
    small = rig.worker()
    server.run("for _ in range(45): cuda.alloc(64 * MIB); time.sleep(0.05)")
    wait_for(lambda: rig.process(server.pid)["growth_bytes_per_s"] == 0, "the load to read as finished", 8)
    with follows(rig, rss(small.pid)):
        small.start(TAKE.format(300, 0.01))
        rig.incident("stopped", small.pid, "ended")
    assert server.run("1") and len(rig.incidents("stopped")) == 1


def test_a_protected_leak_is_named_and_the_host_is_still_saved(rig):
    start(rig, 2 * GIB, "protect.names = ['dear']\nstop.pause = '1s'")
    leaker = rig.worker()
    trainer = rig.worker()
    leaker.run("ctypes.CDLL(None).prctl(15, b'dear')")
    leaker.run(LEAK_GPU)
    with follows(rig, rss(trainer.pid)):
        trainer.start(TAKE.format(300, 0.01))
        assert rig.incident("stopped", trainer.pid, "ended").details["grounds"] == "crowded"
    assert rig.incident("warning", leaker.pid, "it is protected") and leaker.alive


def children_of(rig, parent, count):
    """Puppets under one process. Each runs what is written to the file that it is given."""
    script = rig.write(
        "child.py",
        """
        import os, sys, time
        from tests.cuda import Cuda
        MIB = 1 << 20; cuda = Cuda(); cuda.init(); cuda.alloc(64 * MIB); print(flush=True)
        while not os.path.exists(path := f"{sys.argv[1]}/{os.getpid()}.py"):
            time.sleep(0.02)
        exec(open(path).read()); time.sleep(600)
        """,
    )
    return parent.run(f"""
        words = [sys.executable, "{script}", "{rig.folder}"]
        children = [subprocess.Popen(words, stdout=subprocess.PIPE) for _ in range({count})]
        [child.pid for child in children if child.stdout.readline()]
    """)


def tell(rig, pid, source):
    rig.write("next.py", source).rename(rig.folder / f"{pid}.py")


def test_one_worker_of_a_pool_goes_alone_and_its_parent_only_if_the_next_does_the_same(rig):
    start(rig, 400 * MIB)
    pool = rig.worker(gpu=False)
    first, second, flat = children_of(rig, pool, 3)
    with follows(rig, rss(first, second)):
        tell(rig, first, TAKE.format(400, 0.01))
        assert rig.incident("stopped", first, "ended").details["ended"] == [first]
        assert pool.run("1") and state_of(flat)
        tell(rig, second, TAKE.format(600, 0.01))
        assert set(rig.incident("stopped", second, "ended").details["ended"]) == {pool.pid, second, flat}


def test_growth_that_only_nvml_sees_outranks_a_guess_at_an_idle_managed_pool(rig):
    start(rig, 600 * MIB)
    notebook = rig.worker()
    simulator = rig.worker()
    notebook.run("cuda.managed(8 * GIB)")
    simulator.start("""
        from tests.cuda import ArrayShape
        while True:
            cuda.get("cuArrayCreate_v2", ctypes.byref(ArrayShape(1024, 1024, 1, 2))); time.sleep(0.02)
    """)
    rig.incident("stopped", simulator.pid, "ended")
    assert notebook.run("1") and len(rig.incidents("stopped")) == 1


@pytest.mark.parametrize("cause", ["a job", "something else"])
def test_a_fall_that_nothing_shows_is_traced_by_pausing_the_jobs_in_turn(rig, cause):
    start(rig, 120 * MIB)
    jobs = [rig.worker() for _ in range(3)]
    hidden = jobs[1] if cause == "a job" else rig.worker(gpu=False)
    file = rig.write("taken", "")
    for job in jobs:
        rig.known(job.pid)
    with follows(rig, lambda: file.stat().st_size * MIB // 4, "driver"):
        hidden.start(f"for _ in range(470): open('{file}', 'ab', 0).write(b'.'); time.sleep(0.02)")
        if cause == "a job":
            assert "not while it was paused" in rig.incident("stopped", hidden.pid, "ended").summary
        else:
            hidden.result()
    assert all(job.run("1") for job in jobs if job is not hidden)
    assert len(rig.incidents("stopped")) == (cause == "a job")
    assert set(rig.incident("shortage").details["suspects"]) == {job.pid for job in jobs}


def test_compilers_under_shells_of_their_own_are_one_cause(rig):
    start(rig, 230 * MIB, "stop.any_job = true")
    server = rig.worker()
    go = rig.folder / "go"
    source = f"import os, time\nMIB = 1 << 20\nwhile not os.path.exists('{go}'): time.sleep(0.02)\n"
    compiler = rig.write("compiler.py", source + TAKE.format(60, 0.15) + "\ntime.sleep(600)")
    rules = "".join(f"{name}:\n\t@{sys.executable} -S {compiler} && true\n" for name in "abcdef")
    make = rig.spawn(["make", "-j6", "-f", rig.write("Makefile", f"all: a b c d e f\n{rules}")])

    def compilers():
        return [p.pid for p in psutil.Process(make.pid).children(recursive=True) if p.name().startswith("python")]

    wait_for(lambda: len(compilers()) == 6)
    with follows(rig, rss(*(pids := compilers()))):
        go.touch()
        incident = rig.incident("stopped", action="ended")
    assert incident.process["job"] == make.pid and set(incident.details["ended"]) == set(pids)
    assert incident.host["available_bytes"] > 0 and make.wait() and server.run("1")


def end_the_first_target_before_it_is_read():
    def gather_late(self, targets, depth, deadline):
        os.kill(targets[0].stat.pid, signal.SIGKILL)
        while proc.is_running(*targets[0].stat.identity):
            time.sleep(0.01)
        return gather(self, targets, depth, deadline)

    gather = replace(Collection, "gather", gather_late)


@pytest.mark.parametrize("compiler_ends", [False, True])
def test_a_warning_names_the_servers_line_if_its_compiler_has_ended(rig, compiler_ends):
    prefix = rig.altered(end_the_first_target_before_it_is_read) if compiler_ends else ()
    start(rig, 330 * MIB, prefix=prefix)
    server = rig.worker()
    go = rig.folder / "go"
    source = f"import os, time\nMIB = 1 << 20\nwhile not os.path.exists('{go}'): time.sleep(0.02)\n"
    compiler = rig.write("compiler.py", source + TAKE.format(140, 0.025) + "\ntime.sleep(600)")
    pid = server.run(f"import subprocess; subprocess.Popen([sys.executable, '{compiler}']).pid")
    server.run("cuda.alloc(MIB)")
    serving = server.start("time.sleep(600)")
    rig.known(server.pid)
    with follows(rig, rss(pid)):
        go.touch()
        incident = rig.incident("warning", pid)
    assert incident.line.file == str(serving if compiler_ends else compiler)
    assert (f"(PID {server.pid})" in incident.details.get("line_of", "")) == compiler_ends
    assert (", in the job's " in incident.story()) == compiler_ends


@pytest.mark.parametrize("apart_by", ["a session", "the GPU"])
def test_a_runners_commands_are_not_taken_for_one_build(rig, apart_by):
    start(rig, 330 * MIB, "stop.any_job = true")
    in_sessions = {"start_new_session": apart_by == "a session"}
    runner = rig.write("runner.py", f"import subprocess, sys\nsubprocess.run(sys.argv[1:], **{in_sessions})")
    job = rig.worker(prefix=[sys.executable, runner, *OWN_SHELL], gpu=False)
    with follows(rig, rss(job.pid)):
        job.run(TAKE.format(140, 0.025))
        assert (rig.incident("warning", job.pid).process["job"] == job.process.pid) == (apart_by == "the GPU")
    job.run("cuda = Cuda(); cuda.init(); cuda.alloc(MIB)")
    wait_for(lambda: rig.process(job.pid).get("job") == job.pid, "it to be a job by itself")


@pytest.mark.parametrize(
    ("killer", "number", "recorded"),
    [
        ("earlyoom", "SIGTERM", True),
        ("raylet", "SIGKILL", True),
        ("raylet", "SIGTERM", False),
        ("bash", "SIGKILL", False),
    ],
)
def test_a_death_by_another_memory_killer_is_on_record_and_an_ordinary_kill_is_not(rig, killer, number, recorded):
    rig.start()
    job = rig.worker()
    other = rig.worker(gpu=False)
    job.run("cuda.alloc(20 * GIB)")
    rig.known(job.pid)
    other.run(f"ctypes.CDLL(None).prctl(15, b'{killer}'), os.kill({job.pid}, signal.{number})")
    wait_for(lambda: not rig.process(job.pid))
    if recorded:
        incident = rig.incident("killed", job.pid)
        assert "holding 20.0 GiB of GPU memory" in incident.summary
        assert f"was killed by {killer} (PID {other.pid}) with {number}" in incident.summary
    if recorded and killer == "raylet":
        leave_out_trials(rig)
        assert "with Ray's memory monitor" in rig.cli("doctor").stdout
    rig.stop()
    assert len(rig.incidents()) == recorded


def show_no_memory_when_told(folder):
    """Make /proc show no memory for a process once the test creates `dying-PID`, as it does during a slow exit."""

    def parse_usage(data, pid):
        usage = real_parse_usage(data, pid)
        if usage and os.path.exists(f"{folder}/dying-{pid}"):
            return usage._replace(anonymous=0, shared=0, file=0)
        return usage

    real_parse_usage = replace(proc, "parse_usage", parse_usage)


def test_a_killed_job_is_on_record_with_what_it_held_before_its_exit_unmapped_it(rig):
    rig.start(prefix=rig.altered(show_no_memory_when_told, str(rig.folder)))
    job = rig.worker()
    killer = rig.worker(gpu=False)
    job.run("cuda.alloc(GIB); own = os.urandom(MIB) * 200")
    held = wait_for(lambda: (size := rig.process(job.pid).get("anonymous_bytes", 0)) > 200 * MIB and size)
    (rig.folder / f"dying-{job.pid}").touch()
    wait_for(lambda: rig.process(job.pid)["anonymous_bytes"] == 0, "the daemon to see no memory")
    killer.run(f"ctypes.CDLL(None).prctl(15, b'earlyoom'), os.kill({job.pid}, signal.SIGTERM)")
    incident = rig.incident("killed", job.pid)
    assert incident.process["anonymous_bytes"] == pytest.approx(held, rel=0.05)
    assert incident.process["host_bytes"] > 1224 * MIB and " 0 B of its own" not in incident.summary
