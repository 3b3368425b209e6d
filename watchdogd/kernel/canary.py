"""Tries whether a return probe crashes a process that runs under a seccomp filter.

On x86-64 from Linux 6.11 a return probe makes a system call, which Docker's filter refused until kernels
exempted it. Fixes were backported unevenly, so we try it on a child of ours. Run as a module, this file is that child.
"""

import ctypes
import os
import struct
import subprocess
import sys

from watchdogd.base import libc
from watchdogd.base.children import module_command, spawn
from watchdogd.base.units import MIB
from watchdogd.kernel import elf
from watchdogd.kernel.bpf import address
from watchdogd.kernel.layout import Op
from watchdogd.kernel.loaders import Programs

_URETPROBE_CALL = 335
_PROBED_FUNCTION = "getppid"
_MAX_TABLE_BYTES = 4 * MIB
_CHILD_DEADLINE_S = 60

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


def return_probes_are_safe(programs: Programs, denied_call: int = _URETPROBE_CALL) -> bool:
    """Tell whether a child survives a return probe while its seccomp filter kills it for `denied_call`."""
    if libc.MACHINE != "x86_64":
        return True
    path = _libc_path()
    with open(path, "rb") as file:
        exports = elf.functions(file.fileno(), True, _MAX_TABLE_BYTES)
        offset = next(export.offset for export in exports if export.name == _PROBED_FUNCTION)
    child = spawn(module_command(__name__, denied_call), stdin=subprocess.PIPE)
    links: list[int] = []
    try:
        links += programs.attach_points(path, [(offset, Op.INIT)], returns=True, pid=child.pid)
        child.communicate(b"go", timeout=_CHILD_DEADLINE_S)
    except (OSError, subprocess.TimeoutExpired):
        child.kill()
        return False
    finally:
        for link in links:
            os.close(link)
    return child.returncode == 0


def _libc_path() -> bytes:
    with open("/proc/self/maps", "rb") as maps:
        line = next(line for line in maps if b"/libc.so" in line or b"/libc-" in line)
    return line[line.index(b"/") :].strip()


def _call_under_filter(denied_call: int) -> None:
    steps = [
        _FILTER_STEP.pack(_LOAD_WORD, 0, 0, 0),  # the system call's number
        _FILTER_STEP.pack(_JUMP_IF_EQUAL, 0, 1, denied_call),
        _FILTER_STEP.pack(_RETURN, 0, 0, _SECCOMP_KILL),
        _FILTER_STEP.pack(_RETURN, 0, 0, _SECCOMP_ALLOW),
    ]
    program = b"".join(steps)
    libc.prctl(_PR_SET_DUMPABLE, 0)  # this crash should leave no core
    libc.prctl(_PR_SET_NO_NEW_PRIVS, 1)
    libc.prctl(_PR_SET_SECCOMP, _SECCOMP_MODE_FILTER, struct.pack("HP", len(steps), address(program)))
    sys.stdin.read()  # until the parent has attached the probe
    function = getattr(ctypes.CDLL(None), _PROBED_FUNCTION)
    function()


if __name__ == "__main__":
    _call_under_filter(int(sys.argv[1]))
