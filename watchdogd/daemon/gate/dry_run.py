"""Reports what the gate would have refused, in a dry run or a pause. Such a call runs once its stack has been read."""

import dataclasses
import time
from typing import NamedTuple

from watchdogd.daemon.gate.kernel_limits import KernelLimits
from watchdogd.daemon.gate.refusals import Refusals
from watchdogd.daemon.gate.refused_call import RefusedCall
from watchdogd.daemon.gate.rules import Headroom, Outcome, verdict
from watchdogd.daemon.gate.terms import terms_of_call
from watchdogd.daemon.giveway.giveway import GiveWay
from watchdogd.daemon.reclaim.reclaimer import Reclaimer
from watchdogd.daemon.tracer.messages import HeldCall
from watchdogd.daemon.view.view import HostView
from watchdogd.host.model import Process
from watchdogd.kernel.layout import Command
from watchdogd.kernel.ledger import Ledger

_RULES_WITHIN_S = 1.0
_REST_PER_HOLD = 50  # a process is left alone for this many times as long as it was held, so it loses 2 % of its time
_SHORT_REST_NS = 100_000_000


class _FirstRefusal(NamedTuple):
    """Where a process would have stayed, had its call been refused."""

    counted_bytes: int
    margin_bytes: int


class DryRun:
    """Judges as if the calls that it would have refused had failed, so the memory that they took is left out."""

    def __init__(
        self,
        view: HostView,
        ledger: Ledger,
        limits: KernelLimits,
        refusals: Refusals,
        reclaimer: Reclaimer,
        give_way: GiveWay,
    ) -> None:
        self._view = view
        self._ledger = ledger
        self._limits = limits
        self._refusals = refusals
        self._reclaimer = reclaimer
        self._give_way = give_way
        self._first_refusals: dict[Process, _FirstRefusal] = {}
        self._report_counts: dict[Process, int] = {}

    async def observe(self, process: Process, held: HeldCall) -> None:
        """Report the call if it would have been refused, and then leave its process alone for a while."""
        hold = held.hold
        refused = await self._judge(process, held)
        if refused:
            await self._refusals.file_dry_run(refused)
            self._report_counts = {other: count for other, count in self._report_counts.items() if other.alive}
            self._report_counts[process] = self._report_counts.get(process, 0) + 1

        now_ns = time.monotonic_ns()
        rest_ns = _REST_PER_HOLD * (now_ns - hold.time_ns)
        if refused:
            rest_ns = max(rest_ns, _SHORT_REST_NS)
        if self._report_counts.get(process, 0) <= 1:
            rest_ns = min(rest_ns, _SHORT_REST_NS)  # a first report must not hide the call that follows it
        self._ledger.command(Command.LEAVE_ALONE, hold.pid, first=now_ns + rest_ns)
        self._ledger.command_call(Command.ADMIT, hold)

    def unrefused_ram(self) -> dict[Process, int]:
        """Return the RAM that each process has only because it was not refused. Forget those that have freed it."""
        for process, first in list(self._first_refusals.items()):
            if not process.gpu or process.gpu.account.counted < first.counted_bytes:
                del self._first_refusals[process]
        if not self._view.thresholds.unified:
            return {}
        return {process: _taken_since(first, process) for process, first in self._first_refusals.items()}

    async def _judge(self, process: Process, held: HeldCall) -> RefusedCall | None:
        """Decide whether the call would have been refused. Return None if it would have run."""
        view = self._view
        limits = self._limits
        hold = held.hold
        now = time.monotonic()
        await limits.wait_for_rules(process, now + _RULES_WITHIN_S)
        view.read_ledger()

        # Suppose that this call is refused, so that what it has taken is left out too, if it has not waited.
        was_refused_before = process in self._first_refusals
        first = self._first_refusals.setdefault(process, _FirstRefusal(hold.counted, limits.margin(process, now)))
        own_bytes = _taken_since(first, process)
        room_bytes = limits.read_host().bytes + sum(self.unrefused_ram().values())
        obtainable_bytes = self._reclaimer.obtainable_bytes()
        headroom = Headroom(room_bytes, room_bytes, pooled=obtainable_bytes)
        terms = terms_of_call(limits, process, hold, first.margin_bytes)
        allowances = [dataclasses.replace(each, used_bytes=each.used_bytes - own_bytes) for each in terms.allowances]
        decision = verdict(hold.size, hold.host_size, terms.must_leave_bytes, headroom, allowances, can_wait=False)
        request = terms._replace(allowances=allowances).request(process, hold, room_bytes + obtainable_bytes)
        if decision.outcome == Outcome.ADMIT or await self._give_way.would_make_room(request):
            if not was_refused_before:
                self._first_refusals.pop(process, None)
            return None

        if not decision.allowance:
            await view.unheld.list_items(view.thresholds)
        left_bytes = room_bytes - terms.must_leave_bytes
        call = RefusedCall(process, hold, left_bytes, decision.allowance, held.thread_pointer)
        call = dataclasses.replace(call, is_dry_run=True, unrefused_bytes=own_bytes, kept_for=terms.kept_for)
        thread = self._ledger.latest_call(hold.tid)
        if thread and thread.started_ns == hold.time_ns:
            return call.after_pieces(thread.unmapped_bytes)
        return call


def _taken_since(first: _FirstRefusal, process: Process) -> int:
    if not process.gpu:
        return 0
    return max(0, process.gpu.account.counted - first.counted_bytes)
