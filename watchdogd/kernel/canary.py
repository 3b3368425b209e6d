"""Does a return probe crash a process under a seccomp filter?

On x86-64 from Linux 6.11 a return probe makes a system call, which Docker's filter refused until kernels
exempted it. Fixes were backported unevenly, so we try it on a child of ours.
"""

import ctypes
import os
import struct
import subprocess
import sys

from watchdogd.base import libc
from watchdogd.base.children import module_command, spawn
from watchdogd.kernel import elf
from watchdogd.kernel.bpf import address
from watchdogd.kernel.layout import Op
from watchdogd.kernel.loaders import Programs

_URETPROBE_CALL = 335
_FUNCTION = "getppid"


def return_probes_are_safe(programs: Programs, denied_call: int = _URETPROBE_CALL) -> bool:
    if libc.MACHINE != "x86_64":
        return True
    with open("/proc/self/maps", "rb") as maps:
        path = next(line.split(None, 5)[5].strip() for line in maps if b"/libc.so" in line or b"/libc-" in line)
    with open(path, "rb") as file:
        offset = next(f.offset for f in elf.functions(file.fileno(), True, 1 << 22) if f.name == _FUNCTION)
    child = spawn(module_command(__name__, denied_call), stdin=subprocess.PIPE)
    links: list[int] = []
    try:
        links += programs.attach_points(path, [(offset, Op.INIT)], returns=True, pid=child.pid)
        child.communicate(b"go", timeout=60)
    except (OSError, subprocess.TimeoutExpired):
        child.kill()
        return False
    finally:
        for link in links:
            os.close(link)
    return child.returncode == 0


def _run_filtered(denied_call: int) -> None:
    load_number, jump_if_equal, finish, kill, allow = 0x20, 0x15, 0x06, 0x80000000, 0x7FFF0000
    steps = (
        (load_number, 0, 0, 0),
        (jump_if_equal, 0, 1, denied_call),
        (finish, 0, 0, kill),
        (finish, 0, 0, allow),
    )
    program = b"".join(struct.pack("HBBI", *step) for step in steps)
    libc.prctl(4, 0)  # not dumpable: this crash should leave no core
    libc.prctl(38, 1)  # no new privileges
    libc.prctl(22, 2, struct.pack("HP", len(steps), address(program)))
    sys.stdin.read()
    getattr(ctypes.CDLL(None), _FUNCTION)()


if __name__ == "__main__":
    _run_filtered(int(sys.argv[1]))
