"""The queue of `exec --need`. Each waiter measures its own room, and asks here twice a second whether it is its turn.

A later job may start ahead of a waiter, unless that waiter would fit once all that have overtaken it had ended. So
memory is not left idle for a job that cannot start anyway, and a stream of small jobs cannot keep a large one out.
"""

import math
import time
from dataclasses import dataclass

from watchdogd.base import proc, tasks
from watchdogd.base.text import printable
from watchdogd.base.units import format_size
from watchdogd.daemon.gate.gate import Gate
from watchdogd.daemon.gate.new_job import NewJobTerms
from watchdogd.daemon.incidents.collect.collection import Depth
from watchdogd.daemon.incidents.incidents import Incidents
from watchdogd.daemon.sockets.control import Client
from watchdogd.daemon.view.reports import age_s
from watchdogd.daemon.view.tracker import BRIEF_WATCH_S
from watchdogd.daemon.view.view import HostView
from watchdogd.evidence import facts
from watchdogd.host.model import Process
from watchdogd.protocol.control import Request
from watchdogd.protocol.status import WaiterStatus

MAX_WAITERS_PER_USER = 256
_ABSENT_AFTER_S = 5.0  # a waiter that is stopped keeps its place, but holds nobody up
# A waiter's figures are a moment old when a job ends, so it goes on holding others up until it has looked again.
_BLOCKS_FOR_S = 3.0
_FRESH_FIGURES_WITHIN_S = 2.0  # two of a waiter's rounds, and less than it waits for our answer
_LOOK_EVERY_S = 0.05
_SWEEP_EVERY_S = 0.5  # each sweep reads /proc for every entry


@dataclass(eq=False)
class _Entry:
    """An `exec --need`, while it waits and then while its job runs."""

    process: Process
    uid: int
    request: Request  # its latest
    since: float
    rank: float = 0  # its priority, or infinity if its guarantee covers it
    asked_at: float = 0
    measured_after: float = 0  # its figures are from after its last request but one
    blocks_until: float = -math.inf
    started_at: float | None = None

    @property
    def place(self) -> tuple[float, float]:
        return -self.rank, self.since

    @property
    def program(self) -> str:
        return printable(self.request.program)

    def competes_with(self, other: "_Entry") -> bool:
        """Tell whether what the other takes is lost to this one. A limit is taken to be shared by one user's jobs."""
        if self.request.is_limited and self.uid != other.uid:
            return False
        if not self.request.gpus or not other.request.gpus:
            return True
        return not set(self.request.gpus).isdisjoint(other.request.gpus)


