"""The helper process that asks NVML: one JSON line out for each line in.

NVML can block for minutes, uninterruptibly, while the driver allocates.
"""

import json
import sys
from collections.abc import Callable
from typing import Any

import pynvml

_ABSENT = (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, pynvml.NVML_ERROR_DRIVER_NOT_LOADED)


def _optional(call: Callable[..., Any], *arguments: object) -> Any:
    try:
        return call(*arguments)
    except pynvml.NVMLError as error:
        if error.value in (pynvml.NVML_ERROR_GPU_IS_LOST, pynvml.NVML_ERROR_UNINITIALIZED):
            raise
    except pynvml.NVMLLibraryMismatchError:
        pass
    return None


def _usage(handle: object) -> dict[str, Any]:
    memory = _optional(pynvml.nvmlDeviceGetMemoryInfo, handle)
    processes: dict[int, int | None] = {}
    for kind in ("Compute", "Graphics", "MPSCompute"):
        for process in _optional(getattr(pynvml, f"nvmlDeviceGet{kind}RunningProcesses"), handle) or ():
            # Each list repeats a process's whole figure, so they are merged and not added.
            sizes = (size for size in (process.usedGpuMemory, processes.get(process.pid)) if size is not None)
            processes[process.pid] = max(sizes, default=None)
    return {
        "uuid": pynvml.nvmlDeviceGetUUID(handle),
        "total_bytes": memory.total if memory else None,
        "used_bytes": memory.used if memory else None,
        "processes": processes,
    }


def _instances(handle: object) -> list[dict[str, Any]]:
    mode = _optional(pynvml.nvmlDeviceGetMigMode, handle)
    places = range(pynvml.nvmlDeviceGetMaxMigDeviceCount(handle) if mode and mode[0] else 0)
    parts = (_optional(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, handle, place) for place in places)
    return [
        _usage(part)
        | {
            "gpu_instance": pynvml.nvmlDeviceGetGpuInstanceId(part),
            "compute_instance": pynvml.nvmlDeviceGetComputeInstanceId(part),
        }
        for part in parts
        if part
    ]


def _describe(handle: object, index: int) -> dict[str, Any]:
    device, instances = _usage(handle), _instances(handle)
    # Under MIG the whole GPU answers only a privileged caller.
    for instance in instances:
        device["processes"] = instance["processes"] | device["processes"]
    return device | {
        "index": index,
        "name": pynvml.nvmlDeviceGetName(handle),
        "minor": _optional(pynvml.nvmlDeviceGetMinorNumber, handle),
        "instances": instances,
    }


def main() -> None:
    initialised = False
    for _ in sys.stdin:
        try:
            if not initialised:
                pynvml.nvmlInit()
            indices = range(pynvml.nvmlDeviceGetCount())
            devices = [_describe(pynvml.nvmlDeviceGetHandleByIndex(index), index) for index in indices]
            reading = {"driver": pynvml.nvmlSystemGetDriverVersion(), "devices": devices}
            # An open NVML blocks a GPU reset and the unloading of the driver.
            initialised = any(device["processes"] for device in devices)
            if not initialised:
                pynvml.nvmlShutdown()
        except (pynvml.NVMLError, pynvml.NVMLLibraryMismatchError) as error:
            # The library is never unloaded, so only a new process recovers from a driver upgrade.
            print(json.dumps({"error": str(error), "absent": getattr(error, "value", None) in _ABSENT}), flush=True)
            return
        print(json.dumps(reading), flush=True)


if __name__ == "__main__":
    main()
