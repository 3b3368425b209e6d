"""What a worker needs to size itself: its GPU, its memory, its budget, and the start-up lock.

`device` is a logical GPU, as CUDA numbers them in this process. A wrong one raises BadDevice, and so does an index
on a host with mixed GPU models, unless CUDA_DEVICE_ORDER=PCI_BUS_ID. Nothing here creates a CUDA context.
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from typing import Any, NamedTuple, TypeVar

from . import settings, torch_state, visible
from .gpu_lock import GpuLock
from .log import say
from .visible import BadDevice, Choice, Gpu, Mig

__all__ = [
    "BadDevice",
    "BudgetSpent",
    "DeviceInfo",
    "LockTimeout",
    "NegativeLoad",
    "budget_left",
    "device_info",
    "load_bytes",
    "physical_device",
    "process_bytes",
    "startup_lock",
    "visible_devices",
]

T = TypeVar("T")

_GIB = 1 << 30
_TORCH_CHILD_TIMEOUT_S = 60.0  # Importing torch and initialising CUDA takes seconds.
# The answer is on a line of its own, the last, because importing torch may print too.
_TORCH_CHILD_CODE = """
import json, sys, torch
found = torch.cuda.get_device_properties(int(sys.argv[1]))
print()
print(json.dumps([found.name, found.total_memory, bool(getattr(found, "is_integrated", False))]))
"""


class BudgetSpent(RuntimeError):
    """The process already uses its whole budget."""


class NegativeLoad(ValueError):
    """The process had less GPU memory after a load than before it."""


class LockTimeout(TimeoutError):
    """Another job held the start-up lock for too long."""


class DeviceInfo(NamedTuple):
    """A GPU's properties. None stands for unknown."""

    name: str | None
    total_bytes: int | None
    unified: bool | None
    uuid: str | None
    source: str  # "nvml", "torch" or "unknown"


def visible_devices() -> list[int | str] | None:
    """Parse CUDA_VISIBLE_DEVICES into indices, UUIDs and MIG names. Return None if it is unset, so all are visible."""
    text = os.environ.get(visible.VARIABLE)
    if text is None:
        return None
    try:
        names = visible.parse(text)
    except BadDevice as error:
        raise BadDevice(f"{visible.VARIABLE}={text!r}: {error}") from None
    if len(set(names)) < len(names):
        raise BadDevice(f"{visible.VARIABLE}={text!r} names a device twice")
    return names


def physical_device(device: int = 0) -> int | str:
    """Return the index, UUID or MIG name behind a logical GPU. This needs no NVML."""
    names = visible_devices()
    if device < 0:
        raise BadDevice(f"logical GPU {device} is negative")
    if names is None:
        return device
    if device >= len(names):
        text = os.environ[visible.VARIABLE]
        raise BadDevice(f"there is no logical GPU {device}: {visible.VARIABLE}={text!r} names {len(names)}")
    return names[device]


def process_bytes(device: int = 0) -> int | None:
    """Measure this process's memory on the device, context included: 0 if NVML does not list it, None if unknown.

    In some containers NVML lists no process.
    """
    return _ask_nvml(physical_device(device), _Nvml.process_bytes)


def device_info(device: int = 0) -> DeviceInfo:
    """Describe the device from NVML, or else from torch. On unified memory the total is the host's RAM."""
    from_nvml = _ask_nvml(physical_device(device), _Nvml.device_info)
    if from_nvml is not None and from_nvml.total_bytes is not None:
        return from_nvml
    known = from_nvml or DeviceInfo(None, None, None, None, "unknown")
    from_torch = _ask_torch(device)
    if from_torch is None:
        return known
    own_bytes = 0 if from_torch.is_integrated else from_torch.total_bytes
    return _describe_device(from_torch.name, own_bytes, known.uuid, "torch")


