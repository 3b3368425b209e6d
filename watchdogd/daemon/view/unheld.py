"""Finds the memory that no job holds, when it is why the host or a GPU is short."""

import math
import time
from collections.abc import Iterable
from functools import partial
from pathlib import Path

from watchdogd.base.text import printable
from watchdogd.daemon.view.breakdown import Breakdown
from watchdogd.daemon.view.tracker import Tracker
from watchdogd.evidence.facts import UnheldOnGpu, UnheldRam
from watchdogd.host import attribution
from watchdogd.host.sensors import tmpfs
from watchdogd.host.sensors.host import Host
from watchdogd.host.sensors.nvml import Device
from watchdogd.host.thresholds import Thresholds

_MOST_ITEMS = 3  # files or PIDs that a message names
_LIST_WITHIN_S = 0.5
_LIST_EVERY_S = 10.0


class Unheld:
    """Explains a shortage by what belongs to no job: tmpfs files, huge pages, or a dead process's GPU memory."""

    def __init__(self, host: Host, tracker: Tracker, breakdown: Breakdown, proc_root: Path) -> None:
        self._host = host
        self._tracker = tracker
        self._breakdown = breakdown
        self._proc_root = proc_root
        self._items: list[tuple[str, int]] = []  # the largest in RAM-backed filesystems, with their sizes
        self._listed_at = -math.inf
        self._gone: set[int] = set()

    def note_listed(self, pids: Iterable[int]) -> None:
        """Note which of the PIDs in the driver's answer have no process. One that ends later did hold its memory."""
        self._gone = set(pids) - {process.pid for process in self._tracker.gpu_processes}

    async def list_items(self, thresholds: Thresholds) -> None:
        """List the largest files in RAM for `explain` to name, if there can be any that matter."""
        if time.monotonic() - self._listed_at < _LIST_EVERY_S:
            return
        meminfo = self._host.meminfo()
        if max(meminfo.get("Shmem", 0), meminfo.get("Hugetlb", 0)) < thresholds.reserve_bytes:
            return
        self._listed_at = time.monotonic()
        list_largest = partial(tmpfs.largest, self._proc_root, _MOST_ITEMS)
        items = await self._tracker.inspector.readers.attempt(_LIST_WITHIN_S, list_largest)
        self._items = items or []

    def explain(self, short_bytes: int, held_bytes: int, thresholds: Thresholds) -> UnheldRam | None:
        """Return the RAM that no job holds, if that is why the host is short for a job that has `held_bytes`."""
        unheld = attribution.unheld(self._host.meminfo(), self._breakdown.parts(), self._tracker.members)
        parts = attribution.to_blame(unheld, short_bytes, held_bytes, thresholds.total_bytes, thresholds.reserve_bytes)
        if not parts:
            return None
        items = {}
        is_recent = time.monotonic() - self._listed_at < 2 * _LIST_EVERY_S
        if is_recent and parts.keys() & {"tmpfs", "huge_pages"}:
            items = {printable(name): size for name, size in self._items if size >= thresholds.noise_bytes}
        return UnheldRam(parts, items)

    def explain_gpu(self, device: Device, wanted_bytes: int) -> UnheldOnGpu | None:
        """Return the memory on a discrete GPU that no process holds, if that is why `wanted_bytes` do not fit."""
        free_bytes = (device.total_bytes or 0) - (device.used_bytes or 0)
        size = attribution.unheld_on_gpu(device, self._gone, wanted_bytes - free_bytes)
        if not size:
            return None
        dead_pids = sorted(self._gone & device.processes.keys())
        return UnheldOnGpu(device.index, size, dead_pids[:_MOST_ITEMS])
