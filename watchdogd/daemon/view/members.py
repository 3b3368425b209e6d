"""Sampling one process of a watched job, and counting what it has grown by."""

import heapq
import os
import signal
from collections import defaultdict
from collections.abc import Collection

from watchdogd.base import libc, proc
from watchdogd.base.files import read_whole
from watchdogd.host.memory import footprint, inherited_by, unpinned_shared, without_duplicates
from watchdogd.host.model import Accounting, Duplicates, Footprint, Process
from watchdogd.host.sensors.subuids import QuotaOwner
from watchdogd.host.series import Series

# What a process has at this age it has just taken, so it is growth.
_YOUNG_S = 5.0
# Bounds what one user's processes can add to a pass, at about 40 us each.
READS_PER_USER = 128
_NO_CHANGE = Footprint()
_KCMP_VM = 1


class Member:
    """A process in a watched job. Its growth is its footprint minus a baseline, which is what it was found with."""

    def __init__(self, process: Process, daemon_start_ticks: float) -> None:
        """Open the process's status file, and set the baselines known so far. Raise OSError if it has ended."""
        self.process = process
        # The open file stays with this process, whoever gets its PID next.
        self._status_fd = os.open(f"/proc/{process.pid}/status", os.O_RDONLY)
        self.is_new = process.stat.start >= daemon_start_ticks  # it started after the daemon
        self.forked = process.stat.forked  # a copy, since any look at a relative may refresh the process's own
        self._borrows_memory = self.forked  # taken to be so until the kernel says otherwise
        self.counted = Footprint()  # its growth so far
        self.read_at = 0.0
        self.changed_at = 0.0

        self._own_baseline: int | None = None  # None until the first count sets it
        is_young = self.is_new and proc.ticks_now() - process.stat.start < _YOUNG_S * proc.TICKS_PER_S
        if is_young and not self.forked:  # a fork's pages are its parent's, counted a second time
            self._own_baseline = 0
        self._parent_was_counted = bool(process.parent and process.parent.footprint)
        self._driver_baseline = 0
        self._touched_baseline = 0
        self._gated_baselines: dict[bool, int] = {}  # by whether memory is unified, which may be learnt later
        self._inherited_shared = 0  # its parent's shared memory, which a fork can touch without taking a page

        self._accounting = Accounting.NONE
        self._last_footprint: Footprint | None = None
        # What the last count was made from, if the process had no GPU memory. While that stands, none is needed.
        self._last_inputs: tuple[proc.Usage | None, Duplicates] | None = None
        process.growth = Series()

    def close(self) -> None:
        os.close(self._status_fd)
        self.process.job = None
        self.process.footprint = None
        self.process.growth = None

    def read(self) -> proc.Usage | None:
        """Read the process's memory counters. Return None if it has ended."""
        try:
            return proc.parse_usage(read_whole(self._status_fd), self.process.pid)
        except ProcessLookupError:
            return None

    def discount_driver_memory(self, size: int) -> None:
        """Leave out of the growth what the driver already held for the process when it was found."""
        self._driver_baseline = size

    def discount_touched_memory(self, size: int) -> None:
        """Leave out of the growth the managed pages that the process had touched when it was found."""
        self._touched_baseline = size

    def record_exec(self) -> None:
        """Count all of the process's memory as growth from now on, since it runs a new program."""
        self.forked = False
        self._own_baseline = 0
        self._driver_baseline = 0
        self._touched_baseline = 0
        self._gated_baselines = {}
        self._inherited_shared = 0
        self._last_inputs = None
        self.process.duplicates = Duplicates()

    def count(self, now: float, unified: bool) -> Footprint:
        """Update the process's footprint, and return its growth since the last count.

        Growth follows its own counters. Its share of the pages would move whenever a relative came or went.
        """
        process = self.process
        if self._borrows_memory:
            self._borrows_memory = _runs_in_parents_memory(process)
        if self._borrows_memory:
            process.footprint = Footprint()  # its counters are its parent's, and ending it would free nothing
            return _NO_CHANGE
        if not process.gpu and process.usage and (process.usage, process.duplicates) == self._last_inputs:
            return _NO_CHANGE
        current = self._measure(unified)
        counted = current.minus(self._baseline(current, unified))
        self._last_footprint = current
        change = counted.minus(self.counted)
        self.counted = counted
        if change.total and process.growth:
            process.growth.record(now, counted.total)
            self.changed_at = now
        return change

    def _measure(self, unified: bool) -> Footprint:
        """Set the process's footprint, and return the one that its growth is counted from."""
        process = self.process
        gpu = process.gpu
        parent = process.parent
        if not self._last_footprint and self.forked and parent and parent.job is process.job:
            process.duplicates = inherited_by(process, parent)
            self._inherited_shared = process.duplicates.shared
            if self.is_new and self._parent_was_counted:  # it may have grown between its fork and this pass
                self._own_baseline = process.duplicates.anonymous
        self._last_inputs = None if gpu else (process.usage, process.duplicates)

        current = footprint(process, unified)
        process.footprint = without_duplicates(current, process)
        if gpu and process.usage and current.anonymous and gpu.account.killed_signal != signal.SIGKILL:
            process.last_whole = (process.usage, process.footprint)
        if self._inherited_shared:
            inherited = min(self._inherited_shared, unpinned_shared(process))
            current = current.minus(Footprint(anonymous=inherited))
        return current

    def _baseline(self, current: Footprint, unified: bool) -> Footprint:
        """Bring the baseline up to date, and return it."""
        process = self.process
        accounting = process.gpu.accounting if process.gpu else Accounting.NONE
        if self._own_baseline is None:
            self._own_baseline = current.anonymous
            if not self.is_new:  # the ledger may be older than the daemon too
                self._gated_baselines = {model: footprint(process, model).gated for model in (False, True)}
        elif self._last_footprint and not self.is_new and accounting is not self._accounting:
            # It was found with the driver's bytes counted twice.
            self._own_baseline += current.anonymous - self._last_footprint.anonymous
        self._accounting = accounting

        driver = self._touched_baseline
        if unified:
            driver += self._driver_baseline
        return Footprint(self._gated_baselines.get(unified, 0), driver, self._own_baseline)


def _runs_in_parents_memory(process: Process) -> bool:
    """Tell whether a process has the address space of a parent in its job, as between vfork() and exec."""
    parent = process.parent
    if not parent or parent.job is not process.job or process.gpu:
        return False
    try:
        return libc.syscall("kcmp", process.pid, parent.pid, _KCMP_VM) == 0
    except OSError:  # one of them has ended, or the kernel lacks kcmp
        return False


def due(members: Collection[Member], quota_owner: QuotaOwner) -> list[Member]:
    """Choose the members to read in this pass.

    GPU processes and jobs' roots are always read. Where one user has too many others, half of the reads go to those
    that changed last, and half to those that have waited longest.
    """
    if len(members) <= READS_PER_USER:
        return list(members)
    chosen = []
    by_user = defaultdict(list)
    for member in members:
        process = member.process
        if process.gpu or (process.job and process.job.root is process):
            chosen.append(member)
        else:
            user = quota_owner(process.uid) or process.job  # root's containers are not one user
            by_user[user].append(member)
    half = READS_PER_USER // 2
    for own in by_user.values():
        own.sort(key=lambda member: -member.changed_at)
        chosen += own[:half]
        chosen += heapq.nsmallest(half, own[half:], key=lambda member: member.read_at)
    return chosen
