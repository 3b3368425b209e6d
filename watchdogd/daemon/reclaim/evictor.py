"""Makes room in the two slow ways: ZFS's ARC shrinks, and then unused pages go to swap."""

import asyncio
import logging
import math
import os
import time
from collections.abc import Callable
from functools import partial

from watchdogd.base import tasks
from watchdogd.base.units import format_size
from watchdogd.base.workers import Workers
from watchdogd.daemon.mode import Mode
from watchdogd.daemon.reclaim.rules import swappable_bytes
from watchdogd.daemon.view.view import HostView
from watchdogd.host.actions.reclaim import ROOT_RECLAIM, SHRINKERS, drop_caches, swap_out
from watchdogd.host.memory import room_for_call

ARC = "ZFS's ARC"
_SWAP = "swap"
_LOOK_EVERY_S = 0.02
_STUCK_AFTER_S = 1.0  # long enough for pages on their way to the disk to arrive
_REST_S = 10.0  # of a source that is stuck, or each call of a retry loop would wait for it
_SWAP_STEPS_IN_RAM = 64  # a write to swap cannot be cut short, so each takes at most this part of the host's RAM
log = logging.getLogger(__name__)


class Evictor:
    """Takes memory from those sources in steps, and rests a source that gives nothing."""

    def __init__(self, mode: Mode, view: HostView, worker: Workers) -> None:
        self._mode = mode
        self._view = view
        self._worker = worker
        self._can_swap = os.access(ROOT_RECLAIM, os.W_OK)
        self._step: asyncio.Future[None] | None = None  # one serves all the calls that wait
        self._progress_at = -math.inf
        self._arc_bytes_at_progress = 0
        self._stuck_at = {ARC: -math.inf, _SWAP: -math.inf}

    def sources(self) -> dict[str, int]:
        """Return what each source could give now, the milder first."""
        config = self._mode.config
        if not config.reclaim or config.only_under is not None:
            return {}
        now = time.monotonic()
        trend = self._view.trend
        sizes = {ARC: trend.level.arc}
        if config.swap and self._can_swap:
            sizes[_SWAP] = swappable_bytes(now, trend)
        return {name: size for name, size in sizes.items() if size and now - self._stuck_at[name] > _REST_S}

    async def evict(self, need_bytes: int, deadline: float, is_wanted: Callable[[], bool]) -> None:
        """Make that much more room. Give up at the deadline, or once the sources cannot give enough."""
        view = self._view
        before = view.trend.level
        goal_bytes = room_for_call(before) + need_bytes
        self._progress_at = time.monotonic()
        self._arc_bytes_at_progress = before.arc
        while time.monotonic() < deadline:
            short_bytes = goal_bytes - room_for_call(view.trend.level)
            if short_bytes <= 0 or not is_wanted():
                break
            sources = self.sources()
            if sum(sources.values()) < short_bytes:
                break
            if not self._step or self._step.done():
                mildest = next(iter(sources))
                self._step = tasks.spawn(self._take_step(mildest, short_bytes))
            await tasks.within(_LOOK_EVERY_S, self._step)
            view.sample(time.monotonic())
        after = view.trend.level
        self._log_room({ARC: before.arc - after.arc, _SWAP: before.swap_free - after.swap_free})

    async def _take_step(self, source: str, short_bytes: int) -> None:
        if source == ARC:
            has_given = await self._shrink_arc()
        else:
            has_given = await self._swap_out(short_bytes)
        now = time.monotonic()
        if has_given:
            self._progress_at = now
        elif now - self._progress_at > _STUCK_AFTER_S:
            self._stuck_at[source] = now
            self._progress_at = now  # the next source gets its own time
        else:
            await asyncio.sleep(2 * _LOOK_EVERY_S)

    async def _shrink_arc(self) -> bool:
        """Ask the ARC to shrink, and return whether it did. A trickle is no progress, or every call would wait."""
        noise_bytes = self._view.thresholds.noise_bytes
        await self._worker.run(partial(drop_caches, SHRINKERS))
        arc_bytes = self._view.host.level().arc
        if self._arc_bytes_at_progress - arc_bytes < noise_bytes:
            return False
        self._arc_bytes_at_progress = arc_bytes
        return True

    async def _swap_out(self, short_bytes: int) -> bool:
        """Send one step's pages to swap, with some over for a load's next small calls. Return whether any went."""
        host = self._view.host
        thresholds = self._view.thresholds
        swap_free_before = host.level().swap_free
        size = min(short_bytes + thresholds.margin_bytes, thresholds.total_bytes // _SWAP_STEPS_IN_RAM)
        if await self._worker.run(partial(swap_out, size)):
            return True
        return host.level().swap_free < swap_free_before  # the kernel also fails if it could free only a part

    def _log_room(self, given: dict[str, int]) -> None:
        notable = {name: size for name, size in given.items() if size >= self._view.thresholds.noise_bytes}
        if notable:
            log.info(f"Made {format_size(sum(notable.values()))} of room by {' and '.join(notable)}.")
