"""Warning and stopping, by the real daemon with real workers and signals. The GPU and the host are simulated."""

import contextlib
import os
import signal
import time
from pathlib import Path

import psutil
import pytest

from tests.live.altered import replace
from tests.live.rig import state_of, wait_for
from tests.shim_support.kernel_stall import stall_gate
from watchdogd.base import proc
from watchdogd.base.units import GIB, MIB
from watchdogd.daemon.ending import terminator
from watchdogd.daemon.incidents.collect.collection import Collection
from watchdogd.daemon.reclaim.reclaimer import Reclaimer
from watchdogd.evidence import history
from watchdogd.protocol.control import Request, ask

# A host of 2 GiB: warnings start at 154 MiB, the reserve is 51 MiB and the floor 26 MiB.
TOTAL = 2 * GIB
AVAILABLE = 120 * MIB
STEP = 4 * MIB
GROW = (
    "import signal; kept = []; signal.signal(signal.SIGURG, lambda *_: None); "
    f"signal.signal(signal.SIGUSR2, lambda *_: kept.append(b'x' * {STEP}))"
)


def start(rig, *flags, config="", prefix=(), **gpu):
    rig.simulate(total=TOTAL, available=AVAILABLE, **gpu)
    rig.start(*flags, config=config, prefix=prefix)


def grower(rig, source="pass", **options):
    worker = rig.worker(**options)
    worker.run(GROW)
    worker.run(source)
    return worker


def step(rig, pid):
    """The process takes real pages, and the simulated host is told. False if it has been stopped."""

    def size():
        return usage.anonymous if state_of(pid) in ("R", "S", "D") and (usage := proc.usage(pid)) else None

    def send(number):
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)

    def has_grown_or_stopped():
        now = size()
        if now is None:
            return True
        if now > before + STEP // 2:
            return state_of(pid) != "R"  # or a freeze could find it still in its handler, and name that line
        # Python runs no handler for a signal that comes just before a blocking call, until another one interrupts it.
        send(signal.SIGURG)
        return False

    if (before := size()) is None:
        return False
    send(signal.SIGUSR2)
    wait_for(has_grown_or_stopped, "the process to grow")
    rig.gpu.take(STEP)
    return True


def grow_to_the_floor(rig, pid, step=step):
    while (host := rig.status()["host"])["available_bytes"] >= host["floor_bytes"] and step(rig, pid):
        if host["available_bytes"] < host["reserve_bytes"]:
            time.sleep(0.15)  # faster growth is stopped above the floor, and the test would not know when to end


def read_stacks_when_told(folder):
    """Make the reading of stacks, and the hold or the freeze with it, last until the test creates `go`."""

    def gather(*arguments):
        Path(folder, "gathering").touch()
        while not Path(folder, "go").exists():
            time.sleep(0.01)
        return real_gather(*arguments)

    real_gather = replace(Collection, "gather", gather)


def assert_running(*workers):
    for worker in workers:
        assert worker.run("os.getpid()") == worker.pid


def test_a_leak_is_warned_about_with_a_dump_that_names_its_line(rig):
    rig.simulate(available=8 * GIB)
    rig.start()
    worker = rig.worker()
    worker.run("import worker_shim; worker_shim.arm()")
    wait_for(lambda: rig.process(worker.pid).get("shim"))
    script = worker.start("""
        for _ in range(40):
            cuda.alloc(64 * MIB); time.sleep(0.02)
        time.sleep(600)
    """)
    warning = rig.incident("warning", worker.pid, "Nothing has been stopped")
    assert warning.line.file == str(script)
    assert warning.details["seconds_to_exhaustion"] > 0
    assert {a.name: a.state for a in warning.artefacts}["stacks.txt"] == "present"
    assert [incident.kind for incident in rig.incidents()] == ["warning"]
    assert worker.alive


def test_fast_growth_above_the_warning_level_is_logged_with_the_time_left(rig):
    rig.simulate(available=100 * GIB)
    rig.start()
    worker = rig.worker()
    worker.run("for _ in range(40): cuda.alloc(GIB); time.sleep(0.05)")
    line = rig.logged("growing by")
    assert " info: " in line and f"(PID {worker.pid})" in line and "at its reserve in about " in line
    assert not rig.incidents()


