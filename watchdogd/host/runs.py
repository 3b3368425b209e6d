"""Tells growth that goes on from a load that has finished, by the shape of a size over time.

Growth is what a job took and has kept, so a checkpoint that comes and goes is none. A run is a period in each sixth of
which the size rose. A few loads, however large, do not make one. A run has ended once it has paused for twice as long
as it lately did.
"""

import bisect
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from watchdogd.host.series import Series

_SPANS = 6  # a run must rise in each of this many equal spans
_SPANS_IF_REFUSED = 3  # a job that is being refused is asking for more, so less evidence will do
# The periods that are tried as runs start at this length, and each is longer than the last by this factor.
_SHORTEST_PERIOD_S = 0.25
_PERIOD_FACTOR = 1.25

_SHORTEST_PAUSE_S = 2.0  # no shorter pause ends a run, however fast its rises came, unless the run was shorter still
_PAUSE_FACTOR = 2  # a pause ends a run if it is this many times the longest recent one
_RECENT_DIVISOR = 3  # the last third of a run is recent
_LONGEST_LOAD_S = 1800.0  # growth that has gone on for longer may be uneven, and is given a whole span to resume

_WINDOW_DOUBLINGS = 7  # a rate is measured over at most 128 times the window that was asked for
_EVEN_PACE_DIVISOR = 6  # a window's pace is even if its halves differ by less than a sixth


class Run(NamedTuple):
    """A period of sustained growth."""

    since: float
    until: float
    bytes: int  # at the pace of its slowest span, so that a load within it adds nothing

    @property
    def weight(self) -> float:
        """Rank the run by size times duration, since a leak goes on for longer than a load or a checkpoint does."""
        return self.bytes * (self.until - self.since)


def lasting_rises(series: Series, step: float) -> Series:
    """Reduce a size to what was taken and never given back, in rises of at least `step`, with no bursts or jitter."""
    # For each point, the lowest that the size has been from then on.
    floors = list(itertools.accumulate(reversed(series.values), min))
    floors.reverse()
    first = series.first
    if floors:
        first = min(floors[0], first)

    rises = Series(first)
    for time, floor in zip(series.times, floors, strict=True):
        if floor - rises.latest >= step:
            # Not record(), which would thin the rises and so change the pauses between them.
            rises.times.append(time)
            rises.values.append(floor)
    return rises


def has_ended(rises: Series, now: float, since: float) -> bool:
    """Tell whether growth that began at `since` has now paused for twice as long as it lately did."""
    if not rises.times:
        return True
    last_rise_at = rises.times[-1]
    duration_s = last_rise_at - since

    # Start one rise early, to include the pause that reaches into the recent part.
    first_recent = bisect.bisect_left(rises.times, last_rise_at - duration_s / _RECENT_DIVISOR)
    recent_times = rises.times[max(0, first_recent - 1) :]
    pauses_s = [later - max(earlier, since) for earlier, later in itertools.pairwise(recent_times)]

    shortest_s = min(_SHORTEST_PAUSE_S, duration_s)
    allowed_s = max(shortest_s, _PAUSE_FACTOR * max(pauses_s, default=0))
    if duration_s > _LONGEST_LOAD_S:
        allowed_s = max(allowed_s, duration_s / _SPANS)
    return now - last_rise_at > allowed_s


def unfinished(series: Series, now: float, step: float, not_before: float, refused: bool = False) -> Run | None:
    """Find the weightiest run that began after `not_before` and is still going on, in rises of at least `step`.

    A job that is being `refused` cannot grow, so its runs never count as ended.
    """
    rises = lasting_rises(series, step)
    if refused:
        runs = list(_runs(rises, _SPANS_IF_REFUSED, not_before))
    else:
        runs = [run for run in _runs(rises, _SPANS, not_before) if not has_ended(rises, now, run.since)]
    return max(runs, key=lambda run: run.weight, default=None)


def _runs(rises: Series, spans: int, not_before: float) -> Iterator[Run]:
    """Try ever longer periods that end at the last rise, and yield those that rose in each of their spans."""
    if not rises.times:
        return
    until = rises.times[-1]
    span_s = _SHORTEST_PERIOD_S / spans
    while True:
        since = until - span_s * spans
        first_span_is_empty = since <= rises.times[0] - span_s
        if since <= not_before or first_span_is_empty:
            return
        sizes_newest_first = [rises.at(until - span_s * back) for back in range(spans + 1)]
        least_rise = min(later - earlier for later, earlier in itertools.pairwise(sizes_newest_first))
        if least_rise:
            yield Run(since, until, int(least_rise * spans))
        span_s *= _PERIOD_FACTOR


def rate(rises: Series, now: float, window_s: float) -> float:
    """Measure the bytes a second in the last `window_s`, over as much more of the past as had the same pace."""
    recent = _pace(rises, now - window_s, now)
    if not recent:
        recent = rises.since(now - window_s) / window_s
    if not rises.times:
        return recent

    best = recent
    for doublings in range(1, _WINDOW_DOUBLINGS + 1):
        since = now - window_s * 2**doublings
        middle = (max(since, rises.times[0]) + now) / 2
        older = _pace(rises, since, middle)
        newer = _pace(rises, middle, now)
        if not older or not newer:
            continue
        is_even = abs(older - newer) < newer / _EVEN_PACE_DIVISOR
        is_like_recent = recent / 2 < newer < recent * 2
        if is_even and is_like_recent:
            best = _pace(rises, since, now) or best
    return best


def _pace(rises: Series, since: float, until: float) -> float | None:
    """Measure the bytes a second from a window's first rise to its last. Return None if it has fewer than two.

    That way it does not matter where between two rises the window begins.
    """
    first = bisect.bisect_left(rises.times, since)
    last = bisect.bisect_right(rises.times, until) - 1
    if last <= first:
        return None
    duration_s = rises.times[last] - rises.times[first]
    if duration_s == 0:
        return None
    return (rises.values[last] - rises.values[first]) / duration_s
