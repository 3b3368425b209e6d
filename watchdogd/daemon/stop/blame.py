"""Which job used up the room. It need not be the one that took the last of it."""

import math
from collections.abc import Iterable

from watchdogd.daemon.view.trend import Trend
from watchdogd.host.model import CutShort, Job
from watchdogd.host.runs import Run, unfinished

# By then the others have shown that they can live in the room that it left.
_STANDS_FOR_S = 4 * 3600.0


def _large_bytes(trend: Trend) -> int:
    """Less than this has not used up a host, and may be a cache that is warming."""
    return trend.thresholds.total_bytes // 25


def _going_on(now: float, job: Job, trend: Trend, refused: bool = False) -> Run | None:
    series = job.growth.measured
    if series.latest - min(series.values, default=0) < _large_bytes(trend) > series.latest:
        return None  # only to save the work
    run = unfinished(series, now, trend.thresholds.noise_bytes, job.paid_until, refused)
    return run if run and run.bytes >= _large_bytes(trend) else None


def cut_short(now: float, job: Job, trend: Trend) -> CutShort | None:
    """What a job has to its name once the host has refused it. From then on it is flat, but not by choice."""
    run = _going_on(now, job, trend) or _going_on(now, job, trend, refused=True)
    used_it_up = run and trend.level.available < max(trend.thresholds.warn_bytes, run.bytes / 2)
    left_nothing = trend.level.available < 2 * trend.thresholds.reserve_bytes
    lapses_at = math.inf if left_nothing else now + _STANDS_FOR_S
    return CutShort(run, job.growth.total, lapses_at) if run and used_it_up else job.cut_short


def _still_stands(now: float, job: Job) -> Run | None:
    """Not if it has let go of that memory, or has since been given the rest of what it wanted."""
    if not job.cut_short or now > job.cut_short.lapses_at or job.cut_short.run.until < job.paid_until:
        return None
    run = job.cut_short.run
    return run if -run.bytes / 2 < job.growth.total - job.cut_short.total < run.bytes / 8 else None


def users_of_room(now: float, jobs: Iterable[Job], trend: Trend) -> list[tuple[Job, Run]]:
    """The jobs whose growth is large and has not finished, the likeliest leak first."""
    found = []
    for job in jobs:
        if runs := list(filter(None, (_going_on(now, job, trend), _still_stands(now, job)))):
            found.append((job, max(runs, key=lambda run: run.weight)))
    largest = max((run.bytes for _, run in found), default=0)
    return sorted((pair for pair in found if 2 * pair[1].bytes >= largest), key=lambda pair: -pair[1].weight)
