"""Telling growth that goes on from a load that has finished, by the shape of a size over time."""

import bisect
import itertools
from typing import NamedTuple

from watchdogd.host.series import Series

# Growth is sustained if each of this many equal spans has some. A few loads, however large, are not.
_SPANS = 6
_SHORTEST_S, _LONGER_BY = 0.25, 1.25
_SHORTEST_PAUSE_S = 2.0
_LONGEST_LOAD_S = 1800.0  # growth that has gone on for longer may be uneven, and is given a whole span to resume


class Run(NamedTuple):
    """Sustained growth."""

    since: float
    until: float
    bytes: int  # at the pace of its slowest span, so that a load within it adds nothing

    @property
    def weight(self) -> float:
        """A leak goes on for longer than a load or a checkpoint does."""
        return self.bytes * (self.until - self.since)


def kept(series: Series, step: float) -> Series:
    """What was taken and has not been given back, in rises of at least `step`. It has no bursts and no jitter."""
    *floors, first = itertools.accumulate((*reversed(series.values), series.first), min)
    rises = Series(first)
    for time, floor in zip(series.times, reversed(floors), strict=True):
        if floor - rises.latest >= step:
            rises.times.append(time)
            rises.values.append(floor)
    return rises


def has_ended(rises: Series, now: float, since: float) -> bool:
    """Whether growth that began then has now paused for twice as long as it lately did."""
    if not rises.times:
        return True
    last = rises.times[-1]
    lately = rises.times[max(0, bisect.bisect_left(rises.times, last - (last - since) / 3) - 1) :]
    gaps = (later - max(earlier, since) for earlier, later in itertools.pairwise(lately))
    uneven_s = (last - since) / _SPANS if last - since > _LONGEST_LOAD_S else 0
    return now - last > max(_SHORTEST_PAUSE_S, 2 * max(gaps, default=0), uneven_s)


def unfinished(series: Series, now: float, step: float, not_before: float, refused: bool = False) -> Run | None:
    """The weightiest run that is still going on. A job that is being `refused` is asking for more, so less will do."""
    rises, runs, spans = kept(series, step), [], _SPANS // 2 if refused else _SPANS
    span_s = _SHORTEST_S / spans
    while rises.times and (since := rises.times[-1] - span_s * spans) > max(not_before, rises.times[0] - span_s):
        marks = [rises.at(rises.times[-1] - span_s * back) for back in range(spans + 1)]
        if least := min(later - earlier for later, earlier in itertools.pairwise(marks)):
            runs.append(Run(since, rises.times[-1], int(least * spans)))
        span_s *= _LONGER_BY
    going_on = (run for run in runs if refused or not has_ended(rises, now, run.since))
    return max(going_on, key=lambda run: run.weight, default=None)


def _pace(rises: Series, since: float, until: float) -> float | None:
    """From one rise to another, so that it does not matter where between two steps the window begins."""
    first, last = bisect.bisect_left(rises.times, since), bisect.bisect_right(rises.times, until) - 1
    if last <= first or rises.times[last] == rises.times[first]:
        return None
    return (rises.values[last] - rises.values[first]) / (rises.times[last] - rises.times[first])


def rate(rises: Series, now: float, window_s: float) -> float:
    """Bytes a second in that window, measured over as much more of the past as had the same pace."""
    best = recent = _pace(rises, now - window_s, now) or rises.since(now - window_s) / window_s
    for longer_s in (window_s * 2**doubling for doubling in range(1, 8)):
        middle = (max(now - longer_s, rises.times[0]) + now) / 2 if rises.times else now
        older, newer = _pace(rises, now - longer_s, middle), _pace(rises, middle, now)
        if older and newer and abs(older - newer) < newer / 6 and recent / 2 < newer < recent * 2:
            best = _pace(rises, now - longer_s, now) or best
    return best
