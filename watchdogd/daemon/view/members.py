"""Sampling one process of a watched job, and counting what it has grown by."""

import heapq
import os
import signal
from collections import defaultdict
from collections.abc import Collection

from watchdogd.base import proc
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


class Member:
    def __init__(self, process: Process, daemon_start_ticks: float) -> None:
        """Raises OSError if the process has ended."""
        self.process = process
        # The open file stays with this process, whoever gets its PID next.
        self._status = os.open(f"/proc/{process.pid}/status", os.O_RDONLY)
        self.is_new = process.stat.start >= daemon_start_ticks
        young = self.is_new and proc.ticks_now() - process.stat.start < _YOUNG_S * proc.TICKS_PER_S
        # A fork's pages are its parent's, counted a second time.
        self._own_before: int | None = 0 if young and not process.stat.forked else None
        self._inherited_shared = 0  # its parent's shared memory, which a fork can touch without taking a page
        self.driver_before = self.touched_before = 0
        self._accounting = Accounting.NONE
        self._gated_before: dict[bool, int] = {}  # by whether memory is unified, which may be learnt later
        self.forked = process.stat.forked  # its own copy: any look at a relative may refresh the process's
        self.counted = Footprint()
        self._counted_from: tuple[proc.Usage | None, Duplicates] | None = None  # unless it also had GPU memory
        self._last: Footprint | None = None  # what its growth was last counted from
        self.read_at = self.changed_at = 0.0
        process.growth = Series()

    def close(self) -> None:
        os.close(self._status)
        self.process.job = self.process.footprint = self.process.growth = None

    def read(self) -> proc.Usage | None:
        try:
            return proc.parse_usage(read_whole(self._status), self.process.pid)
        except ProcessLookupError:
            return None

    def execed(self) -> None:
        self._own_before, self.driver_before, self.touched_before, self._gated_before = 0, 0, 0, {}
        self._counted_from, self.forked = None, False
        self._inherited_shared = 0
        self.process.duplicates = Duplicates()

    def count(self, now: float, unified: bool) -> Footprint:
        """Update its footprint, and return its growth since the last count.

        Growth follows its own counters. Its share of the pages would move whenever a relative came or went.
        """
        process = self.process
        if not process.gpu and process.usage and (process.usage, process.duplicates) == self._counted_from:
            return _NO_CHANGE
        earlier = self._last
        if not earlier and self.forked and process.parent and process.parent.job is process.job:
            process.duplicates = inherited_by(process, process.parent)
            self._inherited_shared = process.duplicates.shared
        self._counted_from = None if process.gpu else (process.usage, process.duplicates)
        current = footprint(process, unified)
        process.footprint = without_duplicates(current, process)
        accounting = process.gpu.accounting if process.gpu else Accounting.NONE
        if process.gpu and process.usage and current.anonymous and process.gpu.account.killed_signal != signal.SIGKILL:
            process.last_whole = process.usage, process.footprint
        if self._inherited_shared:
            current = current.minus(Footprint(anonymous=min(self._inherited_shared, unpinned_shared(process))))
        self._last = current
        if self._own_before is None:
            self._own_before = current.anonymous
            if not self.is_new:  # the ledger may be older than the daemon too
                self._gated_before = {model: footprint(process, model).gated for model in (False, True)}
        elif earlier and not self.is_new and accounting is not self._accounting:
            self._own_before += current.anonymous - earlier.anonymous  # it was found with those bytes counted twice
        self._accounting = accounting
        driver_before = self.touched_before + (self.driver_before if unified else 0)
        counted = current.minus(Footprint(self._gated_before.get(unified, 0), driver_before, self._own_before))
        change, self.counted = counted.minus(self.counted), counted
        if change.total and process.growth:
            process.growth.record(now, counted.total)
            self.changed_at = now
        return change


def due(members: Collection[Member], quota_owner: QuotaOwner) -> list[Member]:
    """Those to read in this pass. Of too many helpers, half that changed last and half that waited longest."""
    if len(members) <= READS_PER_USER:
        return list(members)
    chosen, by_user = [], defaultdict(list)
    for member in members:
        process = member.process
        if process.gpu or (process.job and process.job.root is process):
            chosen.append(member)
        else:
            by_user[quota_owner(process.uid) or process.job].append(member)  # root's containers are not one user
    for own in by_user.values():
        own.sort(key=lambda member: -member.changed_at)
        half = READS_PER_USER // 2
        chosen += own[:half] + heapq.nsmallest(half, own[half:], key=lambda member: member.read_at)
    return chosen
