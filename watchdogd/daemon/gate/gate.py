"""Answers each call that the probes hold because it seems not to fit.

The tracer hands over a held call, and `Gate._decide` settles what becomes of it. rules.py says whether it fits, and
judge.py gathers the figures and makes room. A call that is refused goes on to refusals.py.
A job that asks how much it can have is held too, and rooms.py has its answer.
"""

import asyncio
import collections
import logging
import math
import time
from contextlib import AbstractContextManager

from watchdogd.base import tasks
from watchdogd.base.tasks import errors_logged
from watchdogd.base.units import format_duration
from watchdogd.daemon.ending.terminator import Terminator
from watchdogd.daemon.gate.back_off import BackOffs
from watchdogd.daemon.gate.budgets import Budgets
from watchdogd.daemon.gate.dry_run import DryRun
from watchdogd.daemon.gate.judge import POLL_S, CallJudge
from watchdogd.daemon.gate.kernel_limits import KernelLimits
from watchdogd.daemon.gate.managed_memory import ManagedMemoryLimits
from watchdogd.daemon.gate.new_job import NewJobTerms, terms_for_new_job
from watchdogd.daemon.gate.refusals import Refusals
from watchdogd.daemon.gate.refused_call import RefusedCall
from watchdogd.daemon.gate.rooms import Rooms
from watchdogd.daemon.gate.rules import Outcome, Verdict
from watchdogd.daemon.gate.terms import room_request
from watchdogd.daemon.gate.unrefusable import UnrefusableCalls
from watchdogd.daemon.giveway.giveway import GiveWay
from watchdogd.daemon.giveway.request import Wait
from watchdogd.daemon.giveway.rules import Shortfall
from watchdogd.daemon.incidents.incidents import Incidents
from watchdogd.daemon.mode import Mode
from watchdogd.daemon.reclaim.reclaimer import Reclaimer
from watchdogd.daemon.sockets.control import Client
from watchdogd.daemon.sockets.server import Throttle
from watchdogd.daemon.tracer.link import TracerLink
from watchdogd.daemon.tracer.messages import LEASE_S, HeldCall
from watchdogd.daemon.view.view import HostView
from watchdogd.host.model import Process
from watchdogd.host.room import Allowance
from watchdogd.kernel.layout import Command, Event, Hold
from watchdogd.kernel.ledger import Ledger
from watchdogd.protocol.control import Request
from watchdogd.protocol.status import GateStatus

EVENTS = (Event.PLACE, Event.GRANTED, Event.FAILED)
# Past this rate a user's answers are delayed, which slows that user's retry loops and nobody else.
_CALLS_PER_S = 1000
_THROTTLE_DELAY_S = 0.02
_DETAILS_WITHIN_S = 0.25  # short, since the thread is held meanwhile
_ASK_FOR_A_WAITER_EVERY_S = 60.0
log = logging.getLogger(__name__)


