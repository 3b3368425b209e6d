"""Waits out an orphan's grace period, and ends it. `_reap` is the story."""

import asyncio
import math
import time
from dataclasses import dataclass, field
from functools import partial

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
from watchdogd.host.orphans import Orphan, Verdict, find_orphans, holders_and_ancestors
from watchdogd.host.sensors import connections

_HURRIED_DEADLINE_S = 0.5
_HURRIED_GRACE_S = 0.25
_HURRIED_MPS_S = 1.0
# However stuck its thread may be, the MPS step is over by then.
_MPS_S = 20.0
_RETRY_S = 300.0
_MOST_STACKS = 4
_LOOK_DEADLINE_S = 5.0
_SETTLING_S = 4 * connections.WINDOW_S  # it takes two looks to find a process idle
LOOK_AGAIN_S = 30.0  # at what has been reported, and may yet fall idle
_RETURN_S, _RETURN_POLL_S = 1.0, 0.05  # each look reads zoneinfo, which takes the zones' locks


@dataclass(eq=False)
class _Watch:
    orphan: Orphan
    found_at: float
    certain_at: float  # since when it has been an orphan at every look
    suspected: bool = False
    handled: bool = False
    going: bool = False  # its incident is open
    stuck: bool = False  # it has outlived SIGKILL
    retry_at: float = 0.0
    hurried: Latch = field(default_factory=Latch)  # the host needs the memory
    freed: Latch = field(default_factory=Latch)  # its memory is back, or has had time to be


