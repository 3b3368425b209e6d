"""The shim's hooks in torch: the memory cap, allocation recording, and what happens on an out-of-memory error.

They come into force after torch initialises CUDA and before its first allocation.
"""

from __future__ import annotations

import functools
import os
import re
import sys
import threading
from collections.abc import Callable
from typing import Any

from . import torch_cache, torch_state
from .dump import write_pickle
from .files import atomic_write
from .imports import when_imported
from .log import guarded, say
from .settings import Settings
from .threads import format_frames, main_thread_frame
from .torch_state import torch

# The oldest release known to set the cap with no CUDA call. No feature test can tell without making one.
_CONTEXT_FREE_CAP_SINCE = (2, 13)
_MIB = 1 << 20


class TorchSetup:
    """Installs the hooks. A forked child inherits it as it is, with the import hook and torch's queued calls."""

    def __init__(
        self,
        settings: Settings,
        device: int | None,
        report_oom: Callable[[int], None],
        refusal_note: Callable[[], str],
    ) -> None:
        self._device = device
        self._report_oom = report_oom
        self._refusal_note = refusal_note
        self._cap = _MemoryCap(settings.fraction) if settings.fraction else None
        self._trace = _OomTrace(settings.trace_dir, settings.trace_entries) if settings.trace_dir else None

    def install(self) -> None:
        when_imported("torch.cuda", self._on_import)

    def chosen_device(self) -> int | None:
        """Return the device that was given to arm(), if one was."""
        return self._device

    def choose_device(self, device: int) -> None:
        self._device = device
        if self._cap and torch_state.is_available():
            self._cap.apply(device)

    def cap_new_devices(self) -> None:
        if self._cap and torch_state.is_available():
            self._cap.cap_new_devices()

    def _on_import(self, cuda: Any) -> None:
        if self._cap:
            with guarded("TORCH_MEM_FRACTION"):
                self._cap.hook_set_device()
        with guarded("following graph captures"):
            torch_cache.follow_captures(cuda.CUDAGraph)
        with guarded("waiting for CUDA to initialise"):
            cuda._lazy_call(self._on_cuda_init)

    def _on_cuda_init(self) -> None:
        # Every step is guarded: an exception would leave the worker's CUDA half initialised.
        if self._cap:
            self._cap.apply(self._device)
        if self._trace:
            self._trace.start()
        with guarded("preparing to explain out-of-memory errors"):
            self._hook_error_message(torch().cuda.OutOfMemoryError)
        with guarded("observing out-of-memory errors"):
            if torch().cuda.get_allocator_backend() == "native":  # The other back ends have no observers.
                torch()._C._cuda_attach_out_of_memory_observer(self._on_oom)

    def _on_oom(self, device: int, size_bytes: int, limit_bytes: int, free_bytes: int) -> None:
        """Delay torch's error until the daemon has its snapshot, because the job will next free everything or exit."""
        with guarded("reporting an out-of-memory error"):  # An exception would replace torch's own.
            self._report_oom(size_bytes)

    def _hook_error_message(self, error_type: Any) -> None:
        """Add the daemon's note of a refusal to torch's OutOfMemoryError, whose own message says that memory is free.

        torch raises the error from C++, so its constructor is the only hook. It keeps its class and its one argument.
        """
        original_init = error_type.__init__

        def init(error: BaseException, *arguments: object, **options: object) -> None:
            original_init(error, *arguments, **options)
            with guarded("explaining an out-of-memory error"):
                self._append_refusal_note(error)

        error_type.__init__ = init

    def _append_refusal_note(self, error: BaseException) -> None:
        # This changes the message and does not use add_note(): Python 3.10 has none, and servers log only str(error).
        if len(error.args) != 1 or not isinstance(error.args[0], str):
            return
        message = error.args[0]
        note = self._refusal_note()
        if note and note not in message:
            error.args = (f"{message}\n{note}",)


