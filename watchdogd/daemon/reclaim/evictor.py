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

_ARC, _SWAP = "ZFS's ARC", "swap"
_LOOK_EVERY_S = 0.02
_STUCK_AFTER_S = 1.0  # long enough for pages on their way to the disk to arrive
_REST_S = 10.0  # of a source that is stuck, or each call of a retry loop would wait for it
log = logging.getLogger(__name__)


class Evictor:
    def __init__(self, mode: Mode, view: HostView, worker: Workers) -> None:
        self._mode, self._view, self._worker = mode, view, worker
        self._can_swap = os.access(ROOT_RECLAIM, os.W_OK)
        self._step: asyncio.Future[None] | None = None  # one serves all the calls that wait
        self._gave_at, self._arc_then = -math.inf, 0
        self._stuck_at = dict.fromkeys((_ARC, _SWAP), -math.inf)

    def sources(self) -> dict[str, int]:
        """What each could give now, the milder first."""
        config, trend, now = self._mode.config, self._view.trend, time.monotonic()
        if not config.reclaim or config.only_under is not None:
            return {}
        sizes = {_ARC: trend.level.arc, _SWAP: swappable_bytes(now, trend) if config.swap and self._can_swap else 0}
        return {name: size for name, size in sizes.items() if size and now - self._stuck_at[name] > _REST_S}

    async def evict(self, need_bytes: int, deadline: float, wanted: Callable[[], bool]) -> None:
        """Returns once there is that much more room, or when there is no hope of it."""
        view, before = self._view, self._view.trend.level
        goal, self._gave_at, self._arc_then = room_for_call(before) + need_bytes, time.monotonic(), before.arc
        while (short := goal - room_for_call(view.trend.level)) > 0 and time.monotonic() < deadline and wanted():
            if sum((sources := self.sources()).values()) < short:
                break
            if not self._step or self._step.done():
                self._step = tasks.spawn(self._take(next(iter(sources)), short))
            await tasks.within(_LOOK_EVERY_S, self._step)
            view.sample(time.monotonic())
        after = view.trend.level
        moved = {_ARC: before.arc - after.arc, _SWAP: before.swap_free - after.swap_free}
        if ways := [name for name, size in moved.items() if size >= view.thresholds.noise_bytes]:
            log.info(f"Made {format_size(sum(map(moved.__getitem__, ways)))} of room by {' and '.join(ways)}.")

    async def _take(self, source: str, short: int) -> None:
        host, thresholds = self._view.host, self._view.thresholds
        before = host.level()
        if source == _ARC:
            await self._worker.run(partial(drop_caches, SHRINKERS))
            # A trickle is no progress, or every call would wait for the whole deadline.
            if gave := (arc := host.level().arc) <= self._arc_then - thresholds.noise_bytes:
                self._arc_then = arc
        else:
            # With some over for a load's next small calls, and in steps, since a write cannot be cut short.
            size = min(short + thresholds.margin_bytes, thresholds.total_bytes // 64)
            gave = await self._worker.run(partial(swap_out, size)) or host.level().swap_free < before.swap_free
        now = time.monotonic()
        if gave:
            self._gave_at = now
        elif now - self._gave_at > _STUCK_AFTER_S:
            self._gave_at = self._stuck_at[source] = now
        else:
            await asyncio.sleep(2 * _LOOK_EVERY_S)
