"""Looks beyond the GPU jobs when memory falls, so that any other culprit can be named."""

import heapq
import math
from collections.abc import Mapping
from functools import partial

from watchdogd.base import proc, tasks
from watchdogd.base.workers import Busy, Workers
from watchdogd.daemon.view import scan_rules as scan
from watchdogd.daemon.view.environment import Environment
from watchdogd.daemon.view.view import HostView

_WATCH_FOR_S = 600.0
_RENEW_EVERY_S = _WATCH_FOR_S / 10  # the watch on a suspect that still grows
_MOST_SUSPECTS = 4  # of one scan
_SMALLEST_SHARE_OF_NOISE = 1 / 8  # a smaller process, or less growth, is ignored


def _read_sizes(environment: Environment) -> dict[int, int]:
    """Read the RAM and swap of each of the host's processes, by PID."""
    sizes = {}
    for pid in environment.pids():
        if usage := proc.usage(pid):
            sizes[pid] = usage.anonymous + usage.shared + usage.swapped
    return sizes


def inherited_sizes(sizes: Mapping[int, int], since_ticks: float) -> dict[int, int]:
    """Return the size that each process forked since then began with, which is taken to be its parent's."""
    inherited = {}
    for pid in sizes:
        stat = proc.stat(pid)
        if stat and stat.forked and stat.start >= since_ticks:
            inherited[stat.pid] = sizes.get(stat.ppid, 0)
    return inherited


class NonGpuScan:
    """Reads the size of every process when scan_rules.py says to, and has the tracker watch those that grew most."""

    def __init__(self, view: HostView) -> None:
        self._view = view
        self._worker = Workers("scan", backlog=1)
        self._sizes: dict[int, int] | None = None  # at the last scan
        self._scanned_ticks = math.inf
        self._renewed_at = 0.0
        self._low = scan.Low()

    def update(self, now: float) -> None:
        self._low, is_due = scan.follow(self._low, now, self._view.trend, self._view.jobs)
        if is_due:
            tasks.spawn(self._scan())
        if now - self._renewed_at > _RENEW_EVERY_S:
            self._renewed_at = now
            self._renew_watches(now)

    def _renew_watches(self, now: float) -> None:
        for job in self._view.tracker.jobs:
            if not any(process.grower for process in job.members):
                continue
            if job.growth.change_since(now - _WATCH_FOR_S).total >= self._view.thresholds.noise_bytes:
                self._watch(job.root.pid)

    def _watch(self, pid: int) -> None:
        if process := self._view.tracker.watch(pid, _WATCH_FOR_S):
            process.grower = True

    async def _scan(self) -> None:
        smallest_bytes = self._view.thresholds.noise_bytes * _SMALLEST_SHARE_OF_NOISE
        started_ticks = proc.ticks_now()
        try:
            all_sizes = await self._worker.run(partial(_read_sizes, self._view.environment))
            sizes = {pid: size for pid, size in all_sizes.items() if size >= smallest_bytes}
            inherited = await self._worker.run(partial(inherited_sizes, sizes, self._scanned_ticks))
        except Busy:
            return
        self._scanned_ticks = started_ticks

        # The first scan has nothing to compare with. It blames the largest only if there is no time for another.
        before = self._sizes or {}
        if self._sizes is None and scan.has_room(self._view.trend):
            before = sizes
        self._sizes = sizes

        suspects = {}
        for pid, size in sizes.items():
            grown_bytes = size - before.get(pid, inherited.get(pid, 0))
            if grown_bytes >= smallest_bytes:
                suspects[pid] = grown_bytes
        for pid in heapq.nlargest(_MOST_SUSPECTS, suspects, key=lambda pid: suspects[pid]):
            self._watch(pid)