class Gate:
    """All that the rest of the daemon uses of holding, judging and refusing calls."""

    def __init__(
        self,
        mode: Mode,
        view: HostView,
        ledger: Ledger,
        incidents: Incidents,
        reclaimer: Reclaimer,
        terminator: Terminator,
        give_way: GiveWay,
        tracer: TracerLink,
    ) -> None:
        self._mode = mode
        self._view = view
        self._ledger = ledger
        self._tracer = tracer
        self._give_way = give_way
        self._budgets = Budgets(view, ledger)
        self._limits = KernelLimits(mode, view, ledger, self._budgets)
        self._judge = CallJudge(mode, view, ledger, self._limits, reclaimer, give_way)
        self._rooms = Rooms(mode, view, self._limits, give_way, reclaimer, terminator)
        self._back_offs = BackOffs(ledger)
        self._refusals = Refusals(mode, view, ledger, incidents, tracer, self._back_offs)
        self._unrefusable = UnrefusableCalls(mode, view, self._limits, incidents, terminator)
        self._dry_run = DryRun(view, ledger, self._limits, self._refusals, reclaimer, give_way)
        self._managed_memory = ManagedMemoryLimits(mode, view, self._limits, incidents, terminator)
        self._queues: dict[int, collections.deque[tuple[HeldCall, float]]] = {}  # by PID, each call with its deadline
        self._throttle = Throttle(_CALLS_PER_S, burst=_CALLS_PER_S)
        self._held_count = 0
        tasks.spawn(self._serve())

    # A held call, from the tracer to its answer.

    async def _serve(self) -> None:
        """Put each held call in its process's queue."""
        while True:
            held = await self._tracer.next_call()
            if held.hold.type == Event.ANSWERED:
                tasks.spawn(self._correct_answer(held.hold))
                continue
            pid = held.hold.pid
            reclaim_deadline = time.monotonic() + self._mode.config.reclaim_deadline_s
            if pid in self._queues:
                self._queues[pid].append((held, reclaim_deadline))
            else:
                self._queues[pid] = collections.deque([(held, reclaim_deadline)])
                tasks.spawn(self._answer_queue(pid))

    async def _answer_queue(self, pid: int) -> None:
        """Answer one process's calls one after another, so that its threads share a stack and an incident."""
        queue = self._queues[pid]
        process = None
        with errors_logged():
            process = self._view.tracker.enrol(pid)  # its call can come before any pass has met it
        if process:
            process.restrain()  # only a note that the daemon keeps it waiting, so that it is not taken for unused
        while queue:
            held, reclaim_deadline = queue.popleft()
            refused = None
            with errors_logged():  # after a bug, the call runs
                refused = await self._decide(held, reclaim_deadline)
            if refused:
                await self._refusals.refuse(refused)
            else:
                self._tracer.answer(held.hold, refused=False)
            self.renew_lease()  # a long queue delays the next pass, and must not open the gate
        del self._queues[pid]
        if process:
            process.release(time.monotonic())

    async def _decide(self, held: HeldCall, reclaim_deadline: float) -> RefusedCall | None:
        """Decide whether to refuse a held call. Return None if it is to run."""
        hold = held.hold
        process = self._view.tracker.enrol(hold.pid)
        if not process:
            return None
        await self._wait_for_details(process)
        self._count_earlier_calls(process)
        if not self._mode.acting:
            await self._dry_run.observe(process, held)
            return None

        self._held_count += 1
        await self._slow_a_flood(process)
        with self._back_offs.while_judging(process, hold):
            verdict = await self._judge_and_debit(process, hold, reclaim_deadline)
        if verdict.outcome == Outcome.ADMIT:
            return None
        if verdict.outcome == Outcome.LET_GO:
            await self._unrefusable.report_if_escaped(process, held)
            return None

        room_bytes = verdict.allowance.left_bytes if verdict.allowance else verdict.left_bytes
        refused = RefusedCall(
            process,
            hold,
            verdict.left_bytes,
            verdict.allowance,
            held.thread_pointer,
            kept_for=verdict.kept_for,
            would_fit=self._rooms.flag_that_fits(process, max(0, room_bytes)),
        )
        obstacle = self._unrefusable.find_obstacle(held, self._tracer.pid)
        if obstacle:
            await self._unrefusable.kill_or_warn(refused, obstacle)
            return None
        if held.debugger:
            self._unrefusable.watch_for_escape(refused)
        return refused

    async def _judge_and_debit(self, process: Process, hold: Hold, reclaim_deadline: float) -> Verdict:
        """Judge a call, and debit it if it is admitted.

        Between the verdict and the debit, the probe may let another call take the last of a limit. So the limits are
        read again after the debit, which every later call sees.
        """
        give_up_at = math.inf
        while True:
            verdict = await self._judge.judge(process, hold, reclaim_deadline)
            if verdict.outcome != Outcome.ADMIT:
                return verdict
            self._ledger.command_call(Command.ADMIT, hold)
            is_overtaken = any(limit.left_bytes < 0 for limit in self._limits.allowances(process))
            now = time.monotonic()
            if not is_overtaken or now >= give_up_at:
                return verdict
            # Counted from now, since making room may have taken the call long past its own deadline.
            give_up_at = min(give_up_at, now + self._mode.config.reclaim_deadline_s)
            self._ledger.command_call(Command.REFUND, hold)
            await asyncio.sleep(POLL_S)

    async def _wait_for_details(self, process: Process) -> None:
        """Give a process that is held as it starts a moment to be read, so that it is known by its program."""

        def is_read() -> bool:
            return process.details is not None or not self._view.is_reading_details(process)

        await tasks.until(is_read, time.monotonic() + _DETAILS_WITHIN_S, POLL_S)

    def _count_earlier_calls(self, process: Process) -> None:
        """Read the jobs now if the process has allocated much since the last pass. A growing job is refused earlier."""
        thresholds = self._view.thresholds
        if not thresholds.unified:
            return
        account = self._ledger.account(process.pid)
        if not account:
            return
        allocated_bytes = account.counted - account.in_flight  # a footprint has only the calls that have returned
        seen_bytes = process.footprint.gated if process.footprint else 0
        if allocated_bytes - seen_bytes >= thresholds.noise_bytes:
            self._view.refresh()

    async def _slow_a_flood(self, process: Process) -> None:
        if process.uid and not self._throttle.allows(self._view.quota_owner(process.uid)):
            await asyncio.sleep(_THROTTLE_DELAY_S)

    async def _correct_answer(self, hold: Hold) -> None:
        """Give a thread that has asked the driver how much memory there is the answer that holds for it."""
        answer = hold.driver_answer
        with errors_logged():  # after a bug, the driver's answer stands
            if process := self._view.tracker.enrol(hold.pid):
                await self._slow_a_flood(process)
                answer = await self._rooms.corrected(process, *answer)
        self._tracer.correct(hold, *answer)

    def handle_event(self, event: Hold) -> None:
        """Take one of the probes' EVENTS."""
        if event.type == Event.PLACE:
            tasks.spawn(self._limits.learn_place(event))
        elif event.type == Event.GRANTED:
            self._refusals.record_grant(event)
        else:
            self._refusals.record_driver_failure(event)

    # Keeping the probes' figures true.

    @property
    def armed(self) -> bool:
        return self._mode.config.gate and self._tracer.ready

    def renew_lease(self) -> None:
        """Let the probes hold calls for a little longer. If the daemon hangs, the lease ends and every call runs."""
        if not self.armed:
            self.end_lease()
            return
        now_ns = time.monotonic_ns()
        ended_ns = self._ledger.shared.lease_until_ns
        self._ledger.shared.lease_until_ns = now_ns + int(LEASE_S * 1e9)
        if 0 < ended_ns < now_ns:
            open_for = format_duration((now_ns - ended_ns) / 1e9)
            log.warning(f"The gate was open for {open_for}, because the daemon did not get to run.")

    def end_lease(self) -> None:
        """Have the probes hold no more calls."""
        self._ledger.shared.lease_until_ns = 0

    def configure(self) -> None:
        self._limits.configure()

    def following_sample(self) -> AbstractContextManager[None]:
        """Set the probes' headroom from the sample of the host that is taken inside this context."""
        return self._limits.following_sample()

    def update(self, now: float) -> None:
        """Do the gate's part of a pass of the decision loop."""
        self._limits.update(now)
        self._refusals.count_probe_refusals()
        self._managed_memory.enforce(now)

    def calibrate_pools(self) -> None:
        """Learn how much unexplained RAM is in no process's async pool."""
        self._judge.calibrate_pools()

    # What the rest of the daemon asks.

    def unrefused_bytes(self) -> dict[Process, int]:
        """Return the RAM that each process has only because a dry run did not refuse it."""
        unrefused = self._dry_run.unrefused_ram()
        return {} if self._mode.acting else unrefused

    def allowances(self) -> list[Allowance]:
        """Return the limits that calls are held to."""
        return self._limits.all_allowances() if self._mode.config.gate else []

    async def terms_for(self, client: Client, program: str) -> NewJobTerms:
        """Find what a program would be held to, if the client started it now."""
        return await terms_for_new_job(client, program, self._mode, self._view, self._limits, self._rooms)

    async def ask_others_for(self, example: Process, size: int, short_bytes: int) -> None:
        """Have idle or lower jobs asked to let go of the host's memory, for a job that waits to start."""
        if self._view.thresholds.unified:
            request = room_request(example, size, self._limits.guarantees.claims_for(example))
            wait = Wait(since=time.monotonic() - _ASK_FOR_A_WAITER_EVERY_S, only_asks=True)
            await self._give_way.is_making_room(request._replace(shortfalls=[Shortfall(short_bytes)]), wait, 0)

    async def handle_room(self, _request: Request, client: Client) -> None:
        """Answer a process that is reading /proc/meminfo. Only one that uses the GPU gets figures."""
        is_gated = self._ledger.account(client.pid) and self._view.scope.contains(client.pid)
        process = self._view.tracker.enrol(client.pid) if is_gated else None
        if not process:
            client.reply({})
            return
        await self._slow_a_flood(process)
        client.reply(await self._rooms.for_meminfo(process))

    def handle_limit(self, request: Request, client: Client) -> None:
        """Answer `exec --limit`, once the probes have the limit, so that it holds from the job's first call."""
        problem = self._budgets.add(request, client)
        if problem:
            client.refuse(problem)
            return
        self._limits.update(time.monotonic())
        client.reply({"enforced": self._mode.config.gate and self._mode.acting})

    def has_unfiled_refusal_of_ended_process(self) -> bool:
        return self._refusals.awaits_ended_process()

    def file_pending_refusals(self) -> bool:
        """Stop waiting for retries, since the daemon is stopping. Return True once no refusal is left."""
        return self._refusals.stop_waiting()

    def report(self) -> GateStatus:
        shared = self._ledger.shared
        return {
            "armed": self.armed and shared.lease_until_ns > time.monotonic_ns(),
            "method": self._ledger.method,
            "headroom_bytes": self._limits.host_room_bytes,
            "held": self._held_count,
            "refused": self._refusals.refused_count + shared.refused,
            "recovered": self._refusals.recovered_count,
            "limits": self._limits.report(),
            "guarantees": self._limits.guarantees.report(),
        }
