"""When a job is watched and when it is warned about, on a host of a Spark's size with a clock of its own."""

import itertools
import random
from dataclasses import replace
from types import SimpleNamespace

import pytest

from watchdogd.base.proc import Stat
from watchdogd.base.units import GIB, MIB
from watchdogd.config import Config
from watchdogd.daemon.view.forecast import Forecast, forecast_host, forecast_limit
from watchdogd.daemon.view.trend import Trend
from watchdogd.daemon.warn import causes, rules
from watchdogd.daemon.warn.walls import Walls
from watchdogd.evidence.wording import sentences
from watchdogd.host.model import Footprint, GpuUse, Job, Process
from watchdogd.host.room import Allowance
from watchdogd.host.sensors.host import Level, Pressure
from watchdogd.host.steady_growth import SteadyGrowth
from watchdogd.host.thresholds import Thresholds

WATCH_S = 5
DIGEST = "5e" * 32


def new_process(gpu_bytes=0):
    process = Process(Stat(100, "job", "S", 1, 100, 100, -1, 0, 1, 0, False), None, gpu=GpuUse(other_bytes=gpu_bytes))
    process.footprint = Footprint(driver=gpu_bytes)
    return process


class Host:
    """One job, and whatever else changes `available`."""

    def __init__(self, available, limit=0, swap=0):
        self.available = available
        self.limit = limit
        self.swap = swap
        self.now = 1000.0
        self.job = Job(new_process())
        self.trend = Trend(Thresholds.of(Config(), 120 * GIB, True), self._level(), Pressure(0.0, 0))
        self.past = rules.Past()
        self.warnings = []
        self.watches = []  # the time that was left at each

    def take(self, size, kind="gated"):
        self.available -= size
        self.job.growth.add(self.now, Footprint(**{kind: size}))

    def run(self, seconds, step=lambda: None, every=0.5):
        for _ in range(round(seconds / every)):
            self.now += every
            step()
            self._pass()

    def leak_until_warned(self, size, every):
        while not self.warnings:
            self.take(size)
            assert self.available >= GIB
            assert not self.limit or self.job.growth.total <= self.limit
            self.run(every, every=min(every, 1))
        return self.warnings[0]

    def forecasts(self):
        found = [forecast_host(self.now, self.job, self.trend)]
        if self.limit:
            limit = Allowance("user ana", self.limit, self.job.growth.total)
            found.append(forecast_limit(self.now, [self.job.growth.measured], limit, Config().warn_margin))
        return found

    def _level(self):
        return Level(self.available, self.swap, self.swap, swappable=int(self.job.growth.anonymous.latest))

    def _pass(self):
        self.trend.observe(self.now, self._level(), Pressure(0.0, 0))
        forecasts = self.forecasts()
        size = self.job.growth.total
        self.past.follow(self.now, size, forecasts)
        nearest = rules.nearest(forecasts)
        if rules.is_warning_due(self.now, size, forecasts, self.past, self.trend.thresholds):
            self.past.record_warning(self.now, size)
            self.warnings.append(nearest)
        elif rules.is_watch_due(self.now, nearest, self.past):
            self.past.record_watch(self.now + WATCH_S)
            self.watches.append(nearest.seconds_left)


def test_a_start_up_that_keeps_going_gets_one_warning():
    host = Host(29 * GIB)
    host.run(9, lambda: host.take(30 * MIB), every=30 / 3072)
    host.run(60)
    (warning,) = host.warnings
    assert warning.growth.bytes_per_s == pytest.approx(3 * GIB, rel=0.1)
    assert warning.seconds_left == pytest.approx(2, rel=0.15)


@pytest.mark.parametrize(("ended_bytes", "is_growing"), [(2 * GIB, False), (MIB, True)], ids=["leaker", "helper"])
def test_a_jobs_start_up_is_not_taken_for_growth_once_the_member_that_leaked_has_ended(ended_bytes, is_growing):
    host = Host(100 * GIB)
    host.run(8, lambda: host.take(400 * MIB), every=2)
    host.run(0.5, lambda: host.take(ended_bytes))
    host.now += 0.5
    host.job.growth.remove_member(host.now, Footprint(gated=ended_bytes))
    host.run(1)
    assert bool(rules.nearest(host.forecasts()).growth) == is_growing


