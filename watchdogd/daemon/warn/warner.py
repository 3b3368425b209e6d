"""Follows each job towards its nearest wall: has it watched for a leak early, and warns when the wall is near."""

import asyncio
import logging
import time
from collections.abc import Mapping, Sequence

from watchdogd.base import tasks
from watchdogd.daemon.idle.reminders import Reminders
from watchdogd.daemon.incidents.incidents import Incidents
from watchdogd.daemon.mode import Mode
from watchdogd.daemon.stop.stopper import Stopper
from watchdogd.daemon.view.forecast import Forecast
from watchdogd.daemon.view.view import HostView
from watchdogd.daemon.warn import causes, rules
from watchdogd.daemon.warn.walls import Walls
from watchdogd.daemon.warn.watcher import Watcher
from watchdogd.evidence import facts
from watchdogd.evidence.wording import sentences
from watchdogd.host.model import Job, Process
from watchdogd.host.room import Allowance
from watchdogd.host.sensors.nvml import Device

_RACING_PAUSE_S = 0.1  # between passes, while a job races towards a wall
log = logging.getLogger(__name__)


class Warner:
    """Asks rules.py about each job on each pass of the decision loop, and acts on the answers."""

    def __init__(
        self, mode: Mode, view: HostView, incidents: Incidents, watcher: Watcher, reminders: Reminders, stopper: Stopper
    ) -> None:
        self._mode = mode
        self._view = view
        self._incidents = incidents
        self._watcher = watcher
        self._reminders = reminders
        self._stopper = stopper
        self._walls = Walls(mode, view)
        self._pasts: dict[Job, rules.Past] = {}
        self._checking: set[Job] = set()  # for a sign of work, before a guess is believed
        self._early_pass: asyncio.TimerHandle | None = None

    def update(self, now: float, limits: Sequence[Allowance], unrefused_bytes: Mapping[Process, int]) -> None:
        """Do what is due. `unrefused_bytes` is what a gate that acts would have refused."""
        if not self._mode.config.warn:
            return
        dry_run_bytes = self._stopper.dry_run_bytes(unrefused_bytes)
        forecasts_by_job = self._walls.forecasts(now, limits, sum(dry_run_bytes.values()))
        self._pasts = {job: self._pasts.get(job) or rules.Past() for job in forecasts_by_job}
        for job, forecasts in forecasts_by_job.items():
            self._pasts[job].follow(now, self._view.size_of(job), forecasts)
            would_have_ended = any(dry_run_bytes.get(member) for member in job.members)
            if not would_have_ended and not self._stopper.is_stopping(job):
                self._consider(now, job, forecasts)

    def _consider(self, now: float, job: Job, forecasts: Sequence[Forecast]) -> None:
        thresholds = self._view.thresholds
        past = self._pasts[job]
        if any(map(rules.is_racing, forecasts)):
            self._ask_for_early_pass()
        forecast = rules.nearest(forecasts)
        if not forecast.growth:
            return
        if rules.is_warning_due(now, self._view.size_of(job), forecasts, past, thresholds):
            if not forecast.is_a_guess:
                self._warn(job, forecast, past)
            elif job not in self._checking:
                tasks.spawn(self._warn_if_working(job, forecast, past))
            return
        if not job.holds_gpu:
            return
        if rules.is_note_due(now, forecast, past, thresholds):
            past.noted_at = now
            grower = causes.grower_of(job, forecast, now)
            log.info(sentences.summary(self._describe(job, grower, forecast)))
        if rules.is_watch_due(now, forecast, past):
            self._watcher.watch_quietly(causes.grower_of(job, forecast, now), forecast, past)

    def _ask_for_early_pass(self) -> None:
        if self._early_pass:
            self._early_pass.cancel()
        self._early_pass = tasks.later(_RACING_PAUSE_S, self._view.tracker.wake)

    async def _warn_if_working(self, job: Job, forecast: Forecast, past: rules.Past) -> None:
        """Warn on a guess, unless the job is idle. Then the growth must be a neighbour's, or the driver's own."""
        self._checking.add(job)
        try:
            if await self._reminders.is_working(job) and job in self._pasts and not self._stopper.is_stopping(job):
                self._warn(job, forecast, past)
        finally:
            self._checking.remove(job)

    def _warn(self, job: Job, forecast: Forecast, past: rules.Past) -> None:
        """Open a warning with the job's stacks, and have it sent once the line that leaks is known."""
        now = time.monotonic()
        past.record_warning(now, self._view.size_of(job))
        grower = causes.grower_of(job, forecast, now)
        stacks_of = []
        if job.holds_gpu:
            # The shim may be in the server whose compilers are growing.
            other_gpu_users = [member for member in job.members if member.gpu and member is not grower]
            stacks_of = [grower, *other_gpu_users[:1]]
        if not forecast.is_a_guess:
            self._watcher.watch_for_warning(grower, forecast, past)
        cause = self._describe(job, grower, forecast, self._unheld(job, forecast))
        incident = self._incidents.open(self._incidents.draft("warning", grower, cause), stacks_of=stacks_of)
        self._watcher.conclude_warning(incident, past)

    def _describe(
        self, job: Job, grower: Process, forecast: Forecast, unheld: facts.UnheldRam | facts.UnheldOnGpu | None = None
    ) -> facts.Growing:
        """Describe a job's growth on the host as it is now."""
        view = self._view
        return causes.of_growth(job, grower, forecast, view.trend.level.available, view.host.unified, unheld)

    def _unheld(self, job: Job, forecast: Forecast) -> facts.UnheldRam | facts.UnheldOnGpu | None:
        """Find any memory that no process holds and that has left the job so little room."""
        if isinstance(forecast.wall, Device):
            return self._view.unheld.explain_gpu(forecast.wall, 0)
        if forecast.wall:
            return None
        return self._view.unheld.explain(0, job.host_bytes, self._view.thresholds)
