"""Keeps each GPU job's idle time."""

import time
from collections.abc import Iterable

from watchdogd.base import proc
from watchdogd.daemon.idle.rules import Effort, has_worked
from watchdogd.daemon.view.view import HostView
from watchdogd.host.model import Job, Process

_READ_WITHIN_S = 5.0


class Activity:
    def __init__(self, view: HostView) -> None:
        self._view = view
        self._efforts: dict[Job, Effort] = {}

    async def sample(self) -> None:
        """Off the loop, since `stat` adds up every thread of a process."""
        jobs = {job: list(job.members) for job in self._view.tracker.jobs if job.holds_gpu}
        processes = [process for members in jobs.values() for process in members]
        cpu_s: dict[Process, float] | None = {}
        if jobs:
            cpu_s = await self._view.read_processes(_READ_WITHIN_S, lambda: _read(processes))
        if cpu_s is None:
            return
        now, before, self._efforts = time.monotonic(), self._efforts, {}
        for job in before.keys() - jobs.keys():
            job.forget_activity()
        for job, members in jobs.items():
            calls = sum(process.gpu.account.calls for process in members if process.gpu)
            effort = self._efforts[job] = Effort(now, {p: cpu_s[p] for p in members if p in cpu_s}, calls)
            if earlier := before.get(job):
                job.record_activity(has_worked(earlier, effort), now - earlier.at)


def _read(processes: Iterable[Process]) -> dict[Process, float]:
    return {process: cpu_s for process in processes if (cpu_s := proc.cpu_seconds(process.pid)) is not None}
