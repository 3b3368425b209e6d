"""What the gate would have refused, in a dry run or a pause. A call sleeps while its stack is read, and then runs."""

import dataclasses
import time

from watchdogd.daemon.gate.kernel_limits import KernelLimits
from watchdogd.daemon.gate.refusal_incidents import Refusal, RefusalIncidents
from watchdogd.daemon.gate.rules import Headroom, Outcome, verdict
from watchdogd.daemon.reclaim.reclaimer import Reclaimer
from watchdogd.daemon.tracer.messages import HeldCall
from watchdogd.daemon.view.view import HostView
from watchdogd.host.model import Process
from watchdogd.kernel.layout import Call, Command, Hold
from watchdogd.kernel.ledger import Ledger

_RULES_WITHIN_S = 1.0
_RESTS_PER_HOLD = 50  # so that holds take 2 % of a process's time
_LEAST_REST_NS = 100_000_000


class DryRun:
    """Judges as if the calls that it would have refused had failed. What they took is phantom memory."""

    def __init__(
        self, view: HostView, ledger: Ledger, limits: KernelLimits, records: RefusalIncidents, reclaimer: Reclaimer
    ) -> None:
        self._view = view
        self._ledger = ledger
        self._limits = limits
        self._records = records
        self._reclaimer = reclaimer
        self._refused_at: dict[Process, tuple[int, int]] = {}  # the bytes and the margin that each would have kept
        self._reports: dict[Process, int] = {}

    def phantoms(self) -> dict[Process, int]:
        """Of the host's RAM."""
        self._refused_at = {p: at for p, at in self._refused_at.items() if p.gpu and p.gpu.account.counted >= at[0]}
        if not self._records.dry or not self._view.thresholds.unified:
            return {}
        return {process: _beyond(process, at) for process, (at, _) in self._refused_at.items()}

    async def observe(self, process: Process, call: HeldCall) -> None:
        """Report the call if it would have been refused, and then leave its process alone for a while."""
        hold = call.hold
        is_reported = await self._judge(process, hold, call.thread_pointer)
        now_ns = time.monotonic_ns()
        rest_ns = _RESTS_PER_HOLD * (now_ns - hold.time_ns)
        if is_reported:
            self._reports = {other: count for other, count in self._reports.items() if other.alive}
            self._reports[process] = self._reports.get(process, 0) + 1
            rest_ns = max(rest_ns, _LEAST_REST_NS)
        if self._reports.get(process, 0) <= 1:
            rest_ns = min(rest_ns, _LEAST_REST_NS)  # a first report must not hide the call that follows it
        self._ledger.command(Command.LEAVE_ALONE, hold.pid, first=now_ns + rest_ns)
        self._ledger.command_call(Command.ADMIT, hold)

    async def _judge(self, process: Process, hold: Hold, thread_pointer: int) -> bool:
        """File the call if it would have been refused. Returns whether it would."""
        view, limits, now = self._view, self._limits, time.monotonic()
        await limits.learn(process, now + _RULES_WITHIN_S)
        view.read_ledger()
        # The call itself is phantom too, if it has not waited.
        known = process in self._refused_at
        before, margin = self._refused_at.setdefault(process, (hold.counted, limits.margin(process, now)))
        own = _beyond(process, before)
        room = limits.read_host().bytes + sum(self.phantoms().values())
        spare = view.breakdown.pooled_bytes() + self._reclaimer.evictable_bytes()
        allowances = [
            dataclasses.replace(each, used_bytes=each.used_bytes - own) for each in limits.allowances(process)
        ]
        decision = verdict(hold.size, hold.host_size, margin, Headroom(room, room, pooled=spare), allowances, False)
        if decision.outcome == Outcome.ADMIT:
            if not known:
                self._refused_at.pop(process, None)
            return False
        refusal = Refusal(hold, room - margin, decision.allowance, thread_pointer, phantom_bytes=own)
        if not decision.allowance:
            await view.unheld.list_items(view.thresholds)
        thread = self._ledger.latest_call(hold.tid) or Call()
        report = self._records.note(process, refusal.after_run(thread.run * (thread.started_ns == hold.time_ns)))
        await self._records.take_stacks(report, refusal)
        if not self._ledger.is_in_flight(hold):
            report.stacks = None  # they are of some later line
        self._records.file(report)
        return True


def _beyond(process: Process, counted: int) -> int:
    return max(0, process.gpu.account.counted - counted) if process.gpu else 0
