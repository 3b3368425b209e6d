"""Carries out what judge.py decides: pauses jobs, and stops one.

`Stopper._stop` has the steps of a stop. It chooses the victims (ending/victims.py), freezes them, opens an incident
and makes room (reclaim/reclaimer.py). If the host is still short, ending/terminator.py ends them and concludes the
incident, which sends the alert.
"""

import asyncio
import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from watchdogd.base import proc, tasks
from watchdogd.base.tasks import Latch
from watchdogd.daemon.ending.terminator import Termination, Terminator
from watchdogd.daemon.ending.victims import Reach, victims, victims_of_run
from watchdogd.daemon.incidents.collect.collection import Depth
from watchdogd.daemon.incidents.incidents import Incidents
from watchdogd.daemon.incidents.open_incidents import OpenIncident
from watchdogd.daemon.mode import Mode
from watchdogd.daemon.reclaim.reclaimer import Reclaimer
from watchdogd.daemon.stop import causes
from watchdogd.daemon.stop.blame import StopVerdict
from watchdogd.daemon.stop.falls import SETTLE_S
from watchdogd.daemon.stop.freezer import Freezer, runs_on
from watchdogd.daemon.stop.judge import Ruling, Scene, StopJudge
from watchdogd.daemon.stop.recent_work import RecentWork
from watchdogd.daemon.stop.shortages import Shortages
from watchdogd.daemon.stop.standing import Standings
from watchdogd.daemon.view.trend import RECENT_S
from watchdogd.daemon.view.view import HostView
from watchdogd.evidence import facts
from watchdogd.evidence.incidents import IncidentKind
from watchdogd.host.memory import swap_room
from watchdogd.host.model import Job, Process, Run

# A job that is spared or rescued again and again gets one incident in this time.
_REPORT_EVERY_S = 600.0
# Only a backstop: each step of a stop has a shorter deadline of its own.
_LONGEST_STEP_S = 600.0
# If a job is at the floor again this soon after losing a part, more of it goes.
_SECOND_CHANCE_S = 60.0
# The helpers that read a frozen job's stacks take memory too. A smaller fall is not proof that the job grows on.
_STACK_READERS_BYTES = 32 << 20
# A victim that has not stopped after this long may never do so. A trial waits longer, as it could blame the wrong job.
FREEZE_TAKES_S = 0.1
_PAUSE_TAKES_S = 0.5
# During a shortage, a job that is let go or starts to grow can take gigabytes a second.
_LOOK_EVERY_S = 0.01


@dataclass(eq=False)
class _Stop:
    """A stop under way."""

    ruling: Ruling
    verdict: StopVerdict
    victims: list[Process]  # the largest grower first
    started_at: float
    available_when_still: int
    escaped: Latch = field(default_factory=Latch)  # memory falls on, by the GPU's work or for want of a freeze
    termination: Termination | None = None  # None while the job is only frozen
    least_mapped_bytes: float = math.inf  # the victims' mapped pages, at their lowest since they were still


class _PastStop(NamedTuple):
    at: float
    reach: Reach


