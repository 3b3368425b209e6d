"""Keeps the picture of GPU processes and their jobs current."""

import asyncio
import math
import os
import time
from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial
from typing import NamedTuple

from watchdogd.base import proc, tasks
from watchdogd.base.tasks import log_errors
from watchdogd.base.workers import Workers
from watchdogd.daemon.view.environment import Environment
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
from watchdogd.host.sensors.wait_status import wait_status
from watchdogd.kernel.ledger import Ledger

# A search for GPU holders reads every descriptor on the host, so the deaths within this time share one.
_SEARCH_AFTER_S = 2.0
# How long a process that may be of interest stays in view, which is enough to read its details.
BRIEF_WATCH_S = 10.0


class Listeners(NamedTuple):
    """Whom the view tells of what it finds."""

    wake: Callable[[], object]  # asks for a pass of the decision loop
    gpu_process_died: Callable[[Process], object]  # called while the process still has its figures


class Tracker:
    """Owns the processes and jobs. Only HostView calls `update`.

    A job is built around each GPU process, and around each process that a feature has asked to watch.
    """

    def __init__(
        self, ledger: Ledger | None, scope: Scope, environment: Environment, subuids: Subuids, listeners: Listeners
    ) -> None:
        self._loop = asyncio.get_running_loop()
        self._ledger = ledger
        self._scope = scope
        self._environment = environment
        self._listeners = listeners
        self.roles = Roles()
        self._subuids = subuids
        self.table = ProcessTable()
        self.inspector = Inspector(self._inspected)
        self.gpu_processes: dict[Process, int] = {}  # with a pidfd each
        self.members: dict[Process, Member] = {}
        self.jobs: list[Job] = []
        self.generation = 0  # rises whenever the tree or what is known of it changes
        self._ledger_needs_sweep = False
        self._watched: dict[Process, float] = {}  # with the time at which each watch may end
        self._regroup = False
        self._search_due = False
        self._start_ticks = proc.ticks_now()

    @property
    def processes(self) -> dict[int, Process]:
        """Every process that is known, in a job or not, by PID."""
        return self.table.processes

    @property
    def is_behind(self) -> bool:
        """Whether there are new processes that have not been read yet."""
        return self.table.behind

    def configure(self, roles: Roles) -> None:
        self.roles = roles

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
        if self._ledger and self._ledger_needs_sweep and chores.submit(self._ledger.sweep_entries):
            self._ledger_needs_sweep = False

    def watch(self, pid: int, for_s: float = math.inf) -> Process | None:
        """Keep a process and its job in view. Return None if it has ended, or is the daemon or one of its helpers."""
        process = self.table.find(pid)
        if not process or _is_ours(process):
            return None
        if process not in self._watched:
            self._regroup = True
            self._inspect_with_ancestors(process)
        self._watched[process] = max(self._watched.get(process, 0), time.monotonic() + for_s)
        return process

    async def watch_holders(self) -> None:
        """Search the host for processes that have a GPU open, and watch them."""
        for pid in await self.inspector.find_holders(self._environment.pids):
            self.watch(pid, BRIEF_WATCH_S)
        self.wake()

    def enrol(self, pid: int) -> Process | None:
        """Follow a process as one that uses a GPU. Return None if that cannot be done, as when it has ended."""
        process = self.table.processes.get(pid)
        if process in self.gpu_processes:
            return process
        process = self.watch(pid, 0)
        if not process:
            return None
        pidfd = open_pidfd(process.stat)
        if pidfd is None:
            return None
        process.gpu = GpuUse(ancestors=tuple(process.ancestors()))
        process.used_gpu = True
        self.gpu_processes[process] = pidfd
        self._regroup = True  # it may have been taken for part of a build
        self._loop.add_reader(pidfd, self._record_death, process)
        return process

    def is_older(self, process: Process) -> bool:
        """Tell whether a process started before the daemon, so that the ledger missed its early allocations."""
        member = self.members.get(process)
        return member is not None and not member.is_new

    def read_ledger(self, now: float) -> None:
        """Update every GPU process from the probes' accounts, and follow those that are new."""
        accounts = self._ledger.accounts() if self._ledger else {}
        for pid, account in accounts.items():
            process = self.enrol(pid)
            if process and process.gpu:
                if account.managed > process.gpu.account.managed:
                    process.gpu.managed_at = now
                process.gpu.account = account
            elif self._ledger and not proc.stat(pid):
                self._ledger.forget(pid, account.id)
                self._ledger_needs_sweep = True
                tasks.spawn(self._search_for_forks())
        for process in list(self.gpu_processes):
            if not process.gpu or process.pid in accounts:
                continue
            # Either it has exec'd, or NVML alone knew of it and no longer does.
            if process.gpu.account.id or not process.gpu.listed:
                self._drop_gpu_use(process)

    def update(self, now: float) -> None:
        """Read new processes, the ledger and the members' memory, and rebuild the jobs if the tree has changed."""
        for process in self.table.refresh():
            self._record_birth(process)
        self.read_ledger(now)
        for member in due(self.members.values(), self._subuids.quota_owner):
            member.read_at = now
            self._sample(member)
        if self._regroup:
            self._rebuild_jobs(now)

    def count(self, now: float, unified: bool) -> None:
        """Update each member's footprint, and add its growth to that of its job."""
        for job in self.jobs:
            job_change = Footprint()
            for process in job.members:
                change = self.members[process].count(now, unified)
                if any(change):
                    job_change = job_change.plus(change)
            job.growth.add(now, job_change)

    def refresh_details(self, processes: Iterable[Process]) -> None:
        for process in processes:
            self.inspector.inspect(process)

    def expire(self, now: float) -> None:
        """End the watches whose time is up. A process that has a GPU open stays in view."""
        for process, until in list(self._watched.items()):
            if not process.alive or (until < now and not process.holds_gpu):
                del self._watched[process]
                self._regroup = True

    def _inspect_with_ancestors(self, process: Process) -> None:
        """Read a process and its ancestors now, because once an ancestor has died, nothing says what it was."""
        self.inspector.inspect(process)
        child = process
        while child.parent:
            ancestor = self.table.find(child.parent.pid)
            if not ancestor or ancestor is process:
                return
            if ancestor not in self.members or not ancestor.details:
                self.inspector.inspect(ancestor)
            child = ancestor

    def _record_birth(self, process: Process) -> None:
        parent = process.parent
        if not parent:
            return
        if parent.job and not process.job:
            self._regroup = True
        # The parent may be a launcher that dies before its worker first touches the GPU.
        is_known = parent.details and parent.details.image == (parent.stat.comm, parent.stat.forked)
        if not is_known and not self.inspector.is_busy(parent) and self._environment.lives_here(parent.pid):
            self.inspector.inspect(parent)

    def _inspected(self, process: Process) -> None:
        """Take note that a process's details or its cgroup have changed."""
        if process.details and process.details.devices:
            if process.details.opened_a_gpu:
                process.used_gpu = True
            if process.job:
                self._watched.setdefault(process, 0)
        is_parent_of_a_job = any(child.job for child in process.children or ())
        if process.job or is_parent_of_a_job or not process.alive:
            self._ask_to_regroup()

    def _sample(self, member: Member) -> None:
        """Read a member's memory, and notice if it has died, exec'd, or changed its name, parent or user."""
        process = member.process
        before = process.usage
        usage = member.read()
        if not usage:
            self._record_death(process)
            return
        process.usage = usage
        process.subuid_owner = self._subuids.owner(usage.uid)

        changed = not before or usage.name != before.name or usage.ppid != before.ppid or usage.uid != before.uid
        may_have_execed = member.forked and before and usage.anonymous < before.anonymous
        if changed or may_have_execed:
            former_parent = process.parent
            if self.table.find(process.pid) is not process:
                self._record_death(process)
                return
            if former_parent and former_parent is not process.parent:
                self.table.find(former_parent.pid)  # so that the table learns of its death
        if member.forked and not process.stat.forked:
            member.record_exec()
            process.usage = member.read() or usage  # the first reading may be from before the exec
            changed = True
        if changed:
            self.inspector.inspect(process)
            self._regroup = True

    def _drop_gpu_use(self, process: Process) -> None:
        pidfd = self.gpu_processes.pop(process)
        self._loop.remove_reader(pidfd)
        os.close(pidfd)
        if self._ledger and process.gpu and process.gpu.account.id:
            self._ledger.forget(process.pid, process.gpu.account.id)
            self._ledger_needs_sweep = True
        process.gpu = None
        self._regroup = True

    def _record_death(self, process: Process) -> None:
        if process in self.gpu_processes:
            process.record_exit(wait_status(*process.stat.identity, self.gpu_processes[process]))
            log_errors(partial(self._listeners.gpu_process_died, process))
            self._drop_gpu_use(process)
            tasks.spawn(self._search_for_forks())
        # Its children may be about to become orphans, and nothing else may be keeping them in view.
        for child in process.children or ():
            if child.job:
                self._watched.setdefault(child, time.monotonic() + BRIEF_WATCH_S)
        self.table.remove(process)
        self._watched.pop(process, None)
        self._ask_to_regroup()

    async def _search_for_forks(self) -> None:
        """Find a child forked just before a GPU process died. It pins that memory, and nothing links the two."""
        if self._search_due:
            return
        self._search_due = True
        await asyncio.sleep(_SEARCH_AFTER_S)
        self._search_due = False
        await self.watch_holders()

    def _rebuild_jobs(self, now: float) -> None:
        """Work out the jobs afresh. A job whose root is unchanged keeps its history."""
        earlier = {job.root: job for job in self.jobs}
        roots = self._job_roots()
        job_of: dict[Process, Job] = {}
        members_per_user = Counter(self._subuids.quota_owner(process.uid) for process in self.members)
        self.jobs = []
        for root in roots:
            members = []
            for process in subtree(root, self.roles):
                if process in job_of:
                    continue
                fits = process is root or self._take_quota(process, members_per_user)
                if fits and self._add_member(process):
                    members.append(process)
            job = earlier.get(root) or Job(root)
            job.members = members
            if members:
                job.command = guarded_command(root)
                job_of.update(dict.fromkeys(members, job))
                self.jobs.append(job)

        for process in list(self.members):
            if process not in job_of:
                self._remove_member(now, process)
        for process, job in job_of.items():
            process.job = job
        self._regroup = False
        self.generation += 1

    def _job_roots(self) -> list[Process]:
        """List the jobs' roots in the order in which they claim processes: GPU jobs first, and the innermost first."""
        uses_gpu: dict[Process, bool] = {}
        for process in (*self.gpu_processes, *self._watched):
            if process.alive:
                root = job_root(process, self.roles)
                uses_gpu[root] = uses_gpu.get(root, False) or process.used_gpu

        def precedence(root: Process) -> tuple[bool, int]:
            depth = len(list(root.ancestors()))
            return uses_gpu[root], depth

        return sorted(uses_gpu, key=precedence, reverse=True)

    def _take_quota(self, process: Process, members_per_user: Counter[int]) -> bool:
        """Count a new member against its user's cap, and tell whether it fits. Each costs a descriptor and time."""
        if process in self.members or process in self._watched or process in self.gpu_processes:
            return True
        if not process.usage:
            process.usage = proc.usage(process.pid)
        user = self._subuids.quota_owner(process.uid)
        members_per_user[user] += 1
        return user == 0 or members_per_user[user] <= MAX_MEMBERS

    def _add_member(self, process: Process) -> bool:
        """Start sampling a process. Return False if it is the daemon's own, has ended, or has just changed parent."""
        if _is_ours(process):
            return False
        if process in self.members:
            return True
        parent = process.parent
        try:
            member = Member(process, self._start_ticks)
        except OSError:
            self.table.find(process.pid)  # so that the table learns of its death
            return False
        process.usage = None
        process.root_forked = self._scope.root_forked(process.pid)
        self._sample(member)
        if not process.alive or process.parent is not parent:
            member.close()
            self._loop.call_soon(self._ask_to_regroup)  # later, since this rebuild ends by clearing the request
            return False
        self.members[process] = member
        return True

    def _remove_member(self, now: float, process: Process) -> None:
        member = self.members.pop(process)
        if process.job and not process.alive:
            process.job.growth.remove_member(now, member.counted)
        member.close()

    def _ask_to_regroup(self) -> None:
        self._regroup = True
        self.wake()


def _is_ours(process: Process) -> bool:
    """Tell whether a process is the daemon or one of its helpers."""
    return os.getpid() in (process.pid, process.stat.ppid)
