"""Threads: the shim's own, the stacks of the worker's, and whether one of the worker's is stuck in the kernel."""

from __future__ import annotations

import gc
import signal
import sys
import threading
import time
from collections.abc import Iterable
from types import FrameType
from typing import NamedTuple

_MAX_FRAMES = 200  # Keeps a deep recursion from filling the dump.
_WATCH_S = 0.05  # Five of the ticks in which /proc counts CPU time.
# A thread raises these itself, and blocking them would hide its crash from the worker's handlers.
_FAULTS = {signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGABRT, signal.SIGSYS}

# The fields of /proc/PID/task/TID/stat, counted from the one after the name.
_STATE_FIELD = 0
_USER_TICKS_FIELD = 11
_SYSTEM_TICKS_FIELD = 12
_STAT_BYTES = 1024  # Well past those fields.
_RUNNING = b"R"
_UNINTERRUPTIBLE = b"D"


class ShimThread(threading.Thread):
    """A thread that blocks signals from its first instruction, so it never takes one that the worker waits for."""

    def __init__(self, name: str) -> None:
        super().__init__(name=name, daemon=True)
        self.stopping = threading.Event()

    def start(self) -> None:
        # A new thread inherits the signal mask of the thread that starts it.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() - _FAULTS)
        try:
            super().start()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def stop(self, timeout_s: float) -> None:
        self.stopping.set()
        self.join(timeout_s)


def format_stacks() -> str:
    """Format the worker's stacks as faulthandler does, but with the main thread first and paths unescaped."""
    frames = _current_frames()
    for thread in threading.enumerate():
        if isinstance(thread, ShimThread) and thread.ident is not None:
            frames.pop(thread.ident, None)
    main_ident = threading.main_thread().ident
    stacks: list[str] = []
    for ident, frame in frames.items():
        stack = f"Thread {ident:#018x} (most recent call first):\n{format_frames(frame)}"
        if ident == main_ident:
            stacks.insert(0, stack)
        else:
            stacks.append(stack)
    return "\n".join(stacks)


def format_frames(frame: FrameType | None) -> str:
    """Format a frame and its callers, one to a line."""
    lines: list[str] = []
    while frame is not None and len(lines) < _MAX_FRAMES:
        code = frame.f_code
        line = f'  File "{code.co_filename}", line {frame.f_lineno or 0} in {code.co_name}'
        lines.append(line.replace("\n", "\\n") + "\n")
        frame = frame.f_back
    if frame is not None:
        lines.append("  ...\n")
    return "".join(lines)


def main_thread_frame() -> FrameType | None:
    return _current_frames().get(threading.main_thread().ident or 0)


def _current_frames() -> dict[int, FrameType]:
    # Python 3.11 can deadlock if a collection starts inside this call, which holds the thread list's lock.
    was_collecting = gc.isenabled()
    gc.disable()
    try:
        return sys._current_frames()
    finally:
        if was_collecting:
            gc.enable()


class _Sample(NamedTuple):
    state: bytes
    user_ticks: int
    system_ticks: int


def worker_is_in_kernel() -> bool:
    """Check whether a Python thread looks stuck in cudaMalloc: in uninterruptible sleep, or busy in the kernel.

    Such a thread holds torch's allocator lock. Reading a counter would wait for that lock with the GIL held, and
    so stop every Python thread. This cannot see autograd's threads, or a stall that has only just begun.
    """
    tids = [thread.native_id for thread in threading.enumerate() if not isinstance(thread, ShimThread)]
    first_samples = _sample_threads(tids)
    if any(sample.state == _UNINTERRUPTIBLE for sample in first_samples.values()):
        return True
    running = [tid for tid, sample in first_samples.items() if sample.state == _RUNNING]
    if not running:
        return False

    time.sleep(_WATCH_S)
    for tid, after in _sample_threads(running).items():
        before = first_samples[tid]
        ran_only_in_kernel = after.user_ticks == before.user_ticks and after.system_ticks > before.system_ticks
        if after.state == _UNINTERRUPTIBLE or ran_only_in_kernel:
            return True
    return False


def _sample_threads(tids: Iterable[int | None]) -> dict[int, _Sample]:
    """Sample each thread that has started and has not ended."""
    samples = {}
    for tid in tids:
        if not tid:
            continue
        try:
            samples[tid] = _sample_thread(tid)
        except (OSError, IndexError):
            continue
    return samples


def _sample_thread(tid: int) -> _Sample:
    with open(f"/proc/self/task/{tid}/stat", "rb", buffering=0) as file:
        line = file.read(_STAT_BYTES)
    _, _, after_name = line.rpartition(b") ")
    fields = after_name.split()
    return _Sample(fields[_STATE_FIELD], int(fields[_USER_TICKS_FIELD]), int(fields[_SYSTEM_TICKS_FIELD]))
