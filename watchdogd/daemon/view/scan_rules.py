"""When to look beyond the GPU jobs for a culprit. A scan reads every process, and a host may sit low for weeks."""

from collections.abc import Iterable
from typing import NamedTuple

from watchdogd.daemon.view.trend import RECENT_S, Trend
from watchdogd.host.model import Job

_EVERY_S = 1.0  # the most often that a fall causes a scan
_STEP_PERCENT_OF_RAM = 1  # with room to spare, a new low is this much lower: early enough to have a leak's history
_TRAILING_STEPS = 8  # the low follows a rise only at this distance, so that a workload's own swings make no new lows


class Low(NamedTuple):
    """The lowest that the host's available memory, with swap, has lately been, and when."""

    bytes: int | None = None
    at: float = -_EVERY_S


def has_room(trend: Trend) -> bool:
    return trend.level.available + trend.level.arc >= 2 * trend.thresholds.warn_bytes


def follow(low: Low, now: float, trend: Trend, jobs: Iterable[Job]) -> tuple[Low, bool]:
    """Return the next low, and whether to scan: only at a new low that the known jobs do not explain."""
    latest_bytes = int(trend.available_with_swap.latest)
    if low.bytes is None:
        return Low(latest_bytes, low.at), False
    noise_bytes = trend.thresholds.noise_bytes
    step_bytes = noise_bytes
    if has_room(trend):
        step_bytes = trend.thresholds.total_bytes * _STEP_PERCENT_OF_RAM // 100

    is_new_low = latest_bytes < low.bytes - step_bytes and now - low.at >= _EVERY_S
    if not is_new_low:
        trailing_bytes = latest_bytes - _TRAILING_STEPS * step_bytes
        return Low(max(low.bytes, trailing_bytes), low.at), False
    since = max(low.at, now - RECENT_S)
    fall_bytes = max(trend.fall_since(since), noise_bytes)
    grown_bytes = sum(max(0, job.growth.change_since(since).total) for job in jobs)
    return Low(latest_bytes, now), grown_bytes < fall_bytes / 2
