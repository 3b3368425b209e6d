"""The start-up lock on physical GPUs, shared by `exec --need` and `gpu.startup_lock`.

It is made of read locks on bytes of the runtime folder itself. Those need no file and no write access, so
they work for every user and through a read-only mount, and the kernel drops them when their holder dies.
Each GPU has a range. A contender marks a byte of its own there, and has the lock if it then sees no other mark.
"""

from __future__ import annotations

import fcntl
import os
import re
import struct
import threading
import weakref
import zlib
from collections.abc import Iterable

# The marks of the `exec --need` jobs around this process. They wait for it, so it must not wait for them.
OUTER_VARIABLE = "GPU_WATCHDOGD_OUTER_LOCKS"
_RANGE = 1 << 32
_RANGES = 1 << 30
_ANY_GPU = 0  # The range of a holder that cannot tell which GPU it has.
_FLOCK = struct.Struct("hhqqi4x")

_held: weakref.WeakSet[GpuLock] = weakref.WeakSet()
_thread = threading.local()


class GpuLock:
    """All of `uuids` or none. With no UUIDs it stands for every GPU."""

    def __init__(self, runtime_dir: str, uuids: Iterable[str]) -> None:
        self._folder = os.path.abspath(runtime_dir)
        self._starts = {(1 + zlib.crc32(uuid.lower().encode()) % (_RANGES - 1)) * _RANGE for uuid in uuids}
        self._mark = int.from_bytes(os.urandom(4), "big")
        self._around: set[int] = vars(_thread).setdefault("marks", set())
        self._outer = self._around | set(map(int, re.findall("[0-9]+", os.environ.get(OUTER_VARIABLE, ""))))
        self._fd: int | None = None

    @property
    def variables(self) -> dict[str, str]:
        """For the environment of processes that start on this holder's behalf."""
        return {OUTER_VARIABLE: ",".join(map(str, sorted(self._outer | {self._mark})))}

    @property
    def retry_s(self) -> float:
        """Differs between contenders, since two that mark at the same moment both withdraw."""
        return 0.02 + os.urandom(1)[0] / 2550

    def try_acquire(self) -> bool:
        fd = self._fd = _open_nearest(self._folder)
        _held.add(self)
        if not self._is_contested(fd):
            for start in self._starts or {_ANY_GPU}:
                _lock(fd, fcntl.F_OFD_SETLK, fcntl.F_RDLCK, start + self._mark, start + self._mark + 1)
            if not self._is_contested(fd):
                self._around.add(self._mark)
                return True
        self.release()
        return False

    def release(self) -> None:
        self._around.discard(self._mark)
        if self._fd is not None:  # Closing is not enough while a fresh fork still has the descriptor.
            _lock(self._fd, fcntl.F_OFD_SETLK, fcntl.F_UNLCK, 0, _RANGES * _RANGE)
        self._close()

    def _close(self) -> None:
        fd, self._fd = self._fd, None
        if fd is not None:
            os.close(fd)

    def _is_contested(self, fd: int) -> bool:
        spans = [(start, start + _RANGE) for start in {_ANY_GPU, *self._starts}]
        spans = spans if self._starts else [(0, _RANGES * _RANGE)]
        for start, end in spans:
            # The kernel names one mark at a time, so look on both sides of one that does not count.
            kind, mark = _lock(fd, fcntl.F_OFD_GETLK, fcntl.F_WRLCK, start, end)
            if kind != fcntl.F_UNLCK:
                if mark % _RANGE not in self._outer or not start <= mark < end:
                    return True
                spans += [(low, high) for low, high in ((start, mark), (mark + 1, end)) if low < high]
        return False


def _open_nearest(folder: str) -> int:
    """Where no daemon has ever run the folder is missing, and only root could make it."""
    try:
        return os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    except FileNotFoundError:
        return _open_nearest(os.path.dirname(folder))


def _lock(fd: int, command: int, kind: int, start: int, end: int) -> tuple[int, int]:
    answer = _FLOCK.unpack(fcntl.fcntl(fd, command, _FLOCK.pack(kind, os.SEEK_SET, start, end - start, 0)))
    return answer[0], answer[2]


def _disown() -> None:
    # A forked child's copy of the descriptor would keep the lock after its holder had died.
    for lock in list(_held):
        lock._close()


os.register_at_fork(after_in_child=_disown)
