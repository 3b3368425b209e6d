"""Releases the page cache of what a loading job has read, once that runs MemFree low.

On unified memory a checkpoint is in RAM twice, as the job's weights and as cache. The cache counts as available, yet
the driver is reported to fail calls while it fills RAM. Only that job's files are touched, up to twice its GPU memory,
and none that another GPU job has open. A checkpoint that was closed before the first allocation is not seen.
"""

import asyncio
import logging
import time
from dataclasses import dataclass, field
from functools import partial

from watchdogd.base import tasks
from watchdogd.base.units import format_size
from watchdogd.base.workers import Workers
from watchdogd.daemon.mode import Mode
from watchdogd.daemon.view.view import HostView
from watchdogd.host.actions import file_cache
from watchdogd.host.actions.file_cache import File
from watchdogd.host.model import Process

# After its last growth. vLLM allocates its weights first, and then reads them for minutes.
_LOADING_FOR_S = 600.0
_LOOK_EVERY_S = 0.25  # a shard of a checkpoint is open for longer than this
_WITHIN_S = 30.0
# A load reads on between two looks and during a release. With less room, the kernel takes its neighbours' cache first.
_LOW_WARNING_LEVELS = 2
# A checkpoint may be stored in twice the precision that it is loaded in. What is read beyond that is data.
_READ_PER_GPU_BYTE = 2
_MOST_FILES = 1024
log = logging.getLogger(__name__)


@dataclass
class _Load:
    """What is known of one GPU process's reading."""

    largest_bytes: int = 0  # of GPU memory
    grew_at: float = 0
    released_bytes: int = 0
    files: set[File] = field(default_factory=set)  # also those that it has closed


class Checkpoints:
    def __init__(self, mode: Mode, view: HostView) -> None:
        self._mode = mode
        self._view = view
        self._worker = Workers("checkpoints", backlog=1)
        self._loads: dict[Process, _Load] = {}
        self._releasing: asyncio.Future[None] | None = None
        self._has_grown = False  # some process has, since the last look

    def update(self, now: float) -> None:
        """Note which processes have grown past their earlier size, and release checkpoints' cache while any loads."""
        self._loads = {process: self._loads.get(process) or _Load() for process in self._view.tracker.gpu_processes}
        for process, load in self._loads.items():
            counted_bytes = process.gpu.account.counted if process.gpu else 0
            if counted_bytes >= load.largest_bytes + self._view.thresholds.noise_bytes:
                load.largest_bytes = counted_bytes
                load.grew_at = now
                self._has_grown = True
        if self._has_grown and (not self._releasing or self._releasing.done()):
            self._releasing = tasks.spawn(self._release_while_loading())

    async def _release_while_loading(self) -> None:
        """Look at the loading processes whenever one has grown, or the page cache has."""
        least_cached_bytes = self._cached_bytes()
        while loading := self._loading():
            cached_bytes = self._cached_bytes()
            least_cached_bytes = min(least_cached_bytes, cached_bytes)
            if self._has_grown or cached_bytes - least_cached_bytes >= self._view.thresholds.noise_bytes:
                self._has_grown = False
                await self._look_at(loading)
                least_cached_bytes = self._cached_bytes()
            await asyncio.sleep(_LOOK_EVERY_S)
        self._has_grown = False

    def _loading(self) -> dict[Process, _Load]:
        if not self._mode.config.reclaim or not self._mode.acting or not self._view.thresholds.unified:
            return {}
        since = time.monotonic() - _LOADING_FOR_S
        return {
            process: load
            for process, load in self._loads.items()
            if load.grew_at > since and load.released_bytes < _READ_PER_GPU_BYTE * load.largest_bytes
        }

    async def _look_at(self, loading: dict[Process, _Load]) -> None:
        least_bytes = self._view.thresholds.noise_bytes
        in_use = {}
        for process, load in loading.items():
            if self._view.scope.contains(process.pid):
                files = await self._worker.attempt(_WITHIN_S, partial(file_cache.large_files, process.pid, least_bytes))
                in_use[process] = files or set()
                if len(load.files) < _MOST_FILES:
                    load.files |= in_use[process]
        for process, files in in_use.items():
            if loading[process].files and self._is_memfree_low():
                await self._release(process, loading[process])
                loading[process].files = files  # those that it has closed are done with

    async def _release(self, process: Process, load: _Load) -> None:
        """Drop the cache of the files that no other GPU job has open. What went is read off the host's page cache."""
        least_bytes = self._view.thresholds.noise_bytes
        others = [other.pid for other in self._view.tracker.members if other.job is not process.job and other.gpu]
        files = set(load.files)

        def release_unshared() -> None:
            for pid in others:
                files.difference_update(file_cache.large_files(pid, least_bytes))
            file_cache.release(process.stat, files, least_bytes)

        cached_bytes = self._cached_bytes()
        await self._worker.attempt(_WITHIN_S, release_unshared)
        released_bytes = cached_bytes - self._cached_bytes()
        if released_bytes < least_bytes:
            return
        if not load.released_bytes:
            size = format_size(released_bytes)
            log.info(f"MemFree is low while {process.label} loads, so the cache of what it has read goes: {size} now.")
        load.released_bytes += released_bytes

    def _cached_bytes(self) -> int:
        return self._view.host.meminfo().get("Cached", 0)

    def _is_memfree_low(self) -> bool:
        free_bytes = self._view.host.meminfo()["MemFree"] - self._view.trend.level.cma_free
        return free_bytes < _LOW_WARNING_LEVELS * self._view.thresholds.warn_bytes