def test_little_free_memory_beside_page_cache_needs_no_action(rig):
    rig.simulate(available=7 * GIB, host_cache=int(5.8 * GIB))
    rig.start()
    rig.worker().run("cuda.alloc(2 * GIB)")
    status = rig.status()
    assert status["host"]["breakdown"]["free"] < 1.2 * GIB
    assert (status["gate"]["held"], rig.incidents()) == (0, [])


def test_the_grower_is_stopped_and_the_larger_neighbours_live(rig):
    start(rig)
    cache = rig.worker(gpu=False)
    server = rig.worker()
    for neighbour in (cache, server):
        neighbour.run("kept = b'x' * (160 * MIB)")
    culprit = grower(rig)
    grow_to_the_floor(rig, culprit.pid)
    incident = rig.incident("stopped", culprit.pid, "1 process ended on SIGTERM")
    assert culprit.process.wait() == -signal.SIGTERM
    assert "puppet.py" in rig.artefact(incident, "stacks.txt").read_text()
    # Nothing came back to the simulated host, and that is no reason for a second victim.
    assert_running(cache, server)
    assert len(rig.incidents("stopped")) == 1


def test_the_compilers_are_stopped_and_their_server_lives(rig):
    start(rig)
    server = rig.worker()
    compiler = rig.write("compiler.py", f"{GROW}; print(flush=True); input()")
    compilers = server.run(f"""
        pipes = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        children = [subprocess.Popen([sys.executable, "{compiler}"], **pipes) for _ in range(4)]
        [child.pid for child in children if child.stdout.readline()]
    """)
    for pid in compilers:
        step(rig, pid)
    grow_to_the_floor(rig, compilers[0])  # the others do not run in the last stretch
    incident = rig.incident("stopped", compilers[0], "4 processes ended")
    assert sorted(incident.details["ended"]) == sorted(compilers)
    assert incident.process["job"] == server.pid
    assert_running(server)


def test_decisions_go_on_while_nvml_hangs(rig):
    start(rig)
    culprit = grower(rig)
    rig.gpu.hang()
    wait_for(lambda: rig.status()["nvml"]["stale"], "NVML to be marked stale")
    grow_to_the_floor(rig, culprit.pid)
    rig.incident("stopped", culprit.pid, "ended")
    assert rig.status()["nvml"]["stale"]


def test_a_discrete_gpu_is_filled_and_nobody_is_stopped_at_the_floor(rig):
    start(rig, model="discrete")
    trainer = grower(rig, "[cuda.alloc(GIB) for _ in range(79)]")
    status = rig.status()
    assert (status["host"]["memory_model"], status["gate"]["held"]) == ("discrete", 0)
    assert rig.process(trainer.pid)["gpu_bytes"] == 79 * GIB
    assert status["host"]["breakdown"]["gpu_device"] == 0
    grow_to_the_floor(rig, trainer.pid)
    rig.incident("warning", trainer.pid, "stopping is switched off")
    assert_running(trainer)


def test_a_victim_that_lingers_costs_no_second_one_and_is_killed_when_it_grows_on(rig):
    start(rig, config="stop.grace = '10m'")
    neighbour = grower(rig)
    culprit = grower(rig, "asked = []; signal.signal(signal.SIGTERM, lambda *_: asked.append(1))")
    grow_to_the_floor(rig, culprit.pid)
    rig.incident("stopped", culprit.pid, "being terminated")
    wait_for(lambda: culprit.run("asked"), "SIGTERM")
    rig.caught_up()
    assert_running(neighbour, culprit)

    wait_for(lambda: not step(rig, culprit.pid), "SIGKILL")
    rig.incident("stopped", culprit.pid, "ended on SIGKILL")
    assert_running(neighbour)
    assert len(rig.incidents("stopped")) == 1


