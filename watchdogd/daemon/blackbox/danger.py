"""When the host may be about to die, so that the recorder should sample fast and sync."""

import math
from typing import NamedTuple

from watchdogd.daemon.view.trend import Trend

LINGER_S = 30.0  # danger lasts this long after its last sign
HORIZON_S = 10.0  # a fall that would reach the reserve within this time is a danger
_STALL_SHARE = 0.1  # half of that at which the daemon acts, so that the record shows a stall's beginning
_STALL_WINDOW_S = 2.0
_TRAILING_NOISES = 16  # `lowest` follows a rise only at this distance, so that a workload's swings make no new lows


class Danger(NamedTuple):
    lowest: float = math.inf  # the least of late that was available, with swap
    seen_at: float = -math.inf

    def is_near(self, now: float) -> bool:
        return now - self.seen_at < LINGER_S

    def after(self, now: float, trend: Trend, in_flight_bytes: int) -> "Danger":
        """Return the state after a sample. Low but flat is no danger: it may last for weeks, and flash would wear."""
        level = trend.level
        thresholds = trend.thresholds
        room_bytes = level.available - thresholds.reserve_bytes
        fall_per_s = trend.fall_since(now - 1)
        is_new_low = level.available_with_swap < self.lowest - thresholds.noise_bytes / 2
        is_first_sample = self.lowest == math.inf

        falls_while_low = is_new_low and not is_first_sample and level.available < thresholds.warn_bytes
        falls_fast = is_new_low and fall_per_s > thresholds.noise_bytes and fall_per_s * HORIZON_S > room_bytes
        in_danger = falls_while_low or falls_fast or _is_stalling(now, trend) or in_flight_bytes > room_bytes

        trailing = max(self.lowest, level.available_with_swap - _TRAILING_NOISES * thresholds.noise_bytes)
        lowest = level.available_with_swap if is_new_low else trailing
        return Danger(lowest, seen_at=now if in_danger else self.seen_at)


def _is_stalling(now: float, trend: Trend) -> bool:
    if trend.stall_share(now, _STALL_WINDOW_S) <= _STALL_SHARE:
        return False
    # One cgroup that thrashes shows as a stall too, with the host's memory untouched.
    return trend.level.available < 2 * trend.thresholds.warn_bytes or trend.stalled(now)
