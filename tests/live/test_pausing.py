"""Jobs that wait, paused, while the cause of a shortage is unclear. The GPU and the host are simulated."""

import signal

import pytest

from tests.live.rig import state_of, wait_for
from watchdogd.base.units import GIB, MIB
from watchdogd.protocol.control import Request, ask

# Arrays are memory that NVML sees and the gate does not.
ARRAYS = """
    from tests.cuda import ArrayShape
    def array(mib):
        return cuda.get("cuArrayCreate_v2", ctypes.byref(ArrayShape(65536, 16 * mib, 1, 1)))
    def in_background(step):
        def loop():
            while not done.is_set():
                step()
        threading.Thread(target=loop, daemon=True).start()
    done = threading.Event()
"""
LEAK = "in_background(lambda: (array({}), time.sleep(0.05)))"


def job(rig, name="job"):
    worker = rig.worker()
    worker.run(ARRAYS)
    worker.run(f"ctypes.CDLL(None).prctl(15, b'{name}')")
    rig.known(worker.pid)
    return worker


def two_alike(rig, config=""):
    rig.simulate(available=2 * GIB)
    rig.start(config=f"warn.enabled = false\n{config}")
    jobs = [job(rig, "one"), job(rig, "two")]
    for each in jobs:
        each.run(LEAK.format(12))
    return jobs


def wait_until_paused(rig, jobs):
    pids = {each.pid for each in jobs}
    wait_for(
        lambda: any(set(each.details.get("paused", ())) == pids for each in rig.incidents("shortage")), "the alert"
    )
    wait_for(lambda: set(rig.status()["paused_jobs"]) == pids and {state_of(pid) for pid in pids} == {"t"}, "a pause")


def test_two_jobs_that_grow_alike_stay_paused_with_an_alert_and_run_on_when_memory_returns(rig):
    rig.simulate(available=22 * GIB)
    server = rig.worker()
    server.run("cuda.alloc(20 * GIB)")
    rig.start(config="warn.enabled = false")
    jobs = [job(rig), job(rig)]
    for each in jobs:
        each.run(LEAK.format(12))
    wait_until_paused(rig, jobs)
    shortage = rig.incident("shortage", action="gpu-watchdogd resume")
    assert all(rig.artefact(shortage, f"stacks-{each.pid}.txt").exists() for each in jobs)
    assert f"Job {jobs[0].pid} " in rig.cli("status").stdout

    server.process.kill()
    assert all(each.run("done.set() or 1") for each in jobs)
    assert rig.incident("shortage", action="let go with").details["paused_s"] > 0
    assert rig.status()["paused_jobs"] == rig.incidents("stopped") == []


def test_resume_lets_them_go_and_they_are_paused_again_before_the_host_is_lost(rig):
    jobs = two_alike(rig)
    wait_until_paused(rig, jobs)
    before = rig.status()["host"]["available_bytes"]
    told = rig.cli("resume").stderr
    assert all(f"(PID {each.pid})" in told for each in jobs)
    wait_for(lambda: rig.status()["host"]["available_bytes"] < before and rig.status()["paused_jobs"], "a new pause")
    assert rig.status()["host"]["available_bytes"] > 0


def test_a_shortages_incident_says_so_when_the_same_jobs_are_paused_again(rig):
    jobs = two_alike(rig)
    wait_until_paused(rig, jobs)
    first = rig.incidents("shortage")[0]
    rig.cli("resume")
    rig.logged("let go with", f"incident {first.id}.")
    rig.logged("Paused until", f"incident {first.id}.")
    assert "paused_s" not in rig.incident("shortage", action="Paused until").details
    assert rig.incidents("shortage")[0].id == first.id


@pytest.mark.parametrize("how", ["the daemon is paused", "the daemon dies"])
def test_no_job_stays_paused_without_a_daemon_that_acts(rig, how):
    jobs = two_alike(rig)
    wait_until_paused(rig, jobs)
    if how == "the daemon dies":
        rig.daemon.kill()
    else:
        ask(rig.runtime, Request("pause"))
    assert all(each.run("done.set() or 1") for each in jobs)


def test_when_the_longest_pause_is_over_one_goes_and_show_says_why(rig):
    jobs = two_alike(rig, "stop.pause = '2s'")
    stopped = wait_for(lambda: [each for each in rig.incidents("stopped") if "ended" in each.action], "a stop")[-1]
    ranked = stopped.details["candidates"]
    assert stopped.details["grounds"] == "time_is_up" and "likeliest cause" in stopped.summary
    assert {each["job"] for each in ranked} == {each.pid for each in jobs} and ranked[0]["job"] == stopped.pid
    assert ranked[0]["past_peak_bytes"] >= ranked[1]["past_peak_bytes"] > 256 * MIB
    table = rig.cli("show", stopped.id).stdout.partition("CANDIDATES")[2].splitlines()
    assert [f"(PID {each['job']})" in row for each, row in zip(ranked, table[1:3], strict=True)] == [True, True]