def test_a_victim_that_outlives_sigkill_is_reported_with_its_kernel_stack(rig):
    hooked = rig.folder / "hooked"
    config = f"stop.grace = '0s'\nhook.command = ['/bin/sh', '-c', 'cat >> {hooked}']"
    start(rig, config=config, prefix=rig.with_figures(terminator, UNKILLABLE_AFTER_S=2))
    neighbour = grower(rig)
    culprit = grower(rig)
    # A tracer that never resumes its tracee keeps it in the kernel's exit path, as a stuck driver does.
    tracer = rig.worker(gpu=False)
    tracer.run(f"from watchdogd.kernel.ptrace import *; request(SEIZE, {culprit.pid}, 0x40)")  # trace its exit
    tracer.start(f"""
        while (status := os.waitpid({culprit.pid}, ALL_CHILDREN)[1]) >> 16 != 6:
            request(CONT, {culprit.pid}, 0 if status >> 16 else os.WSTOPSIG(status))
    """)

    def step_with_no_signal(rig, _pid):
        """A signal would pause the traced process, which looks like the freeze."""
        culprit.run(f"kept.append(b'x' * {STEP})")
        rig.gpu.take(STEP)
        return True

    grow_to_the_floor(rig, culprit.pid, step_with_no_signal)
    incident = rig.incident("stopped", culprit.pid, "unkillable")
    assert incident.details["unkillable"] == [culprit.pid]
    assert "ptrace_stop" in rig.artefact(incident, "kernel-stack.txt").read_text()
    assert_running(neighbour)
    wait_for(lambda: hooked.exists() and "is unkillable" in hooked.read_text(), "the hook")
    tracer.process.kill()
    rig.incident("stopped", culprit.pid, "ended on SIGKILL")
    assert rig.status()["incident_counts"]["stopped"] == 1


def frozen_for_its_stacks(rig):
    """Grow a job until it is to be stopped. Its stacks are read once the file `go` is there."""
    rig.simulate(total=TOTAL, available=AVAILABLE)
    slow = rig.altered(read_stacks_when_told, str(rig.folder))
    rig.start(config="gate.stack_deadline = '30s'\nwarn.enabled = false", prefix=slow)
    culprit = grower(rig)
    grow_to_the_floor(rig, culprit.pid)
    wait_for((rig.folder / "gathering").exists, "the verdict")
    wait_for(lambda: state_of(culprit.pid) == "t", "the freeze")
    return culprit


def test_a_victim_that_something_else_kills_while_it_is_frozen_is_not_said_to_run_on(rig):
    culprit = frozen_for_its_stacks(rig)
    culprit.process.kill()
    wait_for(lambda: not state_of(culprit.pid), "its death")
    rig.gpu.give(AVAILABLE - rig.status()["host"]["available_bytes"])
    (rig.folder / "go").touch()
    rig.incident("stopped", culprit.pid, "already ended")


def test_a_job_runs_on_if_memory_comes_back_while_it_is_frozen_and_no_stop_is_counted(rig):
    culprit = frozen_for_its_stacks(rig)
    rig.gpu.give(AVAILABLE - rig.status()["host"]["available_bytes"])
    (rig.folder / "go").touch()
    rig.incident("warning", culprit.pid, "runs on")
    assert_running(culprit)
    assert rig.status()["incident_counts"] == {"warning": 1}


def test_a_victim_in_uninterruptible_sleep_has_that_threads_kernel_stack_taken(rig):
    start(rig, config="stop.grace = '0s'", prefix=rig.with_figures(terminator, UNKILLABLE_AFTER_S=2))
    culprit = grower(rig)
    with stall_gate(rig.folder) as fifo:
        thread = culprit.run(f"""
            from tests.shim_support.kernel_stall import sleep_uninterruptibly
            thread = threading.Thread(target=sleep_uninterruptibly, args=["{fifo}"]); thread.start()
            thread.native_id
        """)
        wait_for(lambda: state_of(thread) == "D")
        grow_to_the_floor(rig, culprit.pid)
        incident = rig.incident("stopped", culprit.pid, "ended")
    assert f"Thread {thread}, state D" in rig.artefact(incident, "kernel-stack.txt").read_text()


def test_a_child_that_is_stuck_before_its_exec_is_not_charged_with_its_parents_growth(rig):
    rig.start()
    parent = rig.worker()
    with stall_gate(rig.folder) as fifo:
        parent.run(f"""
            from tests.shim_support.kernel_stall import sleep_uninterruptibly
            threading.Thread(target=sleep_uninterruptibly, args=["{fifo}"]).start()
        """)
        (child,) = wait_for(psutil.Process(parent.pid).children)
        rig.known(parent.pid)
        rig.caught_up()
        parent.run("kept = b'x' * 24 * MIB")
        wait_for(lambda: rig.process(parent.pid)["host_bytes"] > 24 * MIB)
        status = rig.status()
        assert child.is_running()
    (job,) = status["jobs"]
    (entry,) = [process for process in status["processes"] if process["pid"] == parent.pid]
    assert job["host_bytes"] == entry["host_bytes"]


