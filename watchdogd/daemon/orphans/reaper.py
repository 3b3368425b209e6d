"""Watches GPU processes that have lost their parent, and ends each orphan after its grace period.

A parent's exit wakes the decision loop through a pidfd, and the tracker's `generation` rises whenever the process tree
changes. The reaper then asks host/orphans.py what is an orphan. `Reaper._reap` has the steps of ending one, and hands
it to ending/terminator.py, which sends the signals and concludes the incident.
"""

import asyncio
import math
import os
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from watchdogd.base import tasks
from watchdogd.base.tasks import Latch
from watchdogd.base.workers import Workers
from watchdogd.daemon.ending.terminator import Terminator
from watchdogd.daemon.incidents.collect.collection import Depth
from watchdogd.daemon.incidents.incidents import Incidents
from watchdogd.daemon.incidents.open_incidents import OpenIncident
from watchdogd.daemon.mode import Mode
from watchdogd.daemon.orphans.parent_deaths import ParentDeaths
from watchdogd.daemon.view.view import HostView
from watchdogd.evidence import facts, parentage
from watchdogd.evidence.facts import Reason
from watchdogd.host.actions import mps
from watchdogd.host.model import Process
from watchdogd.host.orphans import Orphan, OrphanVerdict, find_orphans, holders_and_ancestors
from watchdogd.host.sensors import connections
from watchdogd.host.sensors.activity import WINDOW_S, Activity
from watchdogd.host.sensors.connections import Connections
from watchdogd.host.sensors.listeners import WatchedSockets

# When the host needs an orphan's memory, a held call may be waiting for it, so each step gets less time.
_HURRIED_DEADLINE_S = 0.5
_HURRIED_GRACE_S = 0.25
_HURRIED_MPS_S = 1.0
# However stuck its thread may be, the MPS step is over by then.
_MPS_S = 20.0
_MPS_RETRY_S = 300.0  # for an orphan that could not be detached from MPS
_MOST_STACKS = 4
_LOOK_DEADLINE_S = 5.0  # for reading connections, which can block
_SETTLING_S = 4 * WINDOW_S  # it takes two looks to find a process idle
LOOK_AGAIN_S = 30.0  # at what has been reported, and may yet fall idle
RETURN_S = 1.0  # how long to wait for an ended orphan's memory
_RETURN_POLL_S = 0.05  # each look reads zoneinfo, which takes the zones' locks
_RETURNED_PERCENT = 90  # with this much of its memory back, the wait is over


@dataclass(eq=False)
class _Case:
    """What the reaper remembers of an orphan, or of a process that may be one."""

    orphan: Orphan
    found_at: float
    certain_at: float  # since when it has been an orphan at every look
    reported_as_suspect: bool = False
    reported_as_orphan: bool = False
    has_open_incident: bool = False
    stuck: bool = False  # it has outlived SIGKILL
    retry_at: float = 0.0
    hurried: Latch = field(default_factory=Latch)  # the host needs the memory
    freed: Latch = field(default_factory=Latch)  # its memory is back, or has had time to be

    @property
    def is_reported(self) -> bool:
        return self.reported_as_orphan if self.orphan.certain else self.reported_as_suspect

    def finish_attempt(self) -> None:
        """Release whoever waits for the memory, and be ready for another attempt."""
        self.stuck = False
        self.has_open_incident = False
        self.freed.set()
        self.hurried = Latch()
        self.freed = Latch()


