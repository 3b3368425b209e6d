"""Looks beyond the GPU jobs when memory runs low, so that any other culprit can be named."""

import heapq
from pathlib import Path

from watchdogd.daemon.context import Context
from watchdogd.loop import Workers
from watchdogd.model import Job
from watchdogd.sensors import proc

_EVERY_S = 1.0
_WATCH_FOR_S = 600.0
_SUSPECTS = 4
_REAL_PROC = Path("/proc")


def shares_the_host(context: Context, pid: int) -> bool:
    """With another proc root, the memory that we read is not what processes outside --only-under take."""
    return context.config.proc_root == _REAL_PROC or context.signaller.scope.contains(pid)


def judged_jobs(context: Context) -> list[Job]:
    return [job for job in context.tracker.jobs if shares_the_host(context, job.root.pid)]


def _sizes() -> dict[int, int]:
    found = ((pid, proc.usage(pid)) for pid in proc.pids())
    return {pid: usage.anonymous + usage.shared + usage.swapped for pid, usage in found if usage}


class Census:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._worker = Workers(context.loop, "census", backlog=1)
        self._sizes: dict[int, int] = {}
        self._taken_at = -_EVERY_S
        self._lowest: int | None = None

    def update(self, now: float) -> None:
        """Only at a new low that the watched jobs do not explain: a host may sit low for weeks."""
        context = self._context
        level, limits = context.judge.level, context.limits
        spare = level.available + level.swap_free
        if level.available >= 2 * limits.warn_bytes or self._lowest is None:
            self._lowest, self._sizes = spare, {}
        elif spare < self._lowest - limits.noise_bytes and now - self._taken_at >= _EVERY_S:
            since = max(self._taken_at, now - 30)
            explained = sum(max(0, job.growth.since(since).total) for job in judged_jobs(context))
            if 2 * explained < max(context.judge.fall_since(since), limits.noise_bytes):
                self._worker.submit(_sizes, self._take)
            self._lowest, self._taken_at = spare, now
        elif spare > self._lowest + 8 * limits.noise_bytes:
            self._lowest = spare - 8 * limits.noise_bytes

    def _take(self, sizes: dict[int, int]) -> None:
        grown = {pid: size - self._sizes.get(pid, 0) for pid, size in sizes.items()}
        self._sizes = sizes
        context = self._context
        suspects = (pid for pid in grown if grown[pid] >= context.limits.noise_bytes and shares_the_host(context, pid))
        for pid in heapq.nlargest(_SUSPECTS, suspects, key=grown.__getitem__):
            context.tracker.watch(pid, _WATCH_FOR_S)
