"""Memory that no job holds, put into words for when it is why the host or a GPU is short."""

import math
import time
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

from watchdogd.base.text import printable
from watchdogd.base.units import format_size
from watchdogd.daemon.view.breakdown import Breakdown
from watchdogd.daemon.view.tracker import Tracker
from watchdogd.host import attribution
from watchdogd.host.sensors import tmpfs
from watchdogd.host.sensors.host import Host
from watchdogd.host.sensors.nvml import Device
from watchdogd.host.thresholds import Thresholds

_NAMES = {
    "tmpfs": "tmpfs and shared memory",
    "huge_pages": "huge pages",
    "driver_pool": "the driver's pool",
    "kernel": "the kernel",
}
_ITEMS = 3
_LIST_WITHIN_S, _LIST_EVERY_S = 0.5, 10.0


class Unheld:
    def __init__(self, host: Host, tracker: Tracker, breakdown: Breakdown, proc_root: Path) -> None:
        self._host, self._tracker, self._breakdown = host, tracker, breakdown
        self._list = partial(tmpfs.largest, proc_root, _ITEMS)
        self._items: list[tuple[str, int]] = []
        self._listed_at = -math.inf
        self._gone: set[int] = set()

    def note_listed(self, pids: Iterable[int]) -> None:
        """Note which of the PIDs in the driver's answer have no process. One that ends later did hold its memory."""
        self._gone = set(pids) - {process.pid for process in self._tracker.gpu_processes}

    async def list_items(self, thresholds: Thresholds) -> None:
        """Finds the names for `explain`, if there can be any worth giving."""
        if time.monotonic() - self._listed_at >= _LIST_EVERY_S:
            meminfo = self._host.meminfo()
            if max(meminfo.get("Shmem", 0), meminfo.get("Hugetlb", 0)) >= thresholds.reserve_bytes:
                self._listed_at = time.monotonic()
                self._items = await self._tracker.inspector.readers.attempt(_LIST_WITHIN_S, self._list) or []

    def explain(self, short_bytes: int, held_bytes: int, thresholds: Thresholds) -> tuple[str, dict[str, Any]]:
        """Sentences to add to an alert, and their details. Both are empty if such memory is not to blame."""
        unheld = attribution.unheld(self._host.meminfo(), self._breakdown.parts(), self._tracker.members)
        parts = attribution.to_blame(unheld, short_bytes, held_bytes, thresholds.total_bytes, thresholds.reserve_bytes)
        if not parts:
            return "", {}
        items = {}
        is_recent = time.monotonic() - self._listed_at < 2 * _LIST_EVERY_S
        if is_recent and parts.keys() & {"tmpfs", "huge_pages"}:
            items = {printable(name): size for name, size in self._items if size >= thresholds.noise_bytes}
        text = ""
        if places := [f"{format_size(size)} in {_NAMES[name]}" for name, size in parts.items() if name in _NAMES]:
            text += f" RAM that no GPU job holds: {', '.join(places)}."
        if largest := [f"{name} ({format_size(size)})" for name, size in items.items()]:
            text += f" The largest there: {', '.join(largest)}."
        if "unexplained" in parts:
            # Not said to be nobody's: it may be a job's that neither the probes nor NVML can see.
            text += f" A driver has {format_size(parts['unexplained'])} of RAM that is counted for no process."
        return text, {"unheld": parts, "largest_unheld": items}

    def explain_gpu(self, device: Device, wanted_bytes: int) -> tuple[str, dict[str, Any]]:
        """Do as `explain` does, for a discrete GPU."""
        free_bytes = (device.total_bytes or 0) - (device.used_bytes or 0)
        size = attribution.unheld_on_gpu(device, self._gone, wanted_bytes - free_bytes)
        if not size:
            return "", {}
        text = f" {format_size(size)} of GPU {device.index} is in use by no process that can be seen."
        if gone := sorted(self._gone & device.processes.keys())[:_ITEMS]:
            text += f" The driver lists PID {', '.join(map(str, gone))}, dead or of another PID namespace."
        return text, {"unheld": {"gpu": size}}
