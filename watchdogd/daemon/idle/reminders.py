"""Keeps each GPU job's idle time, and reminds of an idle job once for each idle spell. It never touches the job.

host/sensors/activity.py also judges idleness, but of one process that may be ended for it. A mistake here only
sends a reminder, or changes which job is first to give way, so this test is a cheaper and looser one, of a whole job:
its CPU time and its calls to the driver.
"""

import asyncio
import time
from collections.abc import Iterable, Mapping
from functools import partial
from typing import NamedTuple

from watchdogd.base import proc
from watchdogd.base.tasks import errors_logged
from watchdogd.config import Config
from watchdogd.daemon.incidents.incidents import Incidents
from watchdogd.daemon.mode import Mode
from watchdogd.daemon.view.reports import age_s
from watchdogd.daemon.view.view import HostView
from watchdogd.evidence import facts
from watchdogd.host.model import WORKING_SHARE, Job, Process
from watchdogd.host.selectors import is_protected

_SHORTEST_PERIOD_S = 1.0  # long enough that a heartbeat is not work
_LONGEST_PERIOD_S = 10.0  # long enough that a stray wake-up is not work
_MOMENT_S = 0.5
_READ_WITHIN_S = 5.0
_READ_FOR_A_CALL_S = 0.5  # short, since a thread is held meanwhile


class _Effort(NamedTuple):
    """A job's running totals."""

    at: float
    cpu_s: Mapping[Process, float]  # by process, so that one that ends does not take the others' work with it
    calls: int  # to the driver's allocators


class Reminders:
    """Samples the GPU jobs every few seconds, for as long as the daemon runs."""

    def __init__(self, mode: Mode, view: HostView, incidents: Incidents) -> None:
        self._mode = mode
        self._view = view
        self._incidents = incidents
        self._efforts: dict[Job, _Effort] = {}
        self._reminded: set[Job] = set()

    async def run(self) -> None:
        while True:
            with errors_logged():
                await self._record_activity()
                self._remind_of_idle_jobs()
            await asyncio.sleep(self._period_s())

    async def idle_among(self, jobs: list[Job], for_s: float) -> set[Job]:
        """Find which of the jobs have done no work for that long, up to this moment."""
        cpu_s = await self._read_cpu_seconds([list(job.members) for job in jobs], _READ_FOR_A_CALL_S)
        if cpu_s is None:
            return set()
        now = time.monotonic()
        idle = set()
        for job in jobs:
            earlier = self._efforts.get(job)
            if not earlier or _has_worked(earlier, _effort(now, job.members, cpu_s)):
                continue
            if (job.idle_s or 0) + now - earlier.at >= for_s:
                idle.add(job)
        return idle

    async def is_working(self, job: Job) -> bool:
        """Tell whether the job does any work in the next moments."""
        members = list(job.members)
        efforts = []
        for wait_s in (0, _MOMENT_S):
            await asyncio.sleep(wait_s)
            cpu_s = await self._read_cpu_seconds([members], _READ_WITHIN_S)
            if cpu_s is None:
                return False
            efforts.append(_effort(time.monotonic(), members, cpu_s))
        return _has_worked(*efforts)

    def _period_s(self) -> float:
        after_s = self._mode.config.idle_after_s
        if not after_s:
            return _LONGEST_PERIOD_S
        return max(_SHORTEST_PERIOD_S, min(_LONGEST_PERIOD_S, after_s / 2))

    async def _record_activity(self) -> None:
        """Tell each GPU job whether it has worked since the last sample."""
        members_by_job = {job: list(job.members) for job in self._view.tracker.jobs if job.holds_gpu}
        cpu_s = await self._read_cpu_seconds(members_by_job.values(), _READ_WITHIN_S)
        if cpu_s is None:
            return
        now = time.monotonic()
        earlier = self._efforts
        self._efforts = {}
        for job in earlier.keys() - members_by_job.keys():
            job.forget_activity()
        for job, members in members_by_job.items():
            effort = _effort(now, members, cpu_s)
            self._efforts[job] = effort
            if job in earlier:
                job.record_activity(_has_worked(earlier[job], effort), now - earlier[job].at)

    async def _read_cpu_seconds(self, groups: Iterable[list[Process]], within_s: float) -> dict[Process, float] | None:
        """Read CPU times off the loop, since `stat` adds up every thread. Return None if that takes too long."""
        processes = []
        for group in groups:
            processes += group
        if not processes:
            return {}
        return await self._view.read_processes(within_s, partial(_cpu_seconds, processes))

    def _remind_of_idle_jobs(self) -> None:
        idle = {job for job in self._view.tracker.jobs if job.idle_s}
        self._reminded &= idle  # a job that has worked may be reminded of again
        for job in idle - self._reminded:
            if _deserves_reminder(job, self._mode.config, self._view.host.total):
                self._reminded.add(job)
                self._remind(job)

    def _remind(self, job: Job) -> None:
        holder = job.largest_holder
        cause = facts.Idle(
            job=job.label,
            gpu_bytes=job.gpu_bytes,
            cache_bytes=self._incidents.cache_bytes(job),
            idle_s=round(job.idle_s or 0),
            age_s=age_s(job.root),
        )
        self._incidents.remind("idle", holder, cause, holder.gpu_bytes)


def _cpu_seconds(processes: Iterable[Process]) -> dict[Process, float]:
    found = {}
    for process in processes:
        cpu_s = proc.cpu_seconds(process.pid)
        if cpu_s is not None:
            found[process] = cpu_s
    return found


def _effort(now: float, members: list[Process], cpu_s: Mapping[Process, float]) -> _Effort:
    job_cpu_s = {member: cpu_s[member] for member in members if member in cpu_s}
    calls = sum(member.gpu.account.calls for member in members if member.gpu)
    return _Effort(now, job_cpu_s, calls)


def _has_worked(earlier: _Effort, later: _Effort) -> bool:
    if any(process.was_restrained_since(earlier.at) for process in later.cpu_s):
        return True  # it may have, had the daemon let it
    spent_s = sum(cpu_s - earlier.cpu_s.get(process, 0) for process, cpu_s in later.cpu_s.items())
    period_s = max(later.at - earlier.at, _SHORTEST_PERIOD_S)
    return later.calls != earlier.calls or spent_s > WORKING_SHARE * period_s


def _deserves_reminder(job: Job, config: Config, total_bytes: int) -> bool:
    """Tell whether the job has idled long enough on enough memory. Protected processes are meant to stay."""
    if config.idle_after_s is None or (job.idle_s or 0) < config.idle_after_s:
        return False
    unprotected = [process for process in job.members if not is_protected(process, config.protected)]
    return sum(process.gpu_bytes for process in unprotected) >= config.idle_min_size.of(total_bytes)
