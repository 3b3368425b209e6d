"""NVML's figures, from a helper process that is never waited for."""

from collections.abc import Sequence

import msgspec

from watchdogd.base.children import ChildFailed, module_command, output_of
from worker_shim import visible

HELPER = "watchdogd.host.sensors.nvml_helper"


class Instance(msgspec.Struct, frozen=True):
    """A MIG device."""

    uuid: str
    gpu_instance: int
    compute_instance: int
    total_bytes: int | None = None
    used_bytes: int | None = None
    processes: dict[int, int | None] = {}


class Device(msgspec.Struct, frozen=True):
    """A GPU. `processes` has the bytes of each PID. A size is None where the driver does not give it."""

    index: int
    uuid: str
    name: str
    minor: int | None = None
    total_bytes: int | None = None
    used_bytes: int | None = None
    processes: dict[int, int | None] = {}
    instances: list[Instance] = []
    graphics_pids: list[int] = []


class Reading(msgspec.Struct, frozen=True):
    """One answer of the helper."""

    driver: str = ""
    devices: list[Device] = []
    error: str = ""
    absent: bool = False  # the error says that this host has no NVIDIA driver


def catalogue(devices: Sequence[Device]) -> list[visible.Gpu]:
    """Convert devices to the form in which --gpus and CUDA_VISIBLE_DEVICES are resolved."""
    gpus = []
    for device in devices:
        migs = tuple(visible.Mig(part.uuid, part.gpu_instance, part.compute_instance) for part in device.instances)
        gpus.append(visible.Gpu(device.index, device.uuid, device.name, migs))
    return gpus


def decode(line: bytes) -> Reading:
    """Parse one answer of the helper."""
    try:
        return msgspec.json.decode(line, type=Reading)
    except ValueError:
        return Reading(error="its helper process ended")


def read_once(deadline_s: float) -> Reading:
    """Get one reading from a helper that then ends, as the commands do."""
    try:
        return decode(output_of(module_command(HELPER), deadline_s, feed=b"\n"))
    except ChildFailed as error:
        return Reading(error=str(error))
