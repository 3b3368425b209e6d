"""Moves freed pages from the kernel's per-CPU lists to where MemAvailable counts them. Nothing is discarded."""

import contextlib
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from watchdogd.base.workers import Workers
from watchdogd.daemon.mode import Mode
from watchdogd.daemon.view.view import HostView


def drain(proc_root: Path, is_enough: Callable[[], bool], deadline: float) -> None:
    """Refresh the kernel's counters over and over, as each time is a step of the lists' decay. This blocks."""
    with contextlib.suppress(OSError):
        while not is_enough() and time.monotonic() < deadline:
            (proc_root / "sys/vm/stat_refresh").write_text("1")


class FreeLists:
    """Measures and drains the per-CPU lists, off the decision loop."""

    def __init__(self, mode: Mode, view: HostView) -> None:
        self._mode = mode
        self._view = view
        self._worker = Workers("free-lists", backlog=8)

    async def drainable_bytes(self, deadline: float) -> int:
        """Return how much waits on the lists, or 0 if that is little or the daemon may not drain them."""
        if not self._mode.acting or not self._view.environment.owns_host:
            return 0
        listed_bytes = await self._view.per_cpu_free_bytes(deadline - time.monotonic())
        if listed_bytes < self._view.thresholds.noise_bytes:
            return 0
        return listed_bytes

    async def drain(self, goal_bytes: int, deadline: float) -> None:
        """Drain until that much is available, for half of a reclaim's time at most: a busy host refills the lists."""
        config = self._mode.config
        host = self._view.host
        noise_bytes = self._view.thresholds.noise_bytes
        deadline = min(deadline, time.monotonic() + config.reclaim_deadline_s / 2)
        if time.monotonic() >= deadline or host.level().available >= goal_bytes:
            return
        if not await self.drainable_bytes(deadline):
            return

        def is_enough() -> bool:
            # Go a little past the goal, so that the next look does not just miss it.
            return host.level().available >= goal_bytes + noise_bytes or host.per_cpu_free_bytes() <= noise_bytes // 2

        await self._worker.attempt(deadline - time.monotonic(), partial(drain, config.proc_root, is_enough, deadline))
