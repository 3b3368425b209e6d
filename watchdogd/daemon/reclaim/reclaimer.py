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
from watchdogd.daemon.reclaim.evictor import ARC, Evictor
from watchdogd.daemon.reclaim.free_lists import FreeLists
from watchdogd.daemon.reclaim.rules import Reclaimable, cache_bytes, plan, routine_need
from watchdogd.daemon.view.view import HostView
from watchdogd.host.actions.reclaim import PAGE_CACHE_TOO, SHRINKERS, drop_caches

_ROUTINE_EVERY_S = 5.0  # the rate limit on reclaims that no call or stop has asked for
log = logging.getLogger(__name__)


class Orphans(Protocol):
    """What a reclaim needs of the reaper."""

    def reclaimable_bytes(self) -> int: ...

    def hurry(self) -> list[asyncio.Future[None]]: ...


class Reclaimer:
    """Makes room for a held call, for a frozen job, and as a routine while the host is low."""

    def __init__(self, mode: Mode, view: HostView, alerts: Alerts, orphans: Orphans) -> None:
        self._mode = mode
        self._view = view
        self._alerts = alerts
        self._orphans = orphans
        self._worker = Workers("reclaim")
        self._free_lists = FreeLists(mode, view)
        self._evictor = Evictor(mode, view, self._worker)
        self._drops: dict[int, asyncio.Future[None]] = {}  # the latest of each kind
        self._cache_dropped_at = -math.inf
        self._routine_at = -math.inf
        self.sought_bytes = 0  # the most room that it can have made so far, which gate/rooms.py hides from a load

    @property
    def _may_drop_caches(self) -> bool:
        """Tell whether the daemon may act on the whole host, which --only-under rules out."""
        return self._mode.config.reclaim and self._mode.acting and self._mode.config.only_under is None

    def update(self, now: float) -> None:
        """Reclaim now and then while the host is low, before any call has to wait for that."""
        trend = self._view.trend
        if trend.level.available >= trend.thresholds.warn_bytes or now - self._routine_at <= _ROUTINE_EVERY_S:
            return
        self._routine_at = now
        need_bytes = routine_need(now, trend, self._view.breakdown.pooled_bytes())
        if need_bytes is not None:
            tasks.spawn(self.reclaim(need_bytes))

    def reclaimable(self) -> Reclaimable:
        """Estimate what each step of a reclaim could give now."""
        view = self._view
        orphans_bytes = self._orphans.reclaimable_bytes()
        if not self._may_drop_caches:
            return Reclaimable(orphans_bytes)
        dropped_ago_s = time.monotonic() - self._cache_dropped_at
        cma_cache = view.host.level().cma_cache
        return Reclaimable(
            orphans=orphans_bytes,
            pools=view.breakdown.pooled_bytes(),
            pools_at_most=view.breakdown.pooled_bytes(at_most=True),
            cache=cache_bytes(view.host.meminfo(), cma_cache, dropped_ago_s, view.thresholds.noise_bytes),
        )

    async def reclaim(self, need_bytes: int, stalled: bool = False, deadline: float = math.inf) -> None:
        """Try to make that much more memory available, and return by the deadline at the latest."""
        deadline = min(deadline, time.monotonic() + self._mode.config.reclaim_deadline_s)
        goal_bytes = self._view.host.level().available + need_bytes
        reclaimable = self.reclaimable()
        wanted = plan(need_bytes, reclaimable, stalled)
        self.sought_bytes += max(0, need_bytes) + (reclaimable.cache if wanted.drop_cache else 0)
        steps = []
        if wanted.hurry_orphans:
            steps += self._orphans.hurry()
        if self._may_drop_caches:
            if wanted.drop_cache:
                steps.append(self._join_drop(PAGE_CACHE_TOO))
            elif wanted.empty_pools:
                steps.append(self._join_drop(SHRINKERS))
        for step in steps:
            with errors_logged():
                await tasks.within(deadline - time.monotonic(), step)
        await self._free_lists.drain(goal_bytes, deadline)  # last, since what the steps free may land on those lists

    async def drainable_bytes(self, deadline: float) -> int:
        """Return how much freed memory waits on the kernel's per-CPU lists, where MemAvailable does not count it."""
        return await self._free_lists.drainable_bytes(deadline)

    async def drain_free_lists(self, goal_bytes: int, deadline: float) -> None:
        """Drain those lists until `goal_bytes` is available. It costs nobody anything."""
        self.sought_bytes += max(0, goal_bytes - self._view.trend.level.available)
        await self._free_lists.drain(goal_bytes, deadline)

    def evictable_bytes(self) -> int:
        """Return how much room ZFS's ARC and swap could give now."""
        return sum(self._evictor.sources().values())

    def obtainable_bytes(self) -> int:
        """Return how much room the driver's pools and an eviction could give together, for a dry run to assume."""
        return self._view.breakdown.pooled_bytes() + self.evictable_bytes()

    async def evict(self, need_bytes: int, deadline: float, is_wanted: Callable[[], bool]) -> None:
        """Make room from ZFS's ARC and by swapping, which is slow, for as long as it is wanted."""
        self.sought_bytes += need_bytes + self._view.thresholds.margin_bytes
        await self._evictor.evict(need_bytes, deadline, is_wanted)

    def _join_drop(self, what: int) -> asyncio.Future[None]:
        """Join a drop of caches that is under way if it covers as much, or else queue another."""
        for kind in (PAGE_CACHE_TOO, what):
            if kind in self._drops and not self._drops[kind].done():
                return self._drops[kind]
        self._drops[what] = tasks.spawn(self._drop(what))
        return self._drops[what]

    async def _drop(self, what: int) -> None:
        view = self._view
        if what == PAGE_CACHE_TOO:
            self._cache_dropped_at = time.monotonic()
        arc_before = view.host.level().arc
        unused_before = await view.unused_bytes()
        failure = await self._worker.run(partial(drop_caches, what))
        self._alerts.degraded("reclaim", f"Cannot reclaim: {failure}. Run as root." if failure else None)
        view.read_ledger()
        view.breakdown.pools_emptied(not failure)
        if failure:
            return
        sources = []
        if view.breakdown.has_pools:
            sources.append("the driver's pools")
        if arc_before - view.host.level().arc >= view.thresholds.noise_bytes:  # every drop runs ZFS's shrinker too
            sources.append(ARC)
        if what == PAGE_CACHE_TOO:
            sources.append("the page cache")
        gained_bytes = max(0, await view.unused_bytes() - unused_before)
        log.info(f"Reclaimed {format_size(gained_bytes)} from {' and '.join(sources)}.")
