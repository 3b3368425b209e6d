"""Carries out the judge's decisions. `_stop` is the story of a stop."""

import asyncio
import logging
import time
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from watchdogd.base import tasks
from watchdogd.base.tasks import Latch
from watchdogd.daemon.ending.terminator import Termination, Terminator
from watchdogd.daemon.ending.victims import Reach, obstacle, steady_growers, victims
from watchdogd.daemon.incidents.collect.collection import Depth
from watchdogd.daemon.incidents.incidents import Incidents
from watchdogd.daemon.incidents.open_incidents import OpenIncident
from watchdogd.daemon.leaks.watches import Watches
from watchdogd.daemon.mode import Mode
from watchdogd.daemon.reclaim.reclaimer import Reclaimer
from watchdogd.daemon.stop import causes
from watchdogd.daemon.stop.freezer import FREEZE_TAKES_S, Freezer
from watchdogd.daemon.stop.inquiry import likeliest_first
from watchdogd.daemon.stop.judge import Action, Decision, Judge, Past
from watchdogd.daemon.stop.shortages import Shortages
from watchdogd.daemon.view.forecast import Forecast
from watchdogd.daemon.view.view import HostView
from watchdogd.evidence import facts
from watchdogd.evidence.facts import Reason
from watchdogd.evidence.incidents import IncidentKind
from watchdogd.evidence.wording import sentences
from watchdogd.host.model import Job, Process

_REPORT_EVERY_S = 600.0
# If a job is at the floor again this soon after losing a part, more of it goes.
_SECOND_CHANCE_S = 60.0
_DYING_TAKES_S = 3.0
# The helpers that read a frozen job's stacks take memory too. A smaller fall is not proof that the job grows on.
_STACK_READERS_BYTES = 32 << 20
log = logging.getLogger(__name__)


@dataclass(eq=False)
class _Stop:
    """A stop under way."""

    job: Job
    chosen: list[Process]
    also_growing: list[Job]  # other jobs that were growing. They are only paused, until the memory is back
    paused: list[Process]
    frozen_at: float
    still: bool = False  # they have been seen stopped, or have had time to stop
    available_when_still: int = 0
    escaped: Latch = field(default_factory=Latch)  # memory falls on, by the GPU's work or for want of a freeze
    ending: Termination | None = None  # none while the job is only frozen

    def hurry(self) -> None:
        if self.ending:
            self.ending.skip_grace_period()
        else:
            self.escaped.set()


