"""Starting the shim's threads, and looking at the worker's."""

from __future__ import annotations

import signal
import threading
from collections.abc import Callable
from contextlib import suppress

_FAULTS = {signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGABRT, signal.SIGSYS}


class ShimThread(threading.Thread):
    """Blocks signals from its first instruction, so it never takes one that the worker waits for."""

    def __init__(self, name: str, target: Callable[[], None]) -> None:
        super().__init__(name=name, target=target, daemon=True)

    def start(self) -> None:
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() - _FAULTS)
        try:
            super().start()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def worker_is_in_kernel() -> bool:
    """Whether a Python thread is in uninterruptible sleep, as one stuck in cudaMalloc often is.

    That thread holds torch's allocator lock, and reading a counter would wait for it with the GIL held.
    """
    for thread in threading.enumerate():
        if not isinstance(thread, ShimThread):
            with suppress(OSError), open(f"/proc/self/task/{thread.native_id}/stat", "rb", 0) as file:
                if file.read(128).rpartition(b") ")[2].startswith(b"D"):
                    return True
    return False
