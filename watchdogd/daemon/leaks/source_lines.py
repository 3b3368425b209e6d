"""Finds the source lines of native code with addr2line, which comes with the compiler."""

import re
import subprocess
import time
from collections.abc import Collection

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
        left_s = deadline - time.monotonic()
        places = subprocess.run([*_COMMAND, *addresses], stdin=fd, capture_output=True, env={}, timeout=left_s).stdout
    except (OSError, ValueError, StopIteration, subprocess.TimeoutExpired):
        return {}
    found = {}
    for offset, text in zip(offsets, places.splitlines(), strict=False):
        if place := _PLACE.fullmatch(text):
            found[offset] = (printable(decode(place[1])), int(place[2]))
    return found
