"""Tells growth that goes on from a single step or a load that has finished, by the shape of a size over time.

Only what was taken and kept counts, so a checkpoint that comes and goes is no growth. The last rises are steady growth
if each third of them came at about the same pace, and the next one is not overdue.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from watchdogd.host.series import Series

_LOOKS_BACK_S = 3600.0  # a size that has not grown in this time is not looked into
_RISE_SHARE_OF_NOISE = 1 / 4  # the smallest step that counts as a rise
_PARTS = 3  # a stretch is cut into this many, so it has at least one rise more
_PACE_FACTOR = 3  # by which the parts of a stretch, or two stretches of one trend, may differ
_SHORTEST_S = 0.2  # rises that come closer together are one step, seen in pieces
_RATE_OVER_S = 10.0  # long enough for a loop's own memory to count little, and short enough to follow a change
_PAUSE_FACTOR = 2  # growth has ended once it has paused for this many times as long as it lately did
_HARMLESS_PAUSE_S = 2.0  # no shorter pause ends growth that has lasted this long, however fast its rises came


class SteadyGrowth(NamedTuple):
    duration_s: float
    grown_bytes: int
    bytes_per_s: float
    step_bytes: int  # by how much it jumps, or 0 if its rises come too fast to be told apart
    last_rise_at: float


class _Rise(NamedTuple):
    time: float
    size: float


def steady_growth(now: float, series: Series, noise_bytes: int) -> SteadyGrowth | None:
    """Measure the growth that is going on, as far back as it has kept its pace. Return None if there is none."""
    if series.change_since(now - _LOOKS_BACK_S) < max(noise_bytes, 1):
        return None
    found = None
    for stretch in _stretches(_lasting_rises(series, noise_bytes * _RISE_SHARE_OF_NOISE)):
        duration_s = stretch[-1].time - stretch[0].time
        grown_bytes = int(stretch[-1].size - stretch[0].size)
        if grown_bytes < noise_bytes or duration_s < _SHORTEST_S or not _is_steady(now, stretch):
            continue
        pace = grown_bytes / duration_s
        if found and not _are_alike([pace, found.bytes_per_s]):
            break  # it grew before this too, for some other reason
        if found and found.duration_s >= _RATE_OVER_S:
            pace = found.bytes_per_s
        pause_s = duration_s / (len(stretch) - 1)
        step_bytes = int(pace * pause_s) if pause_s >= _HARMLESS_PAUSE_S else 0
        found = SteadyGrowth(duration_s, grown_bytes, pace, step_bytes, stretch[-1].time)
    return found


def _lasting_rises(series: Series, step_bytes: float) -> list[_Rise]:
    """Reduce a size to what was taken and never given back, in rises of at least `step_bytes`."""
    # For each point, the lowest that the size has been from then on.
    floors = list(itertools.accumulate(reversed(series.values), min))
    floors.reverse()
    size = min(floors[0], series.first)
    rises = []
    for time, floor in zip(series.times, floors, strict=True):
        if floor - size >= step_bytes:
            rises.append(_Rise(time, floor))
            size = floor
    return rises


def _stretches(rises: list[_Rise]) -> Iterator[list[_Rise]]:
    """Yield ever longer tails of the rises, each of which can be cut into equal parts: the last 4, 7, 10 and so on."""
    part_length = 1
    while _PARTS * part_length < len(rises):
        yield rises[-_PARTS * part_length - 1 :]
        part_length += 1 + part_length // 4


def _is_steady(now: float, stretch: list[_Rise]) -> bool:
    part_length = len(stretch) // _PARTS
    paces = []
    for first, last in itertools.pairwise(stretch[::part_length]):
        if last.time == first.time:
            return False
        paces.append((last.size - first.size) / (last.time - first.time))
    if not _are_alike(paces):
        return False
    last_part = stretch[-part_length - 1 :]
    longest_pause_s = max(later.time - earlier.time for earlier, later in itertools.pairwise(last_part))
    harmless_s = min(_HARMLESS_PAUSE_S, stretch[-1].time - stretch[0].time)
    return now - stretch[-1].time <= max(harmless_s, _PAUSE_FACTOR * longest_pause_s)


def _are_alike(paces: Sequence[float]) -> bool:
    return max(paces) <= _PACE_FACTOR * min(paces)
