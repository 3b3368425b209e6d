"""Ends an incident's processes, with their run's other ranks and all that they start, and reports what came back.

host/actions/ladder.py sends the signals, and returns.py measures the memory. The last step concludes the incident
(incidents/incidents.py), which sends the alert.
"""

import asyncio
import itertools
import math
import signal
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from watchdogd.base import proc, tasks
from watchdogd.base.tasks import Latch
from watchdogd.daemon.ending.rank_finder import RankFinder
from watchdogd.daemon.ending.returns import Returns
from watchdogd.daemon.incidents.collect.collection import KERNEL_STACK
from watchdogd.daemon.incidents.incidents import Incidents
from watchdogd.daemon.incidents.notices.notices import WAIT_S
from watchdogd.daemon.incidents.open_incidents import OpenIncident
from watchdogd.daemon.mode import Mode
from watchdogd.daemon.view.view import HostView
from watchdogd.evidence import facts
from watchdogd.evidence.facts import Reason, Result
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
# The ledger's marks start from the clock, in tenths of a second, so as to be past those of an earlier daemon.
_NS_PER_MARK = 10**8
_MARK_RANGE = 2**29
_CELL_S = 1.0  # ipykernel sends what it reads from its stderr every 0.2 s
_RANKS_WAIT_S = 0.25  # ranks that are found later are signalled later


class Termination:
    """The ending of some processes, from the first signal on."""

    def __init__(self, ladder: Ladder, over: asyncio.Future[bool], stuck: asyncio.Future[None]) -> None:
        self._ladder = ladder
        self.over = over  # True once all have gone, and False if the ending has been called off
        self.stuck = stuck  # some have outlived SIGKILL, so their memory cannot be counted on
        self.grace_over: asyncio.Future[None] = ladder.grace_over

    @property
    def has_taken_effect(self) -> bool:
        """Whether any process has been signalled, and the ending has not been called off since."""
        is_called_off = self.over.done() and not self.over.result()
        return bool(self._ladder.sent) and not is_called_off

    def has_signalled(self, process: Process) -> bool:
        return process.stat.identity in self._ladder.sent

    def skip_grace_period(self) -> None:
        self._ladder.skip_grace_period()


@dataclass(eq=False)
class _Victims:
    """The processes that one incident ends."""

    processes: dict[Process, None]  # an ordered set, which gains the descendants that are found later
    mark: int  # the ledger passes it from each victim to its children
    spared: set[Process]
    held_bytes: int
    other_ranks: list[Process] = field(default_factory=list)  # those that go only because their run does


