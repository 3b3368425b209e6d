"""Takes an incident's stacks and snapshot from its processes, on threads and within a deadline."""

import time
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from watchdogd.base import proc
from watchdogd.base.tasks import Callback
from watchdogd.base.units import MIB
from watchdogd.base.workers import Workers
from watchdogd.daemon.incidents.collect.collection import Collection, Depth, Target
from watchdogd.daemon.incidents.collect.shim_dump import STACKS
from watchdogd.daemon.incidents.store import Store
from watchdogd.daemon.mode import Mode
from watchdogd.daemon.sockets.shims import Link, Shims
from watchdogd.daemon.view.view import HostView
from watchdogd.evidence.incidents import Incident, Line
from watchdogd.host.actions.signals import Signaller
from watchdogd.host.model import Process
from watchdogd.kernel.layout import Hold

DUMP_DEADLINE_S = 8.0
_SOURCE_READER_BYTES = 12 * MIB  # the room needed by the child that reads a line's text
_MARGINS_FOR_A_SNAPSHOT = 4  # torch's snapshot needs memory, so with less available only stacks are taken


class HeldThread(NamedTuple):
    """A thread that the gate holds in a call."""

    hold: Hold
    thread_pointer: int


def has_python_stacks(stacks: Collection) -> bool:
    return STACKS in stacks.texts and not stacks.only_native


class Gatherer:
    """Decides what may be read of a process, and has the threads that read it. `Collection` does the reading."""

    def __init__(self, mode: Mode, view: HostView, shims: Shims, signaller: Signaller) -> None:
        self._mode = mode
        self._view = view
        self._shims = shims
        self._signaller = signaller
        self.store = Store(mode.config.state_dir, max_count=0, max_bytes=0, quota_owner=view.quota_owner)
        self.configure()  # which sets those caps
        # Apart, so that dumps that users ask for cannot delay a warning's, nor those the stack of a held job.
        self.urgent = Workers("evidence", threads=3, backlog=32)
        self._routine = Workers("dumps", threads=2)
        self._requested = Workers("snapshots", threads=3)
        self.dump_deadline_s = DUMP_DEADLINE_S

    def configure(self) -> None:
        config = self._mode.config
        self.store.max_count = config.max_incidents
        self.store.max_bytes = config.max_incident_size.of(self._view.host.total)

    def limit_dumps_to(self, deadline_s: float) -> None:
        self.dump_deadline_s = min(DUMP_DEADLINE_S, deadline_s)

    def workers_for(self, depth: Depth, is_requested: bool) -> Workers:
        """Choose the threads for a dump. `is_requested` says that a user asked for it."""
        if is_requested:
            return self._requested
        return self.urgent if depth == Depth.OUTSIDE else self._routine

    def target(self, process: Process, held: HeldThread | None = None) -> Target:
        link = self._shims.link(process.stat)
        if held:
            return Target(process.stat, link, held.hold, held.thread_pointer)
        return Target(process.stat, link)

    def collection(self, record: Incident, asked: Callback = lambda: None) -> Collection:
        """Start an empty collection. It calls `asked`, from its thread, once the shim has the request for a dump."""
        configured_bytes = self._mode.config.dump_max_size.of(self._view.host.total)
        cap = min(configured_bytes, self.store.max_bytes // 2)  # one dump must not empty the store

        def may_read_source() -> bool:
            return record.kind == "stopped" or self._view.can_spare(_SOURCE_READER_BYTES, record.kind)

        return Collection(self.store, record, cap, self._signal, may_read_source, asked=asked)

    def depth(self, record: Incident, wanted: Depth) -> Depth:
        """Return as much of `wanted` as is safe now. A daemon that only observes enters no job unless it is asked."""
        if not self._mode.acting and record.kind != "snapshot":
            return Depth.OUTSIDE
        needed_bytes = _MARGINS_FOR_A_SNAPSHOT * self._view.thresholds.margin_bytes
        if wanted == Depth.FULL and self._view.trend.level.available < needed_bytes:
            return Depth.STACKS
        return wanted

    def readable(self, record: Incident, targets: Sequence[Target], collection: Collection) -> list[Target]:
        """Return the targets that may be read. If the first may not, note the reason in the collection."""
        if not targets:
            return []
        if record.kind != "snapshot" and not self._mode.config.dump:
            collection.problems[STACKS] = "dumping is switched off"
            return []
        if not collection.has_earlier_stacks and not self._view.scope.contains(targets[0].stat.pid):
            collection.problems[STACKS] = "the process is outside --only-under"
            return []
        if record.uid == 0:
            return list(targets)
        # A job can span users, and the incident's folder is readable by one of them.
        return [target for target in targets if proc.owner(target.stat.pid) == record.uid]

    async def stacks(self, record: Incident, held: Target) -> Collection:
        """Take a held thread's stack into memory, for an incident that may never be filed."""
        collection = self.collection(record)
        targets = self.readable(record, [held], collection)
        allowed_s = self._mode.config.stack_deadline_s
        deadline = time.monotonic() + allowed_s
        await self.urgent.attempt(allowed_s, partial(collection.gather, targets, Depth.OUTSIDE, deadline))
        if STACKS not in collection.texts:
            collection.problems.setdefault(STACKS, "it could not be read in time")
        return collection

    async def with_source(self, stacks: Collection, line: Line, allowed_s: float) -> Line | None:
        """Return the line with its text and its cell, unless that takes too long."""
        return await self.urgent.attempt(allowed_s, partial(stacks.with_source, line, time.monotonic()))

    def _signal(self, link: Link, number: int) -> bool:
        """Wake a shim with a signal, and return whether it was sent."""
        # After an exec of a setuid program, a child may still hold the socket.
        same_owner = not link.uid or proc.owner(link.stat.pid) == link.uid
        return same_owner and self._signaller.send_to_handler(link.stat, link.tid, number)
