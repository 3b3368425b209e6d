"""The system calls that Python lacks. conda's Python, which is built for old hosts, also lacks pidfds and memfds."""

import _thread  # the tracer uses this module, and has no other need of `threading`
import contextlib
import ctypes
import errno
import functools
import mmap
import os
import signal
import struct
from collections.abc import Iterator

MACHINE = os.uname().machine
_NUMBERS_BY_MACHINE = {
    "x86_64": {
        "bpf": 321,
        "io_cancel": 210,
        "io_getevents": 208,
        "io_setup": 206,
        "io_submit": 209,
        "kcmp": 312,
        "perf_event_open": 298,
        "ptrace": 101,
        "tgkill": 234,
        "timer_create": 222,
        "timer_settime": 223,
    },
    "aarch64": {
        "bpf": 280,
        "io_cancel": 3,
        "io_getevents": 4,
        "io_setup": 0,
        "io_submit": 2,
        "kcmp": 272,
        "perf_event_open": 241,
        "ptrace": 117,
        "tgkill": 131,
        "timer_create": 107,
        "timer_settime": 110,
    },
}
_NUMBERS = {
    **_NUMBERS_BY_MACHINE[MACHINE],
    # Newer calls have the same number on every machine.
    "pidfd_send_signal": 424,
    "fsopen": 430,
    "fsconfig": 431,
    "fsmount": 432,
    "pidfd_open": 434,
    "pidfd_getfd": 438,
    "process_madvise": 440,
}

# From the C headers, under their names there.
PR_SET_PDEATHSIG = 1
PR_SET_NAME = 15
PR_SET_CHILD_SUBREAPER = 36
_MCL_CURRENT = 1
_MCL_FUTURE = 2
_MCL_ONFAULT = 4
_MFD_CLOEXEC = 1
_MFD_ALLOW_SEALING = 2
_F_ADD_SEALS = 1033
_F_SEAL_SEAL = 1
_F_SEAL_SHRINK = 2
_F_SEAL_GROW = 4
_RWF_APPEND = 0x10
_M_MMAP_THRESHOLD = -3
_M_ARENA_MAX = -8
_MADV_PAGEOUT = 21
_CLOCK_MONOTONIC = 1
_SIGEV_SIGNAL = 0
_SIGEV_THREAD_ID = 4
_SIGSET = struct.Struct("Q120x")
_SIGEVENT = struct.Struct("Qiii44x")  # a value, the signal, whom to notify, and a thread's id
_TIMESPEC = struct.Struct("2q")

_LEAST_MAPPED_BYTES = 256 << 10  # above the buffers that each message takes, which are not worth system calls
_PRCTL_ARGUMENTS = 4
_INTERRUPT_EVERY_S = 0.005  # the longest that a lingering socket can hold a thread

_libc = ctypes.CDLL(None, use_errno=True)
_libc.syscall.restype = ctypes.c_long
_libc.syscall.argtypes = [ctypes.c_long] + [ctypes.c_void_p] * 5
_libc.mmap.restype = ctypes.c_long

_AT_FDCWD = -100
_AT_STATX_DONT_SYNC = 0x4000
_STATX_INO = 0x100
_STATX_BLOCKS = 0x400
_STATX = struct.Struct("32xQ8xQ80x2I112x")  # the inode, the blocks, and the device's two numbers
_BLOCK_BYTES = 512


def _checked(result: int) -> int:
    """Return a C call's result, or raise its errno as an OSError."""
    if result == -1:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))
    return result


def syscall(name: str, a: object = 0, b: object = 0, c: object = 0, d: object = 0, e: object = 0) -> int:
    """Make a system call by its name, with up to five arguments. Raise OSError if it fails."""
    return _checked(_libc.syscall(_NUMBERS[name], a, b, c, d, e))


def number_of(name: str) -> int:
    """Return a system call's number on this machine."""
    return _NUMBERS[name]


def copy_memory(tid: int, address: int, data: "ctypes.Array[ctypes.c_uint64]", write: bool) -> None:
    """Copy `data` to another process's memory if `write` is set, and otherwise fill `data` from there."""
    size = ctypes.sizeof(data)
    local = (ctypes.c_size_t * 2)(ctypes.addressof(data), size)
    remote = (ctypes.c_size_t * 2)(address, size)
    vector_count = ctypes.c_ulong(1)
    flags = ctypes.c_ulong(0)
    copy = _libc.process_vm_writev if write else _libc.process_vm_readv
    copied = _checked(copy(tid, local, vector_count, remote, vector_count, flags))
    if copied != size:
        raise OSError(errno.EFAULT, os.strerror(errno.EFAULT))


def pidfd_open(pid: int) -> int:
    return syscall("pidfd_open", pid)


def pidfd_send_signal(pidfd: int, number: int) -> None:
    syscall("pidfd_send_signal", pidfd, int(number))


def page_out(pidfd: int, address: int, size: int) -> None:
    """Have the kernel reclaim a range of another process's pages. It passes over those that others map too."""
    vector = (ctypes.c_size_t * 2)(address, size)
    syscall("process_madvise", pidfd, vector, 1, _MADV_PAGEOUT)


