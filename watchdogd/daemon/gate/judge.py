"""Judges a held call on fresh figures, and first makes room for it where that can be done.

The probe's figures are those of the last pass, so a call that it holds may well fit. rules.py has the arithmetic.
"""

import asyncio
import dataclasses
import time

from watchdogd.daemon.gate.kernel_limits import KernelLimits
from watchdogd.daemon.gate.rules import Headroom, Outcome, Verdict, verdict
from watchdogd.daemon.gate.terms import terms_of_call
from watchdogd.daemon.giveway.giveway import GiveWay
from watchdogd.daemon.giveway.request import RoomRequest, Wait
from watchdogd.daemon.mode import Mode
from watchdogd.daemon.reclaim.reclaimer import Reclaimer
from watchdogd.daemon.view.view import HostView
from watchdogd.host.attribution import driver_bytes, unnamed_bytes
from watchdogd.host.model import Process
from watchdogd.kernel.layout import KINDS, Hold
from watchdogd.kernel.ledger import Ledger

POLL_S = 0.002  # short, since a thread is held meanwhile
_GIVE_WAY_POLL_S = 0.05  # other jobs take seconds


@dataclasses.dataclass
class _Effort:
    """What has been tried for one call.

    It starts afresh after another job has given way and after an eviction. What those free may lie in the driver's
    pools or on the free lists, where MemAvailable does not count it.
    """

    reclaim_deadline: float  # which is also that for calls in flight
    steps_done: int  # by other jobs, when it started
    has_drained: bool = False
    has_reclaimed: bool = False