class _MemoryCap:
    """TORCH_MEM_FRACTION. When CUDA initialises, the worker has usually not chosen its device yet.

    Where capping a device creates no context, every device is capped at once. Otherwise each is capped as it comes
    into use, so that the shim puts no context on a GPU that the worker never uses.
    """

    def __init__(self, fraction: float) -> None:
        self._fraction = fraction
        self._capped: set[int] = set()
        self._caps_on_first_use = False

    def hook_set_device(self) -> None:
        """Cap each device as the worker selects it. Call this early, since set_device often initialises CUDA."""
        set_device = getattr(torch()._C, "_cuda_setDevice", None)  # CPU builds have none.
        if set_device is None or _cap_is_context_free():
            return

        @functools.wraps(set_device)
        def set_device_and_cap(index: int) -> None:
            set_device(index)
            self.cap_new_devices()

        torch()._C._cuda_setDevice = set_device_and_cap

    def apply(self, device: int | None) -> None:
        """Cap `device`, or with None whichever devices the worker may use. CUDA must be initialised."""
        with guarded("TORCH_MEM_FRACTION"):
            count = torch().cuda.device_count()
            if device is not None:
                if device >= count:
                    raise ValueError(f"there is no device {device}")
                self._cap(device)
            elif count == 1 or _cap_is_context_free():
                for index in range(count):
                    self._cap(index)
            else:
                self._caps_on_first_use = True
        self.cap_new_devices()

    def cap_new_devices(self) -> None:
        """Cap the devices that have come into use, if they could not be capped beforehand."""
        if not self._caps_on_first_use:
            return
        with guarded("TORCH_MEM_FRACTION"):
            for index in torch_state.devices_in_use():
                self._cap(index)

    def _cap(self, index: int) -> None:
        if index in self._capped:
            return
        cuda = torch().cuda
        if _cap_is_context_free():
            cuda.set_per_process_memory_fraction(self._fraction, index)
        else:
            with cuda.device(index):  # These versions switch to the device and stay there.
                cuda.set_per_process_memory_fraction(self._fraction, index)
        self._capped.add(index)


def _cap_is_context_free() -> bool:
    """Check whether this torch can cap a device without creating a context on it."""
    numbers = re.findall(r"[0-9]+", str(torch().__version__))
    release = tuple(int(number) for number in numbers[:2])
    if release < _CONTEXT_FREE_CAP_SINCE:
        return False
    return bool(torch().cuda.get_allocator_backend() == "native")


class _OomTrace:
    """TORCH_MEM_TRACE_DIR: records allocations, logs each out-of-memory error, and saves a snapshot at the first."""

    def __init__(self, folder: str, max_entries: int) -> None:
        self._folder = folder
        self._max_entries = max_entries
        self._first_oom = threading.Lock()  # Taken once and never released, so that one thread is the first.

    def start(self) -> None:
        """Start recording. CUDA must be initialised."""
        with guarded("TORCH_MEM_TRACE_DIR: recording allocations"):
            # C++ stacks raise, or cost 0.5 ms an allocation, on aarch64 before torch 2.13.
            torch().cuda.memory._record_memory_history(
                enabled="all", context="alloc", stacks="python", max_entries=self._max_entries
            )
        with guarded("TORCH_MEM_TRACE_DIR: observing out-of-memory errors"):
            torch()._C._cuda_attach_out_of_memory_observer(self._on_oom)

    def _on_oom(self, device: int, size_bytes: int, limit_bytes: int, free_bytes: int) -> None:
        """Log the error with its stack. torch calls this on the allocating thread."""
        with guarded("reporting an out-of-memory error"):  # An exception would replace torch's own.
            frame = sys._getframe().f_back
            heading = "Allocating stack"
            if frame is None:  # Autograd's threads run no Python. The main thread is then in backward().
                frame = main_thread_frame()
                heading = "Main thread's stack"
            stack = format_frames(frame).rstrip()
            say(
                f"CUDA out of memory on device {device}: requested {_format_mib(size_bytes)}, "
                f"free {_format_mib(free_bytes)}, limit {_format_mib(limit_bytes)}. "
                f"{heading} (most recent call first):\n{stack}"
            )
            if self._first_oom.acquire(blocking=False):
                self._write_snapshot()

    def _write_snapshot(self) -> None:
        path = os.path.join(self._folder, f"mem-snapshot-pid{os.getpid()}.pickle")
        with atomic_write(path) as file:
            write_pickle(torch_state.snapshot(), file)
        say(f"wrote {path}")


def _format_mib(size_bytes: int) -> str:
    return f"{size_bytes / _MIB:.1f} MiB ({size_bytes} bytes)"
