"""The ptrace() system call, and the registers of a stopped thread, on x86-64 and aarch64."""

import ctypes
import errno
import os
import signal
from collections.abc import Sequence

from watchdogd.base.libc import MACHINE, syscall
from watchdogd.kernel.layout import Hold

# Requests, from <linux/ptrace.h>
CONT = 7
DETACH = 17
SYSCALL = 24
GETREGSET = 0x4204
SETREGSET = 0x4205
SEIZE = 0x4206
INTERRUPT = 0x4207
_GET_SYSCALL_INFO = 0x420E

_SYSCALL_INFO_ENTRY = 1
MARK_SYSCALL_STOPS = 1  # PTRACE_O_TRACESYSGOOD
_SYSCALL_STOP = signal.SIGTRAP | 0x80
ALL_CHILDREN = 0x40000000  # __WALL, which makes wait() cover threads too
_EVENT_SHIFT = 16  # a wait status has the ptrace event in the bits from here up

# Register sets
GENERAL = 1
_ARM_TLS = 0x401
_ARM_SYSTEM_CALL = 0x404
_ARM_POINTER_MASKS = 0x406

# The size of the general set in words, and indices into it
_X86 = MACHINE == "x86_64"
if _X86:
    _COUNT = 27
    _RESULT = 10
    _IP = 16
    _SP = 19
    _SYSCALL_ARGUMENTS = (14, 13, 12, 7)  # rdi, rsi, rdx, r10
    _SYSCALL_INSTRUCTION_BYTES = 2
else:
    _COUNT = 34
    _RESULT = 0
    _IP = 32
    _SP = 31
    _SYSCALL_ARGUMENTS = (0, 1, 2, 3)
    _SYSCALL_INSTRUCTION_BYTES = 4
_X86_SYSCALL_NUMBER = 15
_X86_THREAD_POINTER = 21
_ARM_LINK = 30
_ARM_STATE = 33

_ARM_BRANCH_TYPE = 3 << 10  # the BTYPE bits of pstate
_OUT_OF_MEMORY = 2  # CUDA_ERROR_OUT_OF_MEMORY


def request(what: int, tid: int, data: int = 0) -> bool:
    """Make a request. Return False if the thread has gone, or is not stopped."""
    try:
        syscall("ptrace", what, tid, 0, data)
    except ProcessLookupError:
        return False
    return True


def next_stop() -> tuple[int, int] | None:
    """Return a tracee that has stopped or ended, with its wait status."""
    try:
        tid, status = os.waitpid(-1, os.WNOHANG | ALL_CHILDREN)
    except ChildProcessError:
        return None
    if tid == 0:
        return None
    return tid, status


def signal_in(status: int) -> int:
    """Return the signal that a stopped thread was about to receive, which it must still get, or 0."""
    is_event = (status >> _EVENT_SHIFT) != 0
    if is_event or os.WSTOPSIG(status) == _SYSCALL_STOP:
        return 0
    return os.WSTOPSIG(status)


def _transfer(what: int, tid: int, register_set: int, data: "ctypes.Array[ctypes.c_uint64] | ctypes.c_int") -> None:
    """Read a register set into `data` with GETREGSET, or write it from there with SETREGSET."""
    iovec = (ctypes.c_size_t * 2)(ctypes.addressof(data), ctypes.sizeof(data))
    syscall("ptrace", what, tid, register_set, iovec)
    transferred_bytes = iovec[1]
    if transferred_bytes != ctypes.sizeof(data):
        raise OSError(errno.ENOEXEC, "it is not a 64-bit program")


def _optional_set(tid: int, register_set: int, count: int) -> list[int]:
    """Read a register set, or zeroes if this processor lacks it."""
    words = (ctypes.c_uint64 * count)()
    try:
        _transfer(GETREGSET, tid, register_set, words)
    except OSError:
        return [0] * count
    return list(words)


def signature_mask(tid: int) -> int:
    """Return the bits in which aarch64 signs a return address. Any stopped thread will do."""
    if _X86:
        return 0
    _data_mask, code_mask = _optional_set(tid, _ARM_POINTER_MASKS, 2)
    return code_mask


def thread_pointer(tid: int) -> int:
    """Return the register through which a stopped thread finds its thread-local storage."""
    if _X86:
        return _optional_set(tid, GENERAL, _COUNT)[_X86_THREAD_POINTER]
    return _optional_set(tid, _ARM_TLS, 1)[0]


class Registers:
    """A copy of a thread's general registers."""

    def __init__(self) -> None:
        self.words = (ctypes.c_uint64 * _COUNT)()

    @classmethod
    def of(cls, tid: int) -> "Registers":
        registers = cls()
        _transfer(GETREGSET, tid, GENERAL, registers.words)
        return registers

    def write_to(self, tid: int) -> None:
        """Write all the registers at once, so that a tracer that is killed leaves either the old or the new."""
        _transfer(SETREGSET, tid, GENERAL, self.words)

    @property
    def stack_pointer(self) -> int:
        return int(self.words[_SP])

    @property
    def result(self) -> int:
        return ctypes.c_int64(self.words[_RESULT]).value

    def fail_call(self, hold: Hold, signature_mask: int) -> None:
        """Make a held call return CUDA_ERROR_OUT_OF_MEMORY. The function's first instruction has run, and no other."""
        self.words[_IP] = hold.exit
        self.words[_SP] = hold.sp
        self.words[_RESULT] = _OUT_OF_MEMORY
        if not _X86:
            self.words[_ARM_LINK] &= ~signature_mask  # that instruction may have been paciasp
            self.words[_ARM_STATE] &= ~_ARM_BRANCH_TYPE  # or BTI would want a landing pad at the exit

    def rewind_syscall(self) -> None:
        """Set up a thread that is entering a system call so that it will make the same call again."""
        self.words[_IP] -= _SYSCALL_INSTRUCTION_BYTES
        if _X86:
            self.words[_RESULT] = self.words[_X86_SYSCALL_NUMBER]


def is_entering_syscall(tid: int) -> bool:
    kind = ctypes.c_uint8()
    syscall("ptrace", _GET_SYSCALL_INFO, tid, ctypes.sizeof(kind), ctypes.byref(kind))
    return kind.value == _SYSCALL_INFO_ENTRY


def replace_syscall(tid: int, number: int, arguments: Sequence[int]) -> None:
    """Have a thread that is stopped at the entry of a system call make another in its place."""
    registers = Registers.of(tid)
    for index, argument in zip(_SYSCALL_ARGUMENTS, arguments, strict=True):
        registers.words[index] = argument
    if _X86:
        registers.words[_X86_SYSCALL_NUMBER] = number
    else:
        _transfer(SETREGSET, tid, _ARM_SYSTEM_CALL, ctypes.c_int(number))
    registers.write_to(tid)