class Reaper:
    """Keeps the list of orphans up to date on each pass of the decision loop, and ends those that are due."""

    def __init__(self, mode: Mode, view: HostView, incidents: Incidents, terminator: Terminator) -> None:
        self._mode = mode
        self._view = view
        self._incidents = incidents
        self._terminator = terminator
        self._publisher = Workers("parentage")
        self._mps_worker = Workers("mps")
        self._reader = Workers("connections", backlog=1)
        self._listeners = WatchedSockets()
        asyncio.get_running_loop().add_reader(self._listeners.arrival_fd, self._note_arrival)
        self._deaths = ParentDeaths(view.tracker, self._survey_soon)
        self._surveyed_generation: int | None = None  # of the tracker's process tree
        self._candidates: set[Process] = set()  # at the last survey
        self._looked_at = 0.0
        self._look_is_due = False
        self._looking: asyncio.Future[set[Process]] | None = None
        self._published: list[parentage.Loss] | None = None
        self._ending: list[_Case] = []
        self._cases: dict[Process, _Case] = {}

    @property
    def is_watching(self) -> bool:
        """Tell whether there is an orphan or a suspect, so that passes must go on even while the host is still."""
        return bool(self._cases)

    @property
    def orphan_count(self) -> int:
        return len([case for case in self._cases.values() if case.orphan.certain])

    def update(self, now: float) -> None:
        """Find the orphans, act on those whose grace period is over, and look again at whether they are in use."""
        self._survey(now)
        look_every_s = math.inf
        for case in list(self._cases.values()):
            if case.is_reported:
                look_every_s = min(look_every_s, LOOK_AGAIN_S)
                continue
            look_every_s = min(look_every_s, WINDOW_S)
            if case not in self._ending:
                self._act_if_due(case, now)
        if self._look_is_due or now - self._looked_at >= look_every_s:
            self._join_look()

    def _note_arrival(self) -> None:
        """Look at once when a server has a client, since `reap` relies on what is published."""
        os.eventfd_read(self._listeners.arrival_fd)
        self._look_is_due = True
        self._view.tracker.wake()

    def _survey(self, now: float) -> None:
        """Rebuild the list of orphans, if the process tree has changed."""
        tracker = self._view.tracker
        if self._surveyed_generation == tracker.generation:
            return
        self._surveyed_generation = tracker.generation
        candidates = holders_and_ancestors(tracker.members, self._view.roles)
        self._deaths.follow({process.parent for process in candidates if process.parent})
        # Workers that outlast their reaped parent belong to its incident.
        being_reaped = _members_of(case for case in self._ending if case.has_open_incident)
        earlier = self._cases
        self._cases = {}
        orphans = find_orphans(candidates, self._view.roles, being_reaped)
        for orphan in orphans:
            if not self._is_worth_watching(orphan):
                _record_gap(orphan.root)  # a reload may yet take its protection away, and `reap` has its own scope
                continue
            case = earlier.get(orphan.root)
            if not case:
                case = _Case(orphan, found_at=now, certain_at=now)
                self._begin_watching(orphan)
            if not case.orphan.certain:  # at the last survey, so its grace period begins now at the earliest
                case.certain_at = now
            case.orphan = orphan
            self._cases[orphan.root] = case
        self._candidates = set(candidates)
        suspects = _members_of(self._cases.values())
        for process in candidates:
            process.record_suspicion(process in suspects)
        self._publish(parentage.losses(orphans))

    def _begin_watching(self, orphan: Orphan) -> None:
        """Have a new suspect read at once, since a client that comes and goes before then is missed."""
        self._view.tracker.refresh_details(orphan.members)
        self._look_is_due = True
        root = orphan.root
        if root not in self._candidates:  # it had lost its parent before it was known to hold a GPU
            _record_gap(root)
            self._survey_soon()

    def _is_worth_watching(self, orphan: Orphan) -> bool:
        """Tell whether ending the orphan would be right and would free GPU memory, which a protected holder keeps."""
        may_end = self._terminator.may_end
        if orphan.verdict is OrphanVerdict.DETACHED or not may_end(orphan.root):
            return False
        return any(member.holds_gpu and may_end(member) for member in orphan.members)

    def _publish(self, losses: list[parentage.Loss]) -> None:
        """Write down who has lost a parent, for commands that were not there to see it."""
        if losses == self._published:
            return
        if self._publisher.submit(partial(parentage.publish, self._mode.config, losses)):
            self._published = losses

    def _act_if_due(self, case: _Case, now: float) -> None:
        """Reap an orphan whose grace period is over. A process that only may be one gets a reminder."""
        grace_s = self._mode.config.orphan_grace_s
        if case.orphan.certain:
            if now >= max(case.certain_at + grace_s, case.retry_at):
                tasks.spawn(self._reap(case))
        elif now >= case.found_at + grace_s + _SETTLING_S:
            case.reported_as_suspect = True
            cause = _cause_of(case)
            self._incidents.remind("suspect", case.orphan.root, cause, cause.held_bytes)

    async def _reap(self, case: _Case) -> None:
        """Judge the orphan afresh, take its snapshot, detach it from MPS and end it."""
        self._ending.append(case)
        try:
            if not await self._confirm(case):
                return
            orphan = case.orphan
            incident = self._open_incident(case)
            # Reaping can be paused during any wait, so each step asks again.
            if self._may_reap:
                await _wait_unless_hurried(case, incident.gathered, math.inf)
            is_safe = self._may_reap and await self._detach_from_mps(case, incident)
            if not self._may_reap:
                self._report_only(case, incident)
            elif not is_safe:
                self._postpone(case, incident)
            else:
                await self._end(case, orphan.members, incident)
        finally:
            self._ending.remove(case)
            self._surveyed_generation = None
            case.finish_attempt()

    async def _confirm(self, case: _Case) -> bool:
        """Check that it is still an orphan: nothing announces a new client, or a setsid() that has detached it."""
        root = case.orphan.root
        look = self._join_look()
        is_in_time = await _wait_unless_hurried(case, look, _LOOK_DEADLINE_S)
        was_read = is_in_time and root in look.result()
        earlier_look_will_do = case.hurried.done() and root.connections
        if not was_read and not earlier_look_will_do:
            case.retry_at = time.monotonic() + WINDOW_S
            return False
        return self._cases.get(root) is case and case.orphan.certain

    def _open_incident(self, case: _Case) -> OpenIncident:
        """Take the orphan off the list, and open its incident with the stacks of its largest processes."""
        orphan = case.orphan
        case.reported_as_orphan = True
        case.has_open_incident = True
        del self._cases[orphan.root]
        draft = self._incidents.draft("orphan", orphan.root, _cause_of(case), is_dry_run=not self._mode.acting)
        largest_first = sorted(orphan.members[1:], key=lambda member: -member.gpu_bytes)
        stacks_of = [orphan.root, *largest_first][:_MOST_STACKS]
        if case.hurried.done():
            return self._incidents.open(draft, stacks_of=stacks_of, depth=Depth.OUTSIDE, deadline_s=_HURRIED_DEADLINE_S)
        return self._incidents.open(draft, stacks_of=stacks_of)

    async def _detach_from_mps(self, case: _Case, incident: OpenIncident) -> bool:
        """Detach MPS clients, and return whether it is safe to signal. Killing a busy one can end its neighbours."""
        victims = [member.stat for member in case.orphan.members if self._terminator.may_end(member)]
        deadline_s = _HURRIED_MPS_S if case.hurried.done() else _MPS_S
        detach = partial(mps.detach_clients, victims, self._view.scope, deadline_s)
        detachment = await self._mps_worker.attempt(deadline_s + _HURRIED_DEADLINE_S, detach)
        if not detachment:
            detachment = mps.Detachment(problems=["the MPS daemons were not reached in time"])
        incident.amend(mps_detached=detachment.detached, mps_problems=detachment.problems)
        return not detachment.unsafe

    def _report_only(self, case: _Case, incident: OpenIncident) -> None:
        why = self._mode.why_not_acting if self._mode.config.reap else Reason.REAPING_IS_OFF
        if not self._mode.acting:  # a pause may have begun since the incident was opened
            incident.downgrade_to_dry_run()
        self._incidents.conclude(incident, facts.WouldHave("reaped", why))
        self._cases[case.orphan.root] = case

    def _postpone(self, case: _Case, incident: OpenIncident) -> None:
        self._incidents.conclude(incident, facts.UnsafeForMps(_MPS_RETRY_S))
        case.reported_as_orphan = False
        case.retry_at = time.monotonic() + _MPS_RETRY_S
        self._cases[case.orphan.root] = case

    async def _end(self, case: _Case, members: Sequence[Process], incident: OpenIncident) -> None:
        """End the orphan's processes, sooner if the host needs their memory, and wait for that memory."""
        held_bytes = sum(member.footprint.gated for member in members if member.footprint)
        goal_bytes = await self._view.unused_bytes() + held_bytes * _RETURNED_PERCENT // 100
        grace_s = self._mode.config.stop_grace_s
        termination = await self._terminator.terminate(incident, members, grace_s)
        await tasks.within(grace_s, termination.over, case.hurried)
        if case.hurried.done():
            tasks.later(_HURRIED_GRACE_S, termination.skip_grace_period)
        await tasks.within(math.inf, termination.over, termination.stuck)
        if not termination.over.done():
            case.stuck = True
            case.freed.set()
            await termination.over
        # The driver may free a process's memory after its PID has gone, and a held call must not be refused first.
        deadline = time.monotonic() + RETURN_S
        while await self._view.unused_bytes() < goal_bytes and time.monotonic() < deadline:
            await asyncio.sleep(_RETURN_POLL_S)

    def _join_look(self) -> asyncio.Future[set[Process]]:
        """Return the look at connections that is under way, or start one."""
        if not self._looking or self._looking.done():
            self._looking = tasks.spawn(self._look())
        return self._looking

    async def _look(self) -> set[Process]:
        """Read the connections of all watched processes, which may be each other's peers. Return those read."""
        self._look_is_due = False
        cases = [*self._cases.values(), *self._ending]
        members = _members_of(cases)
        roots = [case.orphan.root for case in cases]
        earlier = {member.stat: member.connections for member in members}
        found = await self._reader.attempt(_LOOK_DEADLINE_S, partial(connections.read, earlier, self._listeners))
        self._looked_at = time.monotonic()
        if not found:
            return set()
        for member in members:
            member.record_connections(_without_forced_rest(member, found[member.pid]))
        for case in cases:
            _keep_clients_with_root(case.orphan)
        parents = {root.parent for root in roots if root.parent}
        for process in members | parents:
            self._view.tracker.find(process.pid)  # read it again, since nothing announces a setsid() or a SIGSTOP
        self._survey_soon()
        self._survey(self._looked_at)
        return members

    def _survey_soon(self) -> None:
        self._surveyed_generation = None
        self._view.tracker.wake()

    def reconsider(self) -> None:
        """Look again after `resume` or a reload, when what was only reported may be acted on."""
        self._surveyed_generation = None
        if self._may_reap:
            for case in self._cases.values():
                case.reported_as_orphan = False

    def reclaimable_bytes(self) -> int:
        """Return how much memory `hurry` would free."""
        self._survey(time.monotonic())
        members = _members_of([*self._reapable_early(), *self._dying()])
        endable = filter(self._terminator.may_end, members)
        return sum(member.footprint.total for member in endable if member.footprint)

    def hurry(self) -> list[asyncio.Future[None]]:
        """Cut the grace periods short, since the host needs the memory. Return a future for each orphan's memory."""
        for case in [*self._dying(), *self._reapable_early()]:
            case.hurried.set()
            if case not in self._ending:
                tasks.spawn(self._reap(case))
        return [case.freed for case in self._dying()]  # which now has those that were just spawned

    def _dying(self) -> list[_Case]:
        """Return the orphans that are being ended, and whose memory can be expected back."""
        return [case for case in self._ending if not case.stuck]

    def _reapable_early(self) -> list[_Case]:
        """Return the orphans whose grace period may be cut short. For the others, it is the proof of idleness."""
        if not self._may_reap:
            return []
        now = time.monotonic()
        return [case for case in self._cases.values() if case.orphan.may_end_early and case.retry_at <= now]

    @property
    def _may_reap(self) -> bool:
        return self._mode.config.reap and self._mode.acting


