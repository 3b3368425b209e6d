"""The child of canary.py. Usage: canary_child.py FUNCTION DENIED_CALL.

It calls a function of libc under a seccomp filter that kills it for one system call. Each start of the daemon waits
for it, so it imports next to nothing.
"""

import ctypes
import struct
import sys

# From <linux/prctl.h>, <linux/seccomp.h> and <linux/filter.h>
_PR_SET_DUMPABLE = 4
_PR_SET_SECCOMP = 22
_PR_SET_NO_NEW_PRIVS = 38
_SECCOMP_MODE_FILTER = 2
_SECCOMP_KILL = 0x80000000
_SECCOMP_ALLOW = 0x7FFF0000
_LOAD_WORD = 0x20
_JUMP_IF_EQUAL = 0x15
_RETURN = 0x06
_FILTER_STEP = struct.Struct("HBBI")  # the opcode, the steps to skip if true and if false, and a constant
_FILTER = struct.Struct("HP")  # the number of steps, and their address

_libc = ctypes.CDLL(None, use_errno=True)
_libc.prctl.argtypes = [ctypes.c_int] + [ctypes.c_void_p] * 4


def _prctl(option: int, first: int, second: bytes | None = None) -> None:
    if _libc.prctl(option, first, second, None, None) == -1:
        raise OSError(ctypes.get_errno(), f"prctl({option}) failed")


def _die_on(denied_call: int) -> None:
    steps = [
        _FILTER_STEP.pack(_LOAD_WORD, 0, 0, 0),  # the system call's number
        _FILTER_STEP.pack(_JUMP_IF_EQUAL, 0, 1, denied_call),
        _FILTER_STEP.pack(_RETURN, 0, 0, _SECCOMP_KILL),
        _FILTER_STEP.pack(_RETURN, 0, 0, _SECCOMP_ALLOW),
    ]
    program = ctypes.create_string_buffer(b"".join(steps))
    _prctl(_PR_SET_DUMPABLE, 0)  # this crash should leave no core
    _prctl(_PR_SET_NO_NEW_PRIVS, 1)
    _prctl(_PR_SET_SECCOMP, _SECCOMP_MODE_FILTER, _FILTER.pack(len(steps), ctypes.addressof(program)))


def main() -> None:
    function = getattr(_libc, sys.argv[1])
    _die_on(int(sys.argv[2]))
    sys.stdin.read()  # until the parent has attached the probe
    function()


if __name__ == "__main__":
    main()
