"""Memory that could serve a call although MemAvailable does not show it: stream pools and per-CPU lists."""

import contextlib
import time
from pathlib import Path

from watchdogd.daemon.cases import Once
from watchdogd.daemon.context import Context
from watchdogd.loop import Workers
from watchdogd.model import Process
from watchdogd.policy.attribution import driver_bytes, unnamed_bytes
from watchdogd.sensors.zones import per_cpu_surplus


def drain(down_to_bytes: int, deadline: float) -> None:
    """Each refresh of the kernel's counters is also one step of the per-CPU lists' decay. Blocks."""
    with contextlib.suppress(OSError):
        while per_cpu_surplus(Path("/proc")) > down_to_bytes and time.monotonic() < deadline:
            Path("/proc/sys/vm/stat_refresh").write_text("1")


class Slack:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._worker = Workers(context.loop, "free-lists", backlog=8)
        self._idle_bytes: int | None = None

    def calibrate(self) -> None:
        """The least that is ever unexplained is the driver's and the firmware's own, and in no pool."""
        if (unexplained := self._unexplained()) > 0 or not self._context.tracker.gpu_processes:
            self._idle_bytes = max(0, min(unexplained, self._idle_bytes or unexplained))

    def stream_pool_bytes(self, process: Process) -> int:
        """What the process's async pools can still be holding, going by RAM that nothing else explains."""
        if not process.gpu:
            return 0
        account, older = process.gpu.account, self._context.tracker.is_older(process)
        present = self._unexplained() + process.gpu.other_bytes - (self._idle_bytes or 0)
        return max(0, present if older else min(present, account.pool_peak - account.pool))

    def free_list_bytes(self) -> int:
        context = self._context
        if not (context.config.reclaim and context.acting) or context.config.only_under is not None:
            return 0
        surplus = per_cpu_surplus(context.config.proc_root)
        return surplus if surplus >= context.limits.noise_bytes else 0

    def drain_free_lists(self) -> Once:
        context, done = self._context, Once()
        deadline = time.monotonic() + context.config.reclaim_deadline_s / 2
        self._worker.submit(lambda: drain(context.limits.noise_bytes // 2, deadline), lambda _: done.fire())
        context.loop.later(context.config.reclaim_deadline_s / 2, done.fire)
        return done

    def _unexplained(self) -> int:
        context = self._context
        return unnamed_bytes(context.host.meminfo()) - driver_bytes(
            context.tracker.gpu_processes, context.limits.unified
        )
