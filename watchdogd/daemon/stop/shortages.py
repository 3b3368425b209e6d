"""Files the incident of a shortage whose cause is unclear, and tells in it who is paused and what became of them."""

import math
from typing import NamedTuple

from watchdogd.base import tasks
from watchdogd.daemon.incidents.collect.collection import Depth
from watchdogd.daemon.incidents.incidents import Incidents
from watchdogd.daemon.incidents.open_incidents import OpenIncident
from watchdogd.daemon.mode import Mode
from watchdogd.daemon.stop import causes
from watchdogd.daemon.stop.judge import Ruling
from watchdogd.daemon.view.view import HostView
from watchdogd.evidence import facts
from watchdogd.host.model import Job, Process

_MOST_STACKS = 8
_RECOVERED_S = 60.0  # a shortage that comes after this long without one is a new one
_REPORT_EVERY_S = 600.0  # while a shortage goes on


class _Pause(NamedTuple):
    incident: OpenIncident
    outcome: facts.Paused
    since: float


class Shortages:
    """Files one incident for each shortage, and another if it goes on for long or pauses another job."""

    def __init__(self, mode: Mode, view: HostView, incidents: Incidents) -> None:
        self._mode = mode
        self._view = view
        self._incidents = incidents
        self._reported_at = -math.inf
        self._reported_paused: set[Job] = set()
        self._seen_at = -math.inf
        self._pauses: list[_Pause] = []  # the incidents that say that jobs are paused
        self._ended_pauses: list[_Pause] = []  # those that say that they were let go

    def report(self, now: float, ruling: Ruling) -> None:
        """File an incident if one is due. If the same jobs are only paused again, have theirs say so."""
        is_due = now - self._seen_at > _RECOVERED_S or now - self._reported_at > _REPORT_EVERY_S
        self._seen_at = now
        if is_due:
            self._reported_paused = set()
            self._ended_pauses = []
        if is_due or not self._reported_paused.issuperset(ruling.paused):
            self._reported_at = now
            self._reported_paused.update(ruling.paused)
            tasks.spawn(self._file(ruling, self._view.trend.level.available))
        else:
            self._reopen(ruling)

    def close(self, now: float) -> None:
        """Record that no job is paused any longer."""
        for pause in self._pauses:
            outcome = facts.PauseEnded(now - pause.since, self._view.trend.level.available)
            self._incidents.conclude_quietly(pause.incident, outcome)
        self._ended_pauses += self._pauses
        self._pauses = []

    def _reopen(self, ruling: Ruling) -> None:
        """Take back that jobs were let go, in each incident of a job that is paused again."""
        for pause in list(self._ended_pauses):
            if any(job.root.pid in pause.outcome.labels for job in ruling.paused):
                self._incidents.conclude_quietly(pause.incident, pause.outcome)
                self._ended_pauses.remove(pause)
                self._pauses.append(pause._replace(since=ruling.opened_at))

    async def _file(self, ruling: Ruling, available_bytes: int) -> None:
        """File the incident. Only root may read it, since it has the stacks of several users."""
        view = self._view
        unheld = None
        if not ruling.choice.ranking[0].job:
            await view.unheld.list_items(view.thresholds)
            unheld = view.unheld.explain(0, view.thresholds.total_bytes, view.thresholds)
        jobs = [suspect.job for suspect in ruling.choice.ranking if suspect.job][:_MOST_STACKS]
        suspects = [self._main_process(job, ruling.fall.since) for job in jobs]
        shortage = causes.of_shortage(ruling, available_bytes, unheld)
        draft = self._incidents.draft("shortage", None, facts.Unexplained(shortage, [each.pid for each in suspects]))
        incident = self._incidents.open(draft, stacks_of=suspects, depth=Depth.OUTSIDE)
        if ruling.paused:
            labels = {job.root.pid: job.label for job in ruling.paused}
            paused = facts.Paused(labels, self._mode.config.stop_pause_s)
            self._incidents.conclude(incident, paused)
            self._pauses.append(_Pause(incident, paused, ruling.opened_at))
        else:
            self._incidents.conclude(incident, facts.StacksKept([suspect.label for suspect in suspects]))

    def _main_process(self, job: Job, since: float) -> Process:
        """Pick the process whose stack says most: one that grew, or else the one with the most GPU memory."""
        grower = job.growers(since)[0]
        if grower.growth and grower.growth.change_since(since) >= self._view.thresholds.noise_bytes:
            return grower
        return max(job.members, key=lambda process: (process.holds_gpu, process.gpu_bytes), default=grower)
