"""Counts repeats of a refusal in the incident of the first, so that a retry loop costs few stacks and little disk.

A repeat is a refusal of the same process, for the same want, of the same size and at the same line. While the
program may still be backing off, its further tries are repeats too.
"""

import asyncio
import time
from dataclasses import dataclass
from functools import partial

from watchdogd.base import tasks
from watchdogd.daemon.gate.back_off import BackOffs
from watchdogd.daemon.gate.refused_call import RefusedCall, Topic
from watchdogd.daemon.incidents.incidents import Incidents
from watchdogd.daemon.incidents.open_incidents import OpenIncident
from watchdogd.daemon.view.view import HostView
from watchdogd.evidence import facts
from watchdogd.evidence.incidents import Line
from watchdogd.host.model import Process
from watchdogd.host.sensors import smaps
from watchdogd.kernel.layout import Hold

REPEAT_WITHIN_S = 60.0  # of the one before
_MOST_TALLIES = 8  # for one topic. Past that, a search over sizes is counted in the last incident.
# Only a stack shows a repeat's line. A retry loop is held for the first few, and then for one now and then.
_FIRST_LINE_CHECKS = 3
_CHECK_LINE_EVERY_S = 2.0
# A count is saved ever less often as its incident ages, since a retry loop may go on for days.
_LEAST_SAVE_DELAY_S = 0.5
_SAVE_DELAY_SHARE_OF_AGE = 1 / 4
_TORCH_ALLOCATOR = b"libc10_cuda"
# torch asks twice for these even with nothing to free, and then no call tells its retry from a new request.
_KINDS_THAT_TORCH_RETRIES = ("device", "vmm")
_READ_MAPS_WITHIN_S = 2.0


@dataclass(eq=False)
class Tally:
    """A refusal's incident, which is open to repeats."""

    incident: OpenIncident
    outcome: facts.Outcome
    latest: Hold  # the call that was refused last
    line: Line | None
    call_count: int
    uses_torch: asyncio.Future[bool | None] | None  # None if torch would not retry this call
    started_at: float
    repeated_at: float
    line_checked_at: float
    line_checks: int = 0
    is_save_pending: bool = False
    is_reported: bool = False  # its alert has gone out

    def is_at_other_line(self, line: Line | None) -> bool:
        """Tell whether a line is known to differ from this tally's."""
        return line is not None and self.line not in (None, line)

    def record_line_check(self) -> None:
        self.line_checks += 1
        self.line_checked_at = time.monotonic()


@dataclass
class _ProbeRefusals:
    """Where the refusals that the probe makes by itself for one process are counted."""

    tally: Tally
    counted: int  # the probe's own count, when it was last read