def test_a_stop_that_gets_no_stack_names_the_line_of_the_warning_before_it(rig):
    rig.simulate(available=6 * GIB)
    rig.start()
    leaker = job(rig)
    leaker.run(LEAK.format(4))
    warning = rig.incident("warning", leaker.pid, once=lambda incident: incident.line)
    rig.write("config.toml", "dump.enabled = false")
    rig.daemon.send_signal(signal.SIGHUP)
    rig.logged("The config was reloaded")
    leaker.run(LEAK.format(100))
    stopped = rig.incident("stopped", leaker.pid, "ended")
    assert not rig.artefact(stopped, "stacks.txt").exists()
    assert (stopped.line.file, stopped.line.line) == (warning.line.file, warning.line.line)


def test_a_small_jobs_load_goes_for_a_large_job_that_creeps_and_is_not_called_a_leak(rig):
    rig.simulate(available=54 * GIB)
    rig.start(config="warn.enabled = false\nstop.pause = '2s'")
    small = job(rig, "small")
    server = job(rig, "server")
    server.run("cuda.alloc(44 * GIB)")
    server.run("for _ in range(40): array(12), time.sleep(0.05)")
    small.run("cuda.alloc(8 * GIB)")
    server.run(LEAK.format(12))
    stopped = rig.incident("stopped", action="ended")
    assert (stopped.pid, stopped.details["grounds"]) == (small.pid, "time_is_up")
    assert "has loaded 8.0 GiB" in stopped.summary and "growth_bytes_per_s" not in stopped.details
    assert server.run("done.set() or 1")


@pytest.mark.parametrize(
    "rule", ["[[priority]]\nname = 'two'\nlevel = 'low'", "[[guarantee]]\nname = 'one'\nsize = '20GiB'"]
)
def test_the_operators_ranks_settle_it_with_no_wait(rig, rule):
    _, two = two_alike(rig, rule)
    assert rig.incident("stopped", two.pid, "ended").details["grounds"] != "time_is_up"
    assert rig.incidents("stopped")[-1].pid == two.pid


def test_a_priority_that_is_set_during_the_pause_settles_it(rig):
    jobs = two_alike(rig)
    wait_until_paused(rig, jobs)
    rig.write("config.toml", "[[priority]]\nname = 'one'\nlevel = 'high'")
    rig.daemon.send_signal(signal.SIGHUP)
    wait_for(lambda: rig.incidents("stopped"), "a stop")
    assert rig.incidents("stopped")[-1].pid == jobs[1].pid


def test_a_leak_goes_and_not_the_job_that_takes_and_frees_a_batch(rig):
    rig.simulate(available=2 * GIB)
    rig.start(config="warn.enabled = false")
    healthy = job(rig)
    leaker = job(rig)
    healthy.run("""
        def batch():
            held = array(400); time.sleep(0.7)
            cuda.call("cuArrayDestroy", held); time.sleep(0.7)
        in_background(batch)
    """)
    leaker.run(LEAK.format(10))
    assert rig.incident("stopped", action="ended").pid == leaker.pid
    assert healthy.run("1")


@pytest.mark.parametrize("works", [False, True], ids=["idle", "at work"])
def test_a_guess_at_managed_memory_ends_only_a_job_at_work_and_is_worded_as_a_guess(rig, works):
    rig.simulate(available=900 * MIB)
    rig.start()
    owner = job(rig)
    owner.run("cuda.managed(4 * GIB)")
    wait_for(
        lambda: owner.pid in [each["pid"] for each in rig.status()["jobs"] if each["age_s"] > 2], "its call to age"
    )
    if works:
        owner.run("in_background(lambda: (sum(range(100_000)), time.sleep(0.01)))")

    def take_more():
        rig.gpu.take(6 * MIB, "driver")
        return rig.incidents("stopped") or rig.status()["host"]["available_bytes"] < 12 * MIB

    wait_for(take_more, "the host to run out")
    if works:
        summary = rig.incident("stopped", owner.pid, "ended").summary
        assert "That is a guess" in summary and "is the cause" not in summary
    else:
        rig.incident("shortage")
        assert owner.run("1") and not rig.incidents("stopped")
