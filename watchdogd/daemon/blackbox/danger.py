"""When the host may be about to die, so that the recorder should sample fast and sync."""

import math
from typing import NamedTuple

from watchdogd.daemon.view.trend import Trend

LINGER_S = 30.0
HORIZON_S = 10.0
_STALL_SHARE = 0.1


class Danger(NamedTuple):
    lowest: float = math.inf
    seen_at: float = -math.inf

    def is_near(self, now: float) -> bool:
        return now - self.seen_at < LINGER_S

    def after(self, now: float, trend: Trend, in_flight_bytes: int) -> "Danger":
        """The state after a sample. Low but flat is no danger: it may last for weeks, and the flash would wear."""
        level, thresholds = trend.level, trend.thresholds
        spare, room = level.spare, level.available - thresholds.reserve_bytes
        new_low = spare < self.lowest - thresholds.noise_bytes / 2
        sinking = new_low and self.lowest < math.inf and level.available < thresholds.warn_bytes
        fall = trend.fall_since(now - 1)
        rushing = new_low and fall > thresholds.noise_bytes and fall * HORIZON_S > room
        # One cgroup that thrashes shows as a stall too, with the host's memory untouched.
        stalling = trend.stall_share(now, 2) > _STALL_SHARE and (
            level.available < 2 * thresholds.warn_bytes or trend.stalled(now)
        )
        # The mark follows a rise only at a distance, so that a workload's own swings make no new lows.
        lowest = spare if new_low else max(self.lowest, spare - 16 * thresholds.noise_bytes)
        return Danger(lowest, now if sinking or rushing or stalling or in_flight_bytes > room else self.seen_at)