class Repeats:
    """Keeps the tallies of each process's recent refusals."""

    def __init__(self, view: HostView, incidents: Incidents, back_offs: BackOffs) -> None:
        self._back_offs = back_offs
        self._view = view
        self._incidents = incidents
        self._tallies: dict[Topic, list[Tally]] = {}
        self._probe_refusals: dict[Process, _ProbeRefusals] = {}
        self._uses_torch: dict[Process, asyncio.Future[bool | None]] = {}

    def start_tally(
        self, call: RefusedCall, incident: OpenIncident, outcome: facts.Outcome, line: Line | None, call_count: int
    ) -> Tally:
        """Have later refusals like this one counted in its incident."""
        uses_torch = None
        if call.kind in _KINDS_THAT_TORCH_RETRIES and not incident.record.dry_run:
            uses_torch = self._uses_torch.get(call.process)
        now = time.monotonic()
        tally = Tally(incident, outcome, call.hold, line, call_count, uses_torch, now, now, now)
        self._tallies = {topic: tallies for topic, tallies in self._tallies.items() if topic.process.alive}
        self._tallies[call.topic] = [*self._recent(call), tally]
        return tally

    def find(self, call: RefusedCall, line: Line | None = None) -> Tally | None:
        """Find the tally that a call belongs in. With no line, that is the last one of its size to be repeated."""
        recent = self._recent(call)
        alike = [tally for tally in recent if tally.latest.size == call.hold.size]
        alike = [tally for tally in alike if not tally.is_at_other_line(line)]
        if alike:
            return max(alike, key=lambda tally: tally.repeated_at)
        if recent and (len(recent) >= _MOST_TALLIES or self._is_another_try(call, line, recent[-1])):
            return recent[-1]
        return None

    def _is_another_try(self, call: RefusedCall, line: Line | None, tally: Tally) -> bool:
        """Tell whether a call goes on with a search: it asks for less at the same line, or has had memory since."""
        if tally.is_reported:
            return False
        if self._back_offs.has_had_memory_since(call.process, tally.latest.time_ns):
            return True
        return call.hold.size < tally.latest.size and not tally.is_at_other_line(line)

    def is_line_check_due(self, call: RefusedCall, tally: Tally) -> bool:
        """Tell whether a seeming repeat should have its stack taken, in case it comes from another line."""
        if tally.line is None or len(self._recent(call)) >= _MOST_TALLIES:
            return False
        if tally.line_checks < _FIRST_LINE_CHECKS:
            return True
        return time.monotonic() - tally.line_checked_at > _CHECK_LINE_EVERY_S

    def count(self, tally: Tally, call: RefusedCall, call_count: int) -> None:
        """Count one refused request, which took `call_count` calls."""
        tally.latest = call.hold
        tasks.spawn(self._add(tally, 1, call_count, call.request_bytes))

    def expect_from_probe(self, call: RefusedCall) -> bool:
        """Get ready to count the calls like this one that the probe refuses. Return False if they are not repeats."""
        tally = self.find(call)
        if not tally or self.is_line_check_due(call, tally):
            return False
        process = call.process
        if process in self._probe_refusals:
            self._probe_refusals[process].tally = tally
        else:
            under_earlier_daemon = process.gpu.account.refused if process.gpu else 0
            self._probe_refusals[process] = _ProbeRefusals(tally, under_earlier_daemon)
        return True

    def count_probe_refusals(self) -> None:
        """Count the calls that the probe has refused by itself since the last pass."""
        for process, refusals in list(self._probe_refusals.items()):
            if not process.gpu:
                del self._probe_refusals[process]
                continue
            account = process.gpu.account
            if account.refused != refusals.counted:
                new_calls = max(0, account.refused - refusals.counted)
                refusals.counted = account.refused
                tasks.spawn(self._add(refusals.tally, new_calls, new_calls, account.repeat_size))

    def detect_torch(self, process: Process) -> None:
        """Start to find out whether a process uses torch. Do so at its first refusal: it may exit on the second."""
        if process in self._uses_torch:
            return
        self._uses_torch = {known: answer for known, answer in self._uses_torch.items() if known.alive}
        read_maps = partial(smaps.maps_library, process.pid, _TORCH_ALLOCATOR)
        self._uses_torch[process] = tasks.spawn(self._view.read_processes(_READ_MAPS_WITHIN_S, read_maps))

    def _recent(self, call: RefusedCall) -> list[Tally]:
        now = time.monotonic()
        tallies = self._tallies.get(call.topic, ())
        return [tally for tally in tallies if now - tally.repeated_at < REPEAT_WITHIN_S]

    async def _add(self, tally: Tally, request_count: int, call_count: int, size_bytes: int) -> None:
        """Raise an incident's count by the number of errors that the program has seen, and save it before long."""
        record = tally.incident.record
        tally.repeated_at = time.monotonic()
        tally.call_count += call_count
        new_errors = request_count
        if tally.uses_torch and await tally.uses_torch:
            all_errors = (tally.call_count + 1) // 2  # torch makes two calls for each error
            new_errors = all_errors - record.count
        if new_errors <= 0:
            return
        tally.incident.add_repeats(new_errors, size_bytes, time.time())
        if tally.is_save_pending:
            return
        tally.is_save_pending = True
        age_s = time.time() - record.time
        await asyncio.sleep(min(REPEAT_WITHIN_S, _LEAST_SAVE_DELAY_S + age_s * _SAVE_DELAY_SHARE_OF_AGE))
        tally.is_save_pending = False
        if tally.is_reported:
            self._incidents.conclude(tally.incident, tally.outcome, key=record.id)
        else:
            self._incidents.save(tally.incident)
