"""How fast a job grows, and when that will exhaust the host or a GPU."""

from dataclasses import dataclass

from watchdogd.base.units import Size
from watchdogd.daemon.view.trend import Trend
from watchdogd.host import runs
from watchdogd.host.model import Job
from watchdogd.host.sensors.nvml import Device
from watchdogd.host.series import Series
from watchdogd.host.thresholds import Thresholds, noise_bytes

# From a start-up burst to a leak that takes half an hour.
WINDOWS_S = (0.25, 1.0, 4.0, 30.0, 240.0, 1800.0)
_SHOWN_WINDOW_S = 10.0


@dataclass(frozen=True)
class Forecast:
    window_s: float
    grown_bytes: int
    bytes_per_s: float
    seconds_left: float  # until the reserve, or until the GPU is full
    room_bytes: int  # available to this kind of growth


def steady_growth(now: float, series: Series, noise_bytes: int) -> tuple[float, int, float] | None:
    """The shortest window with a trend, its growth and its rate. One step is no trend, and nor is growth that ended."""
    rises = None
    for window_s in WINDOWS_S:
        if (grown := series.since(now - window_s)) < noise_bytes:
            continue
        half, quarter = (series.since(now - window_s / parts) for parts in (2, 4))
        if min(half, grown - half) >= grown / 8 and quarter > 0:
            rises = rises or runs.kept(series, noise_bytes / 4)
            if not runs.has_ended(rises, now, now - window_s) and (rate := runs.rate(rises, now, window_s)):
                return window_s, int(grown), rate
    return None


def forecast(now: float, job: Job, trend: Trend) -> Forecast | None:
    """Of the host's RAM."""
    noise, guessed = trend.thresholds.noise_bytes, job.growth.guessed
    if not (growth := steady_growth(now, job.growth.measured, noise) or steady_growth(now, guessed, noise)):
        return None
    window_s, grown, rate = growth
    own = 2 * job.growth.since(now - window_s).anonymous > grown
    space = trend.level.arc + (trend.room_for_growth(now - window_s, grown) if own else trend.level.available)
    return Forecast(*growth, max(0, space - trend.thresholds.reserve_bytes) / rate, space)


def shown_rate(now: float, series: Series, noise_bytes: int) -> int:
    """The pace of a trend, or else the last seconds' change, unless that was a load which has finished."""
    if growth := steady_growth(now, series, noise_bytes):
        return int(growth[2])
    change = series.since(now - _SHOWN_WINDOW_S)
    return int(change / _SHOWN_WINDOW_S) if change < noise_bytes else 0


def capacity(job: Job, device: Device) -> tuple[int, int]:
    """The total and the free bytes of the GPU, or of the job's MIG device on it."""
    part = next((each for each in device.instances if any(p.pid in each.processes for p in job.members)), device)
    return part.total_bytes or 0, max(0, (part.total_bytes or 0) - (part.used_bytes or 0))


def is_nearly_full(job: Job, device: Device, margin: Size) -> bool:
    total, free = capacity(job, device)
    return free < min(margin.of(total), total // 20)


def forecast_device(now: float, job: Job, device: Device) -> Forecast | None:
    """Of a discrete GPU's memory."""
    if not (parts := [p.gpu.on_gpus[device.uuid] for p in job.members if p.gpu and device.uuid in p.gpu.on_gpus]):
        return None
    total, free = capacity(job, device)
    if not total or not (trends := [each for part in parts if (each := steady_growth(now, part, noise_bytes(total)))]):
        return None
    windows_s, grown, rates = zip(*trends, strict=True)
    return Forecast(max(windows_s), sum(grown), sum(rates), free / sum(rates), free)


def is_growing(now: float, job: Job, thresholds: Thresholds) -> bool:
    """For the gate's margin, where a single step counts too."""
    return job.growth.since(now - 30).total >= thresholds.noise_bytes or (
        job.growth.since(now - 600).total >= thresholds.noise_bytes
        and job.growth.since(now - 60).total >= thresholds.noise_bytes / 10
    )
