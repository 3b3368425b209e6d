"""When a job's growth will bring it to a wall: the host's reserve, a full GPU, or a limit."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from watchdogd.base.units import Size
from watchdogd.daemon.view.trend import RECENT_S, Trend, is_over_half_of
from watchdogd.host.model import Job
from watchdogd.host.room import Allowance
from watchdogd.host.sensors.nvml import Device
from watchdogd.host.series import Series
from watchdogd.host.steady_growth import SteadyGrowth, steady_growth
from watchdogd.host.thresholds import Thresholds, noise_bytes

_SHOWN_WINDOW_S = 10.0  # for the rate that `status` shows for a job with no trend
_NEARLY_FULL_PERCENT = 5  # the most that the margin of a GPU or a limit may be, since one that suits a host can fill it
_BYSTANDER_SHARE = 1 / 4  # a job with less of the host's fall is not what takes the host to its reserve
_SPURT_S = 1.5  # longer than the pause between two calm passes
# A slow leak passes the noise only over the long window, and shows in the short one that it is still going.
_SLOW_WINDOW_S = 600.0
_STILL_GOING_WINDOW_S = 60.0


@dataclass(frozen=True)
class Forecast:
    """One job and one wall."""

    wall: Device | Allowance | None  # None is the host's reserve
    room_bytes: int  # before the wall
    margin_bytes: int  # with less room than this, the wall is near
    growth: SteadyGrowth | None  # of the memory that this wall counts
    spurt_bytes_per_s: float  # the last moments' growth past all earlier sizes, which may not be a trend yet
    is_by_calls: bool = True  # the memory comes from calls to the driver, and not page by page
    is_a_guess: bool = False  # the memory is unexplained, and only taken to be the job's managed pages
    is_bystander: bool = False  # others are taking most of the room

    @property
    def seconds_left(self) -> float:
        if not self.growth:
            return math.inf
        return max(0, self.room_bytes) / self.growth.bytes_per_s

    @property
    def is_near(self) -> bool:
        """Whether the room is within the margin, or too little for the job's next step."""
        step_bytes = self.growth.step_bytes if self.growth else 0
        return self.room_bytes < max(self.margin_bytes, step_bytes)


def forecast_host(now: float, job: Job, trend: Trend) -> Forecast:
    """Forecast when the job takes the host to its reserve."""
    thresholds = trend.thresholds
    room_bytes = trend.level.available + trend.level.arc - thresholds.reserve_bytes
    margin_bytes = thresholds.warn_bytes - thresholds.reserve_bytes
    forecast = _forecast(now, None, room_bytes, margin_bytes, [job.growth.measured], thresholds.noise_bytes)
    if not forecast.growth and (guess := steady_growth(now, job.growth.guessed, thresholds.noise_bytes)):
        forecast = replace(forecast, growth=guess, is_a_guess=True)
    growth = forecast.growth
    if not growth:
        return forecast
    # If the member that grew has ended, what is left of the job's record is only the others' start-up.
    if is_over_half_of(job.growth.departed.change_since(growth.last_rise_at), growth.grown_bytes):
        return replace(forecast, growth=None)

    since = now - growth.duration_s
    grown = job.growth.change_since(since)
    if 2 * grown.anonymous > grown.total:  # which may go to swap
        room_bytes += trend.room_for_growth(since, growth.grown_bytes) - trend.level.available
    return replace(
        forecast,
        room_bytes=room_bytes,
        is_by_calls=2 * grown.gated > grown.total,
        is_bystander=growth.grown_bytes < _BYSTANDER_SHARE * trend.fall_since(since),
    )


def forecast_gpu(now: float, job: Job, device: Device, margin: Size) -> Forecast | None:
    """Forecast when the job fills a discrete GPU. Return None if it does not use that one."""
    sizes = [p.gpu.on_gpus[device.uuid] for p in job.members if p.gpu and device.uuid in p.gpu.on_gpus]
    if not sizes:
        return None
    total_bytes, free_bytes = _capacity(job, device)
    if not total_bytes:
        return None
    return _forecast(now, device, free_bytes, _margin_of(total_bytes, margin), sizes, noise_bytes(total_bytes))


def forecast_limit(now: float, sizes: Sequence[Series], limit: Allowance, margin: Size) -> Forecast:
    """Forecast when a job reaches a limit, given the sizes of its own that count against that."""
    total_bytes = limit.limit_bytes
    return _forecast(now, limit, limit.left_bytes, _margin_of(total_bytes, margin), sizes, noise_bytes(total_bytes))


def _forecast(
    now: float, wall: Device | Allowance | None, room_bytes: int, margin_bytes: int, sizes: Sequence[Series], noise: int
) -> Forecast:
    growths = [growth for size in sizes if (growth := steady_growth(now, size, noise))]
    total = None
    if growths:
        total = SteadyGrowth(
            duration_s=max(growth.duration_s for growth in growths),
            grown_bytes=sum(growth.grown_bytes for growth in growths),
            bytes_per_s=sum(growth.bytes_per_s for growth in growths),
            step_bytes=sum(growth.step_bytes for growth in growths),
            last_rise_at=max(growth.last_rise_at for growth in growths),
        )
    spurt_bytes = sum(_spurt_bytes(now, size, noise) for size in sizes)
    return Forecast(wall, room_bytes, margin_bytes, total, spurt_bytes / _SPURT_S)


def _spurt_bytes(now: float, size: Series, noise: int) -> float:
    since = now - _SPURT_S
    if size.change_since(since) < noise:
        return 0
    earlier = [value for time, value in zip(size.times, size.values, strict=True) if time <= since]
    return max(0, size.latest - max(earlier, default=size.first))


def _capacity(job: Job, device: Device) -> tuple[int, int]:
    """Return the total and the free bytes of the GPU, or of the job's MIG device on it."""
    pids = {member.pid for member in job.members}
    used_instances = (instance for instance in device.instances if not pids.isdisjoint(instance.processes))
    part = next(used_instances, device)
    total = part.total_bytes or 0
    used = part.used_bytes or 0
    return total, max(0, total - used)


def _margin_of(total_bytes: int, margin: Size) -> int:
    return min(margin.of(total_bytes), total_bytes * _NEARLY_FULL_PERCENT // 100)


def is_nearly_full(job: Job, device: Device, margin: Size) -> bool:
    total, free = _capacity(job, device)
    return free < _margin_of(total, margin)


def shown_rate(now: float, series: Series, noise_bytes: int) -> int:
    """Return the rate of a trend, or else of the last seconds' change, unless that was a load which has finished."""
    if growth := steady_growth(now, series, noise_bytes):
        return int(growth.bytes_per_s)
    change = series.change_since(now - _SHOWN_WINDOW_S)
    if change >= noise_bytes:
        return 0
    return int(change / _SHOWN_WINDOW_S)


def is_growing(now: float, job: Job, thresholds: Thresholds) -> bool:
    """Tell whether the job has grown lately, for the gate's margin. Here a single step counts too."""
    noise = thresholds.noise_bytes
    if job.growth.change_since(now - RECENT_S).total >= noise:
        return True
    if job.growth.change_since(now - _SLOW_WINDOW_S).total < noise:
        return False
    return job.growth.change_since(now - _STILL_GOING_WINDOW_S).total >= noise * _STILL_GOING_WINDOW_S / _SLOW_WINDOW_S