@pytest.mark.parametrize("any_job", [False, True])
def test_a_culprit_with_no_gpu_is_named_and_by_default_spared(rig, any_job):
    rig.simulate(total=TOTAL, available=AVAILABLE)
    server = rig.worker()
    culprit = grower(rig, gpu=False)
    rig.start(config=f"stop.any_job = {str(any_job).lower()}")
    step(rig, culprit.pid)
    wait_for(lambda: culprit.pid in [job["pid"] for job in rig.status()["jobs"]], "the census")
    grow_to_the_floor(rig, culprit.pid)
    if any_job:
        rig.incident("stopped", culprit.pid, "ended")
    else:
        rig.incident("warning", culprit.pid, "it holds no GPU")
    assert culprit.alive != any_job
    assert_running(server)


@pytest.mark.parametrize(
    ("flag", "config", "kind", "reason"),
    [
        ("--dry-run", "", "stopped", "this is a dry run"),
        (None, "stop.enabled = false", "warning", "stopping is switched off"),
        (None, "protect.names = ['pupp*.py']", "warning", "it is protected"),
        (None, f"protect.users = ['{os.getuid()}']", "warning", "it is protected"),
        (None, "protect.cgroups = ['/']", "warning", "it is protected"),
    ],
)
def test_a_culprit_that_may_not_be_stopped_is_reported_and_gets_no_signal(rig, flag, config, kind, reason):
    start(rig, *filter(None, [flag]), config=config)
    culprit = grower(rig, "resumed = []; signal.signal(signal.SIGCONT, lambda *_: resumed.append(1))")
    rig.known(culprit.pid)
    grow_to_the_floor(rig, culprit.pid)
    assert rig.incident(kind, culprit.pid, reason).dry_run == bool(flag)
    assert culprit.run("resumed") == []


def test_warning_and_dumping_can_be_off_and_protection_of_others_spares_nobody(rig):
    others = "names = ['postgres'], users = ['54321'], units = ['db.service'], cgroups = ['/db']"
    start(rig, config=f"warn.enabled = false\ndump.enabled = false\nprotect = {{{others}}}")
    culprit = grower(rig)
    rig.known(culprit.pid)
    grow_to_the_floor(rig, culprit.pid)
    incident = rig.incident("stopped", culprit.pid, "ended")
    assert ("stacks.txt", "dumping is switched off") in [(a.name, a.reason) for a in incident.artefacts]
    assert rig.incidents("warning") == []


def test_a_shortage_that_no_job_explains_stops_nobody_and_reaches_the_hook_with_the_stacks(rig):
    hooked = rig.folder / "hooked"
    start(rig, config=f"hook.command = ['/bin/sh', '-c', 'cat >> {hooked}']")
    server = rig.worker()
    rig.known(server.pid)
    rig.gpu.take(AVAILABLE - 8 * MIB, "driver")
    wait_for(lambda: hooked.exists() and "no one job explains it" in hooked.read_text(), "the hook")
    rig.logged("no one job explains it")
    assert "puppet.py" in rig.artefact(rig.incident("shortage"), f"stacks-{server.pid}.txt").read_text()
    assert_running(server)
    assert rig.incidents("stopped") == []


def test_a_fork_that_execs_and_forks_again_between_two_passes_is_neither_a_fall_nor_growth(rig):
    rig.start()
    worker = rig.worker()
    child = worker.run("""
        held = b"x" * 200 * MIB
        reader, writer = os.pipe()
        if not (child := os.fork()):
            os.read(reader, 1), os.execlp("sh", "sh", "-c", "sleep 600; :")
        child
    """)

    def job():
        return next(job for job in rig.status()["jobs"] if job["pid"] == worker.pid)

    wait_for(lambda: len(job()["members"]) == 2)
    rig.daemon.send_signal(signal.SIGSTOP)
    worker.run("os.write(writer, b'.')")
    wait_for(psutil.Process(child).children)
    rig.daemon.send_signal(signal.SIGCONT)
    wait_for(lambda: len(job()["members"]) == 3)

    def grown():
        return [j.grown_bytes for s in history.read(rig.state) for j in s.jobs if j.pid == worker.pid][-1]

    rig.stop()  # which writes a last record
    assert grown() > 190 * MIB


def fail_first_reclaim():
    faults = [MemoryError()]

    async def reclaim(self, need_bytes, **options):
        if need_bytes > 1 and faults:
            raise faults.pop()
        await real_reclaim(self, need_bytes, **options)

    real_reclaim = replace(Reclaimer, "reclaim", reclaim)