class Terminator:
    """Ends processes on behalf of a stop, the reaper, a limit, or a call that they give way to."""

    def __init__(
        self,
        mode: Mode,
        view: HostView,
        ledger: Ledger | None,
        signaller: Signaller,
        incidents: Incidents,
        ranks: RankFinder,
    ) -> None:
        self._mode = mode
        self._view = view
        self._ledger = ledger
        self._signaller = signaller
        self._incidents = incidents
        self._ranks = ranks
        self.signalled_at = -math.inf  # when an ending last began
        self.ended_bytes = 0  # what all victims so far have held
        self._under_way: set[_Victims] = set()
        self._overlapping: set[_Victims] = set()  # of those, the ones that have not been under way alone
        self._marks = itertools.count(1 + time.monotonic_ns() // _NS_PER_MARK % _MARK_RANGE)

    def may_end(self, process: Process) -> bool:
        """Tell whether the process is in scope and is not protected."""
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
        """Tell the owner, send the first signals and return. The incident is concluded when the victims have gone.

        The caller sets `urgent` once the host cannot wait, as when memory falls although the victims are frozen. From
        then on nothing is waited for, and any grace period is over.
        """
        urgent = urgent or Latch()
        incident.set_outcome(Result.TERMINATING)
        search = tasks.spawn(self._search_for_ranks(incident, victims))
        await self._tell_owner(incident, urgent)  # first, since whatever shows the job's output may be a victim too
        await tasks.within(_RANKS_WAIT_S, search, urgent)

        ranks = self._other_ranks(incident, victims)
        processes = dict.fromkeys([*victims, *ranks])
        held_bytes = _held_bytes(processes)
        returns = Returns(self._view, processes)
        await tasks.within(math.inf, returns.first_reading, urgent)
        if urgent.done():
            grace_s = 0
        spared = _exec_supervisors(victims) - {incident.process}
        family = _Victims(processes, next(self._marks), spared, held_bytes, ranks)
        self._mark(processes, family.mark)

        def find_targets() -> list[proc.Stat]:
            # The ladder asks before each step, so `pause` also calls off a SIGKILL that is pending.
            return self._find_living(family) if self._mode.acting or _has_killed(ladder) else []

        ladder = Ladder(self._signaller, find_targets)
        urgent.add_done_callback(lambda _: ladder.skip_grace_period())
        stuck = Latch()

        async def end_and_report() -> bool:
            """Signal the victims until they have gone, and start the report. Return False if that is called off."""
            started_at = time.monotonic()
            self._note_start(family)
            late_ranks = tasks.spawn(self._add_late_ranks(family, search))
            await self._signal_until_gone(incident, family, ladder, grace_s, stuck)
            has_late_ranks = await late_ranks
            if has_late_ranks:
                await self._signal_until_gone(incident, family, ladder, grace_s, stuck)
            reason = self._why_called_off(victims, family, ladder)
            _release_survivors(family)
            if reason:
                self._report_called_off(incident, family, ladder, reason)
                return False
            took_s = time.monotonic() - started_at
            tasks.spawn(self._report_ended(incident, family, ladder, returns, took_s))
            return True

        over = tasks.spawn(end_and_report())
        self._incidents.save(incident)
        return Termination(ladder, over, stuck)

    async def _tell_owner(self, incident: OpenIncident, urgent: asyncio.Future[None]) -> None:
        if incident.record.line and self._incidents.will_tell_job(incident):
            await tasks.within(WAIT_S, incident.filed, urgent)  # by then, the line has its text and its cell
        await tasks.within(WAIT_S, self._incidents.tell_owner(incident), urgent)

    async def _search_for_ranks(self, incident: OpenIncident, victims: Sequence[Process]) -> list[Process]:
        if _takes_whole_runs(incident):
            await self._ranks.read()
        return self._other_ranks(incident, victims)

    def _other_ranks(self, incident: OpenIncident, victims: Sequence[Process]) -> list[Process]:
        """List the ranks that are known by now to go with the victims."""
        if not _takes_whole_runs(incident):
            return []
        running = [rank for rank in self._ranks.going_with(victims) if rank.alive and not rank.is_ending]
        return [rank for rank in running if self.may_end(rank)]

    async def _add_late_ranks(self, family: _Victims, search: asyncio.Future[list[Process]]) -> bool:
        """Add the ranks that the first signals could not wait for, and return whether there were any."""
        late = [rank for rank in await search if rank not in family.processes]
        family.processes.update(dict.fromkeys(late))
        family.other_ranks += late
        family.held_bytes += _held_bytes(late)
        self.ended_bytes += _held_bytes(late)
        self._mark(late, family.mark)
        return bool(late)

    def _mark(self, victims: Iterable[Process], mark: int) -> None:
        """Give the victims a mark in the ledger, which their future children inherit."""
        if not self._ledger:
            return
        for victim in victims:
            takes_children = self.may_end(victim) and not self._view.roles.hosts_jobs(victim)
            if takes_children and proc.is_running(*victim.stat.identity):
                self._ledger.mark(victim.pid, mark)

    def _note_start(self, family: _Victims) -> None:
        self.signalled_at = time.monotonic()
        self.ended_bytes += max(family.held_bytes, sum(process.gpu_bytes for process in family.processes))
        self._under_way.add(family)
        if len(self._under_way) > 1:
            self._overlapping |= self._under_way

    def _note_end(self, family: _Victims) -> None:
        self._under_way.discard(family)
        self._overlapping.discard(family)

    async def _signal_until_gone(
        self, incident: OpenIncident, family: _Victims, ladder: Ladder, grace_s: float, stuck: Latch
    ) -> None:
        """Send SIGTERM and SIGKILL. Report those that outlive SIGKILL, and wait for them however long it takes."""
        if grace_s and self._interrupt_cell(incident, ladder):
            await tasks.within(min(grace_s, _CELL_S), ladder.grace_over)
        survivors = await ladder.run(grace_s, UNKILLABLE_AFTER_S)
        if survivors:
            stuck.set()
            await self._report_unkillable(incident, family, survivors)
            await ladder.run(0, math.inf)

    def _interrupt_cell(self, incident: OpenIncident, ladder: Ladder) -> bool:
        """Interrupt a notebook's kernel as Jupyter does, and return whether that was done.

        Only a running kernel can put the notice in its cell, and the interrupt keeps it from growing meanwhile.
        """
        process = incident.process
        if not process or not is_kernel(process) or process.stat.forked:
            return False
        if not self.may_end(process) or not self._incidents.will_tell_job(incident):
            return False
        return ladder.interrupt(process.stat)

    def _find_living(self, family: _Victims) -> list[proc.Stat]:
        """Add the victims' new descendants to them, and return all that are still to be ended."""
        self._view.refresh()
        roles = self._view.roles
        seen: set[Process] = set()
        for top in [*family.processes, *self._find_children(family)]:
            if top.alive and top not in seen:
                descendants = subtree(top, roles)
                seen.update(descendants)
                family.processes.update(dict.fromkeys(descendants))
        living = []
        for process in family.processes:
            if process.alive and process not in family.spared and self.may_end(process):
                process.mark_ending()
                living.append(process.stat)
        return living

    def _find_children(self, family: _Victims) -> list[Process]:
        """Find what the victims have started. The mark finds even a child whose parent left before it was seen."""
        tracker = self._view.tracker
        marked_pids = self._ledger.marked(family.mark) if self._ledger else ()
        marked = {process for process in map(tracker.find, marked_pids) if process}
        # The children of a host of jobs, such as tmux, are other jobs.
        parents = {process for process in family.processes if not self._view.roles.hosts_jobs(process)}
        children = []
        for process in tracker.processes.values():
            is_topmost_marked = process in marked and process.parent not in marked
            if (process.first_parent in parents or is_topmost_marked) and not self._view.roles.hosts_jobs(process):
                children.append(process)
        return children

    def _why_called_off(self, victims: Sequence[Process], family: _Victims, ladder: Ladder) -> Reason | None:
        """Say whether `pause`, or a reload that protects the victims, has called the ending off before SIGKILL."""
        if _has_killed(ladder):
            return None
        if not self._mode.acting and (not ladder.sent or self._find_living(family)):
            return self._mode.why_not_acting
        # While the daemon acts, the ladder gives up on a living victim only if `may_end` no longer holds for it.
        if victims and all(proc.is_running(*victim.stat.identity) for victim in victims):
            return Reason.PROTECTED
        return None

    def _report_called_off(self, incident: OpenIncident, family: _Victims, ladder: Ladder, reason: Reason) -> None:
        self._note_end(family)
        if not ladder.sent and not self._mode.acting:
            incident.downgrade_to_dry_run()
        self._incidents.conclude(incident, facts.NotKilled(reason, bool(ladder.sent)))

    async def _report_ended(
        self, incident: OpenIncident, family: _Victims, ladder: Ladder, returns: Returns, took_s: float
    ) -> None:
        await asyncio.sleep(_SETTLE_S)
        returned = await returns.measure()
        ram_bytes = returned.ram_bytes
        if family in self._overlapping:  # some of what came back may be from another incident's victims
            ram_bytes = min(ram_bytes, family.held_bytes)
        self._note_end(family)
        outcome = facts.Ended(
            pids=[pid for pid, _ in ladder.sent],
            other_ranks=sum(rank.stat.identity in ladder.sent for rank in family.other_ranks),
            last_signal=_strongest_signal(ladder).name,
            took_s=took_s,
            ram_bytes=ram_bytes,
            gpu_held_bytes=returned.gpu_held_bytes,
            gpu_bytes=returned.gpu_bytes,
        )
        self._incidents.conclude(incident, outcome)

    async def _report_unkillable(self, incident: OpenIncident, family: _Victims, survivors: list[proc.Stat]) -> None:
        identities = {survivor.identity for survivor in survivors}
        stuck = [process for process in family.processes if process.stat.identity in identities]
        pids = [process.pid for process in stuck]
        labels = [process.label for process in stuck]
        await self._incidents.add_kernel_stacks(incident, pids[:_MOST_KERNEL_STACKS])
        outcome = facts.Unkillable(pids=pids, labels=labels, waited_s=UNKILLABLE_AFTER_S, stack_file=KERNEL_STACK)
        self._incidents.conclude(incident, outcome, alert="unkillable")


def _has_killed(ladder: Ladder) -> bool:
    return signal.SIGKILL in ladder.sent.values()


def _release_survivors(family: _Victims) -> None:
    """Make ordinary processes again of those that an ending has left running, so that a later one can take them."""
    for process in family.processes:
        if process.is_ending and proc.is_running(*process.stat.identity):
            process.unmark_ending()


def _takes_whole_runs(incident: OpenIncident) -> bool:
    """Tell whether the victims are ended for their memory. An orphan's fellow ranks are each judged on their own."""
    return incident.record.kind == "stopped"


def _held_bytes(processes: Iterable[Process]) -> int:
    return sum(process.footprint.total for process in processes if process.footprint)


def _exec_supervisors(victims: Sequence[Process]) -> set[Process]:
    """Find the processes of `gpu-watchdogd exec`. They get no signal: they end with their job, and then say why."""
    supervisors = set()
    for victim in victims:
        if victim.stat.comm == KEEPER:
            supervisors.add(victim)
            if victim.parent:
                supervisors.add(victim.parent)
    return {process for process in supervisors if not process.holds_gpu}


def _strongest_signal(ladder: Ladder) -> signal.Signals:
    for number in (signal.SIGKILL, signal.SIGTERM):
        if number in ladder.sent.values():
            return number
    return signal.SIGINT
