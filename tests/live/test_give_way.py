"""Other jobs make room for a call: by their cache, by a command, or by being ended. The GPU is simulated."""

import time

import pytest

from tests.live.altered import replace
from tests.live.programs import program, rule, under_exec
from tests.live.rig import DEADLINE_S, wait_for
from tests.live.test_guard import read_stacks_when_told
from watchdogd.base import tasks
from watchdogd.base.units import GIB
from watchdogd.daemon.ending import terminator
from watchdogd.daemon.giveway import asking, giveway
from watchdogd.daemon.incidents.incidents import Incidents

OUT_OF_MEMORY = 2
RANKS = rule("priority", "serve.py", level="high") + rule("priority", "low*.py", level="low")
# Jobs are sampled every second, and nobody is reminded of them.
QUICK_IDLE = 'idle.after = "2s"\nidle.min_size = "100%"\n'
# Real torch over a simulated allocator, whose cache is a block of the simulated GPU's.
WITH_CACHE = """
    import torch, worker_shim
    from tests.shim_support import simulated_cuda

    allocator = simulated_cuda.install(total_bytes=100 * GIB)
    worker_shim.arm()
    tensors = allocator.allocate(2 * GIB), cuda.alloc(2 * GIB)
    segment, block = allocator.allocate(50 * GIB), cuda.alloc(50 * GIB)
    allocator.free(segment)

    def empty_cache():
        cuda.init()
        cuda.free(block)
        segment["total_size"] = 0

    torch._C._cuda_emptyCache = empty_cache
"""


def holding(rig, name, size_gib):
    job = program(rig, name)
    job.run(f"block = cuda.alloc({size_gib} * GIB)")
    rig.known(job.pid)
    return job


def asks(job, size_gib):
    return job.run(f"code_of(cuda.alloc, {size_gib} * GIB)")


def assert_only_ended(ended, spared):
    """A victim's memory comes back, and the call runs, a moment before its exit can be collected."""
    for job in ended:
        job.process.wait(DEADLINE_S)
    assert all(job.run("1") for job in spared)


def hurry_asking():
    replace(giveway, "IDLE_FOR_S", 1)
    replace(asking, "ASK_AGAIN_AFTER_S", 1)


def start_noticing_idleness(rig, config=""):
    rig.start(config=QUICK_IDLE + config, prefix=rig.altered(hurry_asking))


def until_idle(rig, job):
    wait_for(lambda: (rig.process(job.pid)["idle_s"] or 0) >= 2, "the job to be idle")


def test_a_higher_call_ends_the_lowest_job_that_will_do_and_no_other(rig):
    rig.start(config=RANKS)
    normal = holding(rig, "train.py", 40)
    small, middling, large = (holding(rig, f"low{size}.py", size) for size in (2, 16, 40))
    server = program(rig, "serve.py")
    assert asks(server, 10) == 0
    incident = rig.incident("stopped", middling.pid, "ended")
    assert incident.summary.startswith(f"serve.py (PID {server.pid}) needs 10.0 GiB and has high priority.")
    assert_only_ended([middling], spared=[normal, small, large])

    assert asks(server, 48) == 0
    assert_only_ended([small, large], spared=[normal])
    assert not rig.incidents("refused")


def test_nobody_is_ended_for_an_equal_for_a_call_that_cannot_fit_anyway_or_when_protected(rig):
    rig.start(config='protect.names = ["low_kept.py"]\n' + RANKS + rule("limit", "serve.py", size="70GiB"))
    kept = holding(rig, "low_kept.py", 40)
    low = holding(rig, "low.py", 50)
    equal = program(rig, "low2.py")
    assert asks(equal, 20) == OUT_OF_MEMORY
    assert f"held: 50.0 GiB by root's low.py (PID {low.pid}); 40.0 GiB by" in rig.incident("refused", equal.pid).story()
    server = program(rig, "serve.py")
    assert asks(server, 65) == OUT_OF_MEMORY
    kept.run("cuda.free(block)")
    assert asks(server, 71) == OUT_OF_MEMORY
    assert kept.alive and low.alive and not rig.incidents("stopped")


