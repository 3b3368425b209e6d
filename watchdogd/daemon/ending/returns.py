"""Measures the memory that comes back when processes are ended, whoever takes it next."""

import asyncio
import time
from collections.abc import Collection
from typing import NamedTuple

from watchdogd.base import tasks
from watchdogd.daemon.view.view import HostView
from watchdogd.host.memory import device_bytes
from watchdogd.host.model import Process

# A call that waited for the memory takes all of a 128 GB host's in about 3 s.
_CALLS_WITHIN_S = 5.0
_CALLS_POLL_S = 0.05
_NVML_WITHIN_S = 2.0
_FREE_LISTS_WITHIN_S = 2.0  # for the second reading, for which no signal waits


class Returned(NamedTuple):
    """The memory that came back."""

    ram_bytes: int
    gpu_held_bytes: int = 0  # on discrete GPUs
    gpu_bytes: int | None = None  # how much of that came back, if NVML says


class Returns:
    """Counts as returned the RAM that has become free, and what the processes that live on have taken meanwhile.

    A discrete GPU's memory has returned once NVML no longer lists it under the process that allocated it.
    """

    def __init__(self, view: HostView, victims: Collection[Process]) -> None:
        """Start the first reading, before any signal is sent. `victims` may gain members until `measure` is called."""
        self._view = view
        self._victims = victims
        parents = (victim.first_parent for victim in victims if victim.stat.forked)
        dead_parents = {parent.pid for parent in parents if parent and not parent.alive}
        self._gpu_held_bytes = self._device_bytes(dead_parents)
        self._pids = dead_parents | {victim.pid for victim in victims}
        view.refresh()  # or growth from before would be dated later
        self._started_at = time.monotonic()
        # Its part for the per-CPU lists takes a while. A signal that cannot wait makes only that part less exact.
        self.first_reading: asyncio.Future[int] = tasks.spawn(self._unused_ram())

    async def measure(self) -> Returned:
        """Take the second reading, once the victims have gone."""
        ram_bytes = await self._measure_ram()
        if not self._gpu_held_bytes:
            return Returned(ram_bytes)
        return Returned(ram_bytes, self._gpu_held_bytes, await self._measure_gpu())

    async def _measure_gpu(self) -> int | None:
        """Ask NVML until it lists nothing under the victims, or time is up. Return None if it never answers.

        One answer is not enough. It may be to a question from before their end, and the driver may free late.
        """
        deadline = time.monotonic() + _NVML_WITHIN_S
        returned_bytes = None
        while time.monotonic() < deadline:
            has_answered = await self._view.await_driver(deadline - time.monotonic())
            if not has_answered or not self._view.devices.discrete:
                break
            still_listed_bytes = self._listed_bytes(self._pids)
            returned_bytes = max(0, self._gpu_held_bytes - still_listed_bytes)
            if not still_listed_bytes:
                break
        return returned_bytes

    async def _measure_ram(self) -> int:
        view = self._view
        noise_bytes = view.thresholds.noise_bytes
        # A call in flight has taken pages that are in nobody's figures yet.
        deadline = time.monotonic() + _CALLS_WITHIN_S
        await tasks.until(lambda: view.in_flight_bytes < noise_bytes, deadline, _CALLS_POLL_S)
        unused_before = await self.first_reading
        # The jobs and the host are read with no wait between them, or a call meanwhile would count as memory returned.
        view.refresh()
        taken_bytes = self._taken_by_others(noise_bytes)
        freed_bytes = await self._unused_ram(_FREE_LISTS_WITHIN_S) - unused_before
        return max(0, freed_bytes + taken_bytes)

    def _taken_by_others(self, noise_bytes: int) -> int:
        """Add up how much the processes that live on have grown or shrunk since the first reading."""
        changes = []
        for job in self._view.jobs:
            for process in job.members:
                if process.growth and process not in self._victims:
                    changes.append(process.growth.change_since(self._started_at))
        return int(sum(change for change in changes if abs(change) >= noise_bytes))

    async def _unused_ram(self, within_s: float = 0) -> int:
        swap_free = self._view.host.level().swap_free
        return swap_free + await self._view.unused_bytes(within_s)

    def _device_bytes(self, dead_parents: set[int]) -> int:
        """Return what the victims hold on discrete GPUs, with what they keep alive of their dead parents'."""
        if self._view.thresholds.unified:
            return 0
        uses = (victim.gpu for victim in self._victims if victim.gpu)
        return sum(device_bytes(gpu.account) + gpu.other_bytes for gpu in uses) + self._listed_bytes(dead_parents)

    def _listed_bytes(self, pids: set[int]) -> int:
        """Add up what NVML last listed under these PIDs, on all discrete GPUs."""
        listed_bytes = 0
        for device in self._view.devices.discrete:
            listed_bytes += sum(device.processes.get(pid) or 0 for pid in pids)
        return listed_bytes