class Stopper:
    """Asks the judge on each pass of the decision loop, and acts on the answer. It stops one job at a time."""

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
        self._judge = StopJudge(view.trend)
        self._standings = Standings(mode, view, terminator)
        self._recent_work = RecentWork(view)
        self._shortages = Shortages(mode, view, incidents)
        self.paused: list[Job] = []
        self._under_way: _Stop | None = None
        self._making_room: asyncio.Future[None] | None = None  # for the paused jobs
        self._last_stops: dict[Job, _PastStop] = {}
        self._spared_at: dict[Job, float] = {}
        self._rescued_at: dict[Job, float] = {}
        self._dry_run_victims: list[Process] = []  # their memory is counted as if they had been ended

    def update(self, now: float, is_gate_armed: bool, unrefused_bytes: Mapping[Process, int]) -> None:
        """Ask the judge, and start what it decides. `unrefused_bytes` is what a gate that acts would have refused."""
        self._forget_old_stops(now)
        self._recent_work.update(now)
        if self._judge.falls.claim_reclaim(now):
            tasks.spawn(self._reclaimer.reclaim(self._view.thresholds.reserve_bytes, stalled=True))
        ruling = self._ask_judge(now, is_gate_armed, self.dry_run_bytes(unrefused_bytes))
        self.paused = ruling.paused if ruling else []
        self._freeze(now)
        for job in self.paused:
            self._incidents.leaks.record_wall(job.root)  # so that its leak is not taken for over

        if not self.paused:
            self._making_room = None
            self._shortages.close(now)
        if ruling or self._under_way:
            tasks.later(_LOOK_EVERY_S, self._view.tracker.wake)
        if self._under_way:
            self._hurry_if_memory_falls(now, self._under_way, ruling)
        elif ruling and ruling.verdict:
            tasks.spawn(self._stop(now, ruling, ruling.verdict))
        elif ruling:
            self._wait_for_verdict(now, ruling)

    def resume(self) -> list[Job]:
        """Let the paused jobs go until the host falls further, and return them. A stop under way goes on."""
        resumed = self.paused
        if resumed:
            self._let_go(self._judge.let_go)
        return resumed

    def dry_run_bytes(self, unrefused_bytes: Mapping[Process, int]) -> dict[Process, int]:
        """Return the memory that each process has only because this is a dry run.

        That is all of it for a process that would have been stopped, and for any other its `unrefused_bytes`: what
        it took in calls that would have been refused.
        """
        unstopped_bytes = {process: process.footprint.total for process in self._dry_run_victims if process.footprint}
        return {**unrefused_bytes, **unstopped_bytes}

    def is_stopping(self, job: Job) -> bool:
        return self._under_way is not None and job is self._under_way.verdict.victim

    def _forget_old_stops(self, now: float) -> None:
        self._last_stops = {job: last for job, last in self._last_stops.items() if now - last.at < _SECOND_CHANCE_S}
        self._spared_at = {job: at for job, at in self._spared_at.items() if now - at < _REPORT_EVERY_S}
        self._rescued_at = {job: at for job, at in self._rescued_at.items() if now - at < _REPORT_EVERY_S}
        if self._mode.acting:
            self._dry_run_victims = []
        else:
            self._dry_run_victims = [process for process in self._dry_run_victims if process.job]

    def _ask_judge(self, now: float, is_gate_armed: bool, dry_run_bytes: Mapping[Process, int]) -> Ruling | None:
        """Pause who cannot wait, and return the ruling, unless the host is short only because this is a dry run."""
        scene = Scene(
            now=now,
            jobs=self._view.jobs,
            is_gate_armed=is_gate_armed,
            standing_of=partial(self._standings.of, now),
            measure_work=partial(self._recent_work.measure, now),
            longest_pause_s=self._mode.config.stop_pause_s,
            are_still=partial(self._freezer.has_taken_hold, now, _PAUSE_TAKES_S),
            may_pause=self._mode.acting,
        )
        if takers := self._judge.observe(scene):  # frozen first, since the ruling takes longer with every job
            self.paused = list(dict.fromkeys(self.paused + takers))
            self._freeze(now)
        ruling = self._judge.rule(scene)
        all_dry_run_bytes = sum(dry_run_bytes.values())
        is_at_floor = ruling and not ruling.fall.is_stall
        would_be_above_floor = self._available + all_dry_run_bytes >= self._view.thresholds.floor_bytes
        if is_at_floor and all_dry_run_bytes and would_be_above_floor:
            return None
        return ruling

    def _freeze(self, now: float) -> None:
        """Keep the paused jobs frozen, and the victims until they are signalled."""
        frozen = {member for job in self.paused for member in self._standings.endable_members(job)}
        if self._under_way and self._under_way.termination:
            frozen.difference_update(self._under_way.victims)
        elif self._under_way:
            frozen.update(self._under_way.victims)
        self._freezer.keep(now, frozen)

    def _let_go(self, tell_judge: Callable[[float], None]) -> None:
        now = time.monotonic()
        self._view.sample(now)
        tell_judge(now)
        self.paused = []
        self._freeze(now)
        self._shortages.close(now)  # the next pass may already pause them again
        self._view.tracker.wake()

    def _wait_for_verdict(self, now: float, ruling: Ruling) -> None:
        """Make room for the paused jobs, and say why nobody is being stopped."""
        if self.paused and not self._making_room:
            self._making_room = tasks.spawn(self._make_room(Latch()))
        first = ruling.choice.ranking[0]
        has_grown = bool(first.continuing.bytes or first.taken_bytes)
        if not has_grown and not ruling.fall.is_stall:
            return
        # The likeliest cause may be a job that must not be ended. Then a warning names it.
        why_not = first.job and not first.standing.may_end and self._standings.obstacle(now, first.job)
        if first.job and why_not and has_grown:
            verdict = StopVerdict(first.job, first, "clear" if ruling.choice.is_clear else "unclear")
            self._spare(_Stop(ruling, verdict, [], now, self._available), facts.NotStopped(why_not))
            if not self.paused:
                return
        # The shortage gets an alert of its own, but not in its first second, in which the cause is often found.
        is_urgent = ruling.fall.is_critical and not first.job
        if is_urgent or ruling.is_over or now - ruling.opened_at >= SETTLE_S:
            self._shortages.report(now, ruling)

    def _hurry_if_memory_falls(self, now: float, stop: _Stop, ruling: Ruling | None) -> None:
        """Cut a stop short if memory falls on. Before the signal that skips the stacks, and after it the grace."""
        has_fallen = ruling is not None and ruling.fall.is_new(now)
        if stop.termination:
            if has_fallen:
                stop.termination.skip_grace_period()
        elif self._awaits_freeze(now, stop):
            stop.available_when_still = self._available
        elif self._fills_on(stop, has_fallen):
            stop.escaped.set()

    def _awaits_freeze(self, now: float, stop: _Stop) -> bool:
        """Tell whether to go on waiting for the freeze. Once a victim has failed to freeze, other jobs do not count."""
        if self._freezer.has_taken_hold(now, FREEZE_TAKES_S):
            return False
        return now - stop.started_at <= FREEZE_TAKES_S or not any(map(runs_on, stop.victims))

    def _fills_on(self, stop: _Stop, has_fallen: bool) -> bool:
        """Tell whether memory is being taken although the victims are still, as by a queued GPU kernel."""
        thresholds = self._view.thresholds
        users = [victim for victim in stop.victims if victim.gpu and victim.gpu.account.managed]
        mapped_bytes = sum(user.usage.file for user in users if user.usage)  # managed pages show here first
        stop.least_mapped_bytes = min(stop.least_mapped_bytes, mapped_bytes)
        if mapped_bytes - stop.least_mapped_bytes >= thresholds.margin_bytes:
            return True

        room_bytes = self._available + swap_room(self._view.trend.level)  # our stack readers can go to swap
        is_critically_low = room_bytes < thresholds.critical_bytes
        is_more_than_our_own = stop.available_when_still - self._available > _STACK_READERS_BYTES
        return has_fallen and (is_critically_low or is_more_than_our_own)

    async def _stop(self, now: float, ruling: Ruling, verdict: StopVerdict) -> None:
        """Freeze the job, take its stacks and make room. End the job if the host is then still short."""
        job = verdict.victim
        reach = self._next_reach(job)
        stop = _Stop(ruling, verdict, self._choose_victims(now, ruling, verdict, reach), now, self._available)
        if not self._mode.acting:
            self._pretend(stop)
            return
        if verdict.grounds == "guess":
            stop.escaped.set()

        self._under_way = stop
        try:
            self._freeze(now)
            making_room = tasks.spawn(self._make_room(stop.escaped))
            if await self._is_rescued_again(stop, making_room):
                return
            incident = self._open_incident("stopped", stop)
            await tasks.within(_LONGEST_STEP_S, making_room, stop.escaped)
            was_room_made = self._has_recovered(stop)  # asked now too, since reading the stacks takes memory
            await tasks.within(_LONGEST_STEP_S, incident.gathered, stop.escaped)
            if self._call_off(stop, incident, was_room_made or self._has_recovered(stop)):
                return
            termination = await self._terminate(stop, incident)
            await tasks.within(math.inf, termination.over, termination.stuck)
            if termination.has_taken_effect:
                self._last_stops[job] = _PastStop(time.monotonic(), reach)
                self._view.refresh()
                job.record_stop(time.monotonic())
            if self.paused:
                await self._make_room(Latch())  # what the victims freed may be in the driver's pools
        finally:
            self._under_way = None
            self._let_go(self._judge.start_afresh)

    def _next_reach(self, job: Job) -> Reach:
        """Decide how much of the job goes: one step more than in its last stop, which did not cure it."""
        if job in self._last_stops:
            return Reach(min(self._last_stops[job].reach + 1, Reach.JOB))
        return Reach.GROWERS

    def _choose_victims(self, now: float, ruling: Ruling, verdict: StopVerdict, reach: Reach) -> list[Process]:
        """Choose the part of the job that grew, or all of it if its own figures are not why it goes."""
        job = verdict.victim
        cause = verdict.cause
        allowed = self._standings.endable_members(job)
        if cause.job is not job or cause.is_found_by_pausing or verdict.grounds == "guess":
            return sorted(allowed, key=lambda member: -member.gpu_bytes)
        noise_bytes = self._view.thresholds.noise_bytes
        run = cause.continuing if cause.continuing.bytes else Run(ruling.fall.since, now, 0)
        if verdict.is_for_a_load:
            chosen = victims(job, set(allowed), run.since, now, noise_bytes, reach)
        else:
            chosen = victims_of_run(job, set(allowed), run, now, noise_bytes, reach)
        return chosen or self._standings.endable_growers(now, job)  # the run may be that of a protected member

    async def _make_room(self, given_up: asyncio.Future[None]) -> None:
        """Try to restore the reserve: reclaim, and then turn to ZFS's ARC and swap."""
        reserve_bytes = self._view.thresholds.reserve_bytes
        need_bytes = reserve_bytes - self._view.host.level().available
        if need_bytes > 0:
            await self._reclaimer.reclaim(need_bytes)
        now = time.monotonic()
        self._view.sample(now)
        need_bytes = reserve_bytes - self._available
        if need_bytes > 0:
            deadline = now + self._mode.config.evict_deadline_s
            await self._reclaimer.evict(need_bytes, deadline, lambda: self._mode.acting and not given_up.done())

    def _has_recovered(self, stop: _Stop) -> bool:
        """Tell whether the reserve is back. No figure shows that a stall is over."""
        has_reserve = self._view.host.level().available >= self._view.thresholds.reserve_bytes
        return has_reserve and not stop.ruling.fall.is_stall

    async def _is_rescued_again(self, stop: _Stop, making_room: asyncio.Future[None]) -> bool:
        """Tell whether making room has saved a job that it saved lately. A long load may need swap many times."""
        if stop.verdict.victim not in self._rescued_at:
            return False
        await tasks.within(_LONGEST_STEP_S, making_room, stop.escaped)
        return self._has_recovered(stop)

    def _open_incident(self, kind: IncidentKind, stop: _Stop, is_dry_run: bool = False) -> OpenIncident:
        job = stop.verdict.victim
        grower, *other_growers = stop.victims or job.growers(stop.started_at - RECENT_S)
        unheld = self._view.unheld.explain(0, job.host_bytes, self._view.thresholds)
        shortage = causes.of_shortage(stop.ruling, self._available, unheld)
        cause = causes.of_blame(grower, stop.verdict, shortage, stop.started_at - stop.ruling.opened_at)
        draft = self._incidents.draft(kind, grower, cause, is_dry_run=is_dry_run)
        gpu_users = [member for member in job.members if member.gpu]
        stacks_of = list(dict.fromkeys([grower, *gpu_users[:2], *other_growers[:1]]))
        deadline_s = min(self._mode.config.stack_deadline_s, self._incidents.dump_deadline_s)
        return self._incidents.open(draft, stacks_of=stacks_of, depth=Depth.OUTSIDE, deadline_s=deadline_s)

    def _call_off(self, stop: _Stop, incident: OpenIncident, has_recovered: bool) -> bool:
        """Turn the stop into a warning if the host has recovered or actions are paused. Return whether it was."""
        # Memory also comes back if the victims end meanwhile, as by the kernel's OOM killer. They do not run on then.
        is_any_left = any(proc.is_running(*victim.stat.identity) for victim in stop.victims)
        if self._mode.acting and not (has_recovered and is_any_left):
            return False
        self._rescued_at[stop.verdict.victim] = stop.started_at
        incident.downgrade_to_warning()
        reason = None if has_recovered else self._mode.why_not_acting
        self._incidents.conclude(incident, facts.Thawed(reason, self._view.host.level().available))
        return True

    async def _terminate(self, stop: _Stop, incident: OpenIncident) -> Termination:
        """Send the first signals, and thaw the victims. A job that grew while it was frozen gets no grace period."""
        incident.amend(fell_while_frozen=stop.escaped.done() and stop.verdict.grounds != "guess")
        grace_s = self._mode.config.stop_grace_s
        stop.termination = await self._terminator.terminate(incident, stop.victims, grace_s, urgent=stop.escaped)
        self._freeze(time.monotonic())
        return stop.termination

    def _pretend(self, stop: _Stop) -> None:
        """Report a stop that a daemon which is not acting would have made."""
        obtainable_bytes = self._reclaimer.obtainable_bytes()
        would_have_made_room = self._available + obtainable_bytes >= self._view.thresholds.reserve_bytes
        if stop.ruling.fall.is_stall or not would_have_made_room:
            self._dry_run_victims += [process for process in stop.victims if process not in self._dry_run_victims]
            self._spare(stop, facts.WouldHave("stopped", self._mode.why_not_acting))
        self._judge.start_afresh(stop.started_at)

    def _spare(self, stop: _Stop, outcome: facts.NotStopped | facts.WouldHave) -> None:
        """Report a stop that is not carried out, unless that has lately been done for this job."""
        if stop.verdict.victim not in self._spared_at:
            self._spared_at[stop.verdict.victim] = stop.started_at
            is_dry_run = isinstance(outcome, facts.WouldHave)
            incident = self._open_incident("stopped" if is_dry_run else "warning", stop, is_dry_run)
            self._incidents.conclude(incident, outcome)

    @property
    def _available(self) -> int:
        return self._view.trend.level.available