def test_a_fault_while_a_job_is_frozen_thaws_it_and_the_next_stop_works(rig):
    rig.simulate(total=TOTAL, available=AVAILABLE)
    rig.start(prefix=rig.altered(fail_first_reclaim))
    culprit = grower(rig)
    grow_to_the_floor(rig, culprit.pid)
    rig.logged("MemoryError")
    assert_running(culprit)
    # The simulated host hears of a step after the process has taken it, so one step alone can read as nobody's.
    rig.gpu.give(AVAILABLE - rig.status()["host"]["available_bytes"])
    rig.caught_up()
    grow_to_the_floor(rig, culprit.pid)
    rig.incident("stopped", culprit.pid, "ended on SIGTERM")
    rig.stop()
    (rig.folder / "daemon.log").unlink()  # the fault was wanted


def culprit_in_its_grace_period(rig):
    """Start a daemon, and a job that grows until it gets SIGTERM, which it survives."""
    start(rig, config="stop.grace = '3s'")
    culprit = grower(rig, "asked = []; signal.signal(signal.SIGTERM, lambda *_: asked.append(1))")
    grow_to_the_floor(rig, culprit.pid)
    wait_for(lambda: culprit.run("asked"), "SIGTERM")
    return culprit


@pytest.mark.parametrize("paused", [True, False])
def test_a_pause_during_the_grace_period_calls_off_sigkill(rig, paused):
    culprit = culprit_in_its_grace_period(rig)
    ask(rig.runtime, Request("pause" if paused else "resume"))
    rig.incident("stopped", culprit.pid, "not killed, because actions are paused" if paused else "ended on SIGKILL")
    assert culprit.alive == paused


def test_a_job_that_is_protected_during_the_grace_period_is_not_said_to_have_ended(rig):
    culprit = culprit_in_its_grace_period(rig)
    rig.write("config.toml", "protect.users = ['root']")
    rig.daemon.send_signal(signal.SIGHUP)
    rig.incident("stopped", culprit.pid, "not killed, because it is protected")
    assert_running(culprit)


def test_a_job_whose_stop_was_called_off_is_stopped_if_it_grows_on_after_the_pause(rig):
    culprit = culprit_in_its_grace_period(rig)
    ask(rig.runtime, Request("pause"))
    rig.incident("stopped", culprit.pid, "not killed")
    culprit.run("signal.signal(signal.SIGTERM, signal.SIG_DFL) and None")
    rig.gpu.give(AVAILABLE - rig.status()["host"]["available_bytes"])
    ask(rig.runtime, Request("resume"))
    rig.caught_up()
    grow_to_the_floor(rig, culprit.pid)
    rig.incident("stopped", culprit.pid, "ended on SIGTERM")


def test_a_child_forked_during_the_grace_period_goes_too_although_its_parent_left_first(rig):
    start(rig, config="stop.grace = '3s'")
    heir = rig.folder / "heir"
    leave_an_heir = f"""
        def on_term(*_):
            if not os.fork():
                if not os.fork():
                    signal.signal(signal.SIGTERM, signal.SIG_IGN)
                    os.symlink(str(os.getpid()), "{heir}")
                    time.sleep(600)
                os._exit(0)
            while not os.path.islink("{heir}"):
                time.sleep(0.001)
            os._exit(0)
        signal.signal(signal.SIGTERM, on_term) and None
    """
    neighbour = grower(rig)
    culprit = grower(rig, leave_an_heir)
    grow_to_the_floor(rig, culprit.pid)
    incident = rig.incident("stopped", culprit.pid, "ended on")
    assert not state_of(int(os.readlink(heir))) and int(os.readlink(heir)) in incident.details["ended"]
    assert_running(neighbour)


def test_stopping_a_notebook_server_that_grew_leaves_its_kernels(rig):
    start(rig)
    server = grower(rig, "ctypes.CDLL(None).prctl(15, b'jupyter-lab')")
    kernel = server.run("subprocess.Popen(['sleep', '600']).pid")
    assert rig.known(server.pid)["name"] == "jupyter-lab"
    grow_to_the_floor(rig, server.pid)
    assert rig.incident("stopped", server.pid, "ended on").details["ended"] == [server.pid]
    assert state_of(kernel)