def memfd_create(name: str) -> int:
    return _checked(_libc.memfd_create(name.encode(), _MFD_CLOEXEC | _MFD_ALLOW_SEALING))


def cached_stat(path: str) -> tuple[int, int, int]:
    """Return a file's device, inode and allocated bytes. Unlike stat(), this does not ask an NFS or FUSE server."""
    answer = ctypes.create_string_buffer(_STATX.size)
    _checked(_libc.statx(_AT_FDCWD, os.fsencode(path), _AT_STATX_DONT_SYNC, _STATX_INO | _STATX_BLOCKS, answer))
    inode, blocks, major, minor = _STATX.unpack(answer)
    return os.makedev(major, minor), inode, blocks * _BLOCK_BYTES


def seal_size(memfd: int) -> None:
    """Fix a memory file's size for good, so that nobody who is given the file can shrink or grow it."""
    _checked(_libc.fcntl(memfd, _F_ADD_SEALS, _F_SEAL_SEAL | _F_SEAL_SHRINK | _F_SEAL_GROW))


def append(fd: int, data: bytes) -> None:
    """Write at the file's end, whatever the descriptor's flags, and move its offset there."""
    address = ctypes.cast(ctypes.c_char_p(data), ctypes.c_void_p)
    vector = (ctypes.c_void_p * 2)(address, len(data))
    use_file_offset = ctypes.c_long(-1)
    _checked(_libc.pwritev2(fd, vector, 1, use_file_offset, _RWF_APPEND))


def map_forever(fd: int, offset: int, size: int, protection: int) -> int:
    """Make a shared mapping, and return its address. Python's mmap does not tell that of a read-only one."""
    return _checked(_libc.mmap(None, ctypes.c_size_t(size), protection, mmap.MAP_SHARED, fd, ctypes.c_long(offset)))


def prctl(option: int, *values: int | bytes) -> None:
    """Call prctl(), with 0 for the arguments that are not given, as the kernel asks."""
    arguments: list[ctypes.c_ulong | bytes] = [ctypes.c_ulong(0)] * _PRCTL_ARGUMENTS
    for index, value in enumerate(values):
        arguments[index] = ctypes.c_ulong(value) if isinstance(value, int) else value
    _checked(_libc.prctl(option, *arguments))


def lock_memory() -> None:
    """Lock pages as they are touched. Locking all that is mapped would more than double the RSS."""
    _libc.malloc_trim(0)  # first give back what the imports have freed
    _checked(_libc.mlockall(_MCL_CURRENT | _MCL_FUTURE | _MCL_ONFAULT))


def keep_heap_small() -> None:
    """Stop glibc from keeping slack, which a process that is locked in memory can never give back.

    A third setting, for each thread's cache, has no call. The systemd unit makes it through GLIBC_TUNABLES.
    """
    _libc.mallopt(_M_ARENA_MAX, 1)  # or each thread gets a heap of its own
    # Left alone, the threshold rises to the largest block that was freed, and such blocks then leave holes in the heap.
    _libc.mallopt(_M_MMAP_THRESHOLD, _LEAST_MAPPED_BYTES)


def signal_fd(number: int) -> int:
    """Block a signal, and return a descriptor that is readable while that signal is pending."""
    signal.pthread_sigmask(signal.SIG_BLOCK, [number])
    signals = _SIGSET.pack(1 << (number - 1))
    return _checked(_libc.signalfd(-1, signals, os.O_NONBLOCK | os.O_CLOEXEC))


class SignalTimer:
    """A kernel timer that signals this process or one of its threads, even while that is stopped or stuck."""

    def __init__(self, number: int, tid: int = 0) -> None:
        self._id = ctypes.c_int()
        notify = _SIGEV_THREAD_ID if tid else _SIGEV_SIGNAL
        event = _SIGEVENT.pack(0, number, notify, tid)
        syscall("timer_create", _CLOCK_MONOTONIC, event, ctypes.byref(self._id))

    def set(self, seconds: float, repeat: bool = False) -> None:
        """Fire after this many seconds, or never if that is 0."""
        delay = _TIMESPEC.pack(int(seconds), int(seconds % 1 * 1e9))
        interval = delay if repeat else _TIMESPEC.pack(0, 0)
        syscall("timer_settime", self._id.value, 0, interval + delay)


@contextlib.contextmanager
def interrupting_waits() -> Iterator[None]:
    """Keep interrupting this thread's system calls, while it reads or closes an untrusted Unix socket.

    The peer can pass a TCP socket with SO_LINGER, which the kernel then closes in our thread, for as long as the peer
    chose. Only a signal ends that wait. Python restarts its own interrupted calls by itself.
    """
    with contextlib.ExitStack() as stack:
        # A starved host may have no timer to give, and must still be served.
        with contextlib.suppress(OSError):
            timer = _interrupt_timer(_thread.get_native_id())
            timer.set(_INTERRUPT_EVERY_S, repeat=True)
            stack.callback(timer.set, 0)
        yield


@functools.cache
def _interrupt_timer(tid: int) -> SignalTimer:
    """Return the timer that interrupts a thread. It is never deleted, since the daemon's threads never end."""
    _libc.signal(signal.SIGURG, _libc.getpid)  # a handler that does nothing, and needs no GIL
    return SignalTimer(signal.SIGURG, tid)
