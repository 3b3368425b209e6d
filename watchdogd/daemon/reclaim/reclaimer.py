"""Takes what is free to take before anyone is harmed: the driver's pools, orphans and the page cache."""

import asyncio
import logging
import math
import time
from collections.abc import Callable
from functools import partial
from typing import Protocol

from watchdogd.base import tasks
from watchdogd.base.tasks import errors_logged
from watchdogd.base.units import format_size
from watchdogd.base.workers import Workers
from watchdogd.daemon.alerts import Alerts
from watchdogd.daemon.mode import Mode
from watchdogd.daemon.reclaim.evictor import Evictor
from watchdogd.daemon.reclaim.free_lists import FreeLists
from watchdogd.daemon.reclaim.rules import Spare, cache_bytes, plan, routine_need
from watchdogd.daemon.view.view import HostView
from watchdogd.host.actions.reclaim import PAGE_CACHE_TOO, SHRINKERS, drop_caches

_ROUTINE_EVERY_S = 5.0
log = logging.getLogger(__name__)


class Orphans(Protocol):
    def reclaimable_bytes(self) -> int: ...

    def hurry(self) -> list[asyncio.Future[None]]: ...


class Reclaimer:
    def __init__(self, mode: Mode, view: HostView, alerts: Alerts, orphans: Orphans) -> None:
        self._mode, self._view, self._alerts, self._orphans = mode, view, alerts, orphans
        self._worker = Workers("reclaim")
        self._free_lists = FreeLists(mode, view)
        self._evictor = Evictor(mode, view, self._worker)
        self._drops: dict[int, asyncio.Future[None]] = {}  # the latest of each kind
        self._cache_dropped_at = self._routine_at = -math.inf

    @property
    def _host_wide(self) -> bool:
        return self._mode.config.reclaim and self._mode.acting and self._mode.config.only_under is None

    def update(self, now: float) -> None:
        trend = self._view.trend
        if trend.level.available < trend.thresholds.warn_bytes and now - self._routine_at > _ROUTINE_EVERY_S:
            self._routine_at = now
            if (need := routine_need(now, trend, self._view.breakdown.pooled_bytes())) is not None:
                tasks.spawn(self.reclaim(need))

    def spare(self) -> Spare:
        view, orphans = self._view, self._orphans.reclaimable_bytes()
        if not self._host_wide:
            return Spare(orphans)
        age_s = time.monotonic() - self._cache_dropped_at
        cache = cache_bytes(view.host.meminfo(), view.host.level().cma_cache, age_s, view.thresholds.noise_bytes)
        return Spare(orphans, view.breakdown.pooled_bytes(), view.breakdown.pooled_bytes(at_most=True), cache)

    async def reclaim(self, need_bytes: int, stalled: bool = False, deadline: float = math.inf) -> None:
        """Returns by the deadline at the latest."""
        deadline = min(deadline, time.monotonic() + self._mode.config.reclaim_deadline_s)
        goal, wanted = self._view.host.level().available + need_bytes, plan(need_bytes, self.spare(), stalled)
        steps = self._orphans.hurry() if wanted.hurry_orphans else []
        if self._host_wide and (wanted.empty_pools or wanted.drop_cache):
            steps.append(self._join_drop(PAGE_CACHE_TOO if wanted.drop_cache else SHRINKERS))
        for step in steps:
            with errors_logged():
                await tasks.within(deadline - time.monotonic(), step)
        await self._free_lists.drain(goal, deadline)  # last, since what the steps free may land on those lists

    async def drainable_bytes(self, deadline: float) -> int:
        """Return how much freed memory waits on the kernel's per-CPU lists, where MemAvailable does not count it."""
        return await self._free_lists.drainable_bytes(deadline)

    async def drain_free_lists(self, goal_bytes: int, deadline: float) -> None:
        """Drain those lists until `goal_bytes` is available. It costs nobody anything."""
        await self._free_lists.drain(goal_bytes, deadline)

    def evictable_bytes(self) -> int:
        """Return how much room ZFS's ARC and swap could give now."""
        return sum(self._evictor.sources().values())

    async def evict(self, need_bytes: int, deadline: float, is_wanted: Callable[[], bool]) -> None:
        """Make room from ZFS's ARC and by swapping, which is slow, for as long as it is wanted."""
        await self._evictor.evict(need_bytes, deadline, is_wanted)

    def _join_drop(self, what: int) -> asyncio.Future[None]:
        """Joins a drop under way if it covers as much, and otherwise queues another."""
        for kind in (PAGE_CACHE_TOO, what):
            if kind in self._drops and not self._drops[kind].done():
                return self._drops[kind]
        self._drops[what] = tasks.spawn(self._drop(what))
        return self._drops[what]

    async def _drop(self, what: int) -> None:
        view = self._view
        if what == PAGE_CACHE_TOO:
            self._cache_dropped_at = time.monotonic()
        before, failure = await view.unused_bytes(), await self._worker.run(partial(drop_caches, what))
        self._alerts.degraded("reclaim", f"Cannot reclaim: {failure}. Run as root." if failure else None)
        view.read_ledger()
        view.breakdown.pools_emptied(not failure)
        if not failure:
            sources = ["the driver's pools"] * view.breakdown.has_pools + ["the page cache"] * (what != SHRINKERS)
            log.info(
                f"Reclaimed {format_size(max(0, await view.unused_bytes() - before))} from {' and '.join(sources)}."
            )
