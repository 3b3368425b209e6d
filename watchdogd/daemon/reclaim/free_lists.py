"""Moves freed pages from the kernel's per-CPU lists to where MemAvailable counts them. Nothing is discarded."""

import contextlib
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from watchdogd.base.workers import Workers
from watchdogd.daemon.mode import Mode
from watchdogd.daemon.view.view import HostView


def drain(proc_root: Path, enough: Callable[[], bool], deadline: float) -> None:
    """Refreshes the kernel's counters over and over, as each time is a step of the lists' decay. Blocks."""
    with contextlib.suppress(OSError):
        while not enough() and time.monotonic() < deadline:
            (proc_root / "sys/vm/stat_refresh").write_text("1")


class FreeLists:
    def __init__(self, mode: Mode, view: HostView) -> None:
        self._mode, self._view = mode, view
        self._worker = Workers("free-lists", backlog=8)

    async def drainable_bytes(self, deadline: float) -> int:
        allowed = self._mode.acting and self._view.environment.owns_host
        listed = await self._view.per_cpu_free_bytes(deadline - time.monotonic()) if allowed else 0
        return listed if listed >= self._view.thresholds.noise_bytes else 0

    async def drain(self, goal_bytes: int, deadline: float) -> None:
        """Drains until that much is available, for half of a reclaim's time at most: a busy host refills them."""
        config, host, noise = self._mode.config, self._view.host, self._view.thresholds.noise_bytes
        until = min(deadline, time.monotonic() + config.reclaim_deadline_s / 2)

        def enough() -> bool:  # a little past the goal, so that the next look does not just miss it
            return host.level().available >= goal_bytes + noise or host.per_cpu_free_bytes() <= noise // 2

        if until > time.monotonic() and host.level().available < goal_bytes and await self.drainable_bytes(until):
            await self._worker.attempt(until - time.monotonic(), partial(drain, config.proc_root, enough, until))
