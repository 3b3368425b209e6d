"""Reads the worker's own torch without importing it, initialising CUDA or creating a context.

Every call names its device, because a new thread's current device is 0, whichever one the worker uses.
"""

from __future__ import annotations

import json
import os
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from .files import atomic_write
from .log import guarded
from .threads import ShimThread, worker_is_in_kernel

_STATS_RETRY_S = 0.5  # When no sample could be taken, so that the first one does not wait a whole interval.

_threads_in_snapshot: set[int] = set()


def torch() -> Any:
    return sys.modules["torch"]


def why_unavailable() -> str | None:
    """Say why torch's CUDA state cannot be read, or return None if it can."""
    is_initialized = getattr(sys.modules.get("torch.cuda"), "is_initialized", None)
    if is_initialized is None:
        return "the process has not imported torch"
    if not is_initialized():
        return "torch has not initialised CUDA in this process"
    return None


def is_available() -> bool:
    return why_unavailable() is None


def package_dir() -> str:
    return os.path.dirname(str(torch().__file__))


def devices_in_use() -> list[int]:
    """List the devices on which this process has a context."""
    has_context = torch()._C._cuda_hasPrimaryContext
    return [index for index in range(torch().cuda.device_count()) if has_context(index)]


def counters() -> dict[str, Any]:
    """Read the content of counters.json."""
    devices = [_device_counters(index) for index in devices_in_use()]
    return {
        "version": 1,
        "pid": os.getpid(),
        "ts": time.time(),
        "allocated": sum(device["allocated"] for device in devices),
        "reserved": sum(device["reserved"] for device in devices),
        "devices": devices,
    }


def _device_counters(index: int) -> dict[str, int]:
    stats = torch().cuda.memory_stats_as_nested_dict(index)
    allocated = stats["allocated_bytes"]["all"]
    reserved = stats["reserved_bytes"]["all"]
    return {
        "device": index,
        "allocated": allocated["current"],
        "reserved": reserved["current"],
        "max_allocated": allocated["peak"],
        "max_reserved": reserved["peak"],
        "alloc_retries": stats["num_alloc_retries"],
        "ooms": stats["num_ooms"],
    }


def snapshot() -> dict[str, Any]:
    """Take torch's memory snapshot without importing anything, since memory may be short."""
    lazy_importer = vars(torch()).get("__getattr__")
    if lazy_importer and not isinstance(lazy_importer, _InductorBlocker):
        torch().__getattr__ = _InductorBlocker(lazy_importer)
    _threads_in_snapshot.add(threading.get_ident())
    try:
        result: dict[str, Any] = torch().cuda.memory._snapshot()
        return result
    finally:
        _threads_in_snapshot.discard(threading.get_ident())


class _InductorBlocker:
    """Wraps torch's module-level `__getattr__`, to hide `torch._inductor` from a thread that is taking a snapshot.

    For each recorded stack, torch asks whether it has `_inductor`, and asking imports some 900 modules.
    """

    def __init__(self, lazy_importer: Callable[[str], Any]) -> None:
        self._lazy_importer = lazy_importer

    def __call__(self, name: str) -> Any:
        if name == "_inductor" and threading.get_ident() in _threads_in_snapshot:
            raise AttributeError(name)
        return self._lazy_importer(name)


class StatsFile(ShimThread):
    """Keeps a file of torch's counters in TORCH_MEM_STATS_DIR up to date.

    It is a thread of its own, since cudaMemGetInfo and the disk can both stall.
    """

    def __init__(self, folder: str, interval_s: float, chosen_device: Callable[[], int | None]) -> None:
        super().__init__("worker_shim-stats")
        self._path = os.path.join(folder, f"mem-stats-pid{os.getpid()}.json")
        self._interval_s = min(interval_s, threading.TIMEOUT_MAX)
        self._chosen_device = chosen_device

    def run(self) -> None:
        delay_s = 0.0
        while not self.stopping.wait(delay_s):
            delay_s = self._interval_s
            with guarded("TORCH_MEM_STATS_DIR"):
                sample = self._take_sample()
                if sample is None:
                    delay_s = min(delay_s, _STATS_RETRY_S)
                    continue
                with atomic_write(self._path) as file:
                    file.write(json.dumps(sample).encode() + b"\n")

    def _take_sample(self) -> dict[str, float] | None:
        """Sample the device given to arm(), or else the one where torch has reserved most, if that is safe now."""
        if not is_available() or worker_is_in_kernel():
            return None
        chosen = self._chosen_device()
        devices = devices_in_use()  # On any other device, mem_get_info would create a context.
        if chosen is not None:
            devices = [index for index in devices if index == chosen]
        if not devices:
            return None
        candidates = [_device_counters(index) for index in devices]
        busiest = max(candidates, key=lambda device: (device["reserved"], device["max_reserved"]))
        free_bytes, total_bytes = torch().cuda.mem_get_info(busiest["device"])
        return {
            "pid": os.getpid(),
            "ts": time.time(),
            "allocated": busiest["allocated"],
            "reserved": busiest["reserved"],
            "max_reserved": busiest["max_reserved"],
            "device_free": free_bytes,
            "device_total": total_bytes,
        }
