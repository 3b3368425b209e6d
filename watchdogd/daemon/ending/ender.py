"""Ends an incident's processes with all that they start meanwhile, and reports what came back."""

import asyncio
import itertools
import math
import signal
import time
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from watchdogd.base import proc, tasks
from watchdogd.base.tasks import Latch
from watchdogd.base.units import format_duration
from watchdogd.daemon.ending.returns import Returned, Returns
from watchdogd.daemon.incidents.collect.collection import KERNEL_STACK
from watchdogd.daemon.incidents.collect.stacks import kernel_stacks
from watchdogd.daemon.incidents.notices.notices import WAIT_S
from watchdogd.daemon.incidents.open_incidents import Incidents, OpenIncident
from watchdogd.daemon.mode import Mode
from watchdogd.daemon.view.view import HostView
from watchdogd.host.actions.ladder import UNKILLABLE_AFTER_S, Ladder
from watchdogd.host.actions.signals import Signaller
from watchdogd.host.jobs import subtree
from watchdogd.host.model import Process
from watchdogd.host.roles import KEEPER, is_kernel
from watchdogd.host.selectors import is_protected
from watchdogd.kernel.ledger import Ledger

# The driver may hand the closing of its device to a kernel thread.
_SETTLE_S = 0.3
_STACK_WITHIN_S = 2.0
_CELL_S = 1.0  # ipykernel sends what it reads from its stderr every 0.2 s


class Ending(NamedTuple):
    ladder: Ladder
    over: asyncio.Future[None]
    stuck: asyncio.Future[None]  # some have outlived SIGKILL, so their memory cannot be counted on


