"""The rare call that does not fit and cannot be refused, because ptrace is forbidden or a debugger is in the way.

A thread has only one tracer. If a debugger is that tracer, a refusal has to go through it: see tracer/debugger.py.
"""

import collections
import time

from watchdogd.daemon.ending.terminator import Terminator
from watchdogd.daemon.ending.victims import Reach, victims
from watchdogd.daemon.gate.kernel_limits import KernelLimits
from watchdogd.daemon.gate.refused_call import RefusedCall, draft_incident
from watchdogd.daemon.incidents.collect.collection import Depth
from watchdogd.daemon.incidents.incidents import Incidents
from watchdogd.daemon.incidents.open_incidents import OpenIncident
from watchdogd.daemon.mode import Mode
from watchdogd.daemon.tracer.messages import HeldCall
from watchdogd.daemon.tracer.threads import tracer_of
from watchdogd.daemon.view.view import HostView
from watchdogd.evidence.facts import Reason, Result, WentAhead
from watchdogd.evidence.incidents import IncidentKind
from watchdogd.host.model import Process

_MOST_WATCHED = 256  # more refusals than the tracer could be making through debuggers at once


class UnrefusableCalls:
    """Kills the job of such a call if the call would take the host down, and otherwise warns."""

    def __init__(
        self, mode: Mode, view: HostView, limits: KernelLimits, incidents: Incidents, terminator: Terminator
    ) -> None:
        self._mode = mode
        self._view = view
        self._limits = limits
        self._incidents = incidents
        self._terminator = terminator
        self._warned: set[Process] = set()
        self._through_debuggers: collections.deque[RefusedCall] = collections.deque(maxlen=_MOST_WATCHED)

    def find_obstacle(self, held: HeldCall, our_tracer_pid: int | None) -> str:
        """Say why a call cannot be refused. Return an empty string if it can."""
        if held.obstacle:
            return held.obstacle
        if not held.debugger:
            return ""
        if tracer_of(held.hold.tid) != held.debugger:
            return ""  # the debugger has left, and the tracer will ask again about any other
        if not self._terminator.may_signal(held.debugger):
            return f"PID {held.debugger} is already tracing it, and is not ours to touch"
        if tracer_of(held.debugger) not in (0, our_tracer_pid):
            return f"PID {held.debugger} is already tracing it, and is being traced itself"
        return ""

    async def kill_or_warn(self, call: RefusedCall, obstacle: str) -> None:
        """Kill the job if its call would take the host under the reserve. Otherwise warn, once for each process."""
        if call.hold.host_size <= max(0, self._limits.headroom.bytes):  # it merely passes a limit or a margin
            await self._warn(call, obstacle, Reason.HOST_HAS_ROOM)
        elif not self._view.thresholds.may_stop:
            await self._warn(call, obstacle, Reason.STOPPING_IS_OFF)
        elif not self._terminator.may_end(call.process):
            await self._warn(call, obstacle, Reason.PROTECTED)
        else:
            await self._kill(call, obstacle)

    def watch_for_escape(self, call: RefusedCall) -> None:
        """Remember a call that is being refused through a debugger, whose death at that instant would set it free."""
        self._through_debuggers.append(call)

    async def report_if_escaped(self, process: Process, held: HeldCall) -> None:
        """Warn if a call that is no longer held is one that was to be refused through a debugger."""
        if not held.obstacle or not process.alive:
            return
        for call in self._through_debuggers:
            if call.hold == held.hold:
                incident = await self._gather("warning", call, held.obstacle)
                self._incidents.conclude(incident, Result.ESCAPED)
                return

    async def _warn(self, call: RefusedCall, obstacle: str, reason: Reason) -> None:
        if call.process in self._warned:
            return
        self._warned = {process for process in self._warned if process.alive}
        self._warned.add(call.process)
        incident = await self._gather("warning", call, obstacle)
        self._incidents.conclude(incident, WentAhead(reason))

    async def _kill(self, call: RefusedCall, obstacle: str) -> None:
        incident = await self._gather("stopped", call, obstacle)
        chosen = [call.process]
        job = call.process.job
        if job:
            now = time.monotonic()
            allowed = {member for member in job.members if self._terminator.may_end(member)}
            chosen = victims(job, allowed, now, now, 0, Reach.JOB)
        # There is no grace, since a handler for SIGTERM would return into the call.
        await self._terminator.terminate(incident, chosen, grace_s=0)

    async def _gather(self, kind: IncidentKind, call: RefusedCall, obstacle: str) -> OpenIncident:
        """Open the call's incident, and wait for its stacks."""
        draft = draft_incident(kind, call, self._view, self._incidents)
        draft.amend(obstacle=obstacle)
        deadline_s = self._mode.config.stack_deadline_s
        incident = self._incidents.open(draft, held=call.thread, depth=Depth.OUTSIDE, deadline_s=deadline_s)
        await incident.gathered
        return incident
