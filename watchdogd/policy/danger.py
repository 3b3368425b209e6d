"""When the host may be about to die, so that the recorder should sample fast and sync."""

import math

from watchdogd.policy.judge import Judge

LINGER_S = 30.0
HORIZON_S = 10.0
_STALL_SHARE = 0.1


class Danger:
    def __init__(self) -> None:
        self._lowest = math.inf
        self._seen_at = -math.inf

    def is_near(self, now: float, judge: Judge, in_flight_bytes: int) -> bool:
        """Low but flat is not danger: a server may run like that for weeks, and the flash would wear."""
        level, limits = judge.level, judge.limits
        spare, room = level.available + level.swap_free, level.available - limits.reserve_bytes
        new_low = spare < self._lowest - limits.noise_bytes / 2
        sinking = new_low and self._lowest < math.inf and level.available < limits.warn_bytes
        # The mark follows a rise only at a distance, so that a workload's own swings make no new lows.
        self._lowest = spare if new_low else max(self._lowest, spare - 16 * limits.noise_bytes)
        fall = judge.fall_since(now - 1)
        rushing = new_low and fall > limits.noise_bytes and fall * HORIZON_S > room
        # One cgroup that thrashes shows as a stall too, with the host's memory untouched.
        stalling = judge.stall_share(now, 2) > _STALL_SHARE and (
            level.available < 2 * limits.warn_bytes or judge.stalled(now)
        )
        if sinking or rushing or stalling or in_flight_bytes > room:
            self._seen_at = now
        return now - self._seen_at < LINGER_S