@pytest.mark.parametrize("chunk", [256 * MIB, 5 * GIB])
def test_a_fast_load_that_fits_pages_nobody(chunk):
    host = Host(110 * GIB)
    host.run(100 / 45, lambda: host.take(chunk), every=chunk / (45 * GIB))
    host.run(60)
    assert host.warnings == []


@pytest.mark.parametrize("load_s", [10, 30, 100])
def test_a_load_that_leaves_most_of_the_room_is_not_even_watched(load_s):
    host = Host(110 * GIB)
    host.run(load_s, lambda: host.take(300 * MIB), every=load_s / 100)
    host.run(600, every=2)
    assert (host.watches, host.warnings) == ([], [])


@pytest.mark.parametrize("load_s", [3, 60, 300])
def test_a_load_that_finished_a_minute_ago_has_no_forecast(load_s):
    host = Host(103 * GIB)
    host.run(load_s, lambda: host.take(GIB // 4), every=load_s / 400)
    host.run(60)
    assert host.forecasts()[0].growth is None


def test_a_server_that_lives_near_the_reserve_gets_one_warning():
    host = Host(int(116.5 * GIB))
    rng = random.Random(4)
    host.run(115 / 45, lambda: host.take(256 * MIB), every=0.25 / 45)
    host.run(2 * 3600, lambda: host.take(host.available - rng.randrange(1536, 1946) * MIB), every=2)
    assert len(host.warnings) == 1


def test_a_job_that_gave_its_memory_back_is_warned_about_again():
    host = Host(10 * GIB)
    for _ in range(2):
        host.run(20, lambda: host.take(128 * MIB))
        host.take(-host.job.growth.total)
        host.run(70)
    assert len(host.warnings) == 2


def test_a_creeping_job_is_named_ten_minutes_ahead():
    assert Host(19 * GIB).leak_until_warned(10 * MIB, 1).seconds_left == pytest.approx(600, rel=0.15)


def test_a_job_is_not_warned_about_for_the_room_that_a_neighbour_takes():
    host = Host(40 * GIB)

    def step():
        host.take(20 * MIB)
        host.available -= 600 * MIB

    host.run(30, step)
    assert host.warnings == []


@pytest.mark.parametrize("swap", [0, 64 * GIB])
def test_swap_is_room_for_ordinary_memory(swap):
    host = Host(8 * GIB, swap=swap)
    host.run(20, lambda: host.take(128 * MIB, "anonymous"))
    assert bool(host.warnings) == (not swap)


@pytest.mark.parametrize("creep", [0, MIB])
@pytest.mark.parametrize(("kind", "pieces"), [("gated", 1), ("gated", 3), ("driver", 2), ("anonymous", 15)])
def test_one_large_step_is_no_warning(kind, pieces, creep):
    host = Host(8 * GIB)
    host.run(200, lambda: host.take(creep, "anonymous"), every=1)
    host.run(pieces / 10, lambda: host.take(3 * GIB // pieces, kind), every=0.1)
    host.run(200, lambda: host.take(creep, "anonymous"), every=1)
    assert host.warnings == []


def test_memory_that_comes_and_goes_is_no_growth():
    host = Host(3 * GIB)
    sizes = itertools.cycle([400 * MIB, -400 * MIB])
    host.run(600, lambda: host.take(next(sizes)), every=1)
    assert (host.watches, host.warnings) == ([], [])


@pytest.mark.parametrize("every", [0.05, 0.1, 0.7, 3])
def test_a_steady_leaks_rate_and_time_left_are_right_within_a_tenth(every):
    host = Host(20 * GIB)
    rng = random.Random(1)
    jitter = [0]
    host.take(7 * GIB)  # its model

    def leak():
        jitter.append(rng.randrange(8 * MIB))
        host.take(int(100 * MIB * every) + jitter[-1] - jitter[-2])

    while not host.warnings:
        host.run(every, leak, every)
    assert host.warnings[0].growth.bytes_per_s == pytest.approx(100 * MIB, rel=0.1)
    assert host.warnings[0].seconds_left == pytest.approx((host.available - GIB) / (100 * MIB), rel=0.1)


def test_a_runaway_after_hours_of_creep_is_forecast_at_its_own_pace():
    host = Host(40 * GIB)
    host.run(6 * 3600, lambda: host.take(60 * MIB), every=60)
    assert host.leak_until_warned(100 * MIB, 0.1).growth.bytes_per_s == pytest.approx(1000 * MIB, rel=0.1)


@pytest.mark.parametrize("limit", [0, 19 * GIB])
@pytest.mark.parametrize(("size", "every"), [(200 * MIB, 0.1), (32 * MIB, 0.5), (256 * MIB, 3), (2 * GIB, 60)])
def test_a_leak_is_watched_before_it_is_warned_about_and_warned_about_before_its_nearest_wall(size, every, limit):
    host = Host(40 * GIB, limit)
    warning = host.leak_until_warned(size, every)
    assert isinstance(warning.wall, Allowance) == bool(limit)
    assert host.watches[0] > warning.seconds_left + 2


@pytest.mark.parametrize(("name", "counts"), [("memory.max of /lab", True), ("user 1000", False)])
def test_ordinary_ram_counts_against_a_cgroups_limit_alone(name, counts):
    host = Host(100 * GIB)
    process = host.job.root
    process.job = host.job
    host.run(10, lambda: host.take(100 * MIB, "anonymous"))
    view = SimpleNamespace(jobs=[host.job], trend=host.trend, devices=SimpleNamespace(discrete=()))
    walls = Walls(SimpleNamespace(config=Config()), view)
    limit = Allowance(name, 8 * GIB, 6 * GIB, [process], counts_ram=counts)
    nearest = rules.nearest(walls.forecasts(host.now, [limit], 0)[host.job])
    assert nearest.wall == (limit if counts else None)


def test_a_limit_beyond_the_hosts_room_is_not_the_wall():
    assert Host(10 * GIB, 60 * GIB).leak_until_warned(64 * MIB, 0.5).wall is None


def test_an_engine_that_loads_and_then_fills_its_limit_is_not_warned_about():
    host = Host(100 * GIB, 60 * GIB)
    host.run(30, lambda: host.take(GIB // 4))
    host.run(2.2, lambda: host.take(GIB), every=0.05)
    assert host.job.growth.total == 59 * GIB
    host.run(60)
    assert host.warnings == []


def test_a_job_that_grows_for_hours_is_watched_for_a_small_share_of_them():
    host = Host(100 * GIB)
    host.run(6 * 3600, lambda: host.take(20 * MIB), every=20)
    assert 0 < len(host.watches) * WATCH_S < 6 * 3600 / 100


def test_only_a_job_that_grows_past_its_peak_near_a_wall_is_sampled_faster():
    host = Host(100 * GIB, 8 * GIB)
    racing = []
    for size in (2 * GIB, -2 * GIB, 2 * GIB):
        host.run(2, every=1)
        host.take(size)
        racing.append(any(map(rules.is_racing, host.forecasts())))
    assert racing == [True, False, False]


@pytest.mark.parametrize(
    ("path", "age_s", "is_loading"),
    [
        ("/m/model-00001-of-00004.safetensors", 60, True),
        ("/m/pytorch_model.bin", 60, True),
        (f"/home/ana/.cache/huggingface/hub/models--Qwen--Qwen3-8B/blobs/{DIGEST}", 60, True),
        (f"/usr/share/ollama/.ollama/models/blobs/sha256-{DIGEST}", 60, True),
        ("/m/encoder.onnx", 60, True),
        (f"/home/ana/.cache/huggingface/hub/datasets--allenai--c4/blobs/{DIGEST}", 60, False),
        ("/m/llama.gguf", 3600, False),
        ("/models/train.bin", 60, False),
    ],
)
def test_a_young_process_that_reads_weights_is_loading(path, age_s, is_loading):
    assert rules.is_loading(age_s, ["/data/shard.arrow", path]) == is_loading


def summary_of(forecast, others_bytes=0):
    actor = new_process(2 * GIB)
    other = new_process(others_bytes)
    return sentences.summary(causes.of_growth(Job(other, [other, actor]), actor, forecast, 6 * GIB, unified=True))


@pytest.mark.parametrize(
    ("others_gib", "text"),
    [
        (0, "holds 2.0 GiB of GPU memory and is growing by 1.0 GiB/s."),
        (30, "holds 2.0 GiB of GPU memory. Its job holds 32.0 GiB and is growing by 1.0 GiB/s."),
    ],
)
def test_a_process_is_said_to_hold_only_its_own_memory(others_gib, text):
    assert text in summary_of(Host(20 * GIB).leak_until_warned(GIB // 2, 0.5), others_gib * GIB)


@pytest.mark.parametrize(
    ("unified", "growers_gpu_gib", "text"),
    [
        (False, 0, "holds 3.0 GiB. Its job holds 4.0 GiB and is growing"),
        (False, 20, "holds 3.0 GiB. Its job holds 4.0 GiB and is growing"),
        (True, 0, "holds 3.0 GiB. Its job holds 64.0 GiB and is growing"),
    ],
)
def test_growth_in_ram_is_not_described_by_the_jobs_gpu_memory(unified, growers_gpu_gib, text):
    trainer = new_process(60 * GIB)
    trainer.footprint = Footprint(gated=60 * GIB if unified else 0, anonymous=GIB)
    grower = new_process(growers_gpu_gib * GIB)
    grower.footprint = Footprint(anonymous=3 * GIB)
    forecast = Host(20 * GIB).leak_until_warned(GIB // 2, 0.5)
    cause = causes.of_growth(Job(trainer, [trainer, grower]), grower, forecast, 6 * GIB, unified)
    assert text in sentences.summary(cause)


@pytest.mark.parametrize(("gpu_gib", "text"), [(38, "holds 38.0 GiB of GPU memory and"), (1, "holds 2.0 GiB and")])
def test_growth_under_a_cgroups_limit_is_described_by_whichever_memory_is_most_of_it(gpu_gib, text):
    grower = new_process(gpu_gib * GIB)
    grower.footprint = Footprint(anonymous=2 * GIB)
    forecast = Host(100 * GIB, 40 * GIB).leak_until_warned(GIB // 2, 0.5)
    forecast = replace(forecast, wall=replace(forecast.wall, counts_ram=True))
    cause = causes.of_growth(Job(grower, [grower]), grower, forecast, 6 * GIB, unified=False)
    assert text in sentences.summary(cause)


def test_a_warning_names_its_limit():
    summary = summary_of(Host(100 * GIB, 40 * GIB).leak_until_warned(GIB // 2, 0.5))
    assert summary.endswith("It is at a limit in about 1.5 s: user ana has 1.5 GiB left of its 40.0 GiB limit.")


def test_a_guess_is_worded_as_one_and_is_not_watched():
    host = Host(8 * GIB)
    host.run(20, lambda: host.take(128 * MIB, "guessed"))
    summary = summary_of(host.warnings[0])
    assert " may be touching " in summary
    assert " holds " not in summary
    assert host.watches == []


@pytest.mark.parametrize(
    ("wall", "seconds_left", "has_time"),
    [
        (None, 2, False),
        (None, 4, True),
        (Allowance("user ana", 0, 0), 2, True),
        (Allowance("user ana", 0, 0), 0.5, False),
    ],
)
def test_a_watch_must_be_gone_before_the_host_runs_out_and_may_run_up_to_a_limit(wall, seconds_left, has_time):
    forecast = Forecast(wall, int(seconds_left * GIB), 0, SteadyGrowth(1, GIB, GIB, 0, 0), 0)
    assert rules.has_time_for_a_watch(forecast) == has_time
