"""The system calls that Python lacks."""

import ctypes
import os
import signal
import struct

MACHINE = os.uname().machine
_NUMBERS = {
    "x86_64": {"bpf": 321, "perf_event_open": 298, "ptrace": 101, "tgkill": 234, "timer_create": 222},
    "aarch64": {"bpf": 280, "perf_event_open": 241, "ptrace": 117, "tgkill": 131, "timer_create": 107},
}[MACHINE] | {"fsopen": 430, "fsconfig": 431, "fsmount": 432}
_TIMER_SETTIME = _NUMBERS["timer_create"] + {"x86_64": 1, "aarch64": 3}[MACHINE]

PR_SET_PDEATHSIG = 1
PR_SET_NAME = 15
PR_SET_CHILD_SUBREAPER = 36
_MCL_CURRENT_FUTURE_ONFAULT = 1 | 2 | 4

_libc = ctypes.CDLL(None, use_errno=True)
_libc.syscall.restype = ctypes.c_long
_libc.syscall.argtypes = [ctypes.c_long] + [ctypes.c_void_p] * 5


def _checked(result: int) -> int:
    if result == -1:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))
    return result


def syscall(name: str, a: object = 0, b: object = 0, c: object = 0, d: object = 0, e: object = 0) -> int:
    return _checked(_libc.syscall(_NUMBERS[name], a, b, c, d, e))


def prctl(option: int, *values: int | bytes) -> None:
    words = [ctypes.c_ulong(value) if isinstance(value, int) else value for value in (*values, 0, 0, 0)]
    _checked(_libc.prctl(option, *words[:4]))


def lock_memory() -> None:
    """Lock pages as they are touched. Locking all that is mapped would more than double the RSS."""
    _checked(_libc.mlockall(_MCL_CURRENT_FUTURE_ONFAULT))


def limit_malloc_arenas() -> None:
    """glibc would otherwise keep a heap, and its slack, for each thread."""
    _libc.mallopt(-8, 1)


class KillTimer:
    """A kernel timer that sends this process SIGKILL, even while it is stopped or stuck."""

    def __init__(self) -> None:
        self._id = ctypes.c_int()
        event = struct.pack("Qii48x", 0, signal.SIGKILL, 0)
        syscall("timer_create", 1, event, ctypes.byref(self._id))

    def set(self, seconds: float) -> None:
        """Fire after this long, or never if it is 0."""
        times = struct.pack("4q", 0, 0, int(seconds), int(seconds % 1 * 1e9))
        _checked(_libc.syscall(_TIMER_SETTIME, self._id.value, 0, times, 0, 0))
