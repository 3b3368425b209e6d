"""When the recorder hurries, and what its last samples are taken to mean."""

import math

import pytest

from tests.unit.recorded import TOTAL, sample
from watchdogd.base.units import GIB, MIB
from watchdogd.config import Config
from watchdogd.daemon.blackbox.danger import Danger
from watchdogd.daemon.blackbox.rules import diagnose
from watchdogd.daemon.view.trend import Trend
from watchdogd.evidence.samples import Call, ProcessSample
from watchdogd.host.sensors.host import Level, Pressure
from watchdogd.host.thresholds import Thresholds

SERVER = (10, "server", 77 * GIB, 77 * GIB)


def leak(down_to_gib):
    """A server loads 77 GiB. Later a batch job takes 1 GiB a second."""
    series = [sample(0, 107 * GIB), sample(10, 30 * GIB, [SERVER])]
    for step in range(31 - down_to_gib):
        jobs = [SERVER, (20, "batch", step * GIB, step * GIB)]
        series.append(sample(100 + step, (30 - step) * GIB, jobs, danger=step > 20))
    return series


@pytest.mark.parametrize(("left_gib", "name"), [(0, "exhausted"), (3, "falling"), (8, "falling")])
def test_the_last_grower_is_blamed_and_not_the_larger_server(left_gib, name):
    verdict = diagnose(leak(left_gib))
    assert (verdict.name, verdict.process.pid) == (name, 20)
    assert "batch (PID 20) is the cause" in verdict.text
    assert [grower.job.pid for grower in verdict.growers] == [10, 20]


@pytest.mark.parametrize(("before_gib", "blamed"), [(30, 20), (60, None)], ids=["ahead of its fall", "an earlier load"])
def test_growth_that_shows_one_sample_before_the_fall(before_gib, blamed):
    jobs = [(20, "batch", 30 * GIB, 30 * GIB)]
    series = [sample(0, before_gib * GIB, [(20, "batch", 0, 0)]), sample(1, 30 * GIB, jobs), sample(2, 0, jobs)]
    assert getattr(diagnose(series).process, "pid", None) == blamed


def test_growth_with_room_to_spare_is_fine():
    verdict = diagnose(leak(20))
    assert (verdict.name, verdict.job) == ("fine", None)


@pytest.mark.parametrize(("left_gib", "flat_s", "name"), [(30, 0, "fine"), (30, 20, "fine"), (5, 20, "low")])
def test_a_load_that_fitted_is_not_blamed_for_what_follows(left_gib, flat_s, name):
    after = [sample(10 + step / 5, left_gib * GIB, [SERVER], danger=True) for step in range(5 * flat_s + 1)]
    assert diagnose([sample(0, 107 * GIB), sample(9, 107 * GIB), *after]).name == name


def test_a_call_in_flight_that_cannot_fit_is_the_cause_before_memory_falls():
    jobs = [SERVER, (20, "batch", 0, 0)]
    call = Call(9.9, 20, 400 * 10**9, 400 * 10**9, 30 * GIB, True)
    verdict = diagnose([sample(0, 30 * GIB, jobs), sample(10, 30 * GIB, jobs, calls=[call])])
    assert (verdict.name, verdict.process.pid) == ("exhausted", 20)
    assert "372.5 GiB" in verdict.text


def test_a_half_done_call_that_fits_is_not_exhaustion():
    call = Call(9, 10, 77 * GIB, 77 * GIB, 107 * GIB, True)
    assert diagnose([sample(0, 107 * GIB), sample(10, 50 * GIB, [SERVER], calls=[call])]).name == "fine"


def test_zfs_filling_its_cache_is_no_fall():
    series = [sample(step, (30 - step) * GIB, [SERVER], danger=True, arc_bytes=step * GIB) for step in range(27)]
    verdict = diagnose(series)
    assert verdict.name == "low"
    assert "with 26.0 GiB more in ZFS's cache" in verdict.text


def test_a_leak_that_zfs_gives_way_to_is_a_fall():
    series = leak(3)
    for each in series[2:]:
        each.arc_bytes = each.available_bytes - 3 * GIB
        each.available_bytes = 3 * GIB
    verdict = diagnose(series)
    assert (verdict.name, verdict.process.pid) == ("falling", 20)


def test_low_but_flat_blames_nobody():
    verdict = diagnose([sample(10 * step, 1700 * MIB, [SERVER]) for step in range(60)])
    assert (verdict.name, verdict.job) == ("low", None)


def test_a_compiler_is_named_within_its_job():
    series = leak(0)
    for s in series[2:]:
        s.processes[1:] = [ProcessSample(20, "batch", 20, 0, 0), ProcessSample(21, "cicc", 20, 0, s.jobs[1].host_bytes)]
    assert "cicc (PID 21) in job batch (PID 20)" in diagnose(series).text


def test_a_stall_is_exhaustion_with_memory_available():
    verdict = diagnose([sample(0, 8 * GIB, [SERVER]), sample(10, 8 * GIB, [SERVER], stalled=True)])
    assert verdict.name == "exhausted" and "stalling" in verdict.text and "No one job" in verdict.text


def test_memory_that_came_back_just_before_the_end_still_counts():
    verdict = diagnose([*leak(0), sample(135, 30 * GIB, [SERVER])])
    assert (verdict.name, verdict.process.pid) == ("exhausted", 20)
    assert "30.0 GiB was available" in verdict.text
    assert diagnose([*leak(0), sample(200, 30 * GIB, [SERVER])]).name == "fine"


def test_growth_is_summed_across_a_restart_of_the_daemon():
    series = leak(0)
    series[-4].event = "start"
    for s in series[-4:]:
        s.jobs[1].grown_bytes -= 27 * GIB
    assert diagnose(series).growers[1].grown_bytes == 29 * GIB


def test_a_record_that_ends_long_before_the_journal_does_not_clear_memory():
    assert diagnose([sample(0)], outlived_s=3600).name == "unknown"
    assert diagnose(leak(0), outlived_s=3600).name == "exhausted"
    series = leak(0)
    recovered = diagnose([*series, sample(series[-1].uptime_s + 1, 100 * GIB)], outlived_s=3600)
    assert (recovered.name, recovered.job) == ("unknown", None)


def danger_over(available_gib, seconds, in_flight=0, stall_share=0.0):
    trend = Trend(Thresholds.of(Config(), TOTAL, True), Level(int(available_gib(0) * GIB)), Pressure(0, 0))
    danger, found = Danger(), []
    for now in range(seconds):
        trend.observe(now, Level(int(available_gib(now) * GIB)), Pressure(now * stall_share, 0))
        danger = danger.after(now, trend, in_flight)
        found.append(danger.is_near(now))
    return found


def test_a_server_that_swings_at_low_memory_soon_stops_the_syncing():
    assert not any(danger_over(lambda now: 1.7 + 0.2 * math.sin(now), 600)[100:])


def test_danger_begins_before_the_reserve_and_lasts_under_it():
    assert danger_over(lambda now: max(0.5, 60 - 3 * now), 200) == [False] * 10 + [True] * 190
    assert all(danger_over(lambda now: 6 - now / 200, 600)[10:])
    assert all(danger_over(lambda now: 100, 3, in_flight=400 * 10**9))


def test_a_stall_is_danger_unless_it_is_one_cgroups():
    assert danger_over(lambda now: 8, 5, stall_share=0.5)[-1]
    assert not any(danger_over(lambda now: 60, 30, stall_share=0.5))