class Stopper:
    def __init__(
        self,
        mode: Mode,
        view: HostView,
        incidents: Incidents,
        reclaimer: Reclaimer,
        freezer: Freezer,
        terminator: Terminator,
        watches: Watches,
    ) -> None:
        self._mode, self._view, self._incidents = mode, view, incidents
        self._reclaimer, self._freezer, self._terminator, self._watches = reclaimer, freezer, terminator, watches
        self._shortages = Shortages(mode, view, incidents, freezer)
        self._past = Past()
        self._stops: list[_Stop] = []
        self._stopped: dict[Job, tuple[float, Reach]] = {}
        self._spared_at: dict[Job, float] = {}
        self._rescued_at: dict[Job, float] = {}
        self._would_have_gone: list[Process] = []

    def update(self, now: float, gated: bool, phantoms: Mapping[Process, int]) -> None:
        """Asks the judge, on each pass of the decision loop."""
        self._stopped = {job: last for job, last in self._stopped.items() if now - last[0] < _SECOND_CHANCE_S}
        self._spared_at = {job: at for job, at in self._spared_at.items() if now - at < _REPORT_EVERY_S}
        self._rescued_at = {job: at for job, at in self._rescued_at.items() if now - at < _REPORT_EVERY_S}
        self._would_have_gone = [p for p in self._would_have_gone if p.job and not self._mode.acting]
        gone = {process: process.footprint.total for process in self._would_have_gone if process.footprint}
        judge = Judge(now, self._view.trend, self._view.jobs, self._past, gated, {**phantoms, **gone})
        decisions = judge.decide()
        self._past = judge.remember(decisions)
        for decision in decisions:
            if decision.action == Action.RECLAIM:
                tasks.spawn(self._reclaimer.reclaim(self._view.thresholds.reserve_bytes, stalled=True))
            elif decision.job and decision.forecast:
                self._warn(decision, decision.job, decision.forecast)
            else:
                tasks.spawn(self._meet(decision, now))

    async def _meet(self, decision: Decision, now: float) -> None:
        """Deals with an emergency."""
        if decision.action == Action.STOP and decision.job:
            return await self._stop(decision, decision.job, now)
        # It may be the last pages of a job that has just been frozen.
        frozen = [stop for stop in self._stops if not stop.ending]
        for stop in self._stops if not frozen or self._available < self._view.thresholds.floor_bytes / 2 else ():
            stop.hurry()
        if not frozen:
            self._shortages.report(decision)
        if decision.action == Action.INQUIRE and not frozen and not self._shortages.inquiring:
            await self._inquire(decision)
        return None

    async def _inquire(self, decision: Decision) -> None:
        """Has the suspects paused to find the cause, and stops that job."""
        allowed = {job: list(filter(self._terminator.may_end, job.members)) for job in self._view.jobs}
        suspects = likeliest_first(
            (job for job in allowed if not self._obstacle(job, allowed[job])), decision.candidates
        )
        found = await self._shortages.inquire(decision, {job: allowed[job] for job in suspects})
        if found.job:
            now = time.monotonic()  # with no past, all of the job goes: what little a process shows is not the cause
            verdict = replace(decision, action=Action.STOP, job=found.job, since=now, grown_bytes=0, candidates=())
            await self._stop(verdict, found.job, now, escaped=found.falls_while_paused)

    async def _stop(self, decision: Decision, job: Job, now: float, escaped: bool = False) -> None:
        """Freezes the job, takes its stacks and reclaims. If the host is then still short, it ends the job."""
        mode, thresholds = self._mode, self._view.thresholds
        under_way = next((stop for stop in self._stops if job in (stop.job, *stop.also_growing)), None)
        if under_way and self._press_on(under_way, decision, job, now):
            return
        earlier = list(self._stops)
        for stop in earlier:
            stop.hurry()  # their memory may spare this job
        last = self._stopped.get(job, (now, Reach.GROWERS) if under_way and under_way.job is job else None)
        reach = Reach(min(last[1] + 1, Reach.JOB)) if last else Reach.GROWERS
        chosen = self._choose(job, decision, now, reach)
        enough = max(thresholds.reserve_bytes, self._available + 2 * thresholds.margin_bytes)
        if (why := self._obstacle(job, chosen)) or not mode.acting:
            spare = self._view.breakdown.pooled_bytes() + self._reclaimer.evictable_bytes()
            if not why and not decision.stalled and self._available + spare >= enough:
                return  # live, room would have been made
            self._would_have_gone += [] if why else [p for p in chosen if p not in self._would_have_gone]
            self._spare(decision, job, chosen, why, now)
            if why and decision.otherwise:
                await self._meet(decision.otherwise, now)
            return
        parts = {mover: self._choose(mover, decision, now, Reach.GROWERS) for mover in decision.also_growing}
        also_growing = [mover for mover, part in parts.items() if not self._obstacle(mover, part)]
        self._stops.append(
            stop := _Stop(job, chosen, also_growing, [p for mover in also_growing for p in parts[mover]], now)
        )
        if escaped:
            stop.escaped.set()
        self._past = self._past.after_stop(now)
        try:
            with self._freezer.frozen(stop.paused):
                with self._freezer.frozen(chosen):
                    dying = [other.ending.over for other in earlier if other.ending and not other.ending.stuck.done()]
                    room = tasks.spawn(self._make_room(enough, dying, stop))
                    # A long load may need swap many times, and one incident tells of it.
                    if job in self._rescued_at and not decision.stalled:
                        await tasks.within(_REPORT_EVERY_S, room, stop.escaped)
                        if self._view.host.level().available >= enough:
                            return
                    incident = self._open("stopped", decision, job, chosen, now)
                    if decision.unclear:
                        self._shortages.report(decision)
                    for step in (room, incident.gathered):  # each has a shorter deadline of its own
                        await tasks.within(_REPORT_EVERY_S, step, stop.escaped)
                    available = self._view.host.level().available
                    recovered = available >= enough and not decision.stalled  # no figure shows that a stall is over
                    if recovered or not mode.acting:
                        self._rescued_at[job] = now
                        incident.downgrade_to_warning()
                        reason = None if recovered else mode.why_not_acting
                        self._incidents.conclude(incident, facts.Thawed(reason, available))
                        return
                    incident.amend(fell_while_frozen=stop.escaped.done())
                    grace_s = 0 if stop.escaped.done() else mode.config.stop_grace_s
                    ending = stop.ending = await self._terminator.terminate(incident, chosen, grace_s, stop.escaped)
                    job.record_stop(time.monotonic())
                if stop.paused:
                    await tasks.within(grace_s, ending.over, ending.grace_over)
                    await self._make_room(enough, [ending.over], stop)
            await ending.over
            if ending.has_signalled_any:
                self._stopped[job] = (time.monotonic(), reach)
        finally:
            self._stops.remove(stop)

    async def _make_room(self, enough: int, dying: list[asyncio.Future[None]], stop: _Stop) -> None:
        """Waits for victims that are on their way out, reclaims, and then turns to ZFS's ARC and swap."""
        for over in dying:
            await tasks.within(_DYING_TAKES_S, over)
        if (need := enough - self._view.host.level().available) > 0:
            await self._reclaimer.reclaim(need)
        self._view.sample(now := time.monotonic())
        if (need := enough - self._available) > 0:
            deadline = now + self._mode.config.evict_deadline_s
            await self._reclaimer.evict(need, deadline, lambda: self._mode.acting and not stop.escaped.done())

    def _press_on(self, stop: _Stop, decision: Decision, job: Job, now: float) -> bool:
        """Deals with a job that grows during a stop. False if that stop has nothing more to give."""
        if not stop.ending:
            frozen = stop.chosen if job is stop.job else stop.paused
            if more := [p for p in self._choose(job, decision, now, Reach.GROWERS) if p not in frozen]:
                frozen += more
                stop.frozen_at, stop.still = now, False
                self._freezer.apply()
            elif stop.still:
                fall_bytes = stop.available_when_still - self._available
                critically_low = self._available < self._view.thresholds.floor_bytes / 2
                if critically_low or fall_bytes > _STACK_READERS_BYTES:
                    stop.hurry()
            else:  # so far it may be the last pages before the freeze took hold
                stop.still = now - stop.frozen_at > FREEZE_TAKES_S or self._freezer.are_still(stop.chosen + stop.paused)
                stop.available_when_still = self._available
        elif stop.ending.grace_over.done():
            return stop.ending.has_signalled(job.growers(decision.growers_since)[0])
        else:
            stop.hurry()
        self._past = self._past.after_stop(now)
        return True

    def _choose(self, job: Job, decision: Decision, now: float, reach: Reach) -> list[Process]:
        allowed = set(filter(self._terminator.may_end, job.members))
        since = decision.growers_since if job is decision.job else decision.since
        steady = steady_growers(job, decision.since, decision.until) if job is decision.job and decision.until else {}
        return victims(job, allowed, since, now, self._view.thresholds.noise_bytes, reach, steady)

    def _obstacle(self, job: Job, chosen: list[Process]) -> Reason | None:
        in_scope = self._terminator.may_signal(job.root.pid)
        return obstacle(job, chosen, self._view.thresholds.may_stop, self._mode.config.stop_any_job, in_scope)

    def _spare(self, decision: Decision, job: Job, chosen: list[Process], why: Reason | None, now: float) -> None:
        if job not in self._spared_at:
            self._spared_at[job] = now
            incident = self._open("warning" if why else "stopped", decision, job, chosen or job.members, now)
            if why:
                self._incidents.conclude(incident, facts.NotStopped(why))
            else:
                self._incidents.conclude(incident, facts.WouldHave("stopped", self._mode.why_not_acting))
            if decision.unclear:
                self._shortages.report(decision)

    def _open(self, kind: IncidentKind, decision: Decision, job: Job, among: list[Process], now: float) -> OpenIncident:
        first, *others = (process for process in job.growers(decision.growers_since) if process in among)
        shortage = causes.of_shortage(decision, self._available, self._unheld(job))
        draft = self._incidents.draft(kind, first, causes.of_blame(job, first, decision, shortage, now))
        gpu_users = [member for member in job.members if member.gpu]
        stacks_of = list(dict.fromkeys([first, *gpu_users[:2], *others[:1]]))
        deadline_s = min(self._mode.config.stack_deadline_s, self._incidents.dump_deadline_s)
        return self._incidents.open(draft, stacks_of=stacks_of, depth=Depth.OUTSIDE, deadline_s=deadline_s)

    def _unheld(self, job: Job) -> facts.UnheldRam | None:
        """Find any memory of nobody's that has left the job so little room."""
        return self._view.unheld.explain(0, job.host_bytes, self._view.thresholds)

    def _warn(self, decision: Decision, job: Job, outlook: Forecast) -> None:
        if not self._mode.config.warn or any(job is stop.job for stop in self._stops):
            return
        grower = job.growers(decision.growers_since)[0]
        if decision.action == Action.WARN:
            cause = causes.of_growth(job, grower, outlook, self._available, self._unheld(job))
            draft = self._incidents.draft("warning", grower, cause)
            # The shim may be in the server whose compilers are growing.
            others = [member for member in job.members if member.gpu and member is not grower][:1]
            incident = self._incidents.open(draft, stacks_of=[grower, *others] if job.holds_gpu else [])
            self._watches.conclude_warning(incident, grower, outlook.seconds_left)
        elif job.holds_gpu:
            log.info(sentences.summary(causes.of_growth(job, grower, outlook, self._available)))

    @property
    def _available(self) -> int:
        return self._view.trend.level.available
