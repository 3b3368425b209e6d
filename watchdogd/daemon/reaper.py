"""Waits out an orphan's grace period, takes its snapshot, and ends it."""

import time
from dataclasses import dataclass

from watchdogd.daemon.cases import Case, Cases, Once
from watchdogd.daemon.context import Context
from watchdogd.daemon.ending import end
from watchdogd.evidence.collect import Depth
from watchdogd.model import Process
from watchdogd.policy.orphans import Orphan, find_orphans
from watchdogd.units import format_duration, format_size

_HURRIED_DEADLINE_S = 0.5


@dataclass
class _Watch:
    orphan: Orphan
    since: float
    handled: bool = False
    ended: Once | None = None


class Reaper:
    def __init__(self, context: Context, cases: Cases) -> None:
        self._context, self._cases = context, cases
        self._generation = -1
        self.watches: dict[Process, _Watch] = {}

    def update(self, now: float) -> None:
        context, tracker = self._context, self._context.tracker
        if self._generation != tracker.generation:
            self._generation = tracker.generation
            earlier, self.watches = self.watches, {}
            for orphan in find_orphans(tracker.members, tracker.roles):
                if context.may_end(orphan.root):
                    watch = earlier.get(orphan.root)
                    if not watch or watch.orphan.certain != orphan.certain:
                        watch = _Watch(orphan, now)
                        tracker.refresh_details(orphan.members)
                    watch.orphan = orphan
                    self.watches[orphan.root] = watch
        for watch in self.watches.values():
            if not watch.handled and now - watch.since >= context.config.orphan_grace_s:
                self._handle(watch, now, hurried=False)

    def reconsider(self) -> None:
        """After a pause or a reload, what was only reported may now be acted on."""
        self._generation = -1
        for watch in self.watches.values():
            if watch.orphan.certain and not watch.ended:
                watch.handled = False

    def reclaimable_bytes(self) -> int:
        members = (member for watch in self._reapable() for member in watch.orphan.members)
        return sum(member.footprint.total for member in members if member.footprint)

    def hurry(self) -> list[Once]:
        """The host needs the memory, so the grace period is over."""
        watches = self._reapable()
        for watch in watches:
            if not watch.ended:
                self._handle(watch, time.monotonic(), hurried=True)
        return [watch.ended for watch in watches if watch.ended]

    def _reapable(self) -> list[_Watch]:
        if not (self._context.config.reap and self._context.acting):
            return []
        return [watch for watch in self.watches.values() if watch.orphan.certain]

    def _handle(self, watch: _Watch, now: float, hurried: bool) -> None:
        context, orphan = self._context, watch.orphan
        watch.handled = True
        held = sum(member.gpu_bytes for member in orphan.members)
        holding = format_size(held) + " of GPU memory" if held else "the GPU open"
        if not orphan.certain:
            message = f"{orphan.root.label} holds {holding} and may be an orphan: {orphan.reason}. It is left alone."
            context.alerts.send("suspect", message, {"pid": orphan.root.pid, "bytes": held}, key=orphan.root.uid)
            return
        waited = "The host needs the memory" if hurried else f"It has had {format_duration(now - watch.since)} to leave"
        largest = [orphan.root, *sorted(orphan.members[1:], key=lambda member: -member.gpu_bytes)]
        case = self._cases.open(
            "orphan",
            orphan.root,
            f"{orphan.root.label} is an orphan that holds {holding}: {orphan.reason}. {waited}.",
            {
                "held_bytes": held,
                "reason": orphan.reason,
                "members": [member.pid for member in orphan.members],
            },
            targets=[self._cases.target(member) for member in largest[:4]],
            depth=Depth.OUTSIDE if hurried else Depth.FULL,
            deadline_s=_HURRIED_DEADLINE_S if hurried else None,
        )
        if not (context.config.reap and context.acting):
            why = context.why_not_acting if context.config.reap else "reaping is switched off"
            self._cases.conclude(case, f"It would have been reaped, but {why}.")
            return
        watch.ended = Once()
        case.gathered.then(lambda: self._end(watch, case, hurried))

    def _end(self, watch: _Watch, case: Case, hurried: bool) -> None:
        assert watch.ended
        grace_s = self._context.config.stop_grace_s
        end(
            self._context,
            self._cases,
            case,
            watch.orphan.members,
            min(grace_s, 0.5) if hurried else grace_s,
            watch.ended,
        )