async def _wait_unless_hurried(case: _Case, step: asyncio.Future[Any], longest_s: float) -> bool:
    """Wait for a step, but only briefly once the host needs the orphan's memory. Return whether it is done."""
    await tasks.within(longest_s, step, case.hurried)
    return await tasks.within(_HURRIED_DEADLINE_S, step)


def _members_of(cases: Iterable[_Case]) -> set[Process]:
    members: set[Process] = set()
    for case in cases:
        members.update(case.orphan.members)
    return members


def _record_gap(root: Process) -> None:
    """Record that a client could have come and gone unseen."""
    reading = root.connections or Connections()
    root.record_connections(replace(reading, history=reading.history._replace(has_gap=True)))


def _keep_clients_with_root(orphan: Orphan) -> None:
    """Copy what is known of the members' clients to the root, since a member that has served may be replaced."""
    reading = orphan.root.connections or Connections()
    history = orphan.history._replace(peak=reading.history.peak)
    orphan.root.record_connections(replace(reading, history=history))


def _cause_of(case: _Case) -> facts.Orphaned:
    orphan = case.orphan
    held_bytes = sum(member.gpu_bytes for member in orphan.members)
    return facts.Orphaned(
        who=orphan.root.label,
        is_certain=orphan.certain,
        reason=orphan.reason,
        held_bytes=held_bytes,
        children_bytes=held_bytes - orphan.root.gpu_bytes,
        members=[member.pid for member in orphan.members],
        waited_s=time.monotonic() - case.found_at,
        memory_is_needed=case.hurried.done(),
    )


def _without_forced_rest(process: Process, reading: Connections) -> Connections:
    """Keep what a process was last seen to do, if the daemon has kept it from doing as much since."""
    before = process.connections
    if not before or not before.counters or not process.was_restrained_since(before.counters.time):
        return reading
    if (reading.activity or Activity.IDLE) > (before.activity or Activity.IDLE):
        return reading
    return replace(reading, activity=before.activity)
