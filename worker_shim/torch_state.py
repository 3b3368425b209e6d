"""Reads the worker's own torch without importing it, initialising CUDA or creating a context.

Every call names its device: a new thread's current device is 0, whichever one the worker uses.
"""

from __future__ import annotations

import os
import sys
import time
from typing import Any


def torch() -> Any:
    return sys.modules["torch"]


def why_unavailable() -> str | None:
    is_initialized = getattr(sys.modules.get("torch.cuda"), "is_initialized", None)
    if is_initialized is None:
        return "the process has not imported torch"
    return None if is_initialized() else "torch has not initialised CUDA in this process"


def is_available() -> bool:
    return why_unavailable() is None


def package_dir() -> str:
    return os.path.dirname(str(torch().__file__))


def devices_in_use() -> list[int]:
    has_context = torch()._C._cuda_hasPrimaryContext
    return [index for index in range(torch().cuda.device_count()) if has_context(index)]


def device_counters(index: int) -> dict[str, int]:
    stats = torch().cuda.memory_stats_as_nested_dict(index)
    allocated, reserved = stats["allocated_bytes"]["all"], stats["reserved_bytes"]["all"]
    return {
        "device": index,
        "allocated": allocated["current"],
        "reserved": reserved["current"],
        "max_allocated": allocated["peak"],
        "max_reserved": reserved["peak"],
        "alloc_retries": stats["num_alloc_retries"],
        "ooms": stats["num_ooms"],
    }


def counters() -> dict[str, Any]:
    devices = [device_counters(index) for index in devices_in_use()]
    return {
        "version": 1,
        "pid": os.getpid(),
        "ts": time.time(),
        "allocated": sum(device["allocated"] for device in devices),
        "reserved": sum(device["reserved"] for device in devices),
        "devices": devices,
    }


def snapshot() -> dict[str, Any]:
    result: dict[str, Any] = torch().cuda.memory._snapshot()
    return result
