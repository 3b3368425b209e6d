"""Puts a thread in real uninterruptible sleep, which is how a stuck cudaMalloc often looks."""

import atexit
import ctypes
import os
from contextlib import contextmanager

FILE_ACTIONS_BYTES = 256  # More than a posix_spawn_file_actions_t needs.


@contextmanager
def stall_gate(folder):
    """Yield a FIFO for sleep_uninterruptibly(). Leaving the block wakes the sleeper."""
    fifo = folder / "stall.fifo"
    os.mkfifo(fifo)
    try:
        yield str(fifo)
    finally:
        # The writer stays open, or a sleeper that reached the FIFO a moment later would never wake.
        atexit.register(os.close, os.open(fifo, os.O_RDWR))


def sleep_uninterruptibly(fifo):
    # posix_spawn sleeps until its child execs, and this child first opens the FIFO.
    libc = ctypes.CDLL(None)
    actions = ctypes.create_string_buffer(FILE_ACTIONS_BYTES)
    pid = ctypes.c_int()
    libc.posix_spawn_file_actions_init(actions)
    libc.posix_spawn_file_actions_addopen(actions, 0, os.fsencode(fifo), os.O_RDONLY, 0)
    argv = (ctypes.c_char_p * 2)(b"true", None)
    if libc.posix_spawn(ctypes.byref(pid), b"/bin/true", actions, None, argv, None) == 0:
        os.waitpid(pid.value, 0)
