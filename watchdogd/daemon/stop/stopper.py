"""Carries out what judge.py decides: stops the job that takes the host to its floor.

`Stopper._stop` has the steps of a stop. It chooses the victims (ending/victims.py), freezes them, opens an incident
and makes room (reclaim/reclaimer.py). If the host is still short, ending/terminator.py ends them and concludes the
incident, which sends the alert.
"""

import asyncio
import time
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from watchdogd.base import tasks
from watchdogd.base.tasks import Latch
from watchdogd.daemon.ending.terminator import Termination, Terminator
from watchdogd.daemon.ending.victims import Reach, obstacle, steady_growers, victims
from watchdogd.daemon.incidents.collect.collection import Depth
from watchdogd.daemon.incidents.incidents import Incidents
from watchdogd.daemon.incidents.open_incidents import OpenIncident
from watchdogd.daemon.mode import Mode
from watchdogd.daemon.reclaim.reclaimer import Reclaimer
from watchdogd.daemon.stop import causes
from watchdogd.daemon.stop.freezer import FREEZE_TAKES_S, Freezer, are_still
from watchdogd.daemon.stop.inquiry import likeliest_first
from watchdogd.daemon.stop.judge import Action, Decision, Judge, Past
from watchdogd.daemon.stop.shortages import Shortages
from watchdogd.daemon.view.view import HostView
from watchdogd.evidence import facts
from watchdogd.evidence.facts import Reason
from watchdogd.evidence.incidents import IncidentKind
from watchdogd.host.model import Job, Process

# A job that is spared or rescued again and again gets one incident in this time.
_REPORT_EVERY_S = 600.0
# Only a backstop: each step of a stop has a shorter deadline of its own.
_LONGEST_STEP_S = 600.0
# If a job is at the floor again this soon after losing a part, more of it goes.
_SECOND_CHANCE_S = 60.0
# How long to wait for an earlier stop's victims, whose memory may spare this job.
_DYING_TAKES_S = 3.0
# The helpers that read a frozen job's stacks take memory too. A smaller fall is not proof that the job grows on.
_STACK_READERS_BYTES = 32 << 20


@dataclass(eq=False)
class _Stop:
    """A stop under way."""

    decision: Decision
    job: Job
    victims: list[Process]
    started_at: float
    enough_bytes: int  # with this much available, the job may run on
    also_growing: list[Job] = field(default_factory=list)  # other jobs, which are paused until the memory is back
    paused: list[Process] = field(default_factory=list)  # the growing processes of those jobs
    frozen_at: float = 0.0
    is_still: bool = False  # the processes have been seen stopped, or have had time to stop
    available_when_still: int = 0
    escaped: Latch = field(default_factory=Latch)  # memory falls on, by the GPU's work or for want of a freeze
    grace_s: float = 0.0
    termination: Termination | None = None  # None while the job is only frozen

    def hurry(self) -> None:
        """Give up waiting, whether for the evidence or for the grace period."""
        if self.termination:
            self.termination.skip_grace_period()
        else:
            self.escaped.set()


class _PastStop(NamedTuple):
    at: float
    reach: Reach


