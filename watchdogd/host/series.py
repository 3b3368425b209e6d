"""A value over time, in bounded memory."""

import bisect
import math
from array import array
from collections.abc import Iterator

_MAX_POINTS = 384  # 6 KiB, and the daemon keeps several series for each job
# Thinning leaves no gap wider than this share of its age, so the error is in proportion to the time asked about.
_MAX_GAP_SHARE = 1 / 8
_HARMLESS_GAP_S = 0.01  # a gap this short is allowed at any age


class Series:
    """A value that changes in steps. Its recent past is exact, and its older past coarser."""

    __slots__ = ("first", "times", "values")

    def __init__(self, first: float = 0) -> None:
        self.first = first  # the value before the first point
        self.times = array("d")
        self.values = array("d")

    @property
    def latest(self) -> float:
        return self.values[-1] if self.values else self.first

    def record(self, now: float, value: float) -> None:
        self.times.append(now)
        self.values.append(value)
        if len(self.times) > _MAX_POINTS:
            self._thin(now)

    def record_if_changed(self, now: float, value: float) -> None:
        if value != self.latest:
            self.record(now, value)

    def at(self, when: float) -> float:
        points_by_then = bisect.bisect_right(self.times, when)
        if points_by_then == 0:
            return self.first
        return self.values[points_by_then - 1]

    def change_since(self, then: float) -> float:
        """Return by how much the value has changed since a time."""
        return self.latest - self.at(then)

    def lowest_since(self, then: float) -> float:
        points_by_then = bisect.bisect_right(self.times, then)
        return min([self.at(then), *self.values[points_by_then:]])

    def newest_first(self) -> Iterator[tuple[float, float]]:
        """Walk back through the points, each a time and a value."""
        return zip(reversed(self.times), reversed(self.values), strict=True)

    def reached_at(self, value: float) -> float:
        """Return when it first had at least this value, or infinity if it never has."""
        return next((time for time, each in zip(self.times, self.values, strict=True) if each >= value), math.inf)

    def _thin(self, now: float) -> None:
        """Drop each point whose loss leaves only a small gap for its age. The oldest and the newest stay."""
        newest = len(self.times) - 1
        kept = [newest]
        for index in reversed(range(1, newest)):
            next_kept_at = self.times[kept[-1]]
            # Judge by the gap that dropping the point would leave, or gaps would widen with every thinning.
            gap_s = next_kept_at - self.times[index - 1]
            allowed_s = max((now - next_kept_at) * _MAX_GAP_SHARE, _HARMLESS_GAP_S)
            if gap_s > allowed_s:
                kept.append(index)
        kept.append(0)
        kept.reverse()
        self.times = array("d", [self.times[index] for index in kept])
        self.values = array("d", [self.values[index] for index in kept])
