"""The daemon's side of the gate. `_judge` is the story of a call that the probe has held."""

import asyncio
import collections
import time
from contextlib import AbstractContextManager

from watchdogd.base import tasks
from watchdogd.base.tasks import errors_logged
from watchdogd.daemon.ending.terminator import Terminator
from watchdogd.daemon.ending.victims import Reach, victims
from watchdogd.daemon.gate.budgets import Budgets
from watchdogd.daemon.gate.dry_run import DryRun
from watchdogd.daemon.gate.kernel_limits import KernelLimits
from watchdogd.daemon.gate.newcomers import Newcomers, Terms
from watchdogd.daemon.gate.overdrafts import Overdrafts
from watchdogd.daemon.gate.refusal_incidents import Refusal, RefusalIncidents
from watchdogd.daemon.gate.refusals import Refusals
from watchdogd.daemon.gate.rules import Outcome
from watchdogd.daemon.gate.second_look import LOOK_AGAIN_S, SecondLook
from watchdogd.daemon.incidents.incidents import Incidents
from watchdogd.daemon.mode import Mode
from watchdogd.daemon.reclaim.reclaimer import Reclaimer
from watchdogd.daemon.sockets.control import Client
from watchdogd.daemon.sockets.server import Throttle
from watchdogd.daemon.tracer.link import TracerLink
from watchdogd.daemon.tracer.messages import LEASE_S, HeldCall
from watchdogd.daemon.tracer.threads import tracer_of
from watchdogd.daemon.view.view import HostView
from watchdogd.evidence import facts
from watchdogd.evidence.facts import Reason, Result
from watchdogd.host.model import Process
from watchdogd.kernel.layout import Command, Event, Hold
from watchdogd.kernel.ledger import Ledger
from watchdogd.protocol.control import Request
from watchdogd.protocol.status import GateStatus

# Past this rate a user's answers are delayed, which slows that user's retry loops and nobody else.
_CALLS_PER_S = 1000
_DELAY_S = 0.02
_DETAILS_WITHIN_S = 0.25
# How long a refusal stands for larger calls. Short, since the probe does not see memory that comes back by other ways.
_HOPELESS_S = 0.1
_REFUSALS_UNDER_WAY = 256  # more than the tracer could have in hand through debuggers at once
EVENTS = (Event.PLACE, Event.GRANTED, Event.FAILED)


