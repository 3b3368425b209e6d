"""Which job is warned about and when, on a host of a Spark's size with a clock of its own."""

import random

import pytest

from watchdogd.base.proc import Stat
from watchdogd.base.units import GIB, MIB
from watchdogd.config import Config
from watchdogd.daemon.view.forecast import forecast
from watchdogd.daemon.view.trend import Trend
from watchdogd.daemon.warn.rules import Episodes
from watchdogd.host.model import Footprint, Job, Process
from watchdogd.host.sensors.host import Level, Pressure
from watchdogd.host.thresholds import Thresholds


class Host:
    def __init__(self, available):
        self.available = available
        self.now = 1000.0
        self.trend = Trend(Thresholds.of(Config(), 120 * GIB, True), Level(available, 0, 0), Pressure(0.0, 0))
        self.jobs = []
        self.episodes = Episodes()
        self.warnings = []

    def job(self):
        process = Process(Stat(100, "job", "S", 1, 100, 100, -1, 0, 1, 0, False), None)
        self.jobs.append(Job(process, [process]))
        return self.jobs[-1]

    def take(self, job, size):
        self.available -= size
        job.growth.add(self.now, Footprint(gated=size))

    def run(self, seconds, step=lambda: None, every=0.5):
        for _ in range(round(seconds / every)):
            self.now += every
            step()
            self.trend.observe(self.now, Level(self.available, 0, 0), Pressure(0.0, 0))
            self.warnings += [
                due for due in self.episodes.decide(self.now, self.trend, self.jobs, {}) if due.is_warning
            ]


def test_a_start_up_that_keeps_going_gets_one_warning():
    host = Host(29 * GIB)
    server = host.job()
    host.run(9, lambda: host.take(server, 30 * MIB), every=30 / 3072)
    host.run(60)
    (warning,) = host.warnings
    assert warning.forecast.bytes_per_s == pytest.approx(3 * GIB, rel=0.1)
    assert warning.forecast.seconds_left == pytest.approx(2, rel=0.15)


@pytest.mark.parametrize("chunk", [256 * MIB, 5 * GIB])
def test_a_fast_load_that_fits_pages_nobody(chunk):
    host = Host(110 * GIB)
    server = host.job()
    host.run(100 / 45, lambda: host.take(server, chunk), every=chunk / (45 * GIB))
    host.run(60)
    assert host.warnings == []


def test_a_server_that_lives_near_the_reserve_gets_one_notice():
    host = Host(int(116.5 * GIB))
    rng = random.Random(4)
    server = host.job()
    host.run(115 / 45, lambda: host.take(server, 256 * MIB), every=0.25 / 45)
    host.run(2 * 3600, lambda: host.take(server, host.available - rng.randrange(1536, 1946) * MIB), every=2)
    assert len(host.warnings) == 1


def test_a_creeping_job_is_named_ten_minutes_ahead():
    host = Host(19 * GIB)
    host.job()
    batch = host.job()
    host.run(1700, lambda: host.take(batch, 10 * MIB), every=1)
    assert {warning.job for warning in host.warnings} == {batch}
    assert host.warnings[0].forecast.seconds_left == pytest.approx(600, rel=0.15)


@pytest.mark.parametrize("load_s", [3, 60, 300])
def test_a_load_that_finished_a_minute_ago_has_no_forecast(load_s):
    host = Host(103 * GIB)
    server = host.job()
    host.run(load_s, lambda: host.take(server, GIB // 4), every=load_s / 400)
    host.run(60)
    assert forecast(host.now, server, host.trend) is None


@pytest.mark.parametrize("every", [0.05, 0.1, 0.7, 3])
def test_a_steady_leaks_rate_and_time_left_are_right_within_a_tenth(every):
    host = Host(20 * GIB)
    rng = random.Random(1)
    job = host.job()
    jitter = [0]
    host.take(job, 7 * GIB)  # its model

    def leak():
        jitter.append(rng.randrange(8 * MIB))
        host.take(job, int(100 * MIB * every) + jitter[-1] - jitter[-2])

    while not host.warnings:
        host.run(every, leak, every)
    outlook = host.warnings[0].forecast
    assert outlook.bytes_per_s == pytest.approx(100 * MIB, rel=0.1)
    assert outlook.seconds_left == pytest.approx((host.available - GIB) / (100 * MIB), rel=0.1)
