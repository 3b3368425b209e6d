"""Whether an amount of memory is growing.

A loop's own memory comes and goes, so only the floor counts: at each moment, the least that has been held since.
"""

import bisect
import itertools
from typing import NamedTuple

from watchdogd.base.units import KIB
from watchdogd.evidence.leaks import LONGEST_S, NOISE_BYTES

# In a watch of a few seconds a real leak has no time to gain that much.
_NOISE_BYTES_PER_S = 192 * KIB
_LEAST_NOISE_BYTES = 256 * KIB
_LEAST_CREEP_BYTES = 64 * KIB  # any process touches a few new pages
ROUND_S = 0.05  # what happens within this time counts as one round of the loop
# Shares of the time. Before the first mark the loop is still replacing what it had. After the last, what it makes may
# be about to go. The marks cut the time between into three parts.
_MARKS = (0.14, 0.36, 0.58, 0.8)
_LEAST_SHARE_OF_A_PART = 0.1  # of the gain. With less, the growth began or ended in the meantime.


class FloorTrend(NamedTuple):
    """What a floor did between the first mark and the last."""

    gain: int = 0
    bytes_per_s: float = 0
    rises: int = 0
    rising_parts: int = 0
    start: float = 0  # the times of those marks
    end: float = 0

    @property
    def is_rising(self) -> bool:
        noise_bytes = min(max(_NOISE_BYTES_PER_S * (self.end - self.start), _LEAST_NOISE_BYTES), NOISE_BYTES)
        return self.gain >= noise_bytes and self.rising_parts > 1

    @property
    def is_creeping(self) -> bool:
        """Whether it keeps rising, at a rate that would pass the noise within the longest watch."""
        is_fast_enough = self.bytes_per_s * LONGEST_S >= NOISE_BYTES
        return is_fast_enough and self.gain >= _LEAST_CREEP_BYTES and self.rising_parts > 1

    @property
    def is_steady(self) -> bool:
        return self.rising_parts == len(_MARKS) - 1


class Floor:
    """The floor of a changing level, kept as a staircase that only goes up."""

    def __init__(self, start: float, level: int = 0) -> None:
        self.level = level
        self._times = [start]
        self._steps = [level]  # since each time, the level has not been below this

    def record(self, time: float, level: int) -> None:
        self.level = level
        steps = self._steps
        if level > steps[-1]:
            if time >= self._times[-1] + ROUND_S:
                self._times.append(time)
                steps.append(level)
        elif level < steps[-1]:
            first_as_high = bisect.bisect_left(steps, level)
            steps[first_as_high:] = [level]
            del self._times[first_as_high + 1 :]

    def at(self, time: float) -> int:
        """Return the least that has been held since a time."""
        return self._steps[self._step_at(time)]

    def trend(self, now: float) -> FloorTrend:
        self.record(now, self.level)  # a rise that came too soon after the last is not yet a step
        start = self._times[0]
        marks = [start + share * (now - start) for share in _MARKS]
        first = self._step_at(marks[0])
        last = self._step_at(marks[-1])
        gain = self._steps[last] - self._steps[first]
        if not gain:
            return FloorTrend(start=marks[0], end=marks[-1])
        parts = [self.at(later) - self.at(earlier) for earlier, later in itertools.pairwise(marks)]
        rising_parts = sum(part >= gain * _LEAST_SHARE_OF_A_PART for part in parts)
        bytes_per_s = gain / (marks[-1] - marks[0])
        if rising_parts == len(parts):
            # From one rise to another, since with few rounds it matters where between two of them a mark falls.
            bytes_per_s = (self._steps[last] - self._steps[first + 1]) / (self._times[last] - self._times[first + 1])
        return FloorTrend(gain, bytes_per_s, last - first, rising_parts, marks[0], marks[-1])

    def _step_at(self, time: float) -> int:
        return max(0, bisect.bisect_right(self._times, time) - 1)


class Account:
    """One measure of a process's memory, such as its RSS."""

    def __init__(self, start: float, level: int) -> None:
        self.floor = Floor(start, level)
        self._first_level = level
        self._peak_times = [start]
        self._peaks = [level]

    def record(self, time: float, level: int) -> None:
        self.floor.record(time, level)
        if level <= self._peaks[-1]:
            return
        if time >= self._peak_times[-1] + ROUND_S:
            self._peak_times.append(time)
            self._peaks.append(level)
        else:
            self._peaks[-1] = level

    def grown_bytes(self, since: float, now: float) -> int:
        """Return the growth since a time. The latest may yet be freed, so it counts only above all earlier peaks."""
        trend = self.floor.trend(now)
        floor_bytes = self.floor.at(trend.end)
        unconfirmed_bytes = max(0, self.floor.level - self._peak_by(trend.end))
        # A level that seldom dips is not always sampled there. Its floor then rises, but nothing else about it does.
        is_higher = floor_bytes - self._first_level >= NOISE_BYTES
        peaks_higher = self._peaks[-1] - self._peak_by(trend.start) >= NOISE_BYTES
        if not (trend.is_steady or is_higher or peaks_higher):
            return unconfirmed_bytes
        return floor_bytes - self.floor.at(min(since, trend.end)) + unconfirmed_bytes

    def _peak_by(self, time: float) -> int:
        return self._peaks[max(0, bisect.bisect_right(self._peak_times, time) - 1)]
