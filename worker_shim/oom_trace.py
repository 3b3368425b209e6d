"""TORCH_MEM_TRACE_DIR: allocation recording, and a report on each of torch's out-of-memory errors."""

from __future__ import annotations

import os
import sys
import threading

from . import torch_state
from .dump import write_pickle
from .files import atomic_write
from .log import guarded, say
from .stacks import current_frames, format_frames


class OomTrace:
    def __init__(self, folder: str, entries: int) -> None:
        self._folder = folder
        self._entries = entries
        self._first_oom = threading.Lock()

    def start(self) -> None:
        """Call once CUDA is initialised, or from torch's queue of calls that wait for that."""
        torch = torch_state.torch()
        with guarded("TORCH_MEM_TRACE_DIR: recording allocations"):
            # C++ stacks raise, or cost 0.5 ms an allocation, on aarch64 before torch 2.13.
            torch.cuda.memory._record_memory_history(
                enabled="all", context="alloc", stacks="python", max_entries=self._entries
            )
        with guarded("TORCH_MEM_TRACE_DIR: observing out-of-memory errors"):
            torch._C._cuda_attach_out_of_memory_observer(self._on_oom)

    def _on_oom(self, device: int, size: int, limit: int, free: int) -> None:
        """Runs on the allocating thread. An exception here would replace torch's OutOfMemoryError."""
        with guarded("reporting an out-of-memory error"):
            frame, whose = sys._getframe().f_back, "Allocating stack"
            if frame is None:  # Autograd's threads run no Python; the main thread is then in backward().
                frame, whose = current_frames().get(threading.main_thread().ident or 0), "Main thread's stack"
            say(
                f"CUDA out of memory on device {device}: requested {_size(size)}, free {_size(free)}, "
                f"limit {_size(limit)}. {whose} (most recent call first):\n{format_frames(frame).rstrip()}"
            )
            if self._first_oom.acquire(blocking=False):
                self._write_snapshot()

    def _write_snapshot(self) -> None:
        path = os.path.join(self._folder, f"mem-snapshot-pid{os.getpid()}.pickle")
        with atomic_write(path) as file:
            write_pickle(torch_state.snapshot(), file)
        say(f"wrote {path}")


def _size(size_bytes: int) -> str:
    return f"{size_bytes / 2**20:.1f} MiB ({size_bytes} bytes)"