class Reaper:
    def __init__(self, mode: Mode, view: HostView, incidents: Incidents, terminator: Terminator) -> None:
        self._mode = mode
        self._view = view
        self._incidents = incidents
        self._terminator = terminator
        self._publisher = Workers("parentage")
        self._generation = -1
        self._mps, self._reader = Workers("mps"), Workers("connections", backlog=1)
        self._deaths = ParentDeaths(view.tracker, self._changed)
        self._looked_at = 0.0
        self._looking: asyncio.Future[set[Process]] | None = None
        self._published: list[parentage.Loss] | None = None
        self._ending: list[_Watch] = []
        self._watches: dict[Process, _Watch] = {}

    @property
    def is_watching(self) -> bool:
        """Whether there is an orphan or a suspect, whose grace period no figure of the host would announce."""
        return bool(self._watches)

    @property
    def orphan_count(self) -> int:
        return len([watch for watch in self._watches.values() if watch.orphan.certain])

    def update(self, now: float) -> None:
        self._survey(now)
        grace_s, pause_s = self._mode.config.orphan_grace_s, math.inf
        for watch in list(self._watches.values()):
            orphan = watch.orphan
            settled = watch.handled if orphan.certain else watch.suspected
            pause_s = min(pause_s, LOOK_AGAIN_S if settled else connections.WINDOW_S)
            if settled or watch in self._ending:
                continue
            if orphan.certain and now >= max(watch.certain_at + grace_s, watch.retry_at):
                tasks.spawn(self._reap(watch))
            elif not orphan.certain and now >= watch.found_at + grace_s + _SETTLING_S:
                self._suspect(watch)
        if now - self._looked_at >= pause_s:
            self._join_look()

    def reconsider(self) -> None:
        """Looks again after a pause or a reload, when what was only reported may be acted on."""
        self._generation = -1
        for watch in self._watches.values():
            watch.handled = False

    def reclaimable_bytes(self) -> int:
        self._survey(time.monotonic())
        members = {member for watch in (*self._reapable(), *self._dying()) for member in watch.orphan.members}
        return sum(
            member.footprint.total for member in members if member.footprint and self._terminator.may_end(member)
        )

    def hurry(self) -> list[asyncio.Future[None]]:
        """Cuts every grace period short, since the host needs the memory."""
        for watch in (*self._dying(), *self._reapable()):
            watch.hurried.set()
            if watch not in self._ending:
                tasks.spawn(self._reap(watch))
        return [watch.freed for watch in self._dying()]

    async def _reap(self, watch: _Watch) -> None:
        """Judges the orphan afresh, takes its snapshot, detaches it from MPS, ends it, and waits for its memory."""
        self._ending.append(watch)
        try:
            if not await self._confirm(watch):
                return
            orphan = watch.orphan
            watch.handled = watch.going = True
            incident = self._report(self._watches.pop(orphan.root))
            if self._reaping:
                await incident.gathered
            is_safe = self._reaping and await self._detach(watch, incident)
            if not self._reaping:
                why = self._mode.why_not_acting if self._mode.config.reap else Reason.REAPING_IS_OFF
                self._incidents.conclude(incident, facts.WouldHave("reaped", why))
                self._watches[orphan.root] = watch
                return
            if not is_safe:
                self._incidents.conclude(incident, facts.UnsafeForMps(_RETRY_S))
                watch.handled, watch.retry_at = False, time.monotonic() + _RETRY_S
                self._watches[orphan.root] = watch
                return
            held = sum(member.footprint.gated for member in orphan.members if member.footprint)
            returned = await self._view.unused_bytes() + held * 9 // 10
            grace_s = self._mode.config.stop_grace_s
            ending = await self._terminator.terminate(incident, orphan.members, grace_s)
            await tasks.within(grace_s, ending.over, watch.hurried)
            tasks.later(_HURRIED_GRACE_S, ending.skip_grace_period)
            await tasks.within(math.inf, ending.over, ending.stuck)
            if not ending.over.done():
                watch.stuck = True
                watch.freed.set()
                await ending.over
            # The driver may free a process's memory after its PID has gone, and a held call must not be refused first.
            deadline = time.monotonic() + _RETURN_S
            while await self._view.unused_bytes() < returned and time.monotonic() < deadline:
                await asyncio.sleep(_RETURN_POLL_S)
        finally:
            self._ending.remove(watch)
            watch.stuck = False
            self._generation = -1
            watch.freed.set()
            watch.going, watch.hurried, watch.freed = False, Latch(), Latch()

    def _suspect(self, watch: _Watch) -> None:
        watch.suspected = True
        cause = _cause_of(watch)
        self._incidents.remind("suspect", watch.orphan.root, cause, cause.held_bytes)

    def _report(self, watch: _Watch) -> OpenIncident:
        orphan = watch.orphan
        draft = self._incidents.draft("orphan", orphan.root, _cause_of(watch))
        largest_first = sorted(orphan.members[1:], key=lambda member: -member.gpu_bytes)
        stacks_of = [orphan.root, *largest_first][:_MOST_STACKS]
        if watch.hurried.done():
            return self._incidents.open(draft, stacks_of=stacks_of, depth=Depth.OUTSIDE, deadline_s=_HURRIED_DEADLINE_S)
        return self._incidents.open(draft, stacks_of=stacks_of)

    async def _detach(self, watch: _Watch, incident: OpenIncident) -> bool:
        """Whether it is safe to signal now. Killing a busy MPS client can take its server's other clients too."""
        victims = [member.stat for member in watch.orphan.members if self._terminator.may_end(member)]
        deadline_s = _HURRIED_MPS_S if watch.hurried.done() else _MPS_S
        detach = partial(mps.detach_clients, victims, self._view.scope, deadline_s)
        late = mps.Detachment(problems=["the MPS daemons were not reached in time"])
        detachment = await self._mps.attempt(deadline_s + _HURRIED_DEADLINE_S, detach) or late
        incident.amend(mps_detached=detachment.detached, mps_problems=detachment.problems)
        return not detachment.unsafe

    @property
    def _reaping(self) -> bool:
        return self._mode.config.reap and self._mode.acting

    def _dying(self) -> list[_Watch]:
        """Return those that are being ended, and whose memory can be expected back."""
        return [watch for watch in self._ending if not watch.stuck]

    def _reapable(self) -> list[_Watch]:
        """Those whose grace period may be cut short. Of the others, it is the proof that they are idle."""
        ready = (watch for watch in self._watches.values() if watch.retry_at <= time.monotonic())
        return [watch for watch in ready if watch.orphan.may_end_early and self._reaping]

    def _changed(self) -> None:
        self._generation = -1
        self._view.tracker.wake()

    async def _confirm(self, watch: _Watch) -> bool:
        """Judges it afresh: nothing announces a new client, or a setsid() by which it has detached itself."""
        root, look = watch.orphan.root, self._join_look()
        await tasks.within(_LOOK_DEADLINE_S, look, watch.hurried)
        in_time = await tasks.within(_HURRIED_DEADLINE_S, look)
        if not ((in_time and root in look.result()) or (watch.hurried.done() and root.connections)):
            watch.retry_at = time.monotonic() + connections.WINDOW_S
            return False
        return self._watches.get(root) is watch and watch.orphan.certain

    def _join_look(self) -> asyncio.Future[set[Process]]:
        if not self._looking or self._looking.done():
            self._looking = tasks.spawn(self._look())
        return self._looking

    async def _look(self) -> set[Process]:
        """Read the connections of all that are watched, together as they may be each other's. Returns those read."""
        orphans = [watch.orphan for watch in self._watches.values()]
        members = {member for orphan in orphans for member in orphan.members}
        found = await self._reader.attempt(
            _LOOK_DEADLINE_S, partial(connections.read, {m.stat: m.connections for m in members})
        )
        self._looked_at = time.monotonic()
        if not found:
            return set()
        for member in members:
            member.record_connections(found[member.pid])
        # Nothing announces a setsid() or a SIGSTOP.
        for process in members | {orphan.root.parent for orphan in orphans if orphan.root.parent}:
            self._view.tracker.find(process.pid)
        self._changed()
        self._survey(self._looked_at)
        return members

    def _is_worth_watching(self, orphan: Orphan) -> bool:
        """Not one whose holders are all protected: ending the rest would free nothing."""
        may_end = self._terminator.may_end
        frees = may_end(orphan.root) and any(member.holds_gpu and may_end(member) for member in orphan.members)
        return frees and orphan.verdict is not Verdict.DETACHED

    def _survey(self, now: float) -> None:
        tracker = self._view.tracker
        if self._generation == tracker.generation:
            return
        self._generation = tracker.generation
        candidates = holders_and_ancestors(tracker.members, tracker.roles)
        self._deaths.follow({process.parent for process in candidates if process.parent})
        # Workers that outlast their reaped parent belong to its incident.
        going = {member for watch in self._ending if watch.going for member in watch.orphan.members}
        earlier, self._watches = self._watches, {}
        orphans = find_orphans(candidates, tracker.roles, going)
        for orphan in filter(self._is_worth_watching, orphans):
            if not (watch := earlier.get(orphan.root)):
                watch = _Watch(orphan, now, now)
                tracker.refresh_details(orphan.members)
            if not watch.orphan.certain:
                watch.certain_at = now
            watch.orphan = orphan
            self._watches[orphan.root] = watch
        losses = parentage.losses(orphans)
        write = partial(parentage.publish, self._mode.config, losses)
        if losses != self._published and self._publisher.submit(write):
            self._published = losses


def _cause_of(watch: _Watch) -> facts.Orphaned:
    orphan = watch.orphan
    held_bytes = sum(member.gpu_bytes for member in orphan.members)
    return facts.Orphaned(
        who=orphan.root.label,
        is_certain=orphan.certain,
        reason=orphan.reason,
        held_bytes=held_bytes,
        children_bytes=held_bytes - orphan.root.gpu_bytes,
        members=[member.pid for member in orphan.members],
        waited_s=time.monotonic() - watch.found_at,
        memory_is_needed=watch.hurried.done(),
    )
