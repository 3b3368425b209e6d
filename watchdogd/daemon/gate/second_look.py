"""Judges a held call on fresh figures, making room for it first where that can be done."""

import asyncio
import dataclasses
import time

from watchdogd.daemon.gate.gauge import PoolGauge
from watchdogd.daemon.gate.kernel_limits import KernelLimits
from watchdogd.daemon.gate.rules import Headroom, Outcome, Verdict, verdict
from watchdogd.daemon.mode import Mode
from watchdogd.daemon.reclaim.reclaimer import Reclaimer
from watchdogd.daemon.view.view import HostView
from watchdogd.host.model import Process
from watchdogd.kernel.layout import KINDS, Hold
from watchdogd.kernel.ledger import Ledger

LOOK_AGAIN_S = 0.002
_POOL = KINDS.index("pool")


class SecondLook:
    def __init__(self, mode: Mode, view: HostView, ledger: Ledger, limits: KernelLimits, reclaimer: Reclaimer) -> None:
        self._mode, self._view, self._ledger = mode, view, ledger
        self._limits, self._reclaimer = limits, reclaimer
        self._pools = PoolGauge(view)
        self._frees_checked: dict[Process, int] = {}

    def calibrate_pools(self) -> None:
        self._pools.calibrate()

    async def judge(self, process: Process, hold: Hold, deadline: float) -> tuple[Verdict, int]:
        """Returns the verdict, and what the job could still have of the host."""
        await self._limits.learn(process, deadline)
        drained = False
        reclaimed = False
        evict_by = hold.time_ns / 1e9 + self._mode.config.evict_deadline_s

        def is_waiting() -> bool:
            return process.alive and self._mode.acting and self._ledger.is_held(hold)

        while True:
            margin, listed = self._limits.margin(process, time.monotonic()), 0
            headroom = self._limits.read_host()
            if headroom.bytes < hold.host_size + margin and 0 < hold.host_size <= self._view.host.total:
                listed = 0 if reclaimed else await self._reclaimer.drainable_bytes(deadline)
                headroom = self._with_all_that_is_spare(process, hold, margin, listed, reclaimed)
                if time.monotonic() < evict_by:
                    headroom = dataclasses.replace(headroom, evictable=self._reclaimer.evictable_bytes())
            if not is_waiting():
                return Verdict(Outcome.LET_GO), 0
            can_wait, left = time.monotonic() < deadline, headroom.bytes - margin
            decision = verdict(hold.size, hold.host_size, margin, headroom, self._limits.allowances(process), can_wait)
            if decision.outcome == Outcome.RECLAIM and listed and not drained:
                drained = True  # that alone may do, and it costs nobody anything
                await self._reclaimer.drain_free_lists(
                    self._view.trend.level.available + hold.host_size - left, deadline
                )
            elif decision.outcome == Outcome.RECLAIM:
                reclaimed = True
                await self._reclaimer.reclaim(hold.host_size - left - self._view.trend.level.arc, deadline=deadline)
                self._view.refresh()
            elif decision.outcome == Outcome.EVICT:
                await self._reclaimer.evict(hold.host_size - left - headroom.pooled, evict_by, is_waiting)
                await asyncio.sleep(LOOK_AGAIN_S)
            elif decision.outcome == Outcome.WAIT or (decision.allowance and can_wait and self._awaits_nvml(hold)):
                await asyncio.sleep(LOOK_AGAIN_S)
            else:
                return decision, left

    def _with_all_that_is_spare(
        self, process: Process, hold: Hold, margin: int, listed: int, reclaimed: bool
    ) -> Headroom:
        self._view.read_ledger()
        headroom, spare = self._limits.read_host(), self._reclaimer.spare()
        own = self._pools.held_bytes(process) - (hold.size - hold.host_size) if hold.kind == _POOL else 0
        headroom = dataclasses.replace(
            headroom, reclaimable=0 if reclaimed else listed + spare.total, pooled=self._view.breakdown.pooled_bytes()
        )
        return headroom.with_own_pool(max(0, own), hold.host_size, margin)

    def _awaits_nvml(self, hold: Hold) -> bool:
        """When a process frees what it had before the daemon started, only NVML can say how much that was."""
        view, nvml = self._view, self._view.nvml
        view.read_ledger()
        uses = {process: process.gpu for process in view.tracker.gpu_processes if process.gpu}
        frees = {
            p: gpu.account.unknown_frees for p, gpu in uses.items() if gpu.other_bytes and gpu.account.unknown_frees
        }
        if frees == self._frees_checked or not frees or nvml.reading.error or nvml.stale(time.monotonic()):
            return False
        if nvml.answered_at * 1e9 > hold.time_ns:
            self._frees_checked = frees
            return False
        view.ask_driver(busy=True)
        return True
