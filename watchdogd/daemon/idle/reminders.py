"""Reminds of a job that holds GPU memory and does nothing, once for each idle spell. It never touches the job."""

import asyncio

from watchdogd.base.tasks import errors_logged
from watchdogd.daemon.idle.activity import Activity
from watchdogd.daemon.idle.rules import deserves_reminder
from watchdogd.daemon.incidents.incidents import Incidents
from watchdogd.daemon.mode import Mode
from watchdogd.daemon.view.reports import age_s
from watchdogd.daemon.view.view import HostView
from watchdogd.evidence import facts
from watchdogd.host.model import Job

# The longest is long enough that a stray wake-up is not work, and the shortest that a tick of CPU time is not.
_SHORTEST_LOOK_S, _LONGEST_LOOK_S = 1.0, 10.0


class Reminders:
    def __init__(self, mode: Mode, view: HostView, incidents: Incidents) -> None:
        self._mode = mode
        self._view = view
        self._incidents = incidents
        self._activity = Activity(view)
        self._reminded: set[Job] = set()

    async def run(self) -> None:
        while True:
            with errors_logged():
                await self._look()
            after_s = self._mode.config.idle_after_s
            await asyncio.sleep(
                max(_SHORTEST_LOOK_S, min(_LONGEST_LOOK_S, after_s / 2)) if after_s else _LONGEST_LOOK_S
            )

    async def _look(self) -> None:
        await self._activity.sample()
        idle = {job for job in self._view.tracker.jobs if job.idle_s}
        self._reminded &= idle
        for job in idle - self._reminded:
            if deserves_reminder(job, self._mode.config, self._view.host.total):
                self._reminded.add(job)
                self._remind(job)

    def _remind(self, job: Job) -> None:
        holder = max(job.members, key=lambda process: process.gpu_bytes)
        cause = facts.Idle(job=job.label, gpu_bytes=job.gpu_bytes, idle_s=round(job.idle_s or 0), age_s=age_s(job.root))
        self._incidents.remind("idle", holder, cause, holder.gpu_bytes)
