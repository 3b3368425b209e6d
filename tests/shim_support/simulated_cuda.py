"""A simulated GPU under real CPU torch.

Only the native `torch._C._cuda_*` bindings are replaced. torch's own Python layer (lazy initialisation,
its queue of calls, argument checks) and its stack capture run for real. No memory is taken.

    gpu = simulated_cuda.install()
    block = gpu.allocate(64 << 20)
"""

import ctypes
import math
import os
import threading
from collections import deque
from types import SimpleNamespace

import torch
from torch._C._profiler import gather_traceback, symbolize_tracebacks

from .kernel_stall import sleep_uninterruptibly

SEGMENT_BYTES = 2 << 20
FIRST_ADDRESS = 1 << 40


def install(devices=1, total_bytes=1 << 30, backend="native", version=None):
    """Put a simulated GPU under torch. A `version` imitates a release before 2.13, whose memory cap makes a context."""
    gpu = SimulatedGpu(devices, total_bytes, backend, cap_makes_context=bool(version) or backend != "native")
    if version:
        torch.__version__ = version
    for name, binding in gpu.bindings().items():
        setattr(torch._C, f"_cuda_{name}", binding)
    cuda = torch.cuda
    cuda._cudart = SimpleNamespace(cudaMemGetInfo=gpu.mem_get_info)
    cuda._exchange_device = gpu.exchange_device
    cuda._maybe_exchange_device = lambda index: gpu.exchange_device(index, make_context=False)
    cuda._is_in_bad_fork = lambda: gpu.initialised_in not in (None, os.getpid())
    return gpu


class SimulatedGpu:
    """Each block has its own segment. Freed segments stay reserved, as in torch's cache."""

    def __init__(self, devices, total_bytes, backend, cap_makes_context):
        self.devices = devices
        self.total_bytes = total_bytes
        self.backend = backend
        self.initialised_in = None
        self.contexts = set()
        self.fractions = {}
        self.recording = None
        self.observers = []
        self._cap_makes_context = cap_makes_context
        self._segments = []
        self._traces = [deque(maxlen=0) for _ in range(devices)]
        self._ooms = 0
        self._thread = threading.local()
        self._is_stalled = False

    def allocate(self, size, device=None):
        torch.cuda._lazy_init()
        if device is None:
            device = self._current_device()
        self.contexts.add(device)
        rounded = math.ceil(size / SEGMENT_BYTES) * SEGMENT_BYTES
        limit = int(self.total_bytes * self.fractions.get(device, 1.0))
        if self._reserved(device) + rounded > limit:
            self._ooms += 1
            free = self.total_bytes - self._reserved(device)
            self._trace(device, "oom", rounded, [], device_free=free)
            for observer in self.observers:
                observer(device, rounded, limit, free)
            raise torch.OutOfMemoryError("simulated CUDA out of memory")
        frames = self._frames()
        address = FIRST_ADDRESS + sum(segment["total_size"] for segment in self._segments)
        segment = {
            "device": device,
            "address": address,
            "total_size": rounded,
            "used": size,
            "frames": frames,
        }
        self._segments.append(segment)
        self._trace(device, "segment_alloc", rounded, frames, addr=address)
        self._trace(device, "alloc", size, frames, addr=address)
        return segment

    def free(self, segment):
        for action in ("free_requested", "free_completed"):
            self._trace(segment["device"], action, segment["used"], [], addr=segment["address"])
        segment.update(used=0, frames=[])

    def stall_in_allocator(self, fifo=None):
        """Block for ever as a stuck cudaMalloc does: with the allocator's lock held and the GIL released.

        With a FIFO from stall_gate() the sleep is uninterruptible, which the shim can see and avoid.
        """
        self._is_stalled = True
        os.write(2, b"simulated GPU: stalled in the allocator\n")
        if fifo:
            sleep_uninterruptibly(fifo)
        threading.Event().wait()

    def exchange_device(self, index, make_context=True):
        previous = self._current_device()
        self._thread.device = index
        if make_context:
            self.contexts.add(index)
        return previous

    def mem_get_info(self, device):
        self.contexts.add(device)
        return self.total_bytes - self._reserved(device), self.total_bytes

    def bindings(self):
        return {
            "init": self._initialise,
            "getDeviceCount": lambda: self.devices,
            "getDevice": self._current_device,
            "setDevice": self._set_device,
            "hasPrimaryContext": lambda index: index in self.contexts,
            "getAllocatorBackend": lambda: self.backend,
            "setMemoryFraction": self._set_fraction,
            "record_memory_history": self._record,
            "attach_out_of_memory_observer": self._attach,
            "memoryStats": self._stats,
            "memorySnapshot": self._snapshot,
        }

    def _initialise(self):
        self.initialised_in = os.getpid()

    def _current_device(self):
        return getattr(self._thread, "device", 0)

    def _set_device(self, index):
        torch.cuda._lazy_init()
        self.exchange_device(index)

    def _set_fraction(self, fraction, device):
        if self._cap_makes_context:
            self.exchange_device(device)
        self.fractions[device] = fraction

    def _record(self, enabled, context, stacks, max_entries, *_):
        self._require_native()
        self.recording = {
            "enabled": enabled,
            "context": context,
            "stacks": stacks,
            "max_entries": max_entries,
        }
        self._traces = [deque(maxlen=max_entries) for _ in range(self.devices)]

    def _attach(self, observer):
        self._require_native()
        self.observers.append(observer)

    def _require_native(self):
        if self.backend != "native":
            raise RuntimeError(f"{self.backend} does not support this")

    def _frames(self):
        if not self.recording:
            return []
        (frames,) = symbolize_tracebacks([gather_traceback(python=True, script=False, cpp=False)])
        return [frame for frame in frames if frame["filename"] != __file__]

    def _trace(self, device, action, size, frames, **where):
        entry = {"action": action, "size": size, "stream": 0, "time_us": 0, "frames": frames, **where}
        self._traces[device].append(entry)

    def _reserved(self, device):
        return sum(segment["total_size"] for segment in self._segments if segment["device"] == device)

    def _wait_for_allocator(self):
        while self._is_stalled:
            ctypes.PyDLL(None).pause()  # The real bindings wait with the GIL held too.

    def _stats(self, device):
        self._wait_for_allocator()
        allocated = sum(segment["used"] for segment in self._segments if segment["device"] == device)
        reserved = self._reserved(device)
        return {
            "allocated_bytes": {"all": {"current": allocated, "peak": allocated}},
            "reserved_bytes": {"all": {"current": reserved, "peak": reserved}},
            "num_alloc_retries": 0,
            "num_ooms": self._ooms,
        }

    def _snapshot(self, _pool=None):
        self._require_native()
        self._wait_for_allocator()
        return {
            "segments": [_describe(segment) for segment in self._segments],
            "device_traces": [list(trace) for trace in self._traces],
            "allocator_settings": {},
            "external_annotations": [],
        }


def _describe(segment):
    """Describe a segment as torch's snapshot does."""
    address = segment["address"]
    used = segment["used"]
    total = segment["total_size"]
    parts = [
        (address, used, "active_allocated", segment["frames"]),
        (address + used, total - used, "inactive", []),
    ]
    return {
        "device": segment["device"],
        "address": address,
        "total_size": total,
        "allocated_size": used,
        "active_size": used,
        "requested_size": used,
        "stream": 0,
        "segment_type": "large",
        "segment_pool_id": (0, 0),
        "is_expandable": False,
        "frames": segment["frames"],
        "blocks": [
            {"address": start, "size": size, "requested_size": size, "state": state, "frames": frames}
            for start, size, state, frames in parts
            if size
        ],
    }
