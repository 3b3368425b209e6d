"""Looks beyond the GPU jobs when memory falls, so that any other culprit can be named."""

import contextlib
import heapq
import math
from collections.abc import Mapping
from functools import partial

from watchdogd.base import proc, tasks
from watchdogd.base.workers import Busy, Workers
from watchdogd.daemon.view import scan_rules as scan
from watchdogd.daemon.view.view import HostView

_WATCH_FOR_S = 600.0
_SUSPECTS = 4


def _sizes() -> dict[int, int]:
    found = ((pid, proc.usage(pid)) for pid in proc.pids())
    return {pid: usage.anonymous + usage.shared + usage.swapped for pid, usage in found if usage}


def inherited_sizes(sizes: Mapping[int, int], since_ticks: float) -> dict[int, int]:
    """Return the size that each process forked since then began with, which is taken to be its parent's."""
    stats = filter(None, map(proc.stat, sizes))
    return {stat.pid: sizes.get(stat.ppid, 0) for stat in stats if stat.forked and stat.start >= since_ticks}


class NonGpuScan:
    def __init__(self, view: HostView) -> None:
        self._view = view
        self._worker = Workers("scan", backlog=1)
        self._sizes: dict[int, int] | None = None
        self._scanned_ticks = math.inf
        self._renewed_at = 0.0
        self._low = scan.Low()

    def update(self, now: float) -> None:
        self._low, due = scan.follow(self._low, now, self._view.trend, self._view.jobs)
        if due:
            tasks.spawn(self._scan())
        if now - self._renewed_at > _WATCH_FOR_S / 10:
            self._renewed_at, noise = now, self._view.thresholds.noise_bytes
            for job in self._view.tracker.jobs:
                if any(p.grower for p in job.members) and job.growth.since(now - _WATCH_FOR_S).total >= noise:
                    self._watch(job.root.pid)

    def _watch(self, pid: int) -> None:
        if process := self._view.tracker.watch(pid, _WATCH_FOR_S):
            process.grower = True

    async def _scan(self) -> None:
        view = self._view
        with contextlib.suppress(Busy):
            least = view.thresholds.noise_bytes / 8
            started_ticks = proc.ticks_now()
            sizes = {pid: size for pid, size in (await self._worker.run(_sizes)).items() if size >= least}
            inherited = await self._worker.run(partial(inherited_sizes, sizes, self._scanned_ticks))
            self._scanned_ticks = started_ticks
            # The first scan has nothing to compare with, and takes the largest only if there is no time for another.
            before = sizes if self._sizes is None and scan.has_room(view.trend) else self._sizes or {}
            grown = {pid: size - before.get(pid, inherited.get(pid, 0)) for pid, size in sizes.items()}
            self._sizes = sizes
            suspects = (pid for pid in grown if grown[pid] >= least and view.environment.lives_here(pid))
            for pid in heapq.nlargest(_SUSPECTS, suspects, key=grown.__getitem__):
                self._watch(pid)
