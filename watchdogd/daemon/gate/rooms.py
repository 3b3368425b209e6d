"""Tells a job how much memory it can have: what the gate would admit now, and under a limit, that limit as the total.

The answer replaces the driver's in cuMemGetInfo and cuDeviceTotalMem, by way of probes/answers.h and the tracer. It
also goes to the shim and to protocol/meminfo.c, which put it in place of /proc/meminfo's figures.
"""

import time
from typing import NamedTuple

from watchdogd.base.units import LARGEST_SIZE, MIB
from watchdogd.daemon.ending.terminator import Terminator
from watchdogd.daemon.gate.engine_rules import flag_that_fits, is_vllm
from watchdogd.daemon.gate.guarantees import Claims
from watchdogd.daemon.gate.kernel_limits import KernelLimits
from watchdogd.daemon.gate.limits import used_bytes
from watchdogd.daemon.gate.terms import room_request
from watchdogd.daemon.giveway.giveway import GiveWay
from watchdogd.daemon.mode import Mode
from watchdogd.daemon.reclaim.reclaimer import Reclaimer
from watchdogd.daemon.view.reports import age_s
from watchdogd.daemon.view.view import HostView
from watchdogd.host.model import Process
from watchdogd.host.room import free_on_host

_RULES_WITHIN_S = 2.0  # a new process's are known in milliseconds, unless the host is starved
_STARTING_S = 900.0  # a large server has loaded and measured itself by this age


class _Told(NamedTuple):
    """The last answer that a process was given whole."""

    free_bytes: int
    counted_bytes: int  # what it had allocated by then
    made_bytes: int  # all the room that the daemon had made by then


class Rooms:
    def __init__(
        self,
        mode: Mode,
        view: HostView,
        limits: KernelLimits,
        give_way: GiveWay,
        reclaimer: Reclaimer,
        terminator: Terminator,
    ) -> None:
        self._mode = mode
        self._view = view
        self._limits = limits
        self._give_way = give_way
        self._reclaimer = reclaimer
        self._terminator = terminator
        self._told: dict[Process, _Told] = {}
        self._meminfo_readers: set[Process] = set()  # those whose /proc/meminfo is corrected too

    async def corrected(self, process: Process, free_bytes: int, total_bytes: int) -> tuple[int, int]:
        """Correct the driver's answer of what is free, and of the total. Either is 0 if it was not asked for."""
        if not await self._is_to_be_told(process):
            return free_bytes, total_bytes
        room_bytes, limit_bytes = self._measure(process)
        if not self._view.thresholds.unified:
            room_bytes = min(room_bytes, free_bytes)
        total_bytes = min(total_bytes, limit_bytes)
        return min(room_bytes, total_bytes or room_bytes), total_bytes

    async def for_meminfo(self, process: Process) -> dict[str, int]:
        """Return the figures for a process's /proc/meminfo, or none if it is to read the real ones."""
        if not self._view.thresholds.unified or not await self._is_to_be_told(process):
            return {}
        room_bytes, limit_bytes = self._measure(process)
        self._meminfo_readers = {reader for reader in self._meminfo_readers if reader.gpu}
        self._meminfo_readers.add(process)  # for `flag_that_fits`
        return {"free_bytes": room_bytes, "total_bytes": min(self._view.host.total, limit_bytes)}

    def free_on_host(self, process: Process, claims: Claims) -> int:
        """Work out how much RAM a process could take before any limit, as a job that grows, on the last sample."""
        view = self._view
        kept_bytes = view.thresholds.reserve_bytes + max(0, view.in_flight_bytes)
        free_bytes = free_on_host(view.trend.level, kept_bytes, view.breakdown.pooled_bytes())
        margin_bytes = max(self._limits.margin_if(process, growing=True), claims.kept_bytes)
        guaranteed_bytes = claims.own_bytes
        if guaranteed_bytes > free_bytes:
            given_bytes = self._give_way.endable_bytes(room_request(process, guaranteed_bytes, claims))
            guaranteed_bytes = min(guaranteed_bytes, free_bytes + given_bytes)
        return max(guaranteed_bytes, free_bytes - margin_bytes)

    def flag_that_fits(self, process: Process, left_bytes: int) -> str:
        """Advise an inference server that was refused with `left_bytes` to spare. Return "" for another program."""
        view = self._view
        held_bytes = used_bytes(process)
        seen_free_bytes = left_bytes
        seen_total_bytes = view.host.total
        if view.thresholds.unified:
            if process not in self._meminfo_readers:
                seen_free_bytes = view.trend.level.available + view.trend.level.cma_free
        elif gpu := view.devices.fullest_of(process):
            seen_total_bytes = gpu.total_bytes or 0
        if not self._limits.sees_driver(process):
            seen_total_bytes = min(seen_total_bytes, self._limits.smallest_limit(process))
        names = f"{process.name} {process.title()}"
        return flag_that_fits(names, held_bytes + left_bytes, held_bytes + seen_free_bytes, seen_total_bytes)

    async def _is_to_be_told(self, process: Process) -> bool:
        await self._limits.wait_for_rules(process, time.monotonic() + _RULES_WITHIN_S)
        is_gated = self._mode.config.gate and self._mode.acting and process.gpu is not None
        return is_gated and not self._limits.sees_driver(process)

    def _measure(self, process: Process) -> tuple[int, int]:
        """Return the largest call that the gate would admit now, and the smallest limit on the process."""
        limits = self._limits
        claims = limits.guarantees.claims_for(process)
        allowances = limits.allowances(process)
        room_bytes = LARGEST_SIZE
        if self._view.thresholds.unified:
            limits.read_host()
            room_bytes = self.free_on_host(process, claims)
        for on_gpus in limits.guarantees.on_gpus(claims, 0):
            room_bytes = max(on_gpus.left_bytes, claims.own_bytes)
        for allowance in allowances:
            room_bytes = min(room_bytes, allowance.left_bytes)
        return self._steadied(process, max(0, room_bytes)), limits.smallest_limit(process)

    def _steadied(self, process: Process, room_bytes: int) -> int:
        """Hide the room that the daemon has made from a job that is loading.

        vLLM gives up if what is free has risen since it began to load. Room that comes in other ways still shows.
        """
        self._view.tracker.recount(process)
        counted_bytes = process.gpu.account.counted if process.gpu else 0
        made_bytes = self._reclaimer.sought_bytes + self._give_way.asked_bytes + self._terminator.ended_bytes
        told = self._told.get(process)
        has_grown = told is not None and counted_bytes > told.counted_bytes
        # vLLM allocates its weights and asks before it reads them, and asks again after, with nothing more allocated.
        is_loading = (has_grown or is_vllm(f"{process.name} {process.title()}")) and age_s(process) < _STARTING_S
        if told and is_loading and made_bytes > told.made_bytes:
            unrisen_bytes = max(0, told.free_bytes - MIB)  # older releases want it to have fallen
            return min(room_bytes, max(unrisen_bytes, room_bytes - (made_bytes - told.made_bytes)))
        if not told:
            self._told = {known: each for known, each in self._told.items() if known.gpu}
        self._told[process] = _Told(room_bytes, counted_bytes, made_bytes)
        return room_bytes