class CallJudge:
    """Decides whether a held call fits."""

    def __init__(
        self, mode: Mode, view: HostView, ledger: Ledger, limits: KernelLimits, reclaimer: Reclaimer, give_way: GiveWay
    ) -> None:
        self._mode = mode
        self._view = view
        self._ledger = ledger
        self._limits = limits
        self._reclaimer = reclaimer
        self._give_way = give_way
        self._pools = AsyncPools(view)
        self._frees_known_to_nvml: dict[Process, int] = {}

    def calibrate_pools(self) -> None:
        self._pools.calibrate()

    async def judge(self, process: Process, hold: Hold, reclaim_deadline: float) -> Verdict:
        """Return a verdict of ADMIT, REFUSE or LET_GO.

        Room comes from caches and pools until `reclaim_deadline`, and from other jobs and swap until the later
        deadline of the call's whole `wait`.
        """
        view = self._view
        reclaimer = self._reclaimer
        await self._limits.wait_for_rules(process, reclaim_deadline)
        wait = self._describe_wait(process, hold)
        effort = _Effort(reclaim_deadline, self._give_way.steps_done)
        while True:
            if effort.steps_done != self._give_way.steps_done:
                effort = self._fresh_effort(wait)
            # The terms are what the call must leave of the host, and the limits on its process.
            # Others' unused guarantees are part of the first, or on discrete GPUs one more limit.
            terms = terms_of_call(self._limits, process, hold, self._limits.margin(process, time.monotonic()))
            headroom, drainable_bytes = await self._read_headroom(process, hold, terms.must_leave_bytes, effort, wait)
            if not wait.is_held():
                return Verdict(Outcome.LET_GO)

            can_wait = time.monotonic() < effort.reclaim_deadline
            left_bytes = headroom.bytes - terms.must_leave_bytes
            short_bytes = hold.host_size - left_bytes
            decision = verdict(hold.size, hold.host_size, terms.must_leave_bytes, headroom, terms.allowances, can_wait)
            if decision.outcome == Outcome.ADMIT:
                return decision
            # It does not fit. Try each way of making room, the mildest first, and judge it again after each:
            # free lists, caches and pools, waiting for calls in flight or for NVML, other jobs, and swap.
            # Other jobs are asked whatever the outcome, since they can make room under a limit too.
            request = terms.request(process, hold, headroom.at_most + headroom.pooled)
            if decision.outcome == Outcome.RECLAIM and drainable_bytes and not effort.has_drained:
                effort.has_drained = True  # that alone may do, and it costs nobody anything
                await reclaimer.drain_free_lists(view.trend.level.available + short_bytes, effort.reclaim_deadline)
            elif decision.outcome == Outcome.RECLAIM or self._would_spare_a_job(request, headroom):
                effort.has_reclaimed = True
                until = effort.reclaim_deadline if can_wait else self._next_reclaim_deadline(wait)
                await reclaimer.reclaim(short_bytes - view.trend.level.arc, deadline=until)
                view.refresh()
            elif decision.outcome == Outcome.WAIT:
                await asyncio.sleep(POLL_S)
            elif decision.allowance and can_wait and self._needs_fresh_nvml(hold):
                view.ask_driver(busy=True)
                await asyncio.sleep(POLL_S)
            elif await self._give_way.is_making_room(request, wait, headroom.evictable):
                await asyncio.sleep(_GIVE_WAY_POLL_S)
            elif decision.outcome == Outcome.EVICT:
                await reclaimer.evict(short_bytes - headroom.pooled, wait.deadline, wait.is_held)
                await asyncio.sleep(POLL_S)
                effort = self._fresh_effort(wait)
            else:  # nothing more can make room, so it is refused
                return dataclasses.replace(decision, left_bytes=left_bytes, kept_for=terms.kept_for)

    def _describe_wait(self, process: Process, hold: Hold) -> Wait:
        def is_held() -> bool:
            return process.alive and self._mode.acting and self._ledger.is_held(hold)

        since = hold.time_ns / 1e9
        thread = self._ledger.latest_call(hold.tid)
        return Wait(since, since + self._mode.config.evict_deadline_s, is_held, bool(thread and thread.refused_ns))

    def _fresh_effort(self, wait: Wait) -> _Effort:
        """Allow one more drain and one more reclaim, unless the call could no longer wait for them."""
        is_late = time.monotonic() >= wait.deadline
        deadline = self._next_reclaim_deadline(wait)
        return _Effort(deadline, self._give_way.steps_done, has_drained=is_late, has_reclaimed=is_late)

    def _next_reclaim_deadline(self, wait: Wait) -> float:
        return min(wait.deadline, time.monotonic() + self._mode.config.reclaim_deadline_s)

    def _would_spare_a_job(self, request: RoomRequest, headroom: Headroom) -> bool:
        """Tell whether to reclaim although that cannot be enough, since jobs will be ended for the rest."""
        if not headroom.reclaimable:
            return False
        return self._give_way.would_end_jobs(request.less_on_host(headroom.reclaimable + headroom.evictable))

    async def _read_headroom(
        self, process: Process, hold: Hold, must_leave_bytes: int, effort: _Effort, wait: Wait
    ) -> tuple[Headroom, int]:
        """Read the host, and if it is short what could add to it. Also return what is on the per-CPU free lists."""
        reclaimer = self._reclaimer
        headroom = self._limits.read_host()
        is_short = headroom.bytes < hold.host_size + must_leave_bytes
        if not is_short or not 0 < hold.host_size <= self._view.host.total:
            return headroom, 0
        drainable_bytes = 0
        if not effort.has_reclaimed:
            drainable_bytes = await reclaimer.drainable_bytes(effort.reclaim_deadline)
        headroom = self._read_host_with_pools(process, hold, must_leave_bytes)
        if not effort.has_reclaimed:
            headroom = dataclasses.replace(headroom, reclaimable=drainable_bytes + reclaimer.reclaimable().total)
        if time.monotonic() < wait.deadline:
            headroom = dataclasses.replace(headroom, evictable=reclaimer.evictable_bytes())
        return headroom, drainable_bytes

    def _read_host_with_pools(self, process: Process, hold: Hold, must_leave_bytes: int) -> Headroom:
        """Read the headroom, with the pools that could serve the call although MemAvailable does not show them."""
        self._view.read_ledger()
        headroom = self._limits.read_host()
        headroom = dataclasses.replace(headroom, pooled=self._view.breakdown.pooled_bytes())
        own_pool_bytes = 0
        if KINDS[hold.kind] == "pool":
            credited_by_probe = hold.size - hold.host_size
            own_pool_bytes = max(0, self._pools.held_bytes(process) - credited_by_probe)
        return headroom.with_own_pool(own_pool_bytes, hold.host_size, must_leave_bytes)

    def _needs_fresh_nvml(self, hold: Hold) -> bool:
        """Tell whether a process has freed memory from before the daemon started. Only NVML can say how much."""
        self._view.read_ledger()
        frees = {}
        for process in self._view.tracker.gpu_processes:
            gpu = process.gpu
            if gpu and gpu.other_bytes and gpu.account.unknown_frees:
                frees[process] = gpu.account.unknown_frees
        if not frees or frees == self._frees_known_to_nvml:
            return False
        nvml = self._view.nvml
        if nvml.reading.error or nvml.stale(time.monotonic()):
            return False
        if nvml.answered_at * 1e9 > hold.time_ns:
            self._frees_known_to_nvml = frees
            return False
        return True


class AsyncPools:
    """Estimates what a process's async pools hold, from the RAM that nothing else explains."""

    def __init__(self, view: HostView) -> None:
        self._view = view
        self._baseline_bytes: int | None = None

    def calibrate(self) -> None:
        """Track the least RAM that is ever unexplained. That is the driver's and the firmware's own, and in no pool."""
        unexplained = self._unexplained_bytes()
        if unexplained <= 0 and self._view.tracker.gpu_processes:
            return
        if self._baseline_bytes is None or unexplained < self._baseline_bytes:
            self._baseline_bytes = max(0, unexplained)

    def held_bytes(self, process: Process) -> int:
        """Return the most that the process's async pools can still be holding."""
        if not process.gpu:
            return 0
        held = self._unexplained_bytes() + process.gpu.other_bytes - (self._baseline_bytes or 0)
        if not self._view.tracker.is_older(process):  # the probes have seen all that went into its pools
            account = process.gpu.account
            held = min(held, account.pool_peak - account.pool)
        return max(0, held)

    def _unexplained_bytes(self) -> int:
        view = self._view
        return unnamed_bytes(view.host.meminfo()) - driver_bytes(view.tracker.gpu_processes, view.thresholds.unified)
