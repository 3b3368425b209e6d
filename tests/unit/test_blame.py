"""Blame by history, on a clock of its own.

The drawn days use the seeds that the rule was tuned on.
"""

import pytest

from benchmarks.days.host import RULES, Day
from benchmarks.days.scenes import draw
from tests.unit.policy_host import Host
from watchdogd.base.units import GIB, MIB
from watchdogd.daemon.gate.rules import Outcome
from watchdogd.daemon.stop.blame import growth_at_refusal
from watchdogd.daemon.stop.inquiry import inquire
from watchdogd.daemon.stop.judge import Action


def leak_until_refused(host, process, size, every):
    host.run(7200, lambda: host.allocate(process, size) == Outcome.REFUSE, every=every)
    process.job.growth_at_refusal = growth_at_refusal(host.now, process.job, host.trend)


@pytest.mark.parametrize("lets_go", [False, True])
@pytest.mark.parametrize(("size", "every"), [(256 * MIB, 0.1), (2 * GIB, 60), (13 * GIB, 600)])
def test_a_refused_leak_answers_for_a_later_shortage_for_as_long_as_it_keeps_the_memory(size, every, lets_go):
    host = Host(54 * GIB)
    trainer = host.job("trainer", device=60 * GIB)
    notebook = host.job("notebook")
    leak_until_refused(host, notebook, size, every)
    if lets_go:
        host.allocate(notebook, -50 * GIB)
    host.run(40, every=0.5)
    stop = host.run(60, lambda: host.fault(trainer, 10 * MIB), until=Action.STOP)
    assert (stop.job, stop.also_growing) == ((trainer.job, []) if lets_go else (notebook.job, [trainer.job]))


@pytest.mark.parametrize("load_s", [3, 60, 300])
def test_a_load_that_finished_a_minute_ago_is_not_a_leak(load_s):
    host = Host(103 * GIB)
    server = host.job("server")
    small = host.job("small")
    host.run(load_s, lambda: host.allocate(server, GIB // 4), every=load_s / 400)
    host.run(60, every=0.5)
    assert host.run(60, lambda: host.fault(small, 10 * MIB), until=Action.STOP).job is small.job


@pytest.mark.parametrize("cause", ["a", "b", "c", "outside", "over"])
def test_an_inquiry_finds_the_job_whose_pause_stops_the_fall_and_no_other(cause):
    steps = inquire("abc", None)
    with pytest.raises(StopIteration) as end:
        paused = next(steps)
        while True:
            paused = steps.send(cause != "over" and cause not in paused)
    assert end.value.value.job == (cause if len(cause) == 1 else None)


def test_on_drawn_days_history_ends_fewer_innocent_jobs_than_the_last_growth_does():
    ours = [Day(draw(seed)).play(RULES["gpu-watchdogd"]) for seed in range(20)]
    last = [Day(draw(seed)).play(RULES["grew last"]) for seed in range(20)]
    assert not any(day.lost or day.innocent for day in ours)
    assert any(day.innocent for day in last)


def test_a_runaway_is_blamed_before_a_job_that_has_crept_up_a_little_for_hours():
    host = Host(24 * GIB)
    trainer = host.job("trainer")
    runaway = host.job("runaway")
    host.run(6 * 3600, lambda: host.fault(trainer, 15 * MIB), every=60)
    assert host.run(60, lambda: host.fault(runaway, 5 * MIB), until=Action.STOP).job is runaway.job


def test_a_stall_near_the_reserve_is_also_blamed_on_the_job_that_used_up_the_room():
    host = Host(54 * GIB)
    trainer = host.job("trainer", device=60 * GIB)
    notebook = host.job("notebook")
    leak_until_refused(host, notebook, 256 * MIB, 0.1)
    host.run(40, every=0.5)
    host.stall_share = 0.3
    stop = host.run(60, lambda: host.fault(trainer, MIB // 5), until=Action.STOP)
    assert (stop.job, stop.stalled, stop.otherwise.job) == (notebook.job, True, trainer.job)


def test_a_fall_that_goes_on_is_inquired_into_even_while_history_points_at_a_job_that_is_spared():
    host = Host(54 * GIB)
    leak_until_refused(host, host.job("protected"), 256 * MIB, 0.1)
    host.run(40, every=0.5)
    host.run(2, lambda: setattr(host, "available", host.available - 5 * MIB))
    assert Action.INQUIRE in {stop.otherwise.action for stop in host.decisions(Action.STOP)}