def budget_left(fraction: float, device: int = 0) -> int | None:
    """Return `fraction` of the device's total, less what this process has. None means that either is unknown.

    Raise BudgetSpent if nothing is left.
    """
    if not 0 < fraction <= 1:
        raise ValueError(f"the fraction must be above 0 and at most 1, not {fraction}")
    used = process_bytes(device)
    if used is None:
        return None
    total = device_info(device).total_bytes
    if total is None:
        return None
    budget = int(total * fraction)
    if used >= budget:
        raise BudgetSpent(
            f"this process has {_format_gib(used)} on GPU {device}, which leaves nothing of its budget of "
            f"{_format_gib(budget)}: {fraction:g} of {_format_gib(total)}"
        )
    return budget - used


def load_bytes(before: int | None, after: int | None) -> int | None:
    """Return what a load took, given `process_bytes` before and after it. None means that either is unknown.

    Raise NegativeLoad if the memory fell.
    """
    if before is None or after is None:
        return None
    if after < before:
        raise NegativeLoad(
            f"this process's GPU memory fell during the load, from {_format_gib(before)} to {_format_gib(after)}"
        )
    return after - before


@contextmanager
def startup_lock(device: int = 0, timeout_s: float = 1800.0) -> Iterator[None]:
    """Keep other start-ups, `exec --need` among them, off the physical GPU while this one measures and loads.

    Raise LockTimeout if another job keeps the lock for `timeout_s`.
    """
    name = physical_device(device)
    uuid = _ask_nvml(name, _Nvml.whole_gpu_uuid)  # MIG devices share their GPU's lock.
    uuids = [] if uuid is None else [uuid]  # A worker that cannot tell which GPU it has locks them all.
    lock = GpuLock(settings.runtime_dir(), uuids)
    deadline = time.monotonic() + timeout_s
    waiting = False
    try:
        while not lock.try_acquire():
            if time.monotonic() >= deadline:
                raise LockTimeout(f"another job was still loading on GPU {name} after {timeout_s:g} s")
            if not waiting:
                waiting = True
                say(f"waiting up to {timeout_s:g} s for another job to load on GPU {name}")
            time.sleep(lock.retry_s)
        yield
    finally:
        lock.release()


def _describe_device(name: str, own_bytes: int, uuid: str | None, source: str) -> DeviceInfo:
    """Build a DeviceInfo, given the memory that the device has apart from the host's, which may be 0."""
    if own_bytes and not visible.UNIFIED_NAME.search(name):
        return DeviceInfo(name, own_bytes, False, uuid, source)
    ram_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return DeviceInfo(name, ram_bytes, True, uuid, source)


def _format_gib(size_bytes: int) -> str:
    return f"{size_bytes / _GIB:.2f} GiB ({size_bytes} bytes)"


def _ask_nvml(name: int | str, question: Callable[[_Nvml, Choice], T]) -> T | None:
    """Ask the worker's own pynvml about one physical device. Return None if there is none, or it cannot answer.

    NVML is shut down afterwards. It counts its users, so a session that the worker has open is not affected.
    """
    try:
        import pynvml

        pynvml.nvmlInit()
    except Exception:
        return None
    try:
        nvml = _Nvml(pynvml)
        return question(nvml, nvml.find(name))
    except (pynvml.NVMLError, pynvml.NVMLLibraryMismatchError):
        return None
    finally:
        with suppress(pynvml.NVMLError):
            pynvml.nvmlShutdown()