class Gate:
    def __init__(
        self,
        mode: Mode,
        view: HostView,
        ledger: Ledger,
        incidents: Incidents,
        reclaimer: Reclaimer,
        terminator: Terminator,
        tracer: TracerLink,
    ) -> None:
        self._mode, self._view, self._ledger = mode, view, ledger
        self._incidents, self._terminator = incidents, terminator
        self._budgets = Budgets(view, ledger, view.scope)
        self._limits = KernelLimits(mode, view, ledger, self._budgets)
        self._newcomers = Newcomers(mode, view, self._limits)
        self._second_look = SecondLook(mode, view, ledger, self._limits, reclaimer)
        self._records = RefusalIncidents(mode, view, incidents)
        self._refusals = Refusals(ledger, self._records)
        self._dry_run = DryRun(view, ledger, self._limits, self._records, reclaimer)
        self._overdrafts = Overdrafts(mode, view, self._limits, incidents, terminator)
        self._tracer = tracer
        self._waiting: dict[int, collections.deque[tuple[HeldCall, float]]] = {}  # by PID, each with its deadline
        self._throttle = Throttle(_CALLS_PER_S, burst=_CALLS_PER_S)
        self._excused: set[Process] = set()
        self._through_debuggers: collections.deque[Refusal] = collections.deque(maxlen=_REFUSALS_UNDER_WAY)
        self._held = 0
        tasks.spawn(self._serve())

    @property
    def armed(self) -> bool:
        return self._mode.config.gate and self._tracer.ready

    def renew_lease(self) -> None:
        self._ledger.shared.lease_until_ns = time.monotonic_ns() + int(LEASE_S * 1e9) if self.armed else 0

    def end_lease(self) -> None:
        """Have the probes hold no more calls, since the daemon is stopping."""
        self._ledger.shared.lease_until_ns = 0

    def configure(self) -> None:
        self._limits.configure()

    def following_sample(self) -> AbstractContextManager[None]:
        """Set the probes' headroom from the sample of the host that is taken inside this context."""
        return self._limits.following_sample()

    def calibrate_pools(self) -> None:
        """Learn how much unexplained RAM is in no process's async pool."""
        self._second_look.calibrate_pools()

    def phantom_bytes(self) -> dict[Process, int]:
        """Return the RAM that each process has only because a dry run did not refuse it."""
        return self._dry_run.phantoms()

    async def terms_for(self, client: Client) -> Terms:
        """Find what a job would be held to, if the client started one now."""
        return await self._newcomers.terms(client)

    def has_unfiled_refusal_of_ended_process(self) -> bool:
        return self._refusals.outlive_a_process()

    def file_pending_refusals(self) -> bool:
        """Stop waiting for retries, since the daemon is stopping. Return True once no refusal is left."""
        return self._refusals.give_up_all()

    def handle_event(self, event: Hold) -> None:
        """Take one of the probes' EVENTS."""
        if event.type == Event.PLACE:
            tasks.spawn(self._limits.learn_place(event))
        elif event.type == Event.GRANTED:
            self._refusals.granted(event)
        else:
            self._driver_failed(event)

    async def _serve(self) -> None:
        while True:
            call = await self._tracer.next_call()
            pid = call.hold.pid
            is_first = pid not in self._waiting
            deadline = time.monotonic() + self._mode.config.reclaim_deadline_s
            self._waiting.setdefault(pid, collections.deque()).append((call, deadline))
            if is_first:
                tasks.spawn(self._answer_in_turn(pid))

    async def _answer_in_turn(self, pid: int) -> None:
        """Judge one process's calls one after another, so that its threads share a stack and an incident."""
        while self._waiting[pid]:
            call, deadline = self._waiting[pid].popleft()
            refused = False
            with errors_logged():
                refused = await self._judge(call, deadline)
            self._tracer.answer(call.hold, refused)
            self.renew_lease()  # a long queue delays the next pass, and must not open the gate
        del self._waiting[pid]

    async def _judge(self, call: HeldCall, deadline: float) -> bool:
        """Judge a held call and take the evidence. Returns whether it is to be refused."""
        hold = call.hold
        process = self._view.tracker.enrol(hold.pid)
        if not process:
            return False
        await self._await_details(process)
        if not self._mode.acting:
            await self._dry_run.observe(process, call)
            return False
        self._held += 1
        if process.uid and not self._throttle.allows(self._view.quota_owner(process.uid)):
            await asyncio.sleep(_DELAY_S)
        verdict, left_bytes = await self._second_look.judge(process, hold, deadline)
        if verdict.outcome == Outcome.ADMIT:
            self._ledger.command_call(Command.ADMIT, hold)
        if verdict.outcome == Outcome.LET_GO and call.obstacle and process.alive:
            await self._report_escape(process, call)
        if verdict.outcome != Outcome.REFUSE:
            return False
        refusal = Refusal(hold, left_bytes, verdict.allowance, call.thread_pointer)
        if obstacle := self._obstacle(call):
            await self._stop_instead(process, refusal, obstacle)
            return False
        if call.debugger:
            self._through_debuggers.append(refusal)
        with errors_logged():  # the verdict stands, with or without evidence
            if not refusal.allowance:
                await self._view.unheld.list_items(self._view.thresholds)
            await self._refusals.report(process, refusal)
        if hold.steerable and self._records.would_repeat(process, refusal):
            self._ledger.command_call(Command.REFUSE_REPEATS, hold, time.monotonic_ns() + int(_HOPELESS_S * 1e9))
        return True

    async def _await_details(self, process: Process) -> None:
        """Give a process that is held as it starts a moment to be read, so that it is known by its program."""

        def is_read() -> bool:
            return process.details is not None or not self._view.is_reading_details(process)

        await tasks.until(is_read, time.monotonic() + _DETAILS_WITHIN_S, LOOK_AGAIN_S)

    def _obstacle(self, call: HeldCall) -> str:
        """Say why the call cannot be refused, if it cannot."""
        if call.obstacle or not call.debugger:
            return call.obstacle
        if tracer_of(call.hold.tid) != call.debugger:
            return ""  # it has left, and the tracer will ask again about any other
        if not self._terminator.may_signal(call.debugger):
            return f"PID {call.debugger} is already tracing it, and is not ours to touch"
        if tracer_of(call.debugger) not in (0, self._tracer.pid):
            return f"PID {call.debugger} is already tracing it, and is being traced itself"
        return ""

    async def _stop_instead(self, process: Process, refusal: Refusal, obstacle: str) -> None:
        """Kill the job of a call that cannot be refused and would take the host. Any other such call goes ahead."""
        thresholds, may_end = self._view.thresholds, self._terminator.may_end
        fatal = refusal.hold.host_size > max(0, self._limits.headroom.bytes)  # and not merely past a limit or a margin
        stopping = fatal and thresholds.may_stop and may_end(process)
        if not stopping:
            if process in self._excused:
                return
            self._excused = {process, *(earlier for earlier in self._excused if earlier.alive)}
        incident = self._records.open("stopped" if stopping else "warning", process, refusal, obstacle)
        await incident.gathered
        if not stopping:
            if not fatal:
                reason = Reason.HOST_HAS_ROOM
            elif thresholds.may_stop:
                reason = Reason.PROTECTED
            else:
                reason = Reason.STOPPING_IS_OFF
            self._incidents.conclude(incident, facts.WentAhead(reason))
            return
        job, now = process.job, time.monotonic()
        chosen = victims(job, set(filter(may_end, job.members)), now, now, 0, Reach.JOB) if job else [process]
        await self._terminator.terminate(
            incident, chosen, grace_s=0
        )  # a handler for SIGTERM would return into the call

    async def _report_escape(self, process: Process, call: HeldCall) -> None:
        """Warn of a call that was to be refused through a debugger, and was set free by that debugger's death."""
        for refusal in self._through_debuggers:
            if refusal.hold == call.hold:
                incident = self._records.open("warning", process, refusal, call.obstacle)
                await incident.gathered
                self._incidents.conclude(incident, Result.ESCAPED)
                return

    def _driver_failed(self, event: Hold) -> None:
        """The probe's word that the driver had no memory for a call that the gate let through."""
        if process := self._view.tracker.enrol(event.pid):
            self._refusals.report_failure(process, Refusal(event, 0, None, by_driver=True).after_run(event.host_size))

    def handle_limit(self, request: Request, client: Client) -> None:
        """`exec --limit`. The probes have the budget before the job starts."""
        if problem := self._budgets.add(request, client):
            return client.refuse(problem)
        self._limits.update(time.monotonic())
        return client.reply({"enforced": self._mode.config.gate and self._mode.acting})

    def update(self, now: float) -> None:
        """Brings the kernel's rules up to date, on each pass of the decision loop."""
        self._limits.update(now)
        self._records.count_repeats()
        self._overdrafts.update(now)

    def report(self) -> GateStatus:
        return {
            "armed": self.armed and self._ledger.shared.lease_until_ns > time.monotonic_ns(),
            "method": self._ledger.method,
            "headroom_bytes": self._limits.host_room_bytes,
            "held": self._held,
            "refused": self._records.count + self._ledger.shared.refused,
            "recovered": self._refusals.recovered,
            "limits": self._limits.report(),
        }
