"""The shim's two signals: the dump signal (SIGUSR1 by default), and a spare one for a worker whose GIL is stuck.

Both use faulthandler's C handler, which writes stacks without the GIL. No Python handler is ever set, because
Lightning installs its requeue handler only where it finds none.
"""

from __future__ import annotations

import ctypes
import faulthandler
import fcntl
import os
import re
import signal
import stat
import tempfile
import time
from contextlib import suppress

from .files import Descriptor

_DAEMON_SIGNAL_WAIT_S = 1.0  # The protocol's wait: see channel.py.
# The handler makes many small writes, and one signal must count once. It is done when the file stops growing.
_SETTLE_S = 0.05
_SETTLE_ATTEMPTS = 10  # A stream of signals must not put the dump off for ever.
_OPEN_ATTEMPTS = 5  # Each retry needs another shim to win a race, so a few are enough.
_STACK_FILE_NAME = re.compile(r"stacks-pid[0-9]+\.txt")
_NO_HANDLER = (signal.SIG_DFL, signal.SIG_IGN)
_STDERR_FD = 2

_libc = ctypes.CDLL(None, use_errno=True)


class DumpSignal:
    """The signal that asks for a dump. It comes from a plain `kill`, or from the daemon."""

    def __init__(self, signum: int, trace_dir: str | None) -> None:
        self.signum = signum
        self._trace_dir = trace_dir
        self._file = _StackFile(trace_dir)
        self._handler = _StackHandler(signum, self._file.open())
        self._seen_offset = 0

    @property
    def folder(self) -> str:
        """The folder of the handler's file, where local dumps go too."""
        return self._file.folder

    def reopen(self) -> None:
        """Give the handler a new file, after a fork or when the worker has closed the old one."""
        self._file = _StackFile(self._trace_dir)
        self._seen_offset = 0
        try:
            fd = self._file.open()
        except OSError:
            self._handler.mute()  # A forked child must not write to its parent's file.
            raise
        self._handler.redirect(fd)

    def has_fired(self) -> bool:
        """Check whether the handler has run since the last call. Its only trace is the offset of its file."""
        if not self._handler.has_output():
            self.reopen()
        if self._handler.offset() == self._seen_offset:
            return False
        for _ in range(_SETTLE_ATTEMPTS):
            self._seen_offset = self._handler.offset()
            time.sleep(_SETTLE_S)
            if self._handler.offset() == self._seen_offset:
                break
        return True

    def is_ours_alone(self) -> bool:
        """Check that the application has set no handler for the signal, either before arm() or since."""
        return not self._handler.chains and self._handler.is_installed()

    def discard_pending(self) -> None:
        """Drop a signal from the daemon that came too late for the previous dump."""
        signal.sigtimedwait([self.signum], 0)

    def wait_for_daemon(self) -> None:
        """Take the signal that the daemon aims at the shim's thread.

        That thread blocks the signal, so no handler runs. A late one therefore starts no second dump, and cannot
        reach a handler that the application has set in the meantime.
        """
        signal.sigtimedwait([self.signum], _DAEMON_SIGNAL_WAIT_S)

    def remove_unused_files(self) -> None:
        self._file.remove_if_unused()


class RescueSignal:
    """The daemon's last way to get stacks: a spare signal whose handler writes to the daemon's memfd."""

    def __init__(self) -> None:
        self._handler: _StackHandler | None = None

    def write_to(self, fd: int) -> int:
        """Point the handler at a copy of `fd`, and return the signal's number.

        Call this on the shim's thread, which is where the daemon aims the signal.
        """
        if self._handler is not None and self._handler.is_installed():
            self._handler.redirect(os.dup(fd))
        else:
            self._handler = _StackHandler(_find_spare_signal(), os.dup(fd), all_threads=True)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [self._handler.signum])
        return self._handler.signum

    def mute(self) -> None:
        """Close the memfd. The handler stays, since the signal's default action is to kill."""
        if self._handler is not None:
            self._handler.mute()


def has_faulthandler(signum: int) -> bool:
    """Check whether the application has registered faulthandler for a signal.

    faulthandler keeps one file for each signal, so a second registration would take the application's output.
    """
    current = _disposition(signum)
    if current in _NO_HANDLER:
        return False
    # Learn the address of faulthandler's handler by installing it for a moment on an unused signal.
    spare = _find_spare_signal()
    faulthandler.register(spare, _STDERR_FD)
    try:
        return _disposition(spare) == current
    finally:
        faulthandler.unregister(spare)


class _Sigaction(ctypes.Structure):
    # The handler comes first on x86-64 and aarch64, in glibc and musl. The whole is 152 bytes there.
    _fields_ = (("handler", ctypes.c_size_t), ("rest", ctypes.c_byte * 248))


