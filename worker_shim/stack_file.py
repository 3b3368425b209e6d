"""The file that the signal handler appends to. It must be open beforehand, so most stay empty.

Killed workers and multiprocessing children run no exit hook. So each owner holds a shared lock on its
file, and every shim that starts or exits removes the empty files that nobody holds.
"""

from __future__ import annotations

import fcntl
import os
import re
import stat
import tempfile
from contextlib import suppress

_NAME = re.compile(r"stacks-pid[0-9]+\.txt")
_ATTEMPTS = 5


class StackFile:
    def __init__(self, trace_dir: str | None) -> None:
        self._is_temporary = trace_dir is None
        self.folder = trace_dir or os.path.join(tempfile.gettempdir(), f"gpu-watchdogd-shim-{os.geteuid()}")
        self._name = f"stacks-pid{os.getpid()}.txt"

    def open(self) -> int:
        """Create the file. The caller owns the descriptor."""
        for _ in range(_ATTEMPTS):
            # Another shim's sweep can take the folder, or the file before it is locked.
            with suppress(FileNotFoundError, BlockingIOError):
                fd = self._open_locked()
                self._sweep()
                return fd
        raise OSError(f"cannot keep {self._name} open in {self.folder}")

    def remove_if_unused(self) -> None:
        path = os.path.join(self.folder, self._name)
        with suppress(OSError):
            if os.path.getsize(path) == 0:
                os.unlink(path)
        self._sweep()
        if self._is_temporary:
            with suppress(OSError):
                os.rmdir(self.folder)

    def _open_locked(self) -> int:
        self._make_folder()
        flags = os.O_RDWR | os.O_CREAT | os.O_APPEND | os.O_NOFOLLOW
        fd = os.open(os.path.join(self.folder, self._name), flags, 0o666)
        try:
            fcntl.flock(fd, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(fd)
            raise
        except OSError:
            pass  # Lustre may have no locks. Then nobody can sweep either.
        if os.fstat(fd).st_nlink == 0:
            os.close(fd)
            raise FileNotFoundError(self._name)
        return fd

    def _make_folder(self) -> None:
        if not self._is_temporary:
            os.makedirs(self.folder, exist_ok=True)
            return
        with suppress(FileExistsError):
            os.mkdir(self.folder, 0o700)
        found = os.lstat(self.folder)
        # The name is predictable, so that stacks can be found while the worker is too stuck to say where.
        if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.geteuid() or found.st_mode & 0o077:
            self.folder = tempfile.mkdtemp(prefix=f"gpu-watchdogd-shim-{os.geteuid()}-")

    def _sweep(self) -> None:
        with suppress(OSError):
            for name in os.listdir(self.folder):
                if name != self._name and _NAME.fullmatch(name):
                    with suppress(OSError):
                        _remove_if_abandoned(os.path.join(self.folder, name))


def _remove_if_abandoned(path: str) -> None:
    fd = os.open(path, os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK)
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if os.fstat(fd).st_size == 0:
            os.unlink(path)
    finally:
        os.close(fd)
