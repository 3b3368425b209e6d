"""What to take back, mildest first, and no more than the need calls for."""

from collections.abc import Mapping
from typing import NamedTuple

from watchdogd.daemon.view.trend import RECENT_S, STALL_SHARE, STALL_WINDOW_S, Trend
from watchdogd.host.memory import swap_room

# A retry loop must not keep the host's caches empty.
_CACHE_EVERY_S = 60.0
_CMA_CACHE_EVERY_S = 5.0  # sooner, or a job would be refused on a doubt that can be settled


class Spare(NamedTuple):
    """The bytes that each step could give."""

    orphans: int
    pools: int = 0
    pools_at_most: int = 0
    cache: int = 0

    @property
    def total(self) -> int:
        return self.orphans + self.pools_at_most + self.cache


class Plan(NamedTuple):
    empty_pools: bool
    hurry_orphans: bool
    drop_cache: bool


def plan(need_bytes: int, spare: Spare, stalled: bool) -> Plan:
    drop_cache = stalled or (spare.cache > 0 and spare.pools_at_most + spare.orphans < need_bytes)
    return Plan(spare.pools_at_most > 0, stalled or spare.pools < need_bytes, drop_cache)


def cache_bytes(meminfo: Mapping[str, int], cma_cache: int, dropped_ago_s: float, noise_bytes: int) -> int:
    """What dropping the page cache would add to the gate's headroom, which already counts most of it."""
    clean = max(0, meminfo.get("Active(file)", 0) + meminfo.get("Inactive(file)", 0) - meminfo.get("Mapped", 0))
    in_doubt = min(clean, cma_cache)
    in_doubt *= in_doubt >= noise_bytes and dropped_ago_s >= _CMA_CACHE_EVERY_S
    held_back = meminfo["MemFree"] + clean - meminfo["MemAvailable"]
    return in_doubt + (max(0, min(clean, held_back) // 2) if dropped_ago_s >= _CACHE_EVERY_S else 0)


def swappable_bytes(now: float, trend: Trend) -> int:
    """What the gate may send to swap. Nothing while the host stalls: that is the last lot coming back."""
    return swap_room(trend.level) if trend.stall_share(now, STALL_WINDOW_S) < STALL_SHARE / 4 else 0


def routine_need(now: float, trend: Trend, pooled_bytes: int) -> int | None:
    """What a low host needs with no call waiting: 0 for the pools alone, 1 for the next step too, or no reclaim."""
    short = trend.level.available < trend.thresholds.reserve_bytes
    falling = trend.fall_since(now - RECENT_S) > trend.thresholds.noise_bytes
    return int(short) if pooled_bytes or (short and falling) else None
