"""Moves freed pages from the kernel's per-CPU lists to where MemAvailable counts them. Nothing is discarded."""

import contextlib
import time
from pathlib import Path

from watchdogd.daemon.cases import Once
from watchdogd.daemon.context import Context
from watchdogd.loop import Workers
from watchdogd.sensors.host import Host


def drain(host: Host, proc_root: Path, down_to_bytes: int, deadline: float) -> None:
    """Each refresh of the kernel's counters is also one step of the per-CPU lists' decay. Blocks."""
    with contextlib.suppress(OSError):
        while host.listed_bytes() > down_to_bytes and time.monotonic() < deadline:
            (proc_root / "sys/vm/stat_refresh").write_text("1")


class FreeLists:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._worker = Workers(context.loop, "free-lists", backlog=8)

    def drainable_bytes(self) -> int:
        context, config = self._context, self._context.config
        if not context.acting or (config.only_under is not None and config.proc_root == Path("/proc")):
            return 0
        listed = context.host.listed_bytes()
        return listed if listed >= context.limits.noise_bytes else 0

    def drain(self, deadline: float) -> Once:
        """Takes half of a reclaim's time at most, since a busy host refills the lists."""
        context, done, now = self._context, Once(), time.monotonic()
        until = min(deadline, now + context.config.reclaim_deadline_s / 2)
        if until > now and self.drainable_bytes():
            root, down_to = context.config.proc_root, context.limits.noise_bytes // 2
            self._worker.submit(lambda: drain(context.host, root, down_to, until), lambda _: done.fire())
            context.loop.later(until - now, done.fire)
        else:
            done.fire()
        return done
