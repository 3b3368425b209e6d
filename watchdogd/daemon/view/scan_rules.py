"""When to look beyond the GPU jobs for a culprit."""

from collections.abc import Iterable
from typing import NamedTuple

from watchdogd.daemon.view.trend import RECENT_S, Trend
from watchdogd.host.model import Job

_EVERY_S = 1.0


class Low(NamedTuple):
    spare_bytes: int | None = None
    at: float = -_EVERY_S


def has_room(trend: Trend) -> bool:
    return trend.level.available + trend.level.arc >= 2 * trend.thresholds.warn_bytes


def follow(low: Low, now: float, trend: Trend, jobs: Iterable[Job]) -> tuple[Low, bool]:
    """The next low, and whether to scan: only at a new one that the jobs do not explain, as a host may sit low.

    With room to spare it must be a hundredth of RAM lower. That is early enough to have a leak's history.
    """
    spare, noise = int(trend.spare.latest), trend.thresholds.noise_bytes
    step = trend.thresholds.total_bytes // 100 if has_room(trend) else noise
    if low.spare_bytes is None:
        return Low(spare, low.at), False
    if spare < low.spare_bytes - step and now - low.at >= _EVERY_S:
        since = max(low.at, now - RECENT_S)
        explained = sum(max(0, job.growth.since(since).total) for job in jobs)
        return Low(spare, now), 2 * explained < max(trend.fall_since(since), noise)
    return Low(max(low.spare_bytes, spare - 8 * step), low.at), False