class Ender:
    def __init__(
        self, mode: Mode, view: HostView, ledger: Ledger | None, signaller: Signaller, incidents: Incidents
    ) -> None:
        self._mode, self._view, self._ledger, self._incidents = mode, view, ledger, incidents
        self.signaller = signaller
        self._under_way = self._begun = 0
        self._marks = itertools.count(1 + time.monotonic_ns() // 10**8 % 2**29)  # past an earlier daemon's

    def may_end(self, process: Process) -> bool:
        return not is_protected(process, self._mode.config.protected) and self.signaller.may_signal(process.pid)

    async def begin(
        self,
        incident: OpenIncident,
        victims: Sequence[Process],
        grace_s: float,
        urgent: asyncio.Future[None] | None = None,
    ) -> Ending:
        """Returns once the first signals have gone out. The incident is concluded when the victims have gone.

        Once `urgent` is set, neither the owner's notice nor the grace period is waited for.
        """
        incident.record.action, urgent = "It is being terminated.", urgent or Latch()
        if (
            incident.process
            and incident.record.line
            and self._incidents.notices.concern(incident.process, incident.record)
        ):
            await tasks.within(WAIT_S, incident.filed, urgent)  # by when the line has its text and its cell
        # First, since whatever shows the job's output may be a victim too.
        await tasks.within(WAIT_S, self._incidents.tell_owner(incident), urgent)
        grace_s = 0 if urgent.done() else grace_s
        held = sum(victim.footprint.total for victim in victims if victim.footprint)
        family = dict.fromkeys(victims)
        returns = Returns(self._view, family)
        await returns.start()
        mark = next(self._marks)
        unkillable = Latch()
        for victim in victims:
            has_heirs = self.may_end(victim) and not self._view.tracker.roles.hosts_jobs(victim)
            if self._ledger and has_heirs and proc.is_running(*victim.stat.identity):
                self._ledger.mark(victim.pid, mark)
        # `exec` ends with its job, and then says why.
        spared = {p for k in victims if k.stat.comm == KEEPER for p in (k, k.parent) if p and not p.holds_gpu}
        living = partial(self._living, family, mark, spared - {incident.process})
        # Asked before each step, so a pause also calls off a SIGKILL that is pending.
        ladder = Ladder(self.signaller, lambda: living() if self._mode.acting else ())

        async def see_out() -> None:
            started, alone = time.monotonic(), self._under_way == 0
            self._under_way += 1
            turn = self._begun = self._begun + 1
            if grace_s and self._interrupt_cell(incident, ladder):
                await tasks.within(min(grace_s, _CELL_S), ladder.grace_over)
            if survivors := await ladder.run(grace_s):
                unkillable.set()
                stuck = [process for process in family if process.stat.identity in {s.identity for s in survivors}]
                await self._report_unkillable(incident, stuck)
                await ladder.run(0, math.inf)
            if not (self._mode.acting or signal.SIGKILL in ladder.sent.values()) and living():
                incident.record.dry_run, self._under_way = not ladder.sent, self._under_way - 1
                asked = "It was asked to end, but is" if ladder.sent else "It is"
                self._incidents.conclude(incident, f"{asked} not killed, because {self._mode.why_not_acting}.")
            else:
                tasks.spawn(report(time.monotonic() - started, turn if alone else None))

        async def report(took_s: float, turn: int | None) -> None:
            await asyncio.sleep(_SETTLE_S)
            returned = await returns.measure()
            self._under_way -= 1
            # What comes back while others are ending too is this one's only as far as it held it.
            if turn != self._begun:
                returned = returned._replace(ram_bytes=min(returned.ram_bytes, held))
            self._report(incident, ladder, took_s, returned)

        self._incidents.save(incident)
        return Ending(ladder, tasks.spawn(see_out()), unkillable)

    def _interrupt_cell(self, incident: OpenIncident, ladder: Ladder) -> bool:
        """Only a running kernel can put the notice in its cell. Jupyter's own interrupt keeps it from growing on."""
        process = incident.process
        if not (process and is_kernel(process) and not process.stat.forked and self.may_end(process)):
            return False
        is_told = self._incidents.notices.concern(process, incident.record)
        if sent := is_told and self.signaller.send(process.stat, signal.SIGINT):
            ladder.sent[process.stat.identity] = signal.SIGINT  # the stop has begun, even if a pause ends it here
        return sent

    def _living(self, family: dict[Process, None], mark: int, spared: set[Process]) -> list[proc.Stat]:
        """Adds the latecomers to `family`. The mark finds even one whose parent left before it could be seen."""
        self._view.refresh()
        table, roles = self._view.tracker.table, self._view.tracker.roles
        marked = set(filter(None, map(table.find, self._ledger.marked(mark) if self._ledger else ())))
        parents = {process for process in family if not roles.hosts_jobs(process)}  # a host's children are other jobs
        late = [
            p for p in table.processes.values() if p.first_parent in parents or (p in marked and p.parent not in marked)
        ]
        seen: set[Process] = set()
        for top in [*family, *(process for process in late if not roles.hosts_jobs(process))]:
            if top.alive and top not in seen:
                seen.update(below := subtree(top, roles))
                family |= dict.fromkeys(below)
        living = [process for process in family if process.alive and process not in spared and self.may_end(process)]
        for process in living:
            process.ending = True
        return [process.stat for process in living]

    def _report(self, incident: OpenIncident, ladder: Ladder, took_s: float, returned: Returned) -> None:
        count = len(ladder.sent)
        incident.record.details |= {"returned_bytes": returned.ram_bytes, "ended": [pid for pid, _ in ladder.sent]}
        if returned.gpu_held_bytes:
            incident.record.details["returned_gpu_bytes"] = returned.gpu_bytes
        last = next((s.name for s in (signal.SIGKILL, signal.SIGTERM) if s in ladder.sent.values()), "SIGINT")
        how = f"{count} process{'es' * (count != 1)} ended on {last} in {format_duration(took_s)}"
        outcome = f"{how}, and {returned.describe()}." if count else "It had already ended."
        self._incidents.conclude(incident, outcome)

    async def _report_unkillable(self, incident: OpenIncident, stuck: list[Process]) -> None:
        incident.record.details["unkillable"] = [process.pid for process in stuck]
        action = (
            f"{', '.join(process.label for process in stuck[:4])} is unkillable: still there {UNKILLABLE_AFTER_S:g} s "
            f"after SIGKILL. Its kernel stack is in {KERNEL_STACK}, and nobody else is stopped in its place."
        )
        pids, workers = [process.pid for process in stuck[:4]], self._incidents.gatherer.urgent
        if stacks := await workers.attempt(_STACK_WITHIN_S, lambda: "\n".join(map(kernel_stacks, pids))):
            self._incidents.save(incident, {KERNEL_STACK: stacks.encode()})
        self._incidents.conclude(incident, action, alert="unkillable")
