"""Finds out where the kernel counts each process's GPU memory, and how much of its managed memory is touched."""

import contextlib
import math
import time
from dataclasses import dataclass
from functools import partial

from watchdogd.base import proc, tasks
from watchdogd.base.units import MIB
from watchdogd.base.workers import Busy
from watchdogd.daemon.view import managed
from watchdogd.daemon.view.tracker import Tracker
from watchdogd.daemon.view.trend import Trend
from watchdogd.host import memory
from watchdogd.host.model import Accounting, GpuUse, Process, Touched
from watchdogd.host.sensors import smaps
from watchdogd.host.sensors.host import Host
from watchdogd.host.thresholds import noise_bytes

_SMALLEST_VISIBLE_BYTES = 64 * MIB  # less of the driver's memory is lost among a process's own pages
# A reading delays the process's own mmap calls, so the rest after it is this many times as long.
_CALM_REST_FACTOR = 50
_URGENT_REST_FACTOR = 1
_SHORTEST_REST_S = 0.1
# On a busy host a reading is slow only for want of a CPU, and the figures must not stay wrong for a minute.
_LONGEST_CALM_REST_S = 10.0


def rest_s(took_s: float, is_urgent: bool) -> float:
    """Work out how long to leave a process alone after a reading that took this long."""
    urgent_s = max(_SHORTEST_REST_S, _URGENT_REST_FACTOR * took_s)
    if is_urgent:
        return urgent_s
    return max(urgent_s, min(_CALM_REST_FACTOR * took_s, _LONGEST_CALM_REST_S))


@dataclass
class _LastReading:
    """What the last reading of one process's smaps found."""

    ended_at: float = 0.0  # infinite during a reading
    took_s: float = 0.0
    verdict: Accounting | None = None
    settled: bool = False  # two verdicts in a row have agreed
    wanted: bool = False  # someone waits for the next reading
    is_outdated: bool = True  # one of the next two has moved since, even if it has moved back
    file_bytes: int = 0  # the process's RssFile at the time
    unnamed_bytes: int = 0  # the host's unexplained memory at the time