class _Nvml:
    """The host's GPUs, as an initialised pynvml sees them."""

    def __init__(self, pynvml: Any) -> None:
        self._pynvml = pynvml
        self._handles_by_uuid: dict[str, object] = {}
        self._gpus = [self._read_gpu(index) for index in range(pynvml.nvmlDeviceGetCount())]

    def find(self, name: int | str) -> Choice:
        indices_are_nvml = visible.cuda_order_is_nvml(self._gpus, os.environ)
        return visible.resolve(str(name), self._gpus, indices_are_nvml)[0]

    def whole_gpu_uuid(self, device: Choice) -> str:
        return device.gpu.uuid

    def device_info(self, device: Choice) -> DeviceInfo:
        name = device.gpu.name
        if not name:
            return DeviceInfo(name, None, None, device.uuid, "unknown")
        memory = self._call_if_supported(self._pynvml.nvmlDeviceGetMemoryInfo, self._handles_by_uuid[device.uuid])
        if memory is not None:
            return _describe_device(name, int(memory.total), device.uuid, "nvml")
        if visible.UNIFIED_NAME.search(name):  # NVML gives no figure on GB10.
            return _describe_device(name, 0, device.uuid, "nvml")
        return DeviceInfo(name, None, None, device.uuid, "nvml")

    def process_bytes(self, device: Choice) -> int | None:
        pynvml = self._pynvml
        handle = self._handles_by_uuid[device.uuid]
        listed = pynvml.nvmlDeviceGetComputeRunningProcesses(handle)
        listed += self._call_if_supported(pynvml.nvmlDeviceGetMPSComputeRunningProcesses, handle) or []
        listed += self._call_if_supported(pynvml.nvmlDeviceGetGraphicsRunningProcesses, handle) or []
        sizes = [process.usedGpuMemory for process in listed if process.pid == os.getpid()]
        if not sizes:
            return 0
        known_sizes: list[int] = [size for size in sizes if size is not None]
        return max(known_sizes, default=None)  # Not the sum: each list repeats a process's whole figure.

    def _read_gpu(self, index: int) -> Gpu:
        handle = self._pynvml.nvmlDeviceGetHandleByIndex(index)
        migs = self._read_migs(handle)
        name = _decode(self._pynvml.nvmlDeviceGetName(handle))
        return Gpu(index, self._register_handle(handle), name, tuple(migs))

    def _read_migs(self, gpu_handle: object) -> list[Mig]:
        pynvml = self._pynvml
        current_and_pending_mode = self._call_if_supported(pynvml.nvmlDeviceGetMigMode, gpu_handle)
        if not current_and_pending_mode or not current_and_pending_mode[0]:
            return []
        migs = []
        for index in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(gpu_handle)):
            handle = self._call_if_supported(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, gpu_handle, index)
            if handle:
                gpu_instance = pynvml.nvmlDeviceGetGpuInstanceId(handle)
                compute_instance = pynvml.nvmlDeviceGetComputeInstanceId(handle)
                migs.append(Mig(self._register_handle(handle), gpu_instance, compute_instance))
        return migs

    def _register_handle(self, handle: object) -> str:
        """Remember a device's handle under its UUID, and return the UUID."""
        uuid = _decode(self._pynvml.nvmlDeviceGetUUID(handle))
        self._handles_by_uuid[uuid] = handle
        return uuid

    def _call_if_supported(self, function: Callable[..., Any], *arguments: object) -> Any:
        try:
            return function(*arguments)
        except (self._pynvml.NVMLError, self._pynvml.NVMLLibraryMismatchError):
            return None


def _decode(value: str | bytes) -> str:
    return value.decode() if isinstance(value, bytes) else value  # Older pynvml gives bytes.


class _TorchDevice(NamedTuple):
    name: str
    total_bytes: int
    is_integrated: bool


def _ask_torch(device: int) -> _TorchDevice | None:
    """Get a logical GPU's properties from torch, for a worker that has no NVML."""
    try:
        if torch_state.is_available():
            found = torch_state.torch().cuda.get_device_properties(device)
            return _TorchDevice(found.name, found.total_memory, bool(getattr(found, "is_integrated", False)))
        if not find_spec("torch"):
            return None
        # Asking in this process would initialise CUDA, which breaks it in every later fork.
        child = subprocess.run(
            [sys.executable, "-c", _TORCH_CHILD_CODE, str(device)],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_TORCH_CHILD_TIMEOUT_S,
            check=True,
        )
        last_line = child.stdout.splitlines()[-1]
        return _TorchDevice(*json.loads(last_line))
    except Exception:  # torch reports a missing device or driver in many ways.
        return None
