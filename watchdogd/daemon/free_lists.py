"""Moves freed pages from the kernel's per-CPU lists to where MemAvailable counts them. Nothing is discarded."""

import contextlib
import time
from collections.abc import Callable
from pathlib import Path

from watchdogd.daemon.cases import Once
from watchdogd.daemon.context import Context
from watchdogd.loop import Workers


def drain(proc_root: Path, enough: Callable[[], bool], deadline: float) -> None:
    """Each refresh of the kernel's counters is also one step of the per-CPU lists' decay. Blocks."""
    with contextlib.suppress(OSError):
        while not enough() and time.monotonic() < deadline:
            (proc_root / "sys/vm/stat_refresh").write_text("1")


class FreeLists:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._worker = Workers(context.loop, "free-lists", backlog=8)

    def drainable_bytes(self) -> int:
        context, config = self._context, self._context.config
        confined = config.only_under is not None and (config.proc_root / "self").exists()  # a real kernel's
        if confined or not context.acting:
            return 0
        listed = context.host.listed_bytes()
        return listed if listed >= context.limits.noise_bytes else 0

    def drain(self, goal_bytes: int, deadline: float) -> Once:
        """Until that much is available. It takes half of a reclaim's time at most, since a busy host refills them."""
        context, host, done, now = self._context, self._context.host, Once(), time.monotonic()
        until = min(deadline, now + context.config.reclaim_deadline_s / 2)

        def enough() -> bool:
            noise = context.limits.noise_bytes  # a little past the goal, so that the next look does not just miss it
            return host.level().available >= goal_bytes + noise or host.listed_bytes() <= noise // 2

        if until > now and host.level().available < goal_bytes and self.drainable_bytes():
            self._worker.submit(lambda: drain(context.config.proc_root, enough, until), lambda _: done.fire())
            context.loop.later(until - now, done.fire)
        else:
            done.fire()
        return done
