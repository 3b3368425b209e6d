"""Find the job that used up the room, which need not be the one that took the last of it.

That is a job whose growth is large and unfinished. A load that has finished is no leak.
"""

import math
from collections.abc import Iterable

from watchdogd.daemon.view.trend import Trend
from watchdogd.host.model import GrowthAtRefusal, Job
from watchdogd.host.runs import Run, unfinished

_LARGE_PERCENT_OF_RAM = 4  # less has not used up a host, and may be a cache that is warming
# After a refusal, the other jobs have by then shown that they can live in the room that the refused one left.
_REFUSAL_COUNTS_FOR_S = 4 * 3600.0
_LIVABLE_RESERVES = 2  # a refused job that left the host less than this many reserves stays to blame for good
_RELEASED_SHARE = 1 / 2  # a refused job that frees this much of its growth has let go of it
_RESUMED_SHARE = 1 / 8  # and one that grows by this much more has been given the rest of what it wanted
_CONTENDER_SHARE = 1 / 2  # a job with less of the largest growth is passed over, however long it has grown


def users_of_room(now: float, jobs: Iterable[Job], trend: Trend) -> list[tuple[Job, Run]]:
    """List the jobs whose growth is large and unfinished, the likeliest leak first: by bytes times duration."""
    found = []
    for job in jobs:
        runs = [run for run in (_unfinished_growth(now, job, trend), _refused_growth(now, job)) if run]
        if runs:
            found.append((job, max(runs, key=lambda run: run.weight)))
    largest_bytes = max((run.bytes for _, run in found), default=0)
    contenders = [(job, run) for job, run in found if run.bytes >= _CONTENDER_SHARE * largest_bytes]
    return sorted(contenders, key=lambda contender: -contender[1].weight)


def growth_at_refusal(now: float, job: Job, trend: Trend) -> GrowthAtRefusal | None:
    """Record a job's growth at its refusal, so that it can be blamed after it stops growing.

    Return its earlier record if this growth is not what used up the room.
    """
    run = _unfinished_growth(now, job, trend) or _unfinished_growth(now, job, trend, refused=True)
    available = trend.level.available
    if not run or available >= max(trend.thresholds.warn_bytes, run.bytes / 2):
        return job.growth_at_refusal
    if available < _LIVABLE_RESERVES * trend.thresholds.reserve_bytes:
        return GrowthAtRefusal(run, job.growth.total, math.inf)
    return GrowthAtRefusal(run, job.growth.total, now + _REFUSAL_COUNTS_FOR_S)


def _unfinished_growth(now: float, job: Job, trend: Trend, refused: bool = False) -> Run | None:
    """Find the job's current run of growth, if that is large."""
    series = job.growth.measured
    large_bytes = trend.thresholds.total_bytes * _LARGE_PERCENT_OF_RAM // 100
    above_lowest_bytes = series.latest - min(series.values, default=0)
    if above_lowest_bytes < large_bytes and series.latest < large_bytes:
        return None  # only to save the work
    run = unfinished(series, now, trend.thresholds.noise_bytes, job.stopped_at, refused)
    return run if run and run.bytes >= large_bytes else None


def _refused_growth(now: float, job: Job) -> Run | None:
    """Return the growth that a refusal ended, for as long as the job stays at about that size."""
    record = job.growth_at_refusal
    if not record or now > record.lapses_at or record.run.until < job.stopped_at:
        return None
    change_bytes = job.growth.total - record.total
    has_released = change_bytes <= -_RELEASED_SHARE * record.run.bytes
    has_resumed = change_bytes >= _RESUMED_SHARE * record.run.bytes
    return None if has_released or has_resumed else record.run
