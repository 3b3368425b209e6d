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
STALL_SHARE = 0.2
STALL_WINDOW_S = 10.0
RECENT_S = 30.0
CALM_PAUSE_S = 1.0
SHORTEST_PAUSE_S = 0.004
# Close to the floor. A host that has been flat for a while may stay there for weeks, and must stay cheap.
_FLAT_PAUSE_S, _UNSETTLED_PAUSE_S = 0.1, 0.01
# What several processes can fault in together. The probes report anything faster.
_FASTEST_UNGATED_BYTES_PER_S = 8 * GIB


def explains(grown_bytes: float, fall_bytes: float) -> bool:
    """Whether a job's growth is the cause of the host's fall."""
    return 2 * grown_bytes > fall_bytes


def last_stretch(newest_first: Iterable[tuple[T, float]], spare: float, enough: float) -> tuple[T | None, int]:
    """Where the fall to `spare` began, and its size: the last point with `enough` more, or else the highest."""
    start, fall = None, 0.0
    for point, value in newest_first:
        if value - spare > fall:
            start, fall = point, value - spare
        if fall >= enough:
            break
    return start, int(fall)


class Trend:
    def __init__(self, thresholds: Thresholds, level: Level, pressure: Pressure) -> None:
        self.thresholds, self.level = thresholds, level
        self.spare = Series(level.spare)
        self._swappable = Series(level.swappable - level.swap_free)  # a page that goes to swap leaves it unchanged
        self._stalled_s, self._reclaims = map(Series, pressure)
        self.low_at = self._fell_at = -math.inf

    def observe(self, now: float, level: Level, pressure: Pressure) -> None:
        self.level = level
        self.spare.record(now, level.spare)
        values = (level.swappable - level.swap_free, *pressure)
        for series, value in zip((self._swappable, self._stalled_s, self._reclaims), values, strict=True):
            if value != series.latest:
                series.record(now, value)
        if self.fall_since(now - 1) > self.thresholds.noise_bytes:
            self._fell_at = now
        if level.available < self.thresholds.warn_bytes:
            self.low_at = now

    def fall_since(self, then: float) -> int:
        return -int(self.spare.since(then))

    def room_for_growth(self, since: float, taken: int) -> int:
        """What is left for growth like that which has `taken` these bytes."""
        return room_for_growth(self.level, min(taken, self.fall_since(since)), int(self._swappable.since(since)))

    def stall_share(self, now: float, window_s: float) -> float:
        return self._stalled_s.since(now - window_s) / window_s

    def stalled(self, now: float) -> bool:
        half = STALL_WINDOW_S / 2
        recent = self.stall_share(now, half)
        earlier = 2 * self.stall_share(now, STALL_WINDOW_S) - recent
        return min(recent, earlier) > STALL_SHARE and bool(self._reclaims.since(now - half))

    def pause_s(self, now: float) -> float:
        """How long the loop may sleep and still reach the floor first."""
        level, floor = self.level, self.thresholds.floor_bytes
        distance = level.available - floor
        if distance <= 0:
            distance += swap_room(level)
        rate = max(self.fall_since(now - window) / window for window in (0.1, 1.0))
        fell = now - self._fell_at < RECENT_S or self.fall_since(now - RECENT_S) > self.thresholds.noise_bytes
        unsettled = fell and level.available < self.thresholds.warn_bytes
        pause = max(_UNSETTLED_PAUSE_S if unsettled else _FLAT_PAUSE_S, abs(distance) / _FASTEST_UNGATED_BYTES_PER_S)
        if rate > self.thresholds.noise_bytes / 4:
            pause = min(pause, abs(distance + floor - self.floor_at(rate)) / rate / 4)
        return min(CALM_PAUSE_S, max(SHORTEST_PAUSE_S, pause))

    def nears_floor(self, now: float) -> bool:
        """Whether the last second's fall would reach it in another."""
        return self.fall_since(now - 1) > max(
            self.level.available - self.thresholds.floor_bytes, self.thresholds.noise_bytes / 4
        )

    def floor_at(self, bytes_per_s: float) -> float:
        """The floor for growth this fast. Never above the reserve: one large step in NVML looks like a huge rate."""
        return min(self.thresholds.reserve_bytes, self.thresholds.floor_bytes + max(0, bytes_per_s) * REACTION_S)
