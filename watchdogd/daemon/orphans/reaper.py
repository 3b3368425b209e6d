"""Waits out an orphan's grace period, and ends it. `_reap` is the story."""

import asyncio
import math
import time
from dataclasses import dataclass, field
from functools import partial

from watchdogd.base import tasks
from watchdogd.base.tasks import Latch
from watchdogd.base.units import format_duration, format_size
from watchdogd.base.workers import Workers
from watchdogd.daemon.alerts import Alerts
from watchdogd.daemon.ending.ender import Ender
from watchdogd.daemon.incidents.collect.collection import Depth
from watchdogd.daemon.incidents.open_incidents import Incidents, OpenIncident
from watchdogd.daemon.mode import Mode
from watchdogd.daemon.orphans.parent_deaths import Deaths
from watchdogd.daemon.view.view import HostView
from watchdogd.evidence import parentage
from watchdogd.host.actions import mps
from watchdogd.host.model import Process
from watchdogd.host.orphans import Orphan, Verdict, find_orphans, lineage
from watchdogd.host.sensors import ties

_HURRIED_DEADLINE_S = 0.5
_HURRIED_GRACE_S = 0.25
_HURRIED_MPS_S = 1.0
# However stuck its thread may be, the MPS step is over by then.
_MPS_S = 20.0
_RETRY_S = 300.0
_LOOK_DEADLINE_S = 5.0
_SETTLING_S = 4 * ties.WINDOW_S  # it takes two looks to find a process idle
_LOOK_AGAIN_S = 30.0  # at what has been reported, and may yet fall idle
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
    def __init__(
        self,
        mode: Mode,
        view: HostView,
        alerts: Alerts,
        incidents: Incidents,
        ender: Ender,
        chores: Workers,
    ) -> None:
        self._mode, self._view, self._alerts = mode, view, alerts
        self._incidents, self._ender, self._chores = incidents, ender, chores
        self._generation = -1
        self._mps, self._reader = Workers("mps"), Workers("ties", backlog=1)
        self._deaths = Deaths(view.tracker, self._changed)
        self._looked_at = 0.0
        self._looking: asyncio.Future[set[Process]] | None = None
        self._published: list[parentage.Loss] | None = None
        self._ending: list[_Watch] = []
        self.watches: dict[Process, _Watch] = {}

    def update(self, now: float) -> None:
        self._survey(now)
        grace_s, pause_s = self._mode.config.orphan_grace_s, math.inf
        for watch in list(self.watches.values()):
            orphan = watch.orphan
            settled = watch.handled if orphan.certain else watch.suspected
            pause_s = min(pause_s, _LOOK_AGAIN_S if settled else ties.WINDOW_S)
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
        for watch in self.watches.values():
            watch.handled = False

    def reclaimable_bytes(self) -> int:
        self._survey(time.monotonic())
        members = {member for watch in (*self._reapable(), *self._dying()) for member in watch.orphan.members}
        return sum(member.footprint.total for member in members if member.footprint and self._ender.may_end(member))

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
            incident = self._report(self.watches.pop(orphan.root))
            if self._reaping:
                await incident.gathered
            is_safe = self._reaping and await self._detach(watch, incident)
            if not self._reaping:
                why = self._mode.why_not_acting if self._mode.config.reap else "reaping is switched off"
                self._incidents.conclude(incident, f"It would have been reaped, but {why}.")
                self.watches[orphan.root] = watch
                return
            if not is_safe:
                left = "It is left running, since a signal could break other MPS clients."
                self._incidents.conclude(incident, f"{left} The next try is in {format_duration(_RETRY_S)}.")
                watch.handled, watch.retry_at = False, time.monotonic() + _RETRY_S
                self.watches[orphan.root] = watch
                return
            held = sum(member.footprint.gated for member in orphan.members if member.footprint)
            returned = await self._view.unused_bytes() + held * 9 // 10
            grace_s = self._mode.config.stop_grace_s
            ending = await self._ender.begin(incident, orphan.members, grace_s)
            await tasks.within(grace_s, ending.over, watch.hurried)
            tasks.later(_HURRIED_GRACE_S, ending.ladder.grace_over.set)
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
        watch.suspected, orphan = True, watch.orphan
        held, holding = _holding(orphan)
        message = f"{orphan.root.label} holds {holding} and may be an orphan: {orphan.reason}. It is left alone."
        fields = {"pid": orphan.root.pid, "bytes": held, "title": orphan.root.title(True), "user": orphan.root.user}
        self._alerts.send("suspect", f"{message} Its user is {orphan.root.user}.", fields)

    def _report(self, watch: _Watch) -> OpenIncident:
        orphan, root, hurried = watch.orphan, watch.orphan.root, watch.hurried.done()
        held, holding = _holding(orphan)
        waited = f"It has had {format_duration(time.monotonic() - watch.found_at)} to leave"
        summary = f"{root.label} is an orphan that holds {holding}: {orphan.reason}. "
        summary += "The host needs the memory." if hurried else f"{waited}."
        details = {"held_bytes": held, "reason": orphan.reason, "members": [member.pid for member in orphan.members]}
        largest = [root, *sorted(orphan.members[1:], key=lambda member: -member.gpu_bytes)]
        targets = list(map(self._incidents.gatherer.target, largest[:4]))
        depth, deadline_s = (Depth.OUTSIDE, _HURRIED_DEADLINE_S) if hurried else (Depth.FULL, None)
        return self._incidents.open(
            self._incidents.draft("orphan", root, summary, details), root, targets, depth, deadline_s
        )

    async def _detach(self, watch: _Watch, incident: OpenIncident) -> bool:
        """Whether it is safe to signal now. Killing a busy MPS client can take its server's other clients too."""
        victims = [member.stat for member in watch.orphan.members if self._ender.may_end(member)]
        deadline_s = _HURRIED_MPS_S if watch.hurried.done() else _MPS_S
        detach = partial(mps.detach_clients, victims, self._ender.signaller.scope, deadline_s)
        late = mps.Detachment(problems=["the MPS daemons were not reached in time"])
        detachment = await self._mps.attempt(deadline_s + _HURRIED_DEADLINE_S, detach) or late
        if detachment.detached:
            incident.record.details["mps_detached"] = detachment.detached
        if detachment.problems:
            incident.record.summary += f" {'; '.join(detachment.problems[:4])}."
        return not detachment.unsafe

    @property
    def _reaping(self) -> bool:
        return self._mode.config.reap and self._mode.acting

    def _dying(self) -> list[_Watch]:
        """Return those that are being ended, and whose memory can be expected back."""
        return [watch for watch in self._ending if not watch.stuck]

    def _reapable(self) -> list[_Watch]:
        """Those whose grace period may be cut short. Of the others, it is the proof that they are idle."""
        ready = (watch for watch in self.watches.values() if watch.retry_at <= time.monotonic())
        return [watch for watch in ready if watch.orphan.is_plain and self._reaping]

    def _changed(self) -> None:
        self._generation = -1
        self._view.tracker.wake()

    async def _confirm(self, watch: _Watch) -> bool:
        """Judges it afresh: nothing announces a new client, or a setsid() by which it has detached itself."""
        root, look = watch.orphan.root, self._join_look()
        await tasks.within(_LOOK_DEADLINE_S, look, watch.hurried)
        in_time = await tasks.within(_HURRIED_DEADLINE_S, look)
        if not ((in_time and root in look.result()) or (watch.hurried.done() and root.ties)):
            watch.retry_at = time.monotonic() + ties.WINDOW_S
            return False
        return self.watches.get(root) is watch and watch.orphan.certain

    def _join_look(self) -> asyncio.Future[set[Process]]:
        if not self._looking or self._looking.done():
            self._looking = tasks.spawn(self._look())
        return self._looking

    async def _look(self) -> set[Process]:
        """Reads the ties of all that are watched, together since they may be each other's. Returns those read."""
        orphans, table = [watch.orphan for watch in self.watches.values()], self._view.tracker.table
        members = {member for orphan in orphans for member in orphan.members}
        found = await self._reader.attempt(_LOOK_DEADLINE_S, partial(ties.read, {m.stat: m.ties for m in members}))
        self._looked_at = time.monotonic()
        if not found:
            return set()
        for member in members:
            member.ties = found[member.pid]
        # Nothing announces a setsid() or a SIGSTOP.
        for process in members | {orphan.root.parent for orphan in orphans if orphan.root.parent}:
            table.find(process.pid)
        self._changed()
        self._survey(self._looked_at)
        return members

    def _is_worth_watching(self, orphan: Orphan) -> bool:
        """Not one whose holders are all protected: ending the rest would free nothing."""
        may_end = self._ender.may_end
        frees = may_end(orphan.root) and any(member.holds_gpu and may_end(member) for member in orphan.members)
        return frees and orphan.verdict is not Verdict.DETACHED

    def _survey(self, now: float) -> None:
        tracker = self._view.tracker
        if self._generation == tracker.generation:
            return
        self._generation = tracker.generation
        candidates = lineage(tracker.members, tracker.roles)
        self._deaths.follow({process.parent for process in candidates if process.parent})
        # Workers that outlast their reaped parent belong to its incident.
        going = {member for watch in self._ending if watch.going for member in watch.orphan.members}
        earlier, self.watches = self.watches, {}
        orphans = find_orphans(candidates, tracker.roles, going)
        for orphan in filter(self._is_worth_watching, orphans):
            if not (watch := earlier.get(orphan.root)):
                watch = _Watch(orphan, now, now)
                tracker.refresh_details(orphan.members)
            if not watch.orphan.certain:
                watch.certain_at = now
            watch.orphan = orphan
            self.watches[orphan.root] = watch
        losses = parentage.losses(orphans)
        write = partial(parentage.publish, self._mode.config, losses)
        if losses != self._published and self._chores.submit(write):
            self._published = losses


def _holding(orphan: Orphan) -> tuple[int, str]:
    held = sum(member.gpu_bytes for member in orphan.members)
    if not held:
        return held, "the GPU open"
    below = held - orphan.root.gpu_bytes
    return held, f"{format_size(held)} of GPU memory" + f" ({format_size(below)} of it in its children)" * bool(below)
