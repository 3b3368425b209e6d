"""Finds out where the kernel counts each process's GPU memory, and how much of its managed memory is touched."""

import contextlib
import time
from dataclasses import dataclass
from functools import partial

from watchdogd.base import tasks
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

_TELLING_BYTES = 64 * MIB  # less is lost among a process's own pages
# A reading delays the process's own mmap calls, so the rest after it is this many times as long.
_REST_CALM, _REST_URGENT = 50, 1
_SHORTEST_REST_S = 0.1


@dataclass
class _Watch:
    """What the last reading of one process's smaps found."""

    ended_at: float = 0.0  # infinite during one
    took_s: float = 0.0
    verdict: Accounting | None = None
    settled: bool = False  # two verdicts in a row have agreed
    wanted: bool = False  # the next one, by someone who waits for it
    file: int = 0
    unnamed: int = 0


class Residency:
    def __init__(self, host: Host, tracker: Tracker) -> None:
        self._host, self._tracker = host, tracker
        self._watches: dict[GpuUse, _Watch] = {}
        self._baseline: managed.Baseline | None = None
        self._pages_show = False  # a process's smaps has had managed pages, so this host needs no guess
        self.accounting: Accounting | None = None  # the latest verdict, which serves a process until it has its own

    def update(self, now: float, trend: Trend, by_nvmap: bool) -> None:
        uses = {process: process.gpu for process in self._tracker.gpu_processes if process.gpu}
        self._watches = {gpu: self._watches.get(gpu) or _Watch() for gpu in uses.values()}
        if by_nvmap:  # which backs a range in full when it is made
            self._baseline = None
            for gpu in uses.values():
                gpu.touched = Touched(gpu.account.managed)
        else:
            self._follow_managed(now)
        low = trend.level.available < trend.thresholds.warn_bytes
        for process, gpu in uses.items():
            watch = self._watches[gpu]
            gpu.accounting = watch.verdict or self.accounting or Accounting.NONE
            urgent = low or watch.wanted or (not self.accounting and self._is_telling(gpu))
            rest = _REST_URGENT if urgent else _REST_CALM
            rested = now - watch.ended_at >= max(_SHORTEST_REST_S, rest * watch.took_s)
            if rested and self._is_due(process, gpu, watch):
                tasks.spawn(self._read(process, gpu, watch))

    def hurry(self, gpu: GpuUse) -> None:
        if watch := self._watches.get(gpu):
            watch.wanted = True

    def _follow_managed(self, now: float) -> None:
        processes = self._tracker.gpu_processes
        if not (holders := managed.holders_of(processes)):
            self._baseline = None
            return
        self._baseline, touched = managed.estimate(
            now, self._baseline, processes, self._host.meminfo(), self._host.unified, not self._pages_show
        )
        for process, figures in touched.items():
            holders[process].touched = figures

    def _is_telling(self, gpu: GpuUse) -> bool:
        return self._host.unified and memory.driver_held(gpu) >= _TELLING_BYTES

    def _is_due(self, process: Process, gpu: GpuUse, watch: _Watch) -> bool:
        if not (usage := process.usage):
            return False
        if not watch.settled and self._is_telling(gpu):
            if max(usage.anonymous, usage.shared) >= memory.driver_held(gpu) / 2:
                return True
            watch.verdict = self.accounting = Accounting.NONE  # no counter is large enough to have it
        if not gpu.account.managed or not self._baseline:
            return False
        moved = max(abs(usage.file - watch.file), abs(self._baseline.unnamed - watch.unnamed))
        return gpu.touched.other_files is None or moved >= noise_bytes(self._host.total)

    async def _read(self, process: Process, gpu: GpuUse, watch: _Watch) -> None:
        started, held, reading = time.monotonic(), memory.driver_held(gpu), None
        watch.ended_at, watch.unnamed = float("inf"), self._baseline.unnamed if self._baseline else 0
        with contextlib.suppress(Busy):
            reading = await self._tracker.inspector.readers.run(partial(smaps.read, process.pid))
        watch.ended_at = time.monotonic()
        watch.took_s, watch.wanted = watch.ended_at - started, False
        self._tracker.read_ledger(watch.ended_at)
        if not reading or process.gpu is not gpu:
            return
        held, watch.file = min(held, memory.driver_held(gpu)), reading.before.file
        if self._host.unified and not watch.settled and held >= _TELLING_BYTES:
            verdict = memory.accounting_of(reading, held)
            watch.settled, watch.verdict, self.accounting = verdict is watch.verdict, verdict, verdict
        if gpu.account.managed and process.usage and self._baseline:
            self._pages_show |= self._host.unified and reading.resident.managed >= noise_bytes(self._host.total)
            first, gpu.touched = gpu.touched.other_files is None, managed.confirm(gpu, process.usage.file, reading)
            if first and self._tracker.is_older(process):
                self._tracker.members[process].touched_before = gpu.touched.measured  # found, not grown
        self._tracker.wake()
