"""A shortage with no clear cause: its incident, and the pausing of suspects that may find one."""

import logging
import math
import time
from collections.abc import Mapping

from watchdogd.base import tasks
from watchdogd.daemon.incidents.collect.collection import Depth
from watchdogd.daemon.incidents.incidents import Incidents
from watchdogd.daemon.mode import Mode
from watchdogd.daemon.stop import causes
from watchdogd.daemon.stop.freezer import FREEZE_TAKES_S, Freezer
from watchdogd.daemon.stop.inquiry import Finding, Trial, inquire, trial_for
from watchdogd.daemon.stop.judge import EPISODE_S, Decision
from watchdogd.daemon.view.view import HostView
from watchdogd.evidence import facts
from watchdogd.host.model import Job, Process

_MOST_STACKS = 8
_LOOK_EVERY_S = 0.004
_REST_S = 10.0  # after an inquiry that found nobody
_RECOVERED_S = 60.0
log = logging.getLogger(__name__)


class Shortages:
    def __init__(self, mode: Mode, view: HostView, incidents: Incidents, freezer: Freezer) -> None:
        self._mode, self._view, self._incidents, self._freezer = mode, view, incidents, freezer
        self._reported_at = self._seen_at = self._busy_until = -math.inf

    @property
    def inquiring(self) -> bool:
        return time.monotonic() < self._busy_until

    def report(self, decision: Decision) -> None:
        """One incident for each shortage, and another every ten minutes that it goes on."""
        now = time.monotonic()
        if now - self._seen_at > _RECOVERED_S or now - self._reported_at > EPISODE_S:
            self._reported_at = now
            tasks.spawn(self._file(decision, self._view.trend.level.available))
        self._seen_at = now

    async def _file(self, decision: Decision, available: int) -> None:
        """It is root's alone, since it has the stacks of several users."""
        view = self._view
        if not decision.unclear:
            await view.unheld.list_items(view.thresholds)
        unheld = view.unheld.explain(0, view.thresholds.total_bytes, view.thresholds)
        holders = sorted((job for job in view.jobs if job.holds_gpu), key=lambda job: -job.host_bytes)
        jobs = dict.fromkeys(filter(None, (decision.job, *dict(decision.candidates), *holders)))
        suspects = [self._most_telling(job, decision.since) for job in jobs][:_MOST_STACKS]
        shortage = causes.of_shortage(decision, available, unheld)
        draft = self._incidents.draft("shortage", None, facts.Unexplained(shortage, [each.pid for each in suspects]))
        incident = self._incidents.open(draft, stacks_of=suspects, depth=Depth.OUTSIDE)
        self._incidents.conclude(incident, facts.StacksKept([each.label for each in suspects]))

    def _most_telling(self, job: Job, since: float) -> Process:
        grower = job.growers(since)[0]
        grew = grower.growth and grower.growth.since(since) >= self._view.thresholds.noise_bytes
        return (
            grower if grew else max(job.members or [grower], key=lambda process: (process.holds_gpu, process.gpu_bytes))
        )

    async def inquire(self, decision: Decision, suspects: Mapping[Job, list[Process]]) -> Finding:
        """Pauses the suspects until the fall shows whose it is. All are running again when it returns."""
        trend, guess = self._view.trend, decision.job if decision.job in suspects else None
        if not (self._mode.acting and suspects and (trial := trial_for(decision.bytes_per_s, trend))):
            # With no way to find out, the guess is all that there is.
            return Finding(guess if trend.level.available < trend.thresholds.floor_bytes / 2 else None)
        steps, self._busy_until = inquire(list(suspects), guess), math.inf
        paused: list[Process] = []
        log.info(f"Pausing {len(suspects)} jobs in turn, to find whose growth this is.")
        try:
            with self._freezer.frozen(paused):
                jobs = next(steps)
                while self._mode.acting:
                    paused[:] = (process for job in jobs for process in suspects[job])
                    self._freezer.apply()
                    jobs = steps.send(await self._falls_on(paused, trial))
        except StopIteration as end:
            found: Finding = end.value
        else:
            found = Finding(None)
        finally:
            self._busy_until = time.monotonic() + _REST_S
        if not self._still_stands(found, decision.since):
            return Finding(None)
        self._busy_until = -math.inf
        return found

    async def _falls_on(self, paused: list[Process], trial: Trial) -> bool:
        view = self._view
        await tasks.until(lambda: self._freezer.are_still(paused), time.monotonic() + FREEZE_TAKES_S, _LOOK_EVERY_S)
        view.sample(started := time.monotonic())

        def has_fallen() -> bool:
            view.sample(time.monotonic())
            return view.trend.fall_since(started) >= trial.bytes

        await tasks.until(has_fallen, started + trial.seconds, _LOOK_EVERY_S)
        return has_fallen()

    def _still_stands(self, found: Finding, since: float) -> bool:
        """Not if a stop has begun meanwhile, or if a guess has been taken back."""
        if not found.job or found.job.stopped_at > since:
            return False
        return not found.falls_while_paused or found.job.growth.guessed.since(since) > 0
