"""Keeps the picture of GPU processes and their jobs current."""

import asyncio
import os
import time
from collections import Counter
from collections.abc import Callable, Iterable
from typing import NamedTuple

from watchdogd.base import proc, tasks
from watchdogd.base.tasks import log_errors
from watchdogd.base.workers import Workers
from watchdogd.daemon.view.inspector import Inspector
from watchdogd.daemon.view.members import Member, due
from watchdogd.host.actions.scope import Scope
from watchdogd.host.actions.signals import open_pidfd
from watchdogd.host.jobs import MAX_MEMBERS, guarded_command, job_root, subtree
from watchdogd.host.model import Footprint, GpuUse, Job, Process
from watchdogd.host.roles import Roles
from watchdogd.host.sensors.cgroups import Placement
from watchdogd.host.sensors.subuids import Subuids
from watchdogd.host.sensors.table import ProcessTable
from watchdogd.kernel.ledger import Ledger

# A search reads every descriptor on the host.
_SEARCH_AFTER_S = 2.0


class Listeners(NamedTuple):
    """Whom the view tells of what it finds."""

    wake: Callable[[], object]  # asks for a pass of the decision loop
    gpu_process_died: Callable[[Process], object]  # called while the process still has its figures


class Tracker:
    """Owns the processes and jobs. Only HostView calls `update`."""

    def __init__(self, ledger: Ledger | None, scope: Scope, subuids: Subuids, listeners: Listeners) -> None:
        self._loop = asyncio.get_running_loop()
        self._ledger = ledger
        self._scope = scope
        self._listeners = listeners
        self.roles, self._quota_owner = Roles(), subuids.quota_owner
        self._subuids = subuids
        self.table = ProcessTable()
        self.inspector = Inspector(self._inspected)
        self.gpu_processes: dict[Process, int] = {}  # with a pidfd each
        self.members: dict[Process, Member] = {}
        self.jobs: list[Job] = []
        self.generation = 0  # rises whenever the tree or what is known of it changes
        self._left_entries = False
        self._seeds: dict[Process, float] = {}  # watched for another reason, until when
        self._regroup = self._search_due = False
        self._start_ticks = proc.ticks_now()

    @property
    def processes(self) -> dict[int, Process]:
        """Every process that is known, in a job or not, by PID."""
        return self.table.processes

    @property
    def is_behind(self) -> bool:
        """Whether there are new processes that have not been read yet."""
        return self.table.behind

    def fingerprint(self) -> bytes:
        """Return a value that changes whenever a process starts or ends on the host."""
        return self.table.fingerprint()

    def find(self, pid: int) -> Process | None:
        """Read a process afresh. Return None if there is none with that PID."""
        return self.table.find(pid)

    def forget(self, pids: set[int]) -> None:
        """Drop processes that have ended unnoticed."""
        self.table.prune(pids)

    def wake(self) -> None:
        """Ask for a pass of the decision loop."""
        self._listeners.wake()

    def expect_gpu_use(self, pid: int) -> None:
        """Watch a process that has armed the shim, and so has said that it will use a GPU."""
        if process := self.watch(pid):
            process.used_gpu = True
            self.wake()

    def record_placement(self, process: Process, placement: Placement) -> None:
        process.placement = placement

    def recount(self, process: Process) -> None:
        """Read again what the probes count against one process's limits."""
        if self._ledger and process.gpu:
            account = self._ledger.account(process.pid)  # none after an exec
            process.gpu.account = process.gpu.account._replace(counted=account.counted if account else 0)

    def sweep_ledger(self, chores: Workers) -> None:
        """Have the allocations of ended processes removed from the ledger, if there are any."""
        if self._ledger and self._left_entries and chores.submit(self._ledger.sweep_entries):
            self._left_entries = False

    def watch(self, pid: int, for_s: float = float("inf")) -> Process | None:
        process = self.table.find(pid)
        if not process or os.getpid() in (pid, process.stat.ppid):
            return None
        if process not in self._seeds:
            self._meet(process)
        self._seeds[process] = max(self._seeds.get(process, 0), time.monotonic() + for_s)
        return process

    async def watch_holders(self) -> None:
        for pid in await self.inspector.find_holders():
            self.watch(pid, 10)
        self.wake()

    def enrol(self, pid: int) -> Process | None:
        """Follows the process as one that uses a GPU."""
        process = self.table.processes.get(pid)
        if process in self.gpu_processes:
            return process
        if not (process := self.watch(pid, 0)) or (pidfd := open_pidfd(process.stat)) is None:
            return None
        process.gpu, process.used_gpu = GpuUse(), True
        self.gpu_processes[process], self._regroup = pidfd, True  # it may have been taken for part of a build
        self._loop.add_reader(pidfd, lambda: self._bury(process))
        return process

    def is_older(self, process: Process) -> bool:
        """True if the process started before the daemon, so the ledger missed its early allocations."""
        member = self.members.get(process)
        return member is not None and not member.is_new

    def read_ledger(self, now: float) -> None:
        accounts = self._ledger.accounts() if self._ledger else {}
        for pid, account in accounts.items():
            process = self.enrol(pid)
            if process and process.gpu:
                if account.managed > process.gpu.account.managed:
                    process.gpu.managed_at = now
                process.gpu.account = account
            elif self._ledger and not proc.stat(pid):
                self._ledger.forget(pid, account.id)
                self._left_entries = True
                tasks.spawn(self._search_for_heirs())
        for process in list(self.gpu_processes):
            if process.gpu and process.pid not in accounts and (process.gpu.account.id or not process.gpu.listed):
                self._retire(process)  # it has exec'd, or NVML alone knew of it and no longer does

    def update(self, now: float) -> None:
        for process in self.table.refresh():
            self._born(process)
        self.read_ledger(now)
        for member in due(self.members.values(), self._quota_owner):
            member.read_at = now
            self._sample(member)
        if self._regroup:
            self._group(now)

    def count(self, now: float, unified: bool) -> None:
        for job in self.jobs:
            changes = [self.members[process].count(now, unified) for process in job.members]
            job.growth.add(now, Footprint(*map(sum, zip(*filter(any, changes), strict=True))))

    def refresh_details(self, processes: Iterable[Process]) -> None:
        for process in processes:
            self.inspector.inspect(process)

    def expire(self, now: float) -> None:
        for process, until in list(self._seeds.items()):
            if not process.alive or (until < now and not process.holds_gpu):
                del self._seeds[process]
                self._regroup = True

    def _meet(self, process: Process) -> None:
        """Reads its ancestors now: once one has died, nothing says what it was."""
        self._regroup = True
        self.inspector.inspect(process)
        ancestor = process
        while ancestor.parent and (found := self.table.find(ancestor.parent.pid)) and found is not process:
            if found not in self.members or not found.details:
                self.inspector.inspect(found)
            ancestor = found

    def _born(self, process: Process) -> None:
        if parent := process.parent:
            self._regroup |= parent.job is not None and process.job is None
            # It may be a launcher that dies before its worker first touches the GPU.
            current = parent.details and parent.details.image == (parent.stat.comm, parent.stat.forked)
            if not current and not self.inspector.is_busy(parent):
                self.inspector.inspect(parent)

    def _inspected(self, process: Process) -> None:
        if process.details and process.details.devices:
            process.used_gpu |= process.details.opened_a_gpu
            if process.job:
                self._seeds.setdefault(process, 0)
        if process.job or any(child.job for child in process.children or ()) or not process.alive:
            self._regroup = True
            self.wake()

    def _sample(self, member: Member) -> None:
        process, before = member.process, member.process.usage
        if not (usage := member.read()):
            return self._bury(process)
        process.usage = usage
        process.subuid_owner = self._subuids.owner(usage.uid)
        changed = not before or usage[:3] != before[:3]
        if changed or (member.forked and before and usage.anonymous < before.anonymous):
            former = process.parent
            if self.table.find(process.pid) is not process:
                return self._bury(process)
            if former and former is not process.parent:
                self.table.find(former.pid)
        if member.forked and not process.stat.forked:
            member.execed()
            process.usage, changed = member.read() or usage, True  # the first reading may be from before
        if changed:
            self.inspector.inspect(process)
            self._regroup = True
        return None

    def _retire(self, process: Process) -> None:
        pidfd = self.gpu_processes.pop(process)
        self._loop.remove_reader(pidfd)
        os.close(pidfd)
        if self._ledger and process.gpu and process.gpu.account.id:
            self._ledger.forget(process.pid, process.gpu.account.id)
            self._left_entries = True
        process.gpu = None
        self._regroup = True

    def _bury(self, process: Process) -> None:
        if process in self.gpu_processes:
            log_errors(lambda: self._listeners.gpu_process_died(process))
            self._retire(process)
            tasks.spawn(self._search_for_heirs())
        # Its children may be about to become orphans, and nothing else may be keeping them in view.
        for child in process.children or ():
            if child.job:
                self._seeds.setdefault(child, time.monotonic() + 10)
        self.table.remove(process)
        self._seeds.pop(process, None)
        self._ask_to_regroup()

    async def _search_for_heirs(self) -> None:
        """Finds a child forked just before a GPU process died. It pins its memory, and nothing links the two."""
        if not self._search_due:
            self._search_due = True
            await asyncio.sleep(_SEARCH_AFTER_S)
            self._search_due = False
            await self.watch_holders()

    def _group(self, now: float) -> None:
        roots: dict[Process, bool] = {}
        for seed in (*self.gpu_processes, *self._seeds):
            if seed.alive:
                root = job_root(seed, self.roles)
                roots[root] = roots.get(root, False) or seed.used_gpu
        earlier = {job.root: job for job in self.jobs}
        placed: dict[Process, Job] = {}
        self.jobs = []
        taken = Counter(self._quota_owner(process.uid) for process in self.members)
        # GPU jobs first and the innermost first, so that each process is in exactly one job.
        for root in sorted(roots, key=lambda root: (roots[root], len(list(root.ancestors()))), reverse=True):
            job = earlier.get(root) or Job(root)
            job.members = [
                p
                for p in subtree(root, self.roles)
                if p not in placed and (p is root or self._has_room(p, taken)) and self._join(p)
            ]
            if job.members:
                job.command = guarded_command(root)
                placed |= dict.fromkeys(job.members, job)
                self.jobs.append(job)
        for process, member in list(self.members.items()):
            if process not in placed:
                if process.job and not process.alive:
                    process.job.growth.add(now, Footprint().minus(member.counted))
                self.members.pop(process).close()
        for process, job in placed.items():
            process.job = job
        self._regroup = False
        self.generation += 1

    def _has_room(self, process: Process, taken: Counter[int]) -> bool:
        """Caps the members of all a user's jobs together, since each costs a descriptor and time."""
        if process in self.members or process in self._seeds or process in self.gpu_processes:
            return True
        process.usage = process.usage or proc.usage(process.pid)
        taken[share := self._quota_owner(process.uid)] += 1
        return not share or taken[share] <= MAX_MEMBERS

    def _join(self, process: Process) -> bool:
        if process.stat.ppid == os.getpid() or process.pid == os.getpid():
            return False
        if process not in self.members:
            parent = process.parent
            try:
                member = Member(process, self._start_ticks)
            except OSError:
                self.table.find(process.pid)
                return False
            process.usage, process.root_forked = None, self._scope.root_forked(process.pid)
            self._sample(member)
            if not process.alive or process.parent is not parent:
                member.close()
                self._loop.call_soon_threadsafe(self._ask_to_regroup)
                return False
            self.members[process] = member
        return True

    def _ask_to_regroup(self) -> None:
        self._regroup = True
        self.wake()