class Residency:
    """Reads the smaps of GPU processes, as seldom as keeps their figures true."""

    def __init__(self, host: Host, tracker: Tracker) -> None:
        self._host = host
        self._tracker = tracker
        self._last_readings: dict[GpuUse, _LastReading] = {}
        self._baseline: managed.Baseline | None = None
        self._smaps_shows_managed = False  # once it has, this host needs no guess
        self.accounting: Accounting | None = None  # the latest verdict, which serves a process until it has its own

    def update(self, now: float, trend: Trend, by_nvmap: bool) -> None:
        """Update each process's touched memory, and start the readings that are due."""
        uses = {process: process.gpu for process in self._tracker.gpu_processes if process.gpu}
        self._last_readings = {gpu: self._last_readings.get(gpu) or _LastReading() for gpu in uses.values()}
        if by_nvmap:  # nvmap backs a managed range in full when it is made
            self._baseline = None
            for gpu in uses.values():
                gpu.touched = Touched(gpu.account.managed)
        else:
            self._estimate_touched(now)

        is_low = trend.level.available < trend.thresholds.warn_bytes
        for process, gpu in uses.items():
            last = self._last_readings[gpu]
            gpu.accounting = last.verdict or self.accounting or Accounting.NONE
            last.is_outdated = last.is_outdated or self._has_moved(process, gpu, last)
            is_urgent = is_low or last.wanted or (not self.accounting and self._would_show(gpu))
            if now - last.ended_at < rest_s(last.took_s, is_urgent):
                continue
            if self._needs_reading(process, gpu, last):
                tasks.spawn(self._read(process, gpu, last))

    def hurry(self, gpu: GpuUse) -> None:
        """Shorten the rest before a process's next reading."""
        if last := self._last_readings.get(gpu):
            last.wanted = True

    def _estimate_touched(self, now: float) -> None:
        """Record how much of its managed memory each process has touched. RAM that nothing explains is shared out."""
        processes = self._tracker.gpu_processes
        holders = managed.holders_of(processes)
        if not holders:
            self._baseline = None
            return
        may_guess = not self._smaps_shows_managed
        self._baseline, touched = managed.estimate(
            now, self._baseline, processes, self._host.meminfo(), self._host.unified, may_guess
        )
        for process, figures in touched.items():
            holders[process].touched = figures

    def _would_show(self, gpu: GpuUse) -> bool:
        """Tell whether the driver holds enough RAM for a process to show in smaps where it is counted."""
        return self._host.unified and memory.driver_held(gpu) >= _SMALLEST_VISIBLE_BYTES

    def _needs_reading(self, process: Process, gpu: GpuUse, last: _LastReading) -> bool:
        """Tell whether smaps could add anything. Where the cheap counters give the verdict, record it."""
        usage = process.usage
        if not usage:
            return False
        if not last.settled and self._would_show(gpu):
            if max(usage.anonymous, usage.shared) >= memory.driver_held(gpu) / 2:
                return True
            # No counter is large enough to include the driver's memory.
            last.verdict = Accounting.NONE
            self.accounting = Accounting.NONE
        if not gpu.account.managed or not self._baseline:
            return False
        is_never_read = gpu.touched.other_files is None
        return is_never_read or last.is_outdated

    def _has_moved(self, process: Process, gpu: GpuUse, last: _LastReading) -> bool:
        """Tell whether either figure that touched pages show in is no longer as it was at the last reading."""
        if not process.usage or not gpu.account.managed or not self._baseline:
            return True  # nothing follows them for now
        file_moved_bytes = abs(process.usage.file - last.file_bytes)
        unnamed_moved_bytes = abs(self._baseline.unnamed - last.unnamed_bytes)
        return max(file_moved_bytes, unnamed_moved_bytes) >= noise_bytes(self._host.total)

    async def _read(self, process: Process, gpu: GpuUse, last: _LastReading) -> None:
        started = time.monotonic()
        held_before = memory.driver_held(gpu)
        last.ended_at = math.inf
        last.is_outdated = False  # at the start, so that a move during the reading calls for another
        last.file_bytes = process.usage.file if process.usage else 0
        last.unnamed_bytes = self._baseline.unnamed if self._baseline else 0
        reading = None
        with contextlib.suppress(Busy):
            reading = await self._tracker.inspector.readers.run(partial(smaps.read, process.pid))
        last.ended_at = time.monotonic()
        last.took_s = last.ended_at - started
        last.wanted = False
        self._tracker.read_ledger(last.ended_at)
        if not reading or process.gpu is not gpu:
            last.is_outdated = True
            return

        self._record_accounting(last, reading, min(held_before, memory.driver_held(gpu)))
        self._record_touched(process, gpu, reading)
        self._tracker.wake()

    def _record_accounting(self, last: _LastReading, reading: smaps.Reading, held_throughout: int) -> None:
        """Learn where the kernel counts the driver's memory, given how much the process held during the reading."""
        if self._host.unified and not last.settled and held_throughout >= _SMALLEST_VISIBLE_BYTES:
            verdict = memory.accounting_of(reading, held_throughout)
            last.settled = verdict is last.verdict
            last.verdict = verdict
            self.accounting = verdict

    def _record_touched(self, process: Process, gpu: GpuUse, reading: smaps.Reading) -> None:
        """Put the managed pages that smaps shows in place of the estimate."""
        if not gpu.account.managed or not self._baseline:
            return
        # The last pass's counters may be older than the reading, and would take back the pages that it found.
        usage = proc.usage(process.pid)
        if not usage:
            return
        if self._host.unified and reading.resident.managed >= noise_bytes(self._host.total):
            self._smaps_shows_managed = True
        is_first = gpu.touched.other_files is None
        gpu.touched = managed.confirm(gpu, usage.file, reading)
        if is_first and self._tracker.is_older(process):
            self._tracker.members[process].discount_touched_memory(gpu.touched.measured)