def test_a_call_within_a_guarantee_outranks_any_priority_and_one_beyond_it_does_not(rig):
    guarantees = rule("guarantee", "owner.py", size="30GiB") + rule("guarantee", "low_owner.py", size="20GiB")
    rig.start(config=RANKS + guarantees)
    high = holding(rig, "serve.py", 45)
    other_owner = holding(rig, "low_owner.py", 20)
    assert asks(high, 10) == OUT_OF_MEMORY
    rig.gpu.take(20 * GIB)  # ordinary memory, which no gate could keep
    owner = program(rig, "owner.py")
    assert owner.run("cuda.memory_info()")[0] == 30 * GIB
    assert asks(owner, 31) == OUT_OF_MEMORY and high.alive
    assert asks(owner, 30) == 0
    assert "within the guarantee of program owner.py" in rig.incident("stopped", high.pid, "ended").summary
    assert other_owner.alive


def tell_owners_slowly():
    replace(Incidents, "tell_owner", lambda *_: tasks.Latch())
    replace(terminator, "WAIT_S", 3)


@pytest.mark.parametrize("is_notice_slow", [False, True], ids=["prompt notice", "slow notice"])
def test_a_job_that_ignores_sigterm_is_killed_while_the_call_waits(rig, is_notice_slow):
    config = 'stop.grace = "5m"\ngate.evict_deadline = "6s"\n'  # the call waits for longer than the lease
    rig.start(config=config + RANKS, prefix=rig.altered(tell_owners_slowly) if is_notice_slow else ())
    low = holding(rig, "low.py", 90)
    low.run("signal.signal(signal.SIGTERM, signal.SIG_IGN)")
    assert asks(program(rig, "serve.py"), 50) == 0
    rig.incident("stopped", low.pid, "SIGKILL")


def test_nobody_is_ended_for_a_caller_that_has_died_meanwhile(rig):
    rig.start(
        config='gate.stack_deadline = "30s"\n' + RANKS, prefix=rig.altered(read_stacks_when_told, str(rig.folder))
    )
    low = holding(rig, "low.py", 90)
    server = program(rig, "serve.py")
    server.start("cuda.alloc(50 * GIB)")
    wait_for((rig.folder / "gathering").exists, "the victim's stacks to be read")
    server.process.kill()
    server.process.wait()
    (rig.folder / "go").touch()
    rig.incident("warning", low.pid, "the call no longer waits")
    assert low.alive


def test_jobs_whose_commands_free_nothing_are_each_asked_once_and_then_one_is_ended(rig):
    config = RANKS + rule("release", "low*.py", command=["/bin/true"], deadline="1s")
    rig.start(config=config, prefix=rig.with_figures(asking, ASK_AGAIN_AFTER_S=0))
    first, second = holding(rig, "low1.py", 40), holding(rig, "low2.py", 50)
    assert asks(program(rig, "serve.py"), 30) == 0
    assert_only_ended([first], spared=[second])
    rig.stop()
    assert rig.log.count("to let go") == 2


def test_in_observe_mode_the_job_that_would_have_given_way_is_reported_and_runs_on(rig):
    rig.start("--dry-run", config=RANKS)
    low = holding(rig, "low.py", 98)
    server = program(rig, "serve.py")
    server.run("cuda.alloc(GIB + GIB // 4)")
    assert rig.incident("stopped", low.pid, "would have been stopped").dry_run
    rig.stop()
    assert low.alive and not rig.incidents("refused")


