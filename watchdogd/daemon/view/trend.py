"""The host's memory and stalls over time, and how closely they must be watched."""

import math
from collections.abc import Iterable
from typing import TypeVar

from watchdogd.base.units import GIB
from watchdogd.host.memory import room_for_growth, swap_room
from watchdogd.host.sensors.host import Level, Pressure
from watchdogd.host.series import Series
from watchdogd.host.thresholds import Thresholds

T = TypeVar("T")
REACTION_S = 0.05  # from a sample to the freeze, on a loaded host
# A host can stall in reclaim with gigabytes available. A stall is PSI `full` above this share in each half of a window.
STALL_SHARE = 0.2
STALL_WINDOW_S = 10.0
RECENT_S = 30.0  # growth or a fall that is older than this has ended

# How long the loop sleeps between passes. The probes and PSI wake it early.
CALM_SLEEP_S = 1.0
_FLAT_SLEEP_S = 0.1  # close to the floor. A host that is flat may stay there for weeks, and must stay cheap.
_UNSETTLED_SLEEP_S = 0.01  # close to the floor, after a recent fall
_SHORTEST_SLEEP_S = 0.004  # during a fall
_RATE_WINDOWS_S = (0.02, 0.1, 1.0)  # from a burst that has just begun, to a fall that comes in steps
_PASSES_BEFORE_FLOOR = 4  # so that a fall which speeds up is still seen in time
# What several processes can fault in together. The probes report anything faster.
_FASTEST_UNGATED_BYTES_PER_S = 8 * GIB


def is_over_half_of(grown_bytes: float, fall_bytes: float) -> bool:
    """Tell whether growth is the cause of the host's fall, by being more than half of it."""
    return 2 * grown_bytes > fall_bytes


def last_stretch(newest_first: Iterable[tuple[T, float]], latest: float, enough: float) -> tuple[T | None, int]:
    """Find where the fall to `latest` began: at the last point with `enough` more, or else at the highest.

    Return that point and the size of the fall.
    """
    start = None
    fall = 0.0
    for point, value in newest_first:
        if value - latest > fall:
            start = point
            fall = value - latest
        if fall >= enough:
            break
    return start, int(fall)


def _swappable_beyond_swap(level: Level) -> int:
    """Return a figure that rises with swappable memory, but which a page that goes to swap leaves unchanged."""
    return level.swappable - level.swap_free


class Trend:
    """The host's memory over time.

    `available` is RAM that can be had now. `available_with_swap` adds what swap and ZFS's cache could give, so it
    falls only as memory is taken. `room_for_growth` is the part of that which the present growth could use.
    """

    def __init__(self, thresholds: Thresholds, level: Level, pressure: Pressure) -> None:
        self.thresholds = thresholds
        self.level = level
        self.available_with_swap = Series(level.available_with_swap)
        self._fell_at = -math.inf
        self.swappable = Series(_swappable_beyond_swap(level))
        self._stalled_s = Series(pressure.stalled_s)
        self._reclaims = Series(pressure.reclaims)
        self.swapped_in_pages = Series(pressure.swapped_in_pages)
        self.swapped_out_pages = Series(pressure.swapped_out_pages)

    def observe(self, now: float, level: Level, pressure: Pressure) -> None:
        self.level = level
        self.available_with_swap.record(now, level.available_with_swap)
        self.swappable.record_if_changed(now, _swappable_beyond_swap(level))
        self._stalled_s.record_if_changed(now, pressure.stalled_s)
        self._reclaims.record_if_changed(now, pressure.reclaims)
        self.swapped_in_pages.record_if_changed(now, pressure.swapped_in_pages)
        self.swapped_out_pages.record_if_changed(now, pressure.swapped_out_pages)
        if self.fall_since(now - 1) > self.thresholds.noise_bytes:
            self._fell_at = now

    def fall_since(self, then: float) -> int:
        return -int(self.available_with_swap.change_since(then))

    def room_for_growth(self, since: float, taken: int) -> int:
        """Estimate the room for more of the growth that has `taken` these bytes. Swap counts if it can go there."""
        fall_bytes = min(taken, self.fall_since(since))
        return room_for_growth(self.level, fall_bytes, int(self.swappable.change_since(since)))

    def stall_share(self, now: float, window_s: float) -> float:
        return self._stalled_s.change_since(now - window_s) / window_s

    def stalled(self, now: float) -> bool:
        """Tell whether the host is stalling. That takes host-wide reclaim, so one thrashing cgroup does not count."""
        half_s = STALL_WINDOW_S / 2
        second_half = self.stall_share(now, half_s)
        first_half = 2 * self.stall_share(now, STALL_WINDOW_S) - second_half
        return min(first_half, second_half) > STALL_SHARE and bool(self._reclaims.change_since(now - half_s))

    def sleep_s(self, now: float) -> float:
        """Work out how long the loop may sleep and still wake before the host reaches its floor."""
        least_s = _UNSETTLED_SLEEP_S if self._is_unsettled(now) else _FLAT_SLEEP_S
        if_it_began_to_fall_s = max(least_s, abs(self._above_floor_bytes) / _FASTEST_UNGATED_BYTES_PER_S)
        return min(CALM_SLEEP_S, if_it_began_to_fall_s, self.longest_wait_s(now))

    def longest_wait_s(self, now: float) -> float:
        """Work out how long the present fall allows between two passes. That is infinite if nothing falls."""
        rate = max(self.fall_since(now - window_s) / window_s for window_s in _RATE_WINDOWS_S)
        if rate <= 0:
            return math.inf
        reaction_bytes = self.floor_at(rate) - self.thresholds.floor_bytes
        # At the floor or under it, less than the noise still changes nothing. A host may wobble there for weeks.
        distance_bytes = max(self._above_floor_bytes - reaction_bytes, self.thresholds.noise_bytes)
        return max(_SHORTEST_SLEEP_S, distance_bytes / rate / _PASSES_BEFORE_FLOOR)

    @property
    def _above_floor_bytes(self) -> int:
        """How far the host is above its floor. Once RAM is under it, swap counts too."""
        above_bytes = self.level.available - self.thresholds.floor_bytes
        if above_bytes <= 0:
            above_bytes += swap_room(self.level)
        return above_bytes

    def _is_unsettled(self, now: float) -> bool:
        """Tell whether the host is low, and has fallen lately."""
        if self.level.available >= self.thresholds.warn_bytes:
            return False
        return now - self._fell_at < RECENT_S or self.fall_since(now - RECENT_S) > self.thresholds.noise_bytes

    def floor_at(self, bytes_per_s: float) -> float:
        """Raise the floor by what growth this fast takes before it can be frozen.

        The result is never above the reserve, since one large step in NVML looks like a huge rate.
        """
        reaction_bytes = max(0, bytes_per_s) * REACTION_S
        return min(self.thresholds.reserve_bytes, self.thresholds.floor_bytes + reaction_bytes)