def _disposition(signum: int) -> int:
    """Return SIG_DFL, SIG_IGN or the handler's address. signal.getsignal() knows only Python's own handlers."""
    action = _Sigaction()
    if _libc.sigaction(signum, None, ctypes.byref(action)) != 0:
        raise OSError(ctypes.get_errno(), f"sigaction({signum})")
    return int(action.handler)


def _find_spare_signal() -> int:
    # Libraries take real-time signals from either end of the range, so start in the middle.
    middle = (signal.SIGRTMIN + signal.SIGRTMAX) // 2
    real_time_signals = range(signal.SIGRTMIN, signal.SIGRTMAX + 1)
    for signum in sorted(real_time_signals, key=lambda number: abs(number - middle)):
        if _disposition(signum) == signal.SIG_DFL:
            return signum
    raise RuntimeError("every real-time signal is in use")


class _StackHandler:
    """A signal handler that writes the interrupted thread's stack to a descriptor, which it owns.

    `all_threads` is safe only while the GIL is stuck: walking a thread that runs, or ends, can crash the process.
    """

    _output: Descriptor

    def __init__(self, signum: int, fd: int, all_threads: bool = False) -> None:
        self.signum = signum
        self._all_threads = all_threads
        # Call the application's handler afterwards, if it has one. The default action would kill the process.
        self.chains = _disposition(signum) not in _NO_HANDLER
        self._register(fd)
        self._address = _disposition(signum)

    def is_installed(self) -> bool:
        return _disposition(self.signum) == self._address

    def has_output(self) -> bool:
        """Check that the worker has not closed the handler's descriptor."""
        return self._output.is_intact()

    def offset(self) -> int:
        return os.lseek(self._output.number, 0, os.SEEK_CUR)

    def redirect(self, fd: int) -> None:
        """Write to `fd` from now on, without taking the signal back from an application that has taken it."""
        number = self._output.number
        if fd != number and self.has_output():
            os.dup2(fd, number, inheritable=False)
            os.close(fd)
            self._output = Descriptor(number)
        else:
            self._register(fd)

    def mute(self) -> None:
        self.redirect(os.open(os.devnull, os.O_WRONLY))

    def _register(self, fd: int) -> None:
        faulthandler.register(self.signum, fd, all_threads=self._all_threads, chain=self.chains)
        self._output = Descriptor(fd)


class _StackFile:
    """The file that the dump signal's handler appends to. It must be open beforehand, so most stay empty.

    Killed workers and multiprocessing children run no exit hook. So each owner holds a shared lock on its
    file, and every shim that starts or exits removes the empty files that nobody has locked.
    """

    def __init__(self, trace_dir: str | None) -> None:
        self._is_temporary = trace_dir is None
        # The name is predictable, so that stacks can be found while the worker is too stuck to say where they are.
        self.folder = trace_dir or os.path.join(tempfile.gettempdir(), f"gpu-watchdogd-shim-{os.geteuid()}")
        self._name = f"stacks-pid{os.getpid()}.txt"

    def open(self) -> int:
        """Create the file and return its descriptor, which the caller then owns."""
        for _ in range(_OPEN_ATTEMPTS):
            try:
                fd = self._open_locked()
            except (FileNotFoundError, BlockingIOError):
                continue  # Another shim removed the folder, or got to the file before it was locked.
            self._remove_abandoned_files()
            return fd
        raise OSError(f"cannot keep {self._name} open in {self.folder}")

    def remove_if_unused(self) -> None:
        """Remove this file if it is empty, then the abandoned ones, and then an empty temporary folder."""
        path = os.path.join(self.folder, self._name)
        with suppress(OSError):
            if os.path.getsize(path) == 0:
                os.unlink(path)
        self._remove_abandoned_files()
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
            pass  # Lustre may have no locks. Then no other shim can lock the file to remove it either.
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
        if not _is_private_folder(self.folder):  # Anyone could have made it first.
            self.folder = tempfile.mkdtemp(prefix=f"gpu-watchdogd-shim-{os.geteuid()}-")

    def _remove_abandoned_files(self) -> None:
        try:
            names = os.listdir(self.folder)
        except OSError:
            return
        for name in names:
            if name != self._name and _STACK_FILE_NAME.fullmatch(name):
                with suppress(OSError):
                    _remove_if_empty_and_unlocked(os.path.join(self.folder, name))


def _is_private_folder(path: str) -> bool:
    found = os.lstat(path)
    open_to_others = found.st_mode & (stat.S_IRWXG | stat.S_IRWXO)
    return stat.S_ISDIR(found.st_mode) and found.st_uid == os.geteuid() and not open_to_others


def _remove_if_empty_and_unlocked(path: str) -> None:
    fd = os.open(path, os.O_RDWR | os.O_NOFOLLOW | os.O_NONBLOCK)
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if os.fstat(fd).st_size == 0:
            os.unlink(path)
    finally:
        os.close(fd)
