"""Ends an incident's processes with all that they start meanwhile, and reports what came back."""

import asyncio
import itertools
import math
import signal
import time
from collections.abc import Sequence
from functools import partial

from watchdogd.base import proc, tasks
from watchdogd.base.tasks import Latch
from watchdogd.daemon.ending.returns import Returned, Returns
from watchdogd.daemon.incidents.collect.collection import KERNEL_STACK
from watchdogd.daemon.incidents.incidents import Incidents
from watchdogd.daemon.incidents.notices.notices import WAIT_S
from watchdogd.daemon.incidents.open_incidents import OpenIncident
from watchdogd.daemon.mode import Mode
from watchdogd.daemon.view.view import HostView
from watchdogd.evidence import facts
from watchdogd.evidence.facts import Result
from watchdogd.host.actions.ladder import UNKILLABLE_AFTER_S, Ladder
from watchdogd.host.actions.signals import Signaller
from watchdogd.host.jobs import subtree
from watchdogd.host.model import Process
from watchdogd.host.roles import KEEPER, is_kernel
from watchdogd.host.selectors import is_protected
from watchdogd.kernel.ledger import Ledger

# The driver may hand the closing of its device to a kernel thread.
_SETTLE_S = 0.3
_MOST_KERNEL_STACKS = 4
_CELL_S = 1.0  # ipykernel sends what it reads from its stderr every 0.2 s


class Termination:
    """The ending of some processes, from the first signal on."""

    def __init__(self, ladder: Ladder, over: asyncio.Future[None], stuck: asyncio.Future[None]) -> None:
        self._ladder = ladder
        self.over = over
        self.stuck = stuck  # some have outlived SIGKILL, so their memory cannot be counted on
        self.grace_over: asyncio.Future[None] = ladder.grace_over

    @property
    def has_signalled_any(self) -> bool:
        return bool(self._ladder.sent)

    def has_signalled(self, process: Process) -> bool:
        return process.stat.identity in self._ladder.sent

    def skip_grace_period(self) -> None:
        self._ladder.skip_grace_period()


class Terminator:
    def __init__(
        self, mode: Mode, view: HostView, ledger: Ledger | None, signaller: Signaller, incidents: Incidents
    ) -> None:
        self._mode, self._view, self._ledger, self._incidents = mode, view, ledger, incidents
        self._signaller = signaller
        self._under_way = self._begun = 0
        self._marks = itertools.count(1 + time.monotonic_ns() // 10**8 % 2**29)  # past an earlier daemon's

    def may_end(self, process: Process) -> bool:
        return not is_protected(process, self._mode.config.protected) and self._signaller.may_signal(process.pid)

    def may_signal(self, pid: int) -> bool:
        """Tell whether the process is in scope, whether or not it is protected."""
        return self._signaller.may_signal(pid)

    async def terminate(
        self,
        incident: OpenIncident,
        victims: Sequence[Process],
        grace_s: float,
        urgent: asyncio.Future[None] | None = None,
    ) -> Termination:
        """Returns once the first signals have gone out. The incident is concluded when the victims have gone.

        Once `urgent` is set, neither the owner's notice nor the grace period is waited for.
        """
        urgent = urgent or Latch()
        incident.set_outcome(Result.TERMINATING)
        if incident.record.line and self._incidents.will_tell_job(incident):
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
        ladder = Ladder(self._signaller, lambda: living() if self._mode.acting else ())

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
                self._under_way -= 1
                if not ladder.sent:
                    incident.downgrade_to_dry_run()
                self._incidents.conclude(incident, facts.NotKilled(self._mode.why_not_acting, bool(ladder.sent)))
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
        return Termination(ladder, tasks.spawn(see_out()), unkillable)

    def _interrupt_cell(self, incident: OpenIncident, ladder: Ladder) -> bool:
        """Only a running kernel can put the notice in its cell. Jupyter's own interrupt keeps it from growing on."""
        process = incident.process
        if not (process and is_kernel(process) and not process.stat.forked and self.may_end(process)):
            return False
        if not self._incidents.will_tell_job(incident):
            return False
        return ladder.interrupt(process.stat)

    def _living(self, family: dict[Process, None], mark: int, spared: set[Process]) -> list[proc.Stat]:
        """Adds the latecomers to `family`. The mark finds even one whose parent left before it could be seen."""
        self._view.refresh()
        tracker = self._view.tracker
        roles = tracker.roles
        marked = set(filter(None, map(tracker.find, self._ledger.marked(mark) if self._ledger else ())))
        parents = {process for process in family if not roles.hosts_jobs(process)}  # a host's children are other jobs
        late = []
        for process in tracker.processes.values():
            if process.first_parent in parents or (process in marked and process.parent not in marked):
                late.append(process)
        seen: set[Process] = set()
        for top in [*family, *(process for process in late if not roles.hosts_jobs(process))]:
            if top.alive and top not in seen:
                seen.update(below := subtree(top, roles))
                family |= dict.fromkeys(below)
        living = [process for process in family if process.alive and process not in spared and self.may_end(process)]
        for process in living:
            process.mark_ending()
        return [process.stat for process in living]

    def _report(self, incident: OpenIncident, ladder: Ladder, took_s: float, returned: Returned) -> None:
        last_signal = signal.SIGINT
        for number in (signal.SIGTERM, signal.SIGKILL):
            if number in ladder.sent.values():
                last_signal = number
        outcome = facts.Ended(
            pids=[pid for pid, _ in ladder.sent],
            last_signal=last_signal.name,
            took_s=took_s,
            ram_bytes=returned.ram_bytes,
            gpu_held_bytes=returned.gpu_held_bytes,
            gpu_bytes=returned.gpu_bytes,
        )
        self._incidents.conclude(incident, outcome)

    async def _report_unkillable(self, incident: OpenIncident, stuck: list[Process]) -> None:
        pids = [process.pid for process in stuck]
        labels = [process.label for process in stuck]
        await self._incidents.add_kernel_stacks(incident, pids[:_MOST_KERNEL_STACKS])
        outcome = facts.Unkillable(pids=pids, labels=labels, waited_s=UNKILLABLE_AFTER_S, stack_file=KERNEL_STACK)
        self._incidents.conclude(incident, outcome, alert="unkillable")
