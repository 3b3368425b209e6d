"""Decides what memory to take back: the mildest first, and no more than the need calls for."""

from collections.abc import Mapping
from typing import NamedTuple

from watchdogd.daemon.view.trend import RECENT_S, STALL_SHARE, STALL_WINDOW_S, Trend
from watchdogd.host.memory import swap_room

# A retry loop must not keep the host's caches empty.
_CACHE_EVERY_S = 60.0
# Sooner, or a job would be refused for page cache in the CMA area that a drop could show to be free.
_CMA_CACHE_EVERY_S = 5.0
# If more than this share of what goes to swap comes back, then it was in use.
_COMING_BACK_SHARE = 1 / 4


class Reclaimable(NamedTuple):
    """The bytes that each step could give."""

    orphans: int
    pools: int = 0  # the driver's pools, as estimated
    pools_at_most: int = 0
    cache: int = 0

    @property
    def total(self) -> int:
        return self.orphans + self.pools_at_most + self.cache


class Plan(NamedTuple):
    """The steps of one reclaim."""

    empty_pools: bool
    hurry_orphans: bool
    drop_cache: bool


def plan(need_bytes: int, reclaimable: Reclaimable, stalled: bool) -> Plan:
    """Choose each step only if the milder ones are not enough. A stalled host gets them all."""
    # The pools' size is a guess. In doubt, orphans are hurried, as they go anyway, and the cache is kept.
    needs_cache = reclaimable.pools_at_most + reclaimable.orphans < need_bytes
    return Plan(
        empty_pools=reclaimable.pools_at_most > 0,
        hurry_orphans=stalled or reclaimable.pools < need_bytes,
        drop_cache=stalled or (needs_cache and reclaimable.cache > 0),
    )


def cache_bytes(meminfo: Mapping[str, int], cma_cache: int, dropped_ago_s: float, noise_bytes: int) -> int:
    """Estimate what dropping the page cache would add to the gate's headroom, which already counts most of it."""
    file_bytes = meminfo.get("Active(file)", 0) + meminfo.get("Inactive(file)", 0)
    droppable = max(0, file_bytes - meminfo.get("Mapped", 0))
    gain = 0
    maybe_in_cma = min(droppable, cma_cache)
    if maybe_in_cma >= noise_bytes and dropped_ago_s >= _CMA_CACHE_EVERY_S:
        gain += maybe_in_cma
    if dropped_ago_s >= _CACHE_EVERY_S:
        not_counted_available = meminfo["MemFree"] + droppable - meminfo["MemAvailable"]
        gain += max(0, min(droppable, not_counted_available) // 2)
    return gain


def swappable_bytes(now: float, trend: Trend) -> int:
    """Return what may be sent to swap. It is nothing while the host stalls on the last lot coming back.

    A stall alone does not show that, since writing to swap stalls the writer too.
    """
    since = now - STALL_WINDOW_S
    pages_in = trend.swapped_in_pages.change_since(since)
    pages_out = trend.swapped_out_pages.change_since(since)
    is_coming_back = pages_in > _COMING_BACK_SHARE * pages_out
    if is_coming_back and trend.stall_share(now, STALL_WINDOW_S) >= STALL_SHARE / 4:
        return 0
    return swap_room(trend.level)


def routine_need(now: float, trend: Trend, pooled_bytes: int) -> int | None:
    """Return the need to reclaim for on a low host with no call waiting, or None for no reclaim.

    A need of 0 empties the pools alone. A need of one byte also takes the mildest step that has anything to give.
    """
    is_short = trend.level.available < trend.thresholds.reserve_bytes
    is_falling = trend.fall_since(now - RECENT_S) > trend.thresholds.noise_bytes
    if is_short and (is_falling or pooled_bytes):
        return 1
    if pooled_bytes:
        return 0
    return None
