"""Handles a shortage of memory that no job clearly explains.

It files an incident with the likeliest jobs' stacks, and carries out inquiry.py's plan of pausing jobs in turn.
"""

import logging
import math
import time
from collections.abc import Mapping

from watchdogd.base import tasks
from watchdogd.daemon.incidents.collect.collection import Depth
from watchdogd.daemon.incidents.incidents import Incidents
from watchdogd.daemon.mode import Mode
from watchdogd.daemon.stop import causes
from watchdogd.daemon.stop.freezer import FREEZE_TAKES_S, Freezer, are_still
from watchdogd.daemon.stop.inquiry import Finding, Trial, inquire, trial_for
from watchdogd.daemon.stop.judge import Decision
from watchdogd.daemon.view.view import HostView
from watchdogd.evidence import facts
from watchdogd.host.model import Job, Process

_REPORT_EVERY_S = 600.0  # a shortage that goes on gets one incident in this time
_MOST_STACKS = 8
_LOOK_EVERY_S = 0.004  # jobs are paused meanwhile, and memory may be falling fast
_REST_S = 10.0  # after an inquiry that found nobody
_RECOVERED_S = 60.0  # a shortage that comes after this long without one is a new one
log = logging.getLogger(__name__)


class Shortages:
    """Reports unexplained shortages, and runs one inquiry at a time."""

    def __init__(self, mode: Mode, view: HostView, incidents: Incidents, freezer: Freezer) -> None:
        self._mode = mode
        self._view = view
        self._incidents = incidents
        self._freezer = freezer
        self._reported_at = -math.inf
        self._seen_at = -math.inf
        self._busy_until = -math.inf

    @property
    def inquiring(self) -> bool:
        """Tell whether an inquiry is under way, or the last one was too recent for another."""
        return time.monotonic() < self._busy_until

    def report(self, decision: Decision) -> None:
        """File one incident for each shortage, and another for each episode that it goes on."""
        now = time.monotonic()
        is_new = now - self._seen_at > _RECOVERED_S
        if is_new or now - self._reported_at > _REPORT_EVERY_S:
            self._reported_at = now
            tasks.spawn(self._file(decision, self._view.trend.level.available))
        self._seen_at = now

    async def _file(self, decision: Decision, available_bytes: int) -> None:
        """File the incident. Only root may read it, since it has the stacks of several users."""
        view = self._view
        if not decision.unclear:
            await view.unheld.list_items(view.thresholds)
        unheld = view.unheld.explain(0, view.thresholds.total_bytes, view.thresholds)
        jobs = self._likeliest_jobs(decision)[:_MOST_STACKS]
        suspects = [self._main_process(job, decision.since) for job in jobs]
        shortage = causes.of_shortage(decision, available_bytes, unheld)
        cause = facts.Unexplained(shortage, [suspect.pid for suspect in suspects])
        draft = self._incidents.draft("shortage", None, cause)
        incident = self._incidents.open(draft, stacks_of=suspects, depth=Depth.OUTSIDE)
        self._incidents.conclude(incident, facts.StacksKept([suspect.label for suspect in suspects]))

    def _likeliest_jobs(self, decision: Decision) -> list[Job]:
        """List the judge's guess, then the jobs that grew, and then the other GPU jobs, the largest first."""
        jobs = [decision.job] if decision.job else []
        jobs += [job for job, _ in decision.candidates]
        gpu_jobs = [job for job in self._view.jobs if job.holds_gpu]
        jobs += sorted(gpu_jobs, key=lambda job: -job.host_bytes)
        return list(dict.fromkeys(jobs))

    def _main_process(self, job: Job, since: float) -> Process:
        """Pick the process whose stack says most: one that grew, or else the one with the most GPU memory."""
        grower = job.growers(since)[0]
        if grower.growth and grower.growth.since(since) >= self._view.thresholds.noise_bytes:
            return grower
        return max(job.members, key=lambda process: (process.holds_gpu, process.gpu_bytes), default=grower)

    async def inquire(self, decision: Decision, suspects: Mapping[Job, list[Process]]) -> Finding:
        """Pause the suspects until the fall shows whose it is. All are running again when this returns."""
        trend = self._view.trend
        guess = decision.job if decision.job in suspects else None
        trial = None
        if self._mode.acting and suspects:
            trial = trial_for(decision.bytes_per_s, trend)
        if not trial:
            # With no way to find out, the guess is all that there is. It is acted on only as a last resort.
            is_critically_low = trend.level.available < trend.thresholds.floor_bytes / 2
            return Finding(guess if is_critically_low else None)

        log.info(f"Pausing {len(suspects)} jobs in turn, to find whose growth this is.")
        self._busy_until = math.inf
        try:
            found = await self._pause_in_turn(suspects, guess, trial)
        finally:
            self._busy_until = time.monotonic() + _REST_S
        if not _still_stands(found, decision.since):
            return Finding(None)
        self._busy_until = -math.inf
        return found

    async def _pause_in_turn(self, suspects: Mapping[Job, list[Process]], guess: Job | None, trial: Trial) -> Finding:
        """Follow the inquiry, which yields the jobs to pause and is told each time whether memory fell on."""
        steps = inquire(list(suspects), guess)
        paused: list[Process] = []
        with self._freezer.frozen(paused):
            try:
                jobs = next(steps)
                while self._mode.acting:
                    paused.clear()
                    for job in jobs:
                        paused.extend(suspects[job])
                    self._freezer.apply()
                    has_fallen = await self._falls_on(paused, trial)
                    jobs = steps.send(has_fallen)
            except StopIteration as end:
                found: Finding = end.value
                return found
        return Finding(None)

    async def _falls_on(self, paused: list[Process], trial: Trial) -> bool:
        """Tell whether memory goes on falling once these processes have stopped."""
        view = self._view
        await tasks.until(lambda: are_still(paused), time.monotonic() + FREEZE_TAKES_S, _LOOK_EVERY_S)
        started_at = time.monotonic()
        view.sample(started_at)

        def has_fallen() -> bool:
            view.sample(time.monotonic())
            return view.trend.fall_since(started_at) >= trial.bytes

        await tasks.until(has_fallen, started_at + trial.seconds, _LOOK_EVERY_S)
        return has_fallen()


def _still_stands(found: Finding, since: float) -> bool:
    """Tell whether a finding still holds: its job has not been stopped meanwhile, nor the guess taken back."""
    if not found.job or found.job.stopped_at > since:
        return False
    return not found.falls_while_paused or found.job.growth.guessed.since(since) > 0
