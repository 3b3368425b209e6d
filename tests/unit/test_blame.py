"""Who is paused and who is ended, at a DGX Spark's size and on a clock of their own."""

import collections
import itertools
import random

import pytest

from benchmarks.days.host import RULES, Day
from benchmarks.days.scenes import draw
from tests.unit.policy_host import Host
from watchdogd.base.units import GIB, MIB
from watchdogd.daemon.gate.rules import Outcome


def leak_until_refused(host, process, size, every):
    host.run(7200, lambda: host.allocate(process, size) == Outcome.REFUSE, every=every)


def grows(host, process, bytes_per_s):
    return lambda: host.fault(process, bytes_per_s // 100)


def together(*steps):
    return lambda: [step() for step in steps]


def swings(host, process, size, period_s=2):
    """Take a batch over a fifth of each period, and free it halfway. A paused job's own clock stands still."""
    ticks = period_s * 100
    changes = [size // (ticks // 5)] * (ticks // 5) + [0] * (ticks - ticks // 5)
    changes[ticks // 2] = -sum(changes)
    cycle = itertools.cycle(changes)
    return lambda: process.job in host.paused or host.fault(process, next(cycle)) or None


def ever_paused(host):
    return {job for ruling in host.log for job in ruling.paused}


@pytest.mark.parametrize("batch", [400 * MIB, 4 * GIB])
def test_a_leak_goes_and_not_the_job_that_takes_and_frees_a_batch(batch):
    host = Host(batch + 1600 * MIB)
    host.job("server", device=100 * GIB)
    healthy = host.job("healthy")
    leaker = host.job("leaker")
    swing = swings(host, healthy, batch)
    host.run(4, together(swing))
    stop = host.run(120, together(swing, grows(host, leaker, 40 * MIB)))
    assert (stop.verdict.victim, stop.verdict.grounds) == (leaker.job, "clear")
    assert host.available > host.thresholds.floor_bytes / 2


def test_a_job_whose_known_peak_dips_under_the_floor_is_never_paused():
    host = Host(3 * GIB)
    healthy = host.job("healthy")
    step = together(swings(host, healthy, 800 * MIB))
    host.run(10, step)
    assert host.allocate(host.job("server"), 1840 * MIB) == Outcome.ADMIT
    assert host.victim(120, step) is None
    assert host.log and not ever_paused(host)


def test_a_job_that_needs_only_what_it_had_before_is_spared_for_the_one_that_took_its_room():
    host = Host(12 * GIB)
    trainer = host.job("trainer")
    newcomer = host.job("newcomer")
    host.run(600, every=1)
    host.run(8, grows(host, trainer, GIB))
    host.fault(trainer, -trainer.usage.anonymous)
    host.run(60, every=1)
    host.fault(newcomer, 6 * GIB)
    host.run(60, every=1)
    assert host.victim(8, grows(host, trainer, GIB)) is None and host.paused == [trainer.job]
    assert host.victim(host.longest_pause_s, every=1) is newcomer.job


def test_the_job_that_took_the_room_is_not_let_off_for_being_paused_as_it_takes_more():
    host = Host(3 * GIB)
    healthy = host.job("healthy")
    leaker = host.job("leaker")
    swing = together(swings(host, healthy, 1400 * MIB, period_s=10))
    host.run(60, swing)
    host.fault(leaker, 1800 * MIB)
    host.run(5)
    assert host.victim(5, swing) is None and host.paused == [healthy.job]
    for _ in range(10):
        host.fault(leaker, 40 * MIB)
        assert host.victim(0.3) is None
    assert leaker.job in host.paused
    assert host.victim(2 * host.longest_pause_s, every=1) is leaker.job


def test_a_job_that_is_paused_just_at_its_earlier_peak_is_spared_for_the_one_that_took_its_room():
    host = Host(4 * GIB)
    trainer = host.job("trainer")
    newcomer = host.job("newcomer")
    host.run(600, every=1)
    host.fault(trainer, 2 * GIB)
    host.run(1)
    host.fault(trainer, -2 * GIB)
    host.run(60, every=1)
    host.fault(newcomer, 1900 * MIB)
    host.run(60, every=1)
    host.fault(trainer, 2 * GIB)
    assert host.victim(2 * host.longest_pause_s, every=1) is newcomer.job


@pytest.mark.parametrize(("load", "victim"), [(4 * GIB, "leaker"), (10 * GIB, "notebook")])
def test_growth_that_rests_all_through_the_pause_goes_only_if_it_is_twice_that_which_goes_on(load, victim):
    host = Host(3 * load + 10 * GIB)
    notebook = host.job("notebook")
    leaker = host.job("leaker")
    host.run(3 * 3600, lambda: host.fault(notebook, load), every=3600)
    assert host.victim(20, grows(host, leaker, GIB)) is None
    assert host.victim(2 * host.longest_pause_s, every=1).name == victim


def test_what_a_job_staged_while_it_loaded_does_not_hide_its_leak():
    host = Host(60 * GIB)
    leaker = host.job("leaker")
    host.run(20, grows(host, leaker, 2 * GIB))
    host.fault(leaker, -leaker.usage.anonymous)
    warming = host.job("server")
    assert host.allocate(warming, 50 * GIB) == Outcome.ADMIT
    step = lambda: (host.fault(leaker, 2 * MIB), host.fault(warming, MIB // 4))  # noqa: E731
    assert host.victim(600, step, every=0.1) is leaker.job


@pytest.mark.parametrize("then", ["keeps it", "lets go", "gets the rest"])
@pytest.mark.parametrize(("size", "every"), [(256 * MIB, 0.1), (2 * GIB, 60), (13 * GIB, 600)])
def test_a_refused_job_answers_for_a_later_shortage_while_it_keeps_the_memory_and_wants_more(size, every, then):
    host = Host(54 * GIB)
    trainer = host.job("trainer", device=60 * GIB)
    notebook = host.job("notebook")
    leak_until_refused(host, notebook, size, every)
    if then == "lets go":
        host.allocate(notebook, -50 * GIB)
    if then == "gets the rest":
        host.allocate(trainer, -20 * GIB)
        assert host.allocate(notebook, size) == Outcome.ADMIT
    host.run(7200, every=1)
    stop = host.run(120, grows(host, trainer, GIB))
    assert stop.verdict.victim is (notebook.job if then == "keeps it" else trainer.job)
    assert trainer.job in stop.paused


@pytest.mark.parametrize("after_s", [0, 60])
@pytest.mark.parametrize("load_s", [3, 60, 600])
def test_a_load_that_has_just_ended_is_waited_out_and_never_blamed(load_s, after_s):
    host = Host(103 * GIB)
    server = host.job("server")
    small = host.job("small")
    host.run(load_s, lambda: host.allocate(server, GIB // 4), every=load_s / 400)
    host.run(after_s, every=0.5)
    assert host.victim(3, grows(host, small, GIB)) in (None, small.job)
    assert host.victim(400, lambda: host.fault(server, MIB // 4), every=1) is small.job


@pytest.mark.parametrize("then", ["wants no more", "creeps", "is refused"])
def test_a_server_that_took_the_room_in_stages_is_not_blamed_for_a_small_slow_leak(then):
    host = Host(102 * GIB)
    server = host.job("server")
    leaker = host.job("leaker")
    for stage in (30 * GIB, 70 * GIB):
        host.run(60, every=1)
        assert host.allocate(server, stage) == Outcome.ADMIT
    leak = together(lambda: host.fault(leaker, MIB), lambda: then == "creeps" and host.fault(server, MIB // 4))
    assert host.victim(1100, leak, every=1) is None
    if then == "is refused":
        assert host.allocate(server, 64 * MIB) == Outcome.REFUSE
    assert host.victim(3600, leak, every=1) is leaker.job


@pytest.mark.parametrize("other_is", ["small", "a newcomer", "large", "flat", "protected", "a rank of a large run"])
def test_a_large_job_that_creeps_to_the_floor_is_spared_only_for_a_small_one_that_took_its_room_meanwhile(other_is):
    host = Host(8 * GIB)
    server = host.job("server", device=80 * GIB)
    creep = together(lambda: host.fault(server, 2 * MIB))
    if other_is == "a newcomer":
        host.run(20, creep, every=1)
    other = host.job("other", device=30 * GIB if other_is == "large" else GIB, may_end=other_is != "protected")
    if other_is == "a rank of a large run":
        other.connected_ranks = {host.job("rank", device=30 * GIB)}
    host.run(1 if other_is == "a newcomer" else 300, every=1)
    host.run(100, creep, every=1)
    if other_is != "flat":
        assert host.allocate(other, 6 * GIB) == Outcome.ADMIT
    verdict = host.run(7200, creep, every=1).verdict
    if other_is == "small":
        assert (verdict.victim, verdict.grounds, verdict.is_for_a_load) == (other.job, "time_is_up", True)
    else:
        assert (verdict.victim, verdict.grounds, verdict.is_for_a_load) == (server.job, "clear", False)


def test_a_small_jobs_load_does_not_become_steady_growth_by_a_trickle_after_it():
    host = Host(6 * GIB)
    leaker = host.job("leaker", device=80 * GIB)
    small = host.job("small", device=GIB)
    leak = together(lambda: host.fault(leaker, 2 * MIB))
    host.run(300, every=1)
    host.run(100, leak, every=1)
    host.allocate(small, 3 * GIB)
    host.run(7200, lambda: leak() and host.available < 620 * MIB, every=1)
    assert host.victim(400, together(leak, lambda: host.fault(small, 4 * MIB)), every=1) is leaker.job


def test_a_leak_that_is_between_two_steps_is_caught_at_its_next_and_the_paused_job_is_spared():
    host = Host(43 * GIB)
    leaker = host.job("leaker")
    trainer = host.job("trainer")
    host.run(600, lambda: host.fault(leaker, 4 * GIB), every=60)
    assert host.victim(10, grows(host, trainer, GIB)) is None
    assert host.paused == [trainer.job]
    stop = host.run(1, grows(host, leaker, GIB))
    assert (stop.verdict.victim, stop.verdict.grounds) == (leaker.job, "clear")


def test_a_runaway_is_blamed_before_a_job_that_has_crept_up_a_little_for_hours():
    host = Host(24 * GIB)
    trainer = host.job("trainer")
    runaway = host.job("runaway")
    host.run(6 * 3600, lambda: host.fault(trainer, 15 * MIB), every=60)
    assert host.victim(60, grows(host, runaway, 500 * MIB)) is runaway.job


def two_alike(**ranks):
    host = Host(5 * GIB)
    one = host.job("one", rank=ranks.get("one", "normal"))
    two = host.job("two", rank=ranks.get("two", "normal"))
    return host, one.job, two.job, together(grows(host, one, 400 * MIB), grows(host, two, 300 * MIB))


@pytest.mark.parametrize("then", ["time is up", "memory returns", "resume"])
def test_two_that_grow_alike_stay_paused_but_not_for_good(then):
    host, one, two, step = two_alike()
    assert host.victim(10, step) is None
    assert set(host.paused) == {one, two} and host.available > host.thresholds.floor_bytes * 0.9
    if then == "time is up":
        stop = host.run(host.longest_pause_s, step, every=1)
        assert (stop.verdict.victim, stop.verdict.grounds) == (one, "time_is_up")
        return
    if then == "resume":
        host.let_go()
    else:
        host.available += GIB
    assert host.victim(2 * host.longest_pause_s, every=1) is None and not host.paused


def test_the_evidence_against_paused_jobs_outlasts_a_resume():
    host, one, _, step = two_alike()
    healthy = host.job("healthy")
    host.run(20, step)
    host.let_go()
    host.run(1, grows(host, healthy, 300 * MIB))
    assert host.victim(2 * host.longest_pause_s, every=1) is one


def test_jobs_that_are_resumed_again_and_again_are_paused_each_time_until_one_must_go():
    host, one, two, step = two_alike()
    while not (stop := host.run(10, step)):
        assert set(host.paused) == {one, two}
        host.let_go()
    assert (stop.verdict.victim, stop.verdict.grounds) == (one, "no_time") and host.available > 0


@pytest.mark.parametrize(
    ("ranks", "victim"), [({"two": "low"}, "two"), ({"one": "high"}, "two"), ({"two": "guaranteed"}, "one")]
)
def test_rank_settles_at_once_what_growth_leaves_unclear(ranks, victim):
    host, _, _, step = two_alike(**ranks)
    assert host.victim(10, step).name == victim


@pytest.mark.parametrize(
    ("neighbour", "victim"),
    [
        ({"rank": "low", "device": 20 * GIB}, "batch"),
        ({"rank": "low", "device": 100 * MIB}, "grower"),
        ({"rank": "low", "device": 20 * GIB, "may_end": False}, "grower"),
        ({"rank": "normal", "device": 20 * GIB}, "grower"),
    ],
)
def test_a_lower_job_goes_in_place_of_the_cause_only_if_that_is_allowed_and_enough(neighbour, victim):
    host = Host(5 * GIB)
    host.job("batch", **neighbour)
    assert host.victim(10, grows(host, host.job("grower"), GIB)).name == victim


def test_no_lower_job_goes_for_a_cause_that_has_no_gpu_nor_for_a_stall_that_it_could_not_cure():
    host = Host(5 * GIB)
    host.job("low", rank="low", device=2 * GIB)
    assert host.victim(4.9, grows(host, host.job("build", gpu=False, may_end=False), GIB)) is None

    host = Host(60 * GIB)
    host.job("tiny", rank="low", device=MIB)
    host.stall_share = 0.3
    assert host.victim(60, grows(host, host.job("grower"), 20 * MIB)).name == "grower"


def test_the_jobs_that_a_protected_leak_has_crowded_wait_for_the_operator_and_then_one_goes():
    host = Host(54 * GIB)
    leak_until_refused(host, host.job("protected", may_end=False), 256 * MIB, 0.1)
    trainer = host.job("trainer")
    assert host.victim(10, grows(host, trainer, 200 * MIB)) is None and host.paused == [trainer.job]
    assert host.victim(host.longest_pause_s, every=1) is trainer.job


def test_a_refused_job_is_not_ended_for_a_dip_that_no_job_takes():
    host = Host(20 * GIB)
    leak_until_refused(host, host.job("loader"), 256 * MIB, 0.1)
    host.run(1)
    host.take_unseen(None, host.available - 50 * MIB)
    assert host.victim(400, every=0.1) is None and host.log and not host.paused


@pytest.mark.parametrize("swap", [0, 8 * GIB])
def test_pages_that_go_to_swap_while_nothing_is_available_are_no_fall(swap):
    host = Host(0, swap=swap + 400 * MIB)
    host.job("loader", anonymous=50 * GIB)

    def swap_out():
        host.swap -= 4 * MIB
        host.swappable -= 4 * MIB

    host.run(0.9, swap_out)
    assert bool(host.log) == (not swap)


def test_a_fall_that_nvml_shows_late_for_two_jobs_pauses_both_and_needs_no_trials():
    host = Host(2 * GIB)
    jobs = [host.job("one"), host.job("two")]
    bystander = host.job("bystander")
    host.run(1)
    host.run(1.6, lambda: host.take_unseen(jobs[0], 10 * MIB))
    assert bystander.job in host.paused
    for process in jobs:
        process.gpu.other_bytes = (2 * GIB - host.available) // 2
    host.run(0.1)
    assert set(host.paused) == {process.job for process in jobs}


class LateFigures:
    """Memory that only NVML shows, which is asked twice a second. Call `tick` every 10 ms."""

    def __init__(self, host, first_tick):
        self._host = host
        self._ticks = itertools.count(first_tick)
        self.held = collections.Counter()

    @property
    def not_yet_shown_bytes(self):
        return sum(max(0, size - process.gpu.other_bytes) for process, size in self.held.items())

    def take(self, process, size):
        self.held[process] += size
        self._host.available -= size

    def tick(self):
        if next(self._ticks) % 50 == 0:
            for process, size in self.held.items():
                process.gpu.other_bytes = size


@pytest.mark.parametrize("holds_s", [0.3, 0.7])
def test_a_batch_whose_free_nvml_shows_late_is_not_taken_for_unseen_growth_beside_a_leak(holds_s):
    def play(rng):
        host = Host(2 * GIB + rng.randrange(300) * MIB)
        healthy = host.job("healthy")
        leaker = host.job("leaker")
        late = LateFigures(host, rng.randrange(50))
        leaks_from = host.now + rng.uniform(3, 5)
        due_at = host.now

        def step():
            nonlocal due_at
            if healthy.job not in host.paused and host.now >= due_at:
                late.take(healthy, -late.held[healthy] or 400 * MIB)
                due_at = host.now + holds_s
            if leaker.job not in host.paused and host.now >= leaks_from:
                late.take(leaker, 2 * MIB)
            late.tick()

        stop = host.run(20, step)
        assert stop and (stop.verdict.victim, stop.verdict.grounds) == (leaker.job, "clear")
        unseen = next(suspect for suspect in stop.choice.ranking if not suspect.job)
        assert unseen.recent.bytes <= late.not_yet_shown_bytes
        assert stop.verdict.cause.taken_bytes <= 200 * MIB  # a second of its leak, and nothing of the batch

    for seed in range(20):
        play(random.Random(seed))


def test_unseen_growth_that_follows_an_unseen_free_at_once_is_still_paused_at_the_floor():
    host = Host(100 * MIB)
    hidden = host.job("hidden")
    host.run(2)
    host.take_unseen(None, -GIB)
    host.run(0.2)
    assert host.victim(10, lambda: bool(host.paused) or host.take_unseen(hidden, 20 * MIB)) is None
    assert host.paused == [hidden.job] and host.available > host.thresholds.floor_bytes * 0.9


@pytest.mark.parametrize("is_hidden", [False, True])
def test_a_deep_dip_that_has_passed_hides_no_later_leak(is_hidden):
    host = Host(900 * MIB)
    leaker = host.job("leaker")
    host.run(2)
    host.run(5, lambda: host.available < 30 * MIB or host.take_unseen(None, 2 * MIB))
    host.run(5)
    host.available = 900 * MIB
    host.run(600, every=1)
    take = host.take_unseen if is_hidden else host.fault
    assert host.victim(400, lambda: take(leaker, 20 * MIB), every=0.1) is leaker.job
    assert host.available > host.thresholds.floor_bytes / 2


@pytest.mark.parametrize("build_ends", [False, True])
def test_a_crowded_job_is_let_go_once_memory_is_well_above_the_floor_again(build_ends):
    host = Host(1000 * MIB)
    trainer = host.job("trainer")
    build = host.job("build", gpu=False, may_end=False)
    host.run(60, every=1)
    host.run(2, together(grows(host, build, 340 * MIB), grows(host, trainer, 50 * MIB)))
    assert host.paused == [trainer.job]
    if build_ends:
        host.jobs.remove(build.job)
        host.available += build.usage.anonymous
    assert host.victim(2 * host.longest_pause_s, every=1) is (None if build_ends else trainer.job)


def test_large_steps_into_tmpfs_end_no_job():
    host = Host(1400 * MIB)
    host.job("trainer", device=50 * GIB)
    host.run(60, every=1)
    for _ in range(3):
        host.take_unseen(None, 400 * MIB)
        host.swappable += 400 * MIB
        assert host.victim(3, every=0.05) is None
    assert host.victim(2 * host.longest_pause_s, every=1) is None and host.log and not host.paused


@pytest.mark.parametrize("is_shown_late", [False, True])
def test_a_known_peak_that_fits_ends_nobody_however_fast_or_late_it_shows(is_shown_late):
    host = Host(3 * GIB)
    trainer = host.job("trainer")
    host.run(600, every=1)

    def batch():
        if is_shown_late:
            host.run(1, lambda: host.take_unseen(trainer, 8 * MIB))
            trainer.gpu.other_bytes = before - host.available
        else:
            host.run(0.2, grows(host, trainer, 4000 * MIB))
        assert host.victim(2) is None and not host.paused
        host.available = before
        trainer.gpu.other_bytes = 0
        trainer.usage = trainer.usage._replace(anonymous=0)
        host.run(1)

    before = host.available
    batch()
    assert host.allocate(host.job("server"), 1840 * MIB) == Outcome.ADMIT
    host.run(60, every=1)
    before = host.available
    for _ in range(3):
        batch()
    assert host.log


def fills(host, process, bytes_per_s):
    """Touch managed memory as a GPU kernel does, whether or not the job is paused."""

    def step():
        size = min(bytes_per_s // 100, process.job.unmeasured_managed_bytes)
        process.gpu.touched = process.gpu.touched._replace(measured=process.gpu.touched.measured + size)
        host.available -= size

    return step


@pytest.mark.parametrize(("range_bytes", "is_stopped"), [(3400 * MIB, False), (64 * GIB, True)])
def test_managed_memory_that_fills_fast_is_stopped_a_second_early_unless_all_of_its_range_fits(range_bytes, is_stopped):
    host = Host(6 * GIB)
    filler = host.job("filler", device=80 * GIB)
    filler.gpu.account = filler.gpu.account._replace(managed=range_bytes)
    small = host.job("small")
    host.run(20, every=1)
    host.run(0.5, fills(host, filler, 400 * MIB))
    host.allocate(small, 2 * GIB)  # no reason to wait
    assert host.victim(20, fills(host, filler, 400 * MIB)) is (filler.job if is_stopped else None)
    assert host.available > host.thresholds.floor_bytes + (400 * MIB if is_stopped else 0)


def test_other_memory_of_the_drivers_is_not_taken_for_the_filling_of_a_managed_range():
    host = Host(1300 * MIB)
    job = host.job("graphs")
    job.gpu.account = job.gpu.account._replace(managed=2 * GIB)

    def capture():
        job.gpu.other_bytes += 5 * MIB
        host.available -= 5 * MIB

    assert host.victim(1, capture) is None and host.victim(10) is None


def test_a_small_step_on_a_full_host_is_let_be():
    host = Host(400 * MIB)
    small = host.job("small")
    host.run(2)
    host.fault(small, 40 * MIB)
    assert host.victim(600, every=0.5) is None and not ever_paused(host)


def test_a_stall_near_the_reserve_is_also_blamed_on_the_job_that_used_up_the_room():
    host = Host(54 * GIB)
    trainer = host.job("trainer", device=60 * GIB)
    notebook = host.job("notebook")
    leak_until_refused(host, notebook, 256 * MIB, 0.1)
    host.run(40, every=0.5)
    host.stall_share = 0.3
    stop = host.run(60, grows(host, trainer, 20 * MIB))
    assert (stop.verdict.victim, stop.fall.is_stall) == (notebook.job, True)


@pytest.mark.parametrize("bytes_per_s", [8 * MIB, 200 * MIB, 4 * GIB])
@pytest.mark.parametrize("culprits", [1, 2, 4])
def test_growth_that_no_figure_shows_is_traced_to_a_job_that_causes_it(culprits, bytes_per_s):
    host = Host(max(GIB, 4 * bytes_per_s))
    jobs = [host.job(f"job{number}") for number in range(culprits + 2)]
    guilty = jobs[2:]
    every = min(0.2, 20 * MIB / bytes_per_s)
    size = int(bytes_per_s * every / culprits)
    stop = host.run(1000, lambda: [host.take_unseen(each, size) for each in guilty], every=every)
    assert stop.verdict.victim.root in guilty and stop.verdict.cause.is_found_by_pausing
    assert host.available > 0


@pytest.mark.parametrize("period_s", [0.01, 0.3, 0.7, 1.2, 1.7, 2.5, 1000])
def test_a_cause_outside_the_jobs_ends_none_of_them_whatever_its_rhythm(period_s):
    host = Host(GIB)
    host.job("one")
    host.job("two")
    host.run(1)
    host.available = 520 * MIB
    ticks = itertools.cycle([max(2, min(40, 200 * period_s)) * MIB] + [0] * (round(period_s * 100) - 1))
    assert host.victim(40, lambda: host.available > 40 * MIB and host.take_unseen(None, int(next(ticks)))) is None
    assert not host.paused


@pytest.mark.parametrize("start", [3000 * MIB, 3080 * MIB])
@pytest.mark.parametrize(("step", "every"), [(100 * MIB, 5), (100 * MIB, 30), (200 * MIB, 2), (300 * MIB, 10)])
def test_unseen_growth_in_steps_is_traced_too(step, every, start):
    host = Host(start)
    host.idle = {host.job("idle").job}
    hidden = host.job("hidden")
    sizes = itertools.cycle([0] * (every * 4 - 1) + [step])
    grow = lambda: hidden.job in host.paused or host.take_unseen(hidden, next(sizes))  # noqa: E731
    assert host.victim(3000, together(grow), every=0.25) is hidden.job and host.available > 0


def test_a_job_that_the_host_has_no_room_to_try_is_ended_only_after_the_longest_pause_and_as_a_guess():
    host = Host(5400 * MIB)
    host.idle = {host.job("idle").job}
    hidden = host.job("hidden")
    assert host.victim(60, lambda: host.take_unseen(hidden, GIB), every=5) is None
    stop = host.run(host.longest_pause_s, every=1)
    assert (stop.verdict.victim, stop.verdict.grounds) == (hidden.job, "untried") and host.available > 0


def test_trials_of_a_slow_fall_keep_no_job_paused_for_longer_than_the_longest_pause():
    host = Host(700 * MIB)
    *innocent, hidden = [host.job(f"job{number}") for number in range(7)]
    states = []
    step = together(lambda: host.take_unseen(hidden, MIB), lambda: states.append(innocent[0].job in host.paused))
    assert host.victim(3000, step, every=1) is hidden.job and host.available > 0
    assert (
        max(len(list(spell)) for is_paused, spell in itertools.groupby(states) if is_paused) <= host.longest_pause_s + 1
    )


def test_random_bursts_from_outside_end_no_job():
    for seed in range(20):
        rng = random.Random(seed)
        host = Host(1500 * MIB)
        host.job("one")
        host.job("two")
        sizes = (rng.randint(40, 120) * MIB * (rng.random() < 0.05) for _ in itertools.count())
        step = lambda: host.take_unseen(None, next(sizes)) or host.available < 100 * MIB  # noqa: B023, E731
        assert host.victim(200, step, every=0.1) is None


def test_a_job_that_seemed_idle_is_ended_only_once_the_longest_pause_has_borne_out_the_trials():
    host = Host(GIB)
    hidden = host.job("hidden")
    host.idle = {hidden.job}
    step = lambda: host.take_unseen(hidden, 2 * MIB)  # noqa: E731
    assert host.victim(20, step) is None and host.paused == [hidden.job]
    assert host.victim(host.longest_pause_s, step, every=1) is hidden.job


@pytest.mark.parametrize("is_idle", [False, True])
def test_a_fall_that_no_pause_stops_is_guessed_to_be_managed_memory_only_of_a_job_at_work(is_idle):
    host = Host(2 * GIB)
    host.job("server", device=90 * GIB)
    managed = host.job("managed")
    managed.gpu.account = managed.gpu.account._replace(managed=8 * GIB)
    host.idle = {managed.job} if is_idle else set()
    stop = host.run(20, lambda: host.available > 10 * MIB and host.take_unseen(None, 3 * MIB))
    assert (stop and stop.verdict[::2]) == (None if is_idle else (managed.job, "guess"))


def test_a_flat_level_after_a_fall_is_no_fall_however_the_record_is_thinned():
    host = Host(GIB)
    hidden = host.job("hidden")
    host.job("idle")
    assert host.victim(30, lambda: host.take_unseen(hidden, MIB), every=0.004) is hidden.job


def test_on_drawn_days_no_host_is_lost_and_fewer_innocent_jobs_end_than_by_the_last_growth():
    ours = [Day(draw(seed)).play(RULES["gpu-watchdogd"]) for seed in range(20)]
    last = [Day(draw(seed)).play(RULES["grew last"]) for seed in range(20)]
    assert not any(day.lost or day.innocent for day in ours)
    assert any(day.innocent for day in last)
