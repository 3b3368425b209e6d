"""How fast a job grows, and when that will exhaust the host or a GPU."""

from dataclasses import dataclass
from typing import NamedTuple

from watchdogd.base.units import Size
from watchdogd.daemon.view.trend import RECENT_S, Trend
from watchdogd.host import runs
from watchdogd.host.model import Job
from watchdogd.host.sensors.nvml import Device
from watchdogd.host.series import Series
from watchdogd.host.thresholds import Thresholds, noise_bytes

WINDOWS_S = (0.25, 1.0, 4.0, 30.0, 240.0, 1800.0)  # from a start-up burst to a leak that takes half an hour
_LEAST_SHARE_OF_A_HALF = 1 / 8  # each half of a window needs this much of its growth, as one large step is no trend
_RISE_SHARE_OF_NOISE = 1 / 4  # the smallest step that counts as a rise, when the rate is measured between rises
_SHOWN_WINDOW_S = 10.0  # for the rate that `status` shows for a job with no trend
_NEARLY_FULL_PERCENT = 5  # the most that a GPU's margin may be, since a size that suits a host can fill a small GPU
# A slow leak passes the noise only over the long window, and shows in the short one that it is still going.
_SLOW_WINDOW_S = 600.0
_STILL_GOING_WINDOW_S = 60.0


@dataclass(frozen=True)
class Forecast:
    window_s: float
    grown_bytes: int
    bytes_per_s: float
    seconds_left: float  # until the reserve, or until the GPU is full
    room_bytes: int  # available to this kind of growth


class SteadyGrowth(NamedTuple):
    window_s: float
    grown_bytes: int
    bytes_per_s: float


def steady_growth(now: float, series: Series, noise_bytes: int) -> SteadyGrowth | None:
    """Find the shortest window in which the series grew in both halves, and is still growing."""
    rises = None  # found at most once, and only if needed
    for window_s in WINDOWS_S:
        grown = series.since(now - window_s)
        if grown < noise_bytes:
            continue
        second_half = series.since(now - window_s / 2)
        first_half = grown - second_half
        last_quarter = series.since(now - window_s / 4)
        if min(first_half, second_half) < grown * _LEAST_SHARE_OF_A_HALF or last_quarter <= 0:
            continue
        rises = rises or runs.lasting_rises(series, noise_bytes * _RISE_SHARE_OF_NOISE)
        if runs.has_ended(rises, now, now - window_s):
            continue
        if rate := runs.rate(rises, now, window_s):
            return SteadyGrowth(window_s, int(grown), rate)
    return None


def forecast(now: float, job: Job, trend: Trend) -> Forecast | None:
    """Forecast when the job's growth takes the host to its reserve. Return None if it is not growing steadily."""
    noise = trend.thresholds.noise_bytes
    growth = steady_growth(now, job.growth.measured, noise) or steady_growth(now, job.growth.guessed, noise)
    if not growth:
        return None
    since = now - growth.window_s
    can_swap = job.growth.since(since).anonymous > growth.grown_bytes / 2
    room_bytes = trend.room_for_growth(since, growth.grown_bytes) if can_swap else trend.level.available
    room_bytes += trend.level.arc
    seconds_left = max(0, room_bytes - trend.thresholds.reserve_bytes) / growth.bytes_per_s
    return Forecast(growth.window_s, growth.grown_bytes, growth.bytes_per_s, seconds_left, room_bytes)


def shown_rate(now: float, series: Series, noise_bytes: int) -> int:
    """Return the rate of a trend, or else of the last seconds' change, unless that was a load which has finished."""
    if growth := steady_growth(now, series, noise_bytes):
        return int(growth.bytes_per_s)
    change = series.since(now - _SHOWN_WINDOW_S)
    if change >= noise_bytes:
        return 0
    return int(change / _SHOWN_WINDOW_S)


def capacity(job: Job, device: Device) -> tuple[int, int]:
    """Return the total and the free bytes of the GPU, or of the job's MIG device on it."""
    pids = {member.pid for member in job.members}
    used_instances = (instance for instance in device.instances if not pids.isdisjoint(instance.processes))
    part = next(used_instances, device)
    total = part.total_bytes or 0
    used = part.used_bytes or 0
    return total, max(0, total - used)


def is_nearly_full(job: Job, device: Device, margin: Size) -> bool:
    total, free = capacity(job, device)
    return free < min(margin.of(total), total * _NEARLY_FULL_PERCENT // 100)


def forecast_device(now: float, job: Job, device: Device) -> Forecast | None:
    """Forecast when the job's growth fills a discrete GPU. Return None if it is not growing steadily there."""
    histories = [p.gpu.on_gpus[device.uuid] for p in job.members if p.gpu and device.uuid in p.gpu.on_gpus]
    if not histories:
        return None
    total, free = capacity(job, device)
    if not total:
        return None
    growths = []
    for history in histories:
        if growth := steady_growth(now, history, noise_bytes(total)):
            growths.append(growth)
    if not growths:
        return None
    rate = sum(growth.bytes_per_s for growth in growths)
    return Forecast(
        window_s=max(growth.window_s for growth in growths),
        grown_bytes=sum(growth.grown_bytes for growth in growths),
        bytes_per_s=rate,
        seconds_left=free / rate,
        room_bytes=free,
    )


def is_growing(now: float, job: Job, thresholds: Thresholds) -> bool:
    """Tell whether the job has grown lately, for the gate's margin. Here a single step counts too."""
    noise = thresholds.noise_bytes
    if job.growth.since(now - RECENT_S).total >= noise:
        return True
    if job.growth.since(now - _SLOW_WINDOW_S).total < noise:
        return False
    return job.growth.since(now - _STILL_GOING_WINDOW_S).total >= noise * _STILL_GOING_WINDOW_S / _SLOW_WINDOW_S
