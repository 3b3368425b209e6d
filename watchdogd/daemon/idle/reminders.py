"""Reminds of a job that holds GPU memory and does nothing, once for each idle spell. It never touches the job."""

import asyncio
import time

from watchdogd.base.tasks import errors_logged
from watchdogd.base.units import format_duration, format_size
from watchdogd.daemon.idle.activity import Activity
from watchdogd.daemon.idle.rules import deserves_reminder
from watchdogd.daemon.incidents.announcer import Announcer
from watchdogd.daemon.mode import Mode
from watchdogd.daemon.view.reports import Reports, age_s
from watchdogd.daemon.view.view import HostView
from watchdogd.evidence.incidents import Incident
from watchdogd.host.model import Job

# The longest is long enough that a stray wake-up is not work, and the shortest that a tick of CPU time is not.
_SHORTEST_LOOK_S, _LONGEST_LOOK_S = 1.0, 10.0


class Reminders:
    def __init__(self, mode: Mode, view: HostView, reports: Reports, announcer: Announcer) -> None:
        self._mode, self._view, self._reports, self._announcer = mode, view, reports, announcer
        self._activity = Activity(view.tracker)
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
                self._announcer.alert(self._record(job), "", "idle")

    def _record(self, job: Job) -> Incident:
        """It is never stored, so its kind is of no account."""
        holder = max(job.members, key=lambda process: process.gpu_bytes)
        idle_s, old_s = round(job.idle_s or 0), age_s(job.root)
        summary = (
            f"{job.label} holds {format_size(job.gpu_bytes)} of GPU memory and has been idle for "
            f"{format_duration(idle_s)}. It started {format_duration(old_s)} ago."
        )
        return Incident(
            id="",
            kind="snapshot",
            pid=holder.pid,
            uid=holder.uid,
            time=time.time(),
            summary=summary,
            action="It is left alone.",
            process=dict(self._reports.process(holder, time.monotonic())),
            details={"idle_s": idle_s, "age_s": old_s},
        )