class Queue:
    def __init__(self, view: HostView, incidents: Incidents, gate: Gate | None) -> None:
        self._view = view
        self._incidents = incidents
        self._gate = gate
        self._entries: dict[Process, _Entry] = {}
        self._swept_at = -math.inf

    async def handle_wait(self, request: Request, client: Client) -> None:
        """Keep a waiter's place, and tell it whom it must let go first, if anyone."""
        terms = await self._gate.terms_for(client, request.program) if self._gate else NewJobTerms()
        entry = self._enter(request, client)
        if not entry:
            return
        now = time.monotonic()
        entry.measured_after = entry.asked_at
        entry.asked_at = now
        entry.rank = math.inf if 0 < request.size <= terms.guaranteed_bytes else terms.level
        if request.short <= self._overtakers_bytes(entry):
            entry.blocks_until = now + _BLOCKS_FOR_S
        if self._gate and terms.example and request.short and not request.is_limited:
            await self._gate.ask_others_for(terms.example, request.size, request.short)
        first = None if request.short else await self._first_to_go(entry)
        if first:
            needs = format_size(first.request.size)
            client.reply({"behind": f"{first.program} (PID {first.process.pid}), which needs {needs}"})
        else:
            client.reply({})

    async def _first_to_go(self, entry: _Entry) -> _Entry | None:
        """Find a waiter that must start before one that has room. Those ahead first look again, for it may be new."""
        ahead = [waiter for waiter in self._waiters() if waiter.place < entry.place and waiter.competes_with(entry)]

        def first_blocker() -> _Entry | None:
            return next((waiter for waiter in ahead if time.monotonic() < waiter.blocks_until), None)

        def is_settled() -> bool:
            return first_blocker() is not None or all(waiter.measured_after > entry.asked_at for waiter in ahead)

        await tasks.until(is_settled, entry.asked_at + _FRESH_FIGURES_WITHIN_S, _LOOK_EVERY_S)
        return first_blocker()

    def handle_start(self, request: Request, client: Client) -> None:
        if entry := self._enter(request, client):
            entry.started_at = time.monotonic()
            client.reply({})

    async def handle_give_up(self, request: Request, client: Client) -> None:
        """File an incident for a waiter whose time has run out."""
        entry = next((waiter for waiter in self._waiters() if waiter.process.pid == client.pid), None)
        if not entry:
            client.refuse("this process is not waiting.")
            return
        del self._entries[entry.process]
        self._view.tracker.watch(client.pid, BRIEF_WATCH_S)
        self._view.refresh()
        waited_s = time.monotonic() - entry.since
        cause = facts.GaveUp(
            program=entry.program, needed_bytes=request.size, short_bytes=request.short, waited_s=waited_s
        )
        draft = self._incidents.draft("gave_up", entry.process, cause)
        self._incidents.name_rivals(draft, None)
        draft.stand_for(entry.program)
        incident = self._incidents.open(draft, stacks_of=[], depth=Depth.OUTSIDE)
        self._incidents.conclude(incident, facts.Result.RECORDED, key=self._view.quota_owner(client.uid))
        await incident.filed
        client.reply({})

    def report(self) -> list[WaiterStatus]:
        now = time.monotonic()
        return [
            {
                "pid": entry.process.pid,
                "uid": max(0, entry.uid),
                "program": entry.program,
                "size_bytes": entry.request.size,
                "short_bytes": entry.request.short,
                "waited_s": round(now - entry.since),
            }
            for entry in self._waiters()
        ]

    def _enter(self, request: Request, client: Client) -> _Entry | None:
        """Find or make the client's entry. If it may have none, refuse it and return None."""
        process = self._view.tracker.find(client.pid)
        if process not in self._entries:
            self._forget_ended()
            user = self._view.quota_owner(client.uid)
            own = [entry for entry in self._entries.values() if self._view.quota_owner(entry.uid) == user]
            if not process or len(own) >= MAX_WAITERS_PER_USER:
                client.refuse(f"a user may have {MAX_WAITERS_PER_USER} jobs in the queue at once.")
                return None
            # It says how long it has waited, so that it keeps its place when the daemon restarts.
            waited_s = min(request.seconds or 0, age_s(process) + 1)
            self._entries[process] = _Entry(process, client.uid, request, time.monotonic() - waited_s)
        assert process
        entry = self._entries[process]
        entry.request = request
        return entry

    def _waiters(self) -> list[_Entry]:
        self._forget_ended()
        present_since = time.monotonic() - _ABSENT_AFTER_S
        waiters = [each for each in self._entries.values() if not each.started_at and each.asked_at > present_since]
        return sorted(waiters, key=lambda entry: entry.place)

    def _overtakers_bytes(self, waiter: _Entry) -> int:
        """Sum the memory of the running jobs that were started while a waiter waited."""
        self._forget_ended()
        total = 0
        for entry in self._entries.values():
            if entry.started_at and entry.started_at > waiter.since and waiter.competes_with(entry):
                job = entry.process.job
                total += max(entry.request.size, job.gpu_bytes, job.host_bytes) if job else entry.request.size
        return total

    def _forget_ended(self) -> None:
        if time.monotonic() - self._swept_at < _SWEEP_EVERY_S:
            return
        self._swept_at = time.monotonic()
        for process in list(self._entries):
            if not proc.is_running(*process.stat.identity):
                del self._entries[process]
