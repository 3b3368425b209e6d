"""Empties torch's cache when the daemon asks, but never during a graph capture, which a cudaFree would break."""

from __future__ import annotations

import functools
import os
import threading
from typing import Any

from . import torch_state
from .threads import worker_is_in_kernel
from .torch_state import torch

_lock = threading.Lock()  # Held while the cache is emptied, so that no capture begins meanwhile.
_capturing: set[int] = set()  # The id of each graph that is being captured.
_follows_captures = False


def follow_captures(graph_type: Any) -> None:
    """Wrap the two methods of torch.cuda.CUDAGraph through which every capture goes."""
    global _follows_captures
    begin = graph_type.capture_begin
    end = graph_type.capture_end

    @functools.wraps(begin)
    def capture_begin(graph: object, *arguments: object, **options: object) -> Any:
        with _lock:
            _capturing.add(id(graph))
        return begin(graph, *arguments, **options)

    @functools.wraps(end)
    def capture_end(graph: object, *arguments: object, **options: object) -> Any:
        try:
            return end(graph, *arguments, **options)
        finally:
            _capturing.discard(id(graph))

    graph_type.capture_begin = capture_begin
    graph_type.capture_end = capture_end
    _follows_captures = True


def empty() -> None:
    """Give the unused blocks of torch's cache back to the driver, if that is safe now."""
    if not _follows_captures or not torch_state.is_available() or worker_is_in_kernel():
        return
    with _lock:
        devices = torch_state.devices_in_use()
        if devices and not _capturing:
            torch().cuda.set_device(devices[0])  # This thread's own. On device 0 it could create a context.
            torch().cuda.empty_cache()


def _renew_lock() -> None:
    global _lock
    _lock = threading.Lock()  # The thread that held the old lock does not exist in a forked child.


os.register_at_fork(after_in_child=_renew_lock)
