"""Tries whether a return probe crashes a process that runs under a seccomp filter.

On x86-64 from Linux 6.11 a return probe makes a system call, which Docker's filter refused until kernels
exempted it. Fixes were backported unevenly, so we try it on a child of ours.
"""

import os
import subprocess
import sys
from collections.abc import Callable

from watchdogd.base import libc
from watchdogd.base.children import spawn
from watchdogd.base.units import MIB
from watchdogd.kernel import elf
from watchdogd.kernel.layout import Op
from watchdogd.kernel.loaders import Programs

_CHILD_SCRIPT = os.path.join(os.path.dirname(os.path.abspath(__file__)), "canary_child.py")
_URETPROBE_CALL = 335
_PROBED_FUNCTION = "getppid"
_MAX_TABLE_BYTES = 4 * MIB
_CHILD_DEADLINE_S = 60


def return_probes_are_safe(
    programs: Programs, denied_call: int = _URETPROBE_CALL, detach: Callable[[int], None] = os.close
) -> bool:
    """Tell whether a child survives a return probe while its seccomp filter kills it for `denied_call`."""
    if libc.MACHINE != "x86_64":
        return True
    path = _libc_path()
    with open(path, "rb") as file:
        exports = elf.functions(file.fileno(), True, _MAX_TABLE_BYTES)
        offset = next(export.offset for export in exports if export.name == _PROBED_FUNCTION)
    command = [sys.executable, "-IS", _CHILD_SCRIPT, _PROBED_FUNCTION, str(denied_call)]
    child = spawn(command, stdin=subprocess.PIPE)
    links: list[int] = []
    try:
        links += programs.attach_points("on_return", path, [(offset, Op.INIT)], child.pid)
        child.communicate(b"go", timeout=_CHILD_DEADLINE_S)
    except (OSError, subprocess.TimeoutExpired):
        child.kill()
        return False
    finally:
        for link in links:
            detach(link)
    return child.returncode == 0


def _libc_path() -> bytes:
    with open("/proc/self/maps", "rb") as maps:
        line = next(line for line in maps if b"/libc.so" in line or b"/libc-" in line)
    return line[line.index(b"/") :].strip()
