"""faulthandler's C signal handler, which writes stacks without the GIL.

No Python handler is ever set: Lightning installs its requeue handler only where it finds none.
"""

from __future__ import annotations

import ctypes
import faulthandler
import os
import signal

from .files import Descriptor

_libc = ctypes.CDLL(None, use_errno=True)


class _Sigaction(ctypes.Structure):
    # The handler comes first on x86-64 and aarch64, in glibc and musl. The whole is 152 bytes there.
    _fields_ = (("handler", ctypes.c_size_t), ("rest", ctypes.c_byte * 248))


def _disposition(signum: int) -> int:
    """SIG_DFL, SIG_IGN or a handler's address. signal.getsignal() knows only of Python's own."""
    action = _Sigaction()
    if _libc.sigaction(signum, None, ctypes.byref(action)) != 0:
        raise OSError(ctypes.get_errno(), f"sigaction({signum})")
    return int(action.handler)


def spare_signal() -> int:
    # Libraries take real-time signals from either end of the range, so start in the middle.
    middle = (signal.SIGRTMIN + signal.SIGRTMAX) // 2
    for signum in sorted(range(signal.SIGRTMIN, signal.SIGRTMAX + 1), key=lambda n: abs(n - middle)):
        if _disposition(signum) == signal.SIG_DFL:
            return signum
    raise RuntimeError("every real-time signal is in use")


def has_faulthandler(signum: int) -> bool:
    """Whether the application has registered faulthandler here. It keeps one file for each signal."""
    current = _disposition(signum)
    if current in (signal.SIG_DFL, signal.SIG_IGN):
        return False
    probe = spare_signal()
    faulthandler.register(probe, 2)
    try:
        return _disposition(probe) == current
    finally:
        faulthandler.unregister(probe)


class StackHandler:
    """Writes the interrupted thread's stack to a descriptor, which it owns, when a signal arrives.

    `all_threads` is safe only while the GIL is stuck: walking a thread that runs, or ends, can crash the process.
    """

    output: Descriptor

    def __init__(self, signum: int, fd: int, all_threads: bool = False) -> None:
        self.signum, self._all_threads = signum, all_threads
        # Chaining to the default action would kill the process.
        self.chains = _disposition(signum) not in (signal.SIG_DFL, signal.SIG_IGN)
        self._register(fd)
        self._address = _disposition(signum)

    def is_installed(self) -> bool:
        return _disposition(self.signum) == self._address

    def redirect(self, fd: int) -> None:
        """Write to `fd` from now on, without taking the signal back from an application that took it."""
        number = self.output.number
        if fd != number and self.output.is_intact():
            os.dup2(fd, number, inheritable=False)
            os.close(fd)
            self.output = Descriptor(number)
        else:
            self._register(fd)

    def _register(self, fd: int) -> None:
        faulthandler.register(self.signum, fd, all_threads=self._all_threads, chain=self.chains)
        self.output = Descriptor(fd)
