"""The system calls that Python lacks. conda's Python, which is built for old hosts, also lacks pidfds and memfds."""

import contextlib
import ctypes
import errno
import functools
import os
import signal
import struct
import threading
from collections.abc import Iterator

MACHINE = os.uname().machine
_NUMBERS = {
    "x86_64": {"bpf": 321, "kcmp": 312, "perf_event_open": 298, "ptrace": 101, "tgkill": 234, "timer_create": 222},
    "aarch64": {"bpf": 280, "kcmp": 272, "perf_event_open": 241, "ptrace": 117, "tgkill": 131, "timer_create": 107},
}[MACHINE] | {"fsopen": 430, "fsconfig": 431, "fsmount": 432, "pidfd_getfd": 438}
_NUMBERS |= {"pidfd_send_signal": 424, "pidfd_open": 434}
_TIMER_SETTIME = _NUMBERS["timer_create"] + {"x86_64": 1, "aarch64": 3}[MACHINE]
_TO_PROCESS, _TO_THREAD = 0, 4
_INTERRUPT_EVERY_S = 0.005

PR_SET_PDEATHSIG = 1
PR_SET_NAME = 15
PR_SET_CHILD_SUBREAPER = 36
_MCL_CURRENT_FUTURE_ONFAULT = 1 | 2 | 4
_MFD_CLOEXEC_ALLOW_SEALING = 1 | 2
_F_ADD_SEALS = 1033
_F_SEAL_SEAL_SHRINK_GROW = 1 | 2 | 4
_RWF_APPEND = 0x10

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


def number_of(name: str) -> int:
    return _NUMBERS[name]


def copy_memory(tid: int, address: int, data: "ctypes.Array[ctypes.c_uint64]", write: bool) -> None:
    """Copy `data` to another process's memory, or fill it from there."""
    ours = (ctypes.c_size_t * 2)(ctypes.addressof(data), ctypes.sizeof(data))
    theirs = (ctypes.c_size_t * 2)(address, ctypes.sizeof(data))
    copy = _libc.process_vm_writev if write else _libc.process_vm_readv
    one = ctypes.c_ulong(1)
    if _checked(copy(tid, ours, one, theirs, one, ctypes.c_ulong(0))) != ctypes.sizeof(data):
        raise OSError(errno.EFAULT, os.strerror(errno.EFAULT))


def pidfd_open(pid: int) -> int:
    return syscall("pidfd_open", pid)


def pidfd_send_signal(pidfd: int, number: int) -> None:
    syscall("pidfd_send_signal", pidfd, int(number))


def memfd_create(name: str) -> int:
    return _checked(_libc.memfd_create(name.encode(), _MFD_CLOEXEC_ALLOW_SEALING))


def seal_size(memfd: int) -> None:
    _checked(_libc.fcntl(memfd, _F_ADD_SEALS, _F_SEAL_SEAL_SHRINK_GROW))


def append(fd: int, data: bytes) -> None:
    """Write at the file's end, whatever the descriptor's flags, and move its offset there."""
    vector = (ctypes.c_void_p * 2)(ctypes.cast(ctypes.c_char_p(data), ctypes.c_void_p), len(data))
    _checked(_libc.pwritev2(fd, vector, 1, ctypes.c_long(-1), _RWF_APPEND))


def map_forever(fd: int, offset: int, size: int, protection: int) -> int:
    """A shared mapping's address, which Python's mmap does not tell for one that is read-only."""
    _libc.mmap.restype = ctypes.c_long
    return _checked(_libc.mmap(None, ctypes.c_size_t(size), protection, 1, fd, ctypes.c_long(offset)))


def prctl(option: int, *values: int | bytes) -> None:
    words = [ctypes.c_ulong(value) if isinstance(value, int) else value for value in (*values, 0, 0, 0)]
    _checked(_libc.prctl(option, *words[:4]))


def lock_memory() -> None:
    """Lock pages as they are touched. Locking all that is mapped would more than double the RSS."""
    _libc.malloc_trim(0)  # what the imports have freed
    _checked(_libc.mlockall(_MCL_CURRENT_FUTURE_ONFAULT))


def limit_malloc_arenas() -> None:
    """glibc would otherwise keep a heap, and its slack, for each thread."""
    _libc.mallopt(-8, 1)


def signal_fd(number: int) -> int:
    """Blocks the signal, and returns a descriptor that is readable while it is pending."""
    signal.pthread_sigmask(signal.SIG_BLOCK, [number])
    return _checked(_libc.signalfd(-1, struct.pack("Q120x", 1 << number - 1), os.O_NONBLOCK | os.O_CLOEXEC))


class SignalTimer:
    """A kernel timer that signals this process or one of its threads, even while that is stopped or stuck."""

    def __init__(self, number: int, tid: int = 0) -> None:
        self._id = ctypes.c_int()
        event = struct.pack("Qiii44x", 0, number, _TO_THREAD if tid else _TO_PROCESS, tid)
        syscall("timer_create", 1, event, ctypes.byref(self._id))

    def set(self, seconds: float, repeat: bool = False) -> None:
        """Fire after this long, or never if it is 0."""
        after = struct.pack("2q", int(seconds), int(seconds % 1 * 1e9))
        _checked(_libc.syscall(_TIMER_SETTIME, self._id.value, 0, (after if repeat else bytes(16)) + after, 0, 0))


@contextlib.contextmanager
def impatient() -> Iterator[None]:
    """For a thread that reads or closes an untrusted Unix socket.

    Its peer can pass a TCP socket with SO_LINGER, which the kernel then closes in our thread, for as long as the peer
    chose. Only a signal ends that wait. Python takes up its own waits again by itself.
    """
    with contextlib.ExitStack() as stack:
        # A starved host may have no timer to give, and must still be served.
        with contextlib.suppress(OSError):
            timer = _interrupter(threading.get_native_id())
            timer.set(_INTERRUPT_EVERY_S, repeat=True)
            stack.callback(timer.set, 0)
        yield


@functools.cache
def _interrupter(tid: int) -> SignalTimer:
    """Kept, as the daemon's threads are."""
    _libc.signal(signal.SIGURG, _libc.getpid)  # a handler that does nothing, and needs no GIL
    return SignalTimer(signal.SIGURG, tid)
