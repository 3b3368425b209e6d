"""A value over time, in bounded memory: exact for the recent past, and coarser with age."""

import bisect
from array import array

_THIN_ABOVE = 384
_WIDEST_GAP = 1 / 8  # as a share of its age


class Series:
    __slots__ = ("first", "times", "values")

    def __init__(self, first: float = 0) -> None:
        self.first = first
        self.times = array("d")
        self.values = array("d")

    @property
    def latest(self) -> float:
        return self.values[-1] if self.values else self.first

    def record(self, now: float, value: float) -> None:
        self.times.append(now)
        self.values.append(value)
        if len(self.times) > _THIN_ABOVE:
            self._thin(now)

    def at(self, when: float) -> float:
        index = bisect.bisect_right(self.times, when)
        return self.values[index - 1] if index else self.first

    def since(self, then: float) -> float:
        return self.latest - self.at(then)

    def _thin(self, now: float) -> None:
        kept = [len(self.times) - 1]
        for index in range(len(self.times) - 2, -1, -1):
            newer = self.times[kept[-1]]
            # By the gap that dropping it would leave, or gaps would widen with every thinning.
            if not index or newer - self.times[index - 1] > max((now - newer) * _WIDEST_GAP, 0.01):
                kept.append(index)
        self.times = array("d", (self.times[index] for index in reversed(kept)))
        self.values = array("d", (self.values[index] for index in reversed(kept)))