class Stopper:
    """Asks the judge on each pass of the decision loop, and acts on the answer."""

    def __init__(
        self,
        mode: Mode,
        view: HostView,
        incidents: Incidents,
        reclaimer: Reclaimer,
        freezer: Freezer,
        terminator: Terminator,
    ) -> None:
        self._mode = mode
        self._view = view
        self._incidents = incidents
        self._reclaimer = reclaimer
        self._freezer = freezer
        self._terminator = terminator
        self._shortages = Shortages(mode, view, incidents, freezer)
        self._past = Past()
        self._stops: list[_Stop] = []
        self._last_stops: dict[Job, _PastStop] = {}
        self._spared_at: dict[Job, float] = {}
        self._rescued_at: dict[Job, float] = {}
        self._dry_run_victims: list[Process] = []  # the judge counts their memory as if they had been ended

    def update(self, now: float, gated: bool, phantoms: Mapping[Process, int]) -> None:
        """Ask the judge, and start what it decides. `phantoms` is memory that only a dry run has let processes take."""
        self._forget_old_stops(now)
        phantoms = {**phantoms, **self.phantom_bytes()}
        judge = Judge(now, self._view.trend, self._view.jobs, self._past, gated, phantoms)
        decisions = judge.decide()
        self._past = judge.remember(decisions)
        for decision in decisions:
            if decision.action == Action.RECLAIM:
                tasks.spawn(self._reclaimer.reclaim(self._view.thresholds.reserve_bytes, stalled=True))
            else:
                tasks.spawn(self._handle_emergency(decision, now))

    def phantom_bytes(self) -> dict[Process, int]:
        """Give the memory of each process that only a dry run has kept from being ended."""
        return {process: process.footprint.total for process in self._dry_run_victims if process.footprint}

    def is_stopping(self, job: Job) -> bool:
        return any(job is stop.job for stop in self._stops)

    def _forget_old_stops(self, now: float) -> None:
        self._last_stops = {job: last for job, last in self._last_stops.items() if now - last.at < _SECOND_CHANCE_S}
        self._spared_at = {job: at for job, at in self._spared_at.items() if now - at < _REPORT_EVERY_S}
        self._rescued_at = {job: at for job, at in self._rescued_at.items() if now - at < _REPORT_EVERY_S}
        if self._mode.acting:
            self._dry_run_victims = []
        else:
            self._dry_run_victims = [process for process in self._dry_run_victims if process.job]

    async def _handle_emergency(self, decision: Decision, now: float) -> None:
        """Stop the job that is to blame. If there is none, report the shortage and look for its cause."""
        if decision.action == Action.STOP and decision.job:
            await self._stop(decision, decision.job, now)
            return
        # The fall may be the last pages of a job that has just been frozen.
        is_any_frozen = any(not stop.termination for stop in self._stops)
        if self._is_critically_low or not is_any_frozen:
            for stop in self._stops:
                stop.hurry()
        if is_any_frozen:
            return
        self._shortages.report(decision)
        if decision.action == Action.INQUIRE and not self._shortages.inquiring:
            await self._inquire(decision)

    async def _stop(self, decision: Decision, job: Job, now: float, escaped: bool = False) -> None:
        """Freeze the job, take its stacks and make room. End the job if the host is then still short.

        `escaped` says that memory is already known to fall while the job is frozen.
        """
        under_way = self._stop_involving(job)
        if under_way and self._escalate(under_way, decision, job, now):
            return
        earlier = list(self._stops)
        for other in earlier:
            other.hurry()  # their memory may spare this job

        reach = self._next_reach(job, under_way)
        chosen = self._choose_victims(job, decision, now, reach)
        stop = _Stop(decision, job, chosen, now, self._enough_bytes())
        why_not = self._obstacle(job, chosen)
        if why_not or not self._mode.acting:
            await self._spare(stop, why_not)
            return

        self._begin(stop, escaped)
        try:
            with self._freezer.frozen(stop.paused):
                with self._freezer.frozen(stop.victims):
                    room = tasks.spawn(self._make_room(stop, _pending_exits(earlier)))
                    if await self._is_rescued_again(stop, room):
                        return
                    incident = await self._take_evidence(stop, room)
                    if self._call_off(stop, incident):
                        return
                    termination = await self._terminate(stop, incident)
                if stop.paused:  # the other growing jobs stay paused until there is room for them
                    await tasks.within(stop.grace_s, termination.over, termination.grace_over)
                    await self._make_room(stop, [termination.over])
            await termination.over
            if termination.has_signalled_any:
                self._last_stops[job] = _PastStop(time.monotonic(), reach)
        finally:
            self._stops.remove(stop)

    def _stop_involving(self, job: Job) -> _Stop | None:
        for stop in self._stops:
            if job is stop.job or job in stop.also_growing:
                return stop
        return None

    def _escalate(self, stop: _Stop, decision: Decision, job: Job, now: float) -> bool:
        """Tighten a stop during which a job has grown on. Return False if only a new stop can reach the grower."""
        if not stop.termination:
            self._tighten_freeze(stop, decision, job, now)
        elif stop.termination.grace_over.done():
            grower = job.growers(decision.growers_since)[0]
            return stop.termination.has_signalled(grower)
        else:
            stop.hurry()
        self._past = self._past.after_stop(now)
        return True

    def _tighten_freeze(self, stop: _Stop, decision: Decision, job: Job, now: float) -> None:
        """Freeze any new growers. If memory falls although all are frozen, give up waiting for the evidence."""
        frozen = stop.victims if job is stop.job else stop.paused
        growers = self._choose_victims(job, decision, now, Reach.GROWERS)
        unfrozen = [process for process in growers if process not in frozen]
        if unfrozen:
            frozen.extend(unfrozen)
            stop.frozen_at = now
            stop.is_still = False
            self._freezer.apply()
        elif stop.is_still:
            fall_bytes = stop.available_when_still - self._available
            if self._is_critically_low or fall_bytes > _STACK_READERS_BYTES:
                stop.hurry()
        else:  # so far, the fall may be the last pages before the freeze took hold
            has_had_time = now - stop.frozen_at > FREEZE_TAKES_S
            stop.is_still = has_had_time or are_still(stop.victims + stop.paused)
            stop.available_when_still = self._available

    def _next_reach(self, job: Job, under_way: _Stop | None) -> Reach:
        """Decide how much of the job goes: one step more than in its last stop, which did not cure it."""
        if job in self._last_stops:
            return Reach(min(self._last_stops[job].reach + 1, Reach.JOB))
        if under_way and under_way.job is job:
            return Reach.STARTERS
        return Reach.GROWERS

    def _choose_victims(self, job: Job, decision: Decision, now: float, reach: Reach) -> list[Process]:
        since = decision.since
        steady = {}
        if job is decision.job:
            since = decision.growers_since
            if decision.until:
                steady = steady_growers(job, decision.since, decision.until)
        allowed = set(self._endable_members(job))
        return victims(job, allowed, since, now, self._view.thresholds.noise_bytes, reach, steady)

    def _endable_members(self, job: Job) -> list[Process]:
        return [member for member in job.members if self._terminator.may_end(member)]

    def _enough_bytes(self) -> int:
        """Return how much must become available for a frozen job to run on: the reserve, and clearly more than now."""
        thresholds = self._view.thresholds
        return max(thresholds.reserve_bytes, self._available + 2 * thresholds.margin_bytes)

    def _obstacle(self, job: Job, chosen: list[Process]) -> Reason | None:
        in_scope = self._terminator.may_signal(job.root.pid)
        return obstacle(job, chosen, self._view.thresholds.may_stop, self._mode.config.stop_any_job, in_scope)

    def _begin(self, stop: _Stop, escaped: bool) -> None:
        """Register the stop, with the other growing jobs that it will pause."""
        now = stop.started_at
        for job in stop.decision.also_growing:
            growers = self._choose_victims(job, stop.decision, now, Reach.GROWERS)
            if not self._obstacle(job, growers):
                stop.also_growing.append(job)
                stop.paused.extend(growers)
        stop.frozen_at = now
        if escaped:
            stop.escaped.set()
        self._past = self._past.after_stop(now)
        self._stops.append(stop)

    async def _make_room(self, stop: _Stop, exits: list[asyncio.Future[None]]) -> None:
        """Wait for victims that are on their way out, reclaim, and then turn to ZFS's ARC and swap."""
        for exited in exits:
            await tasks.within(_DYING_TAKES_S, exited)
        need_bytes = stop.enough_bytes - self._view.host.level().available
        if need_bytes > 0:
            await self._reclaimer.reclaim(need_bytes)
        now = time.monotonic()
        self._view.sample(now)
        need_bytes = stop.enough_bytes - self._available
        if need_bytes > 0:
            deadline = now + self._mode.config.evict_deadline_s
            await self._reclaimer.evict(need_bytes, deadline, lambda: self._mode.acting and not stop.escaped.done())

    async def _is_rescued_again(self, stop: _Stop, room: asyncio.Future[None]) -> bool:
        """Tell whether making room has saved a job that it saved lately. A long load may need swap many times."""
        if stop.job not in self._rescued_at or stop.decision.stalled:
            return False
        await tasks.within(_LONGEST_STEP_S, room, stop.escaped)
        return self._view.host.level().available >= stop.enough_bytes

    async def _take_evidence(self, stop: _Stop, room: asyncio.Future[None]) -> OpenIncident:
        """Open the incident, and wait both for its stacks and for the room that is being made."""
        incident = self._open_incident("stopped", stop)
        if stop.decision.unclear:
            self._shortages.report(stop.decision)
        await tasks.within(_LONGEST_STEP_S, room, stop.escaped)
        await tasks.within(_LONGEST_STEP_S, incident.gathered, stop.escaped)
        return incident

    def _open_incident(self, kind: IncidentKind, stop: _Stop) -> OpenIncident:
        decision = stop.decision
        job = stop.job
        suspects = stop.victims or job.members
        grower, *other_growers = [process for process in job.growers(decision.growers_since) if process in suspects]
        shortage = causes.of_shortage(decision, self._available, self._unheld(job))
        cause = causes.of_blame(job, grower, decision, shortage, stop.started_at)
        draft = self._incidents.draft(kind, grower, cause)
        gpu_users = [member for member in job.members if member.gpu]
        stacks_of = list(dict.fromkeys([grower, *gpu_users[:2], *other_growers[:1]]))
        deadline_s = min(self._mode.config.stack_deadline_s, self._incidents.dump_deadline_s)
        return self._incidents.open(draft, stacks_of=stacks_of, depth=Depth.OUTSIDE, deadline_s=deadline_s)

    def _call_off(self, stop: _Stop, incident: OpenIncident) -> bool:
        """Turn the stop into a warning if the host has recovered or actions are paused. Return whether it was."""
        available = self._view.host.level().available
        # No figure shows that a stall is over.
        has_recovered = available >= stop.enough_bytes and not stop.decision.stalled
        if self._mode.acting and not has_recovered:
            return False
        self._rescued_at[stop.job] = stop.started_at
        incident.downgrade_to_warning()
        reason = None if has_recovered else self._mode.why_not_acting
        self._incidents.conclude(incident, facts.Thawed(reason, available))
        return True

    async def _terminate(self, stop: _Stop, incident: OpenIncident) -> Termination:
        """Send the first signals. A job that grew while it was frozen gets no grace period."""
        has_escaped = stop.escaped.done()
        incident.amend(fell_while_frozen=has_escaped)
        stop.grace_s = 0 if has_escaped else self._mode.config.stop_grace_s
        stop.termination = await self._terminator.terminate(incident, stop.victims, stop.grace_s, stop.escaped)
        stop.job.record_stop(time.monotonic())
        return stop.termination

    async def _spare(self, stop: _Stop, why_not: Reason | None) -> None:
        """Report a stop that is not carried out, because of `why_not` or else because the daemon is not acting."""
        decision = stop.decision
        if not why_not:
            spare_bytes = self._view.breakdown.pooled_bytes() + self._reclaimer.evictable_bytes()
            if not decision.stalled and self._available + spare_bytes >= stop.enough_bytes:
                return  # an acting daemon would have made room
            self._dry_run_victims += [process for process in stop.victims if process not in self._dry_run_victims]
        if stop.job not in self._spared_at:
            self._report_spared(stop, why_not)
        if why_not and decision.otherwise:
            await self._handle_emergency(decision.otherwise, stop.started_at)

    def _report_spared(self, stop: _Stop, why_not: Reason | None) -> None:
        self._spared_at[stop.job] = stop.started_at
        if why_not:
            incident = self._open_incident("warning", stop)
            self._incidents.conclude(incident, facts.NotStopped(why_not))
        else:
            incident = self._open_incident("stopped", stop)
            self._incidents.conclude(incident, facts.WouldHave("stopped", self._mode.why_not_acting))
        if stop.decision.unclear:
            self._shortages.report(stop.decision)

    async def _inquire(self, decision: Decision) -> None:
        """Pause jobs in turn to find which one causes an unexplained fall, and stop that one."""
        members = {job: self._endable_members(job) for job in self._view.jobs}
        stoppable = [job for job in members if not self._obstacle(job, members[job])]
        suspects = likeliest_first(stoppable, decision.candidates)
        found = await self._shortages.inquire(decision, {job: members[job] for job in suspects})
        if not found.job:
            return
        # With no past, all of the job goes: what little growth a process shows is not the cause.
        now = time.monotonic()
        verdict = replace(decision, action=Action.STOP, job=found.job, since=now, grown_bytes=0, candidates=())
        await self._stop(verdict, found.job, now, escaped=found.falls_while_paused)

    def _unheld(self, job: Job) -> facts.UnheldRam | None:
        """Find any memory that no process holds and that has left the job so little room."""
        return self._view.unheld.explain(0, job.host_bytes, self._view.thresholds)

    @property
    def _available(self) -> int:
        return self._view.trend.level.available

    @property
    def _is_critically_low(self) -> bool:
        return self._available < self._view.thresholds.floor_bytes / 2


def _pending_exits(stops: list[_Stop]) -> list[asyncio.Future[None]]:
    """Return the ends of those stops whose victims have been signalled and can be expected to go."""
    terminations = [stop.termination for stop in stops if stop.termination]
    return [termination.over for termination in terminations if not termination.stuck.done()]
