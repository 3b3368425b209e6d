"""Finds the source lines of native code with addr2line, which comes with the compiler."""

import re
import subprocess
import time
from collections.abc import Collection, Sequence

from watchdogd.base import sandbox
from watchdogd.base.text import decode, printable
from watchdogd.base.units import MIB
from watchdogd.kernel.elf import Elf

_COMMAND = ("/usr/bin/addr2line", "--exe=/proc/self/fd/0")
_PLACE = re.compile(rb"(/.{1,512}):([1-9]\d{0,8})( \(discriminator \d+\))?")


def source_lines(fd: int, offsets: Collection[int], deadline: float) -> dict[int, tuple[str, int]]:
    """Give the file and line of those offsets in an open file that have debugging information."""
    try:
        elf = Elf(fd, MIB)
        addresses = [hex(elf.address_of(offset, executable=True)) for offset in offsets]
        places = run_confined([*_COMMAND, *addresses], fd, deadline - time.monotonic())
    except (OSError, ValueError, StopIteration, subprocess.SubprocessError):
        return {}
    found = {}
    for offset, text in zip(offsets, places.splitlines(), strict=False):
        if place := _PLACE.fullmatch(text):
            found[offset] = (printable(decode(place[1])), int(place[2]))
    return found


def run_confined(command: Sequence[str], stdin: int, seconds: float) -> bytes:
    """Return the output of a program that has caps on memory and time, and none of the watch's capabilities."""

    def confine() -> None:
        sandbox.limit(seconds)
        sandbox.drop_rights()

    # A watch has only one thread, so Python may run between the fork and the exec.
    return subprocess.run(command, stdin=stdin, capture_output=True, env={}, timeout=seconds, preexec_fn=confine).stdout
