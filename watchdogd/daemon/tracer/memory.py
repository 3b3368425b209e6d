"""Copies to and from other processes. That waits for their mmap lock, so it must not happen on the tracer's thread."""

import _thread
import ctypes
import errno
import math
import os

from watchdogd.base import libc
from watchdogd.daemon.tracer.threads import until


class Memory:
    def __init__(self) -> None:
        self.wake_fd = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)  # readable when a copy has ended

    async def copy(self, tid: int, address: int, data: "ctypes.Array[ctypes.c_uint64]", write: bool) -> None:
        """Raises OSError. There is no deadline, since a write must never land after its thread has moved on."""
        outcome: list[OSError | None] = []

        def work() -> None:
            try:
                libc.copy_memory(tid, address, data, write)
                outcome.append(None)
            except OSError as error:
                outcome.append(error)
            os.eventfd_write(self.wake_fd, 1)

        try:
            _thread.start_new_thread(work, ())
        except RuntimeError:
            raise OSError(errno.EAGAIN, "the host has no thread to give") from None
        await until(lambda: outcome, math.inf)
        if outcome[0]:
            raise outcome[0]
