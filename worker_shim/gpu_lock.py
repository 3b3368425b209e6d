"""The start-up lock on physical GPUs, shared by `exec --need` and `gpu.startup_lock`.

It is made of read locks on bytes of the runtime folder itself. Those need no file and no write access, so
they work for every user and through a read-only mount, and the kernel drops them when their holder dies.
Each GPU has a range of offsets. A contender locks one random byte in that range, its mark, and has the start-up
lock if it then sees no other mark there.
"""

from __future__ import annotations

import fcntl
import os
import random
import re
import struct
import threading
import weakref
import zlib
from collections.abc import Iterable

# The marks of the `exec --need` jobs around this process. They wait for it, so it must not wait for them.
OUTER_VARIABLE = "GPU_WATCHDOGD_OUTER_LOCKS"

_RANGE_SIZE = 1 << 32  # Large enough that two random marks almost never coincide.
_RANGE_COUNT = 1 << 30  # Few enough that every offset fits in a signed 64-bit off_t.
_ALL_RANGES = (0, _RANGE_COUNT * _RANGE_SIZE)
_UNKNOWN_GPU_START = 0  # The range of a holder that cannot tell which GPU it has.
# Two contenders that mark at the same moment both withdraw, so each waits a different time before it tries again.
_MIN_RETRY_S = 0.02
_MAX_RETRY_S = 0.12
_STRUCT_FLOCK = struct.Struct("hhqqi4x")  # l_type, l_whence, l_start, l_len, l_pid


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.held_marks: set[int] = set()


_thread_state = _ThreadState()
_open_locks: weakref.WeakSet[GpuLock] = weakref.WeakSet()
_random = random.SystemRandom()  # Workers seed the default generator, often all alike.


class GpuLock:
    """A lock on all the GPUs in `uuids` at once. With no UUIDs it locks every GPU. A thread may nest these locks."""

    def __init__(self, runtime_dir: str, uuids: Iterable[str]) -> None:
        self._folder = os.path.abspath(runtime_dir)
        self._range_starts = {_range_start(uuid) for uuid in uuids}
        self._mark = _random.randrange(_RANGE_SIZE)
        self._thread_marks = _thread_state.held_marks
        self._outer_marks = self._thread_marks | _inherited_marks()
        self._fd: int | None = None

    @property
    def variables(self) -> dict[str, str]:
        """The environment that keeps this holder's child processes from waiting for it."""
        marks = sorted(self._outer_marks | {self._mark})
        return {OUTER_VARIABLE: ",".join(str(mark) for mark in marks)}

    @property
    def retry_s(self) -> float:
        """A random time to wait before the next `try_acquire`."""
        return _random.uniform(_MIN_RETRY_S, _MAX_RETRY_S)

    def try_acquire(self) -> bool:
        fd = _open_nearest_folder(self._folder)
        self._fd = fd
        _open_locks.add(self)
        if not self._is_contested(fd):
            self._place_marks(fd)
            if not self._is_contested(fd):  # Another contender may have placed its mark meanwhile.
                self._thread_marks.add(self._mark)
                return True
        self.release()
        return False

    def release(self) -> None:
        self._thread_marks.discard(self._mark)
        if self._fd is not None:  # Closing is not enough while a fresh fork still has the descriptor.
            _set_lock(self._fd, fcntl.F_UNLCK, *_ALL_RANGES)
        self.close_descriptor()

    def close_descriptor(self) -> None:
        """Close this process's descriptor without unlocking, which in a forked child leaves the parent its lock."""
        fd = self._fd
        self._fd = None
        if fd is not None:
            os.close(fd)

    def _place_marks(self, fd: int) -> None:
        for start in self._range_starts or {_UNKNOWN_GPU_START}:
            offset = start + self._mark
            _set_lock(fd, fcntl.F_RDLCK, offset, offset + 1)

    def _is_contested(self, fd: int) -> bool:
        """Check whether anyone but the holders around this one has a mark on these GPUs."""
        if self._range_starts:
            starts = self._range_starts | {_UNKNOWN_GPU_START}
            spans = [(start, start + _RANGE_SIZE) for start in starts]
        else:
            spans = [_ALL_RANGES]
        while spans:
            start, end = spans.pop()
            offset = _find_lock(fd, start, end)
            if offset is None:
                continue
            is_outer_mark = start <= offset < end and offset % _RANGE_SIZE in self._outer_marks
            if not is_outer_mark:
                return True
            # The kernel names one lock at a time, so look on both sides of this one.
            if start < offset:
                spans.append((start, offset))
            if offset + 1 < end:
                spans.append((offset + 1, end))
        return False


def _range_start(uuid: str) -> int:
    """Hash a GPU's UUID to the start of its range, which is never the first range."""
    index = 1 + zlib.crc32(uuid.lower().encode()) % (_RANGE_COUNT - 1)
    return index * _RANGE_SIZE


def _inherited_marks() -> set[int]:
    numbers = re.findall("[0-9]+", os.environ.get(OUTER_VARIABLE, ""))
    return {int(number) for number in numbers}


def _open_nearest_folder(folder: str) -> int:
    """Open a folder or its nearest ancestor. Where no daemon has run it is missing, and only root could make it."""
    try:
        return os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    except FileNotFoundError:
        return _open_nearest_folder(os.path.dirname(folder))


def _set_lock(fd: int, kind: int, start: int, end: int) -> None:
    fcntl.fcntl(fd, fcntl.F_OFD_SETLK, _pack_flock(kind, start, end))


def _find_lock(fd: int, start: int, end: int) -> int | None:
    """Return the offset of any one lock that another descriptor has on these bytes."""
    answer = fcntl.fcntl(fd, fcntl.F_OFD_GETLK, _pack_flock(fcntl.F_WRLCK, start, end))
    kind, _, offset, _, _ = _STRUCT_FLOCK.unpack(answer)
    if kind == fcntl.F_UNLCK:
        return None
    return int(offset)


def _pack_flock(kind: int, start: int, end: int) -> bytes:
    return _STRUCT_FLOCK.pack(kind, os.SEEK_SET, start, end - start, 0)


def _close_inherited_locks() -> None:
    # A forked child's copy of the descriptor would keep the lock after its holder had died.
    for lock in list(_open_locks):
        lock.close_descriptor()


os.register_at_fork(after_in_child=_close_inherited_locks)