def test_a_jobs_cache_is_emptied_for_an_equal_only_once_it_is_idle_and_not_capturing(rig):
    start_noticing_idleness(rig)
    notebook = program(rig, "notebook.py")
    notebook.run("import torch; torch.cuda.CUDAGraph.capture_begin = torch.cuda.CUDAGraph.capture_end = id")
    notebook.run(WITH_CACHE)
    wait_for(lambda: (rig.process(notebook.pid)["torch"] or {}).get("cache_bytes") == 50 * GIB)
    neighbour = program(rig, "train.py")

    notebook.run("cuda.free(cuda.alloc(1))")
    assert asks(neighbour, 60) == OUT_OF_MEMORY
    incident = rig.incident("refused", neighbour.pid)
    assert "52.0 GiB by root's notebook.py" in incident.story() and "50.0 GiB of it torch's cache" in incident.story()
    assert "52.0 GiB (50.0 GiB cache)" in rig.cli("show", incident.id).stdout
    assert "had 50.0 GiB in torch's cache" in rig.cli("summary").stdout

    notebook.run("torch.cuda.CUDAGraph.capture_begin(segment)")
    until_idle(rig, notebook)
    assert asks(neighbour, 61) == OUT_OF_MEMORY
    rig.logged("to empty torch's cache", "it freed 0 B")

    notebook.run("torch.cuda.CUDAGraph.capture_end(segment)")
    wait_for(lambda: asks(neighbour, 61) == 0 or time.sleep(0.5), "the job to be asked again")
    assert rig.process(notebook.pid)["gpu_bytes"] == 2 * GIB


def start_with_release(rig, script, config="", **fields):
    """Start a server that runs as nobody and frees its block on SIGUSR2, under a rule with this shell script."""
    start_noticing_idleness(rig, config + rule("release", "low.py", command=["/bin/sh", "-c", script], **fields))
    server = holding(rig, "low.py", 80)
    server.run("signal.signal(signal.SIGUSR2, lambda *_: (time.sleep(0.3), cuda.free(block))); os.setuid(65534)")
    return server


def test_a_command_asks_an_idle_equal_to_let_go_as_that_jobs_user(rig):
    said = rig.write("said", "")
    said.chmod(0o666)
    server = start_with_release(rig, f'echo $(id -u) $USER > {said}; kill -USR2 "$GPU_PID"')
    neighbour = program(rig, "train.py")
    server.run("cuda.free(cuda.alloc(1))")
    assert asks(neighbour, 50) == OUT_OF_MEMORY
    until_idle(rig, server)
    assert asks(neighbour, 200) == OUT_OF_MEMORY and said.read_text() == "\n"
    assert asks(neighbour, 50) == 0
    assert said.read_text() == "65534 nobody\n" and server.alive


@pytest.mark.parametrize(
    ("script", "logged"),
    [
        ('kill -USR2 "$GPU_PID"', "freed 80.0 GiB"),
        ("echo no >&2; exit 3", "no (exit status 3)"),
        ("sleep 99", "did not finish"),
    ],
    ids=["works", "fails", "hangs"],
)
def test_a_lower_job_is_asked_even_if_busy_and_is_ended_only_if_that_does_not_work(rig, script, logged):
    server = start_with_release(rig, script, RANKS, deadline="2s" if "sleep" in script else "20s")
    server.run("cuda.free(cuda.alloc(1))")
    assert asks(program(rig, "serve.py"), 50) == 0
    rig.logged(logged)
    if "kill" in script:
        assert server.run("1")
    else:
        server.process.wait(DEADLINE_S)


def test_a_search_whose_smaller_try_waits_for_room_to_be_made_has_backed_off(rig):
    slowly = 'sleep 3; kill -USR2 "$GPU_PID"'  # longer than a program is given for its next try
    start_with_release(rig, slowly, RANKS)
    search = program(rig, "serve.py")
    assert [asks(search, size_gib) for size_gib in (200, 150, 50)] == [OUT_OF_MEMORY, OUT_OF_MEMORY, 0]
    search.start("os._exit(0)")
    rig.incident("refused", search.pid, "backed off")
    assert rig.status()["incident_counts"] == {}


def test_a_job_that_waits_for_room_has_others_asked_but_nobody_ended(rig):
    server = start_with_release(rig, 'kill -USR2 "$GPU_PID"', RANKS)
    other = holding(rig, "low2.py", 15)
    need = [f"--proc-root={rig.gpu.proc_root}", "--need-timeout=0", "--need=95G"]
    assert rig.cli("exec", *need, "--", "true").returncode == 125
    assert rig.process(server.pid)["gpu_bytes"] == 80 * GIB
    assert asks(program(rig, "train.py", under_exec(rig, "--need=50G")), 50) == 0
    assert server.alive and other.alive
