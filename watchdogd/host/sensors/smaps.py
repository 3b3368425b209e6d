"""Reads which of a process's resident pages are its own, which are the driver's, and which it shares.

Each read takes the process's mmap lock, and so can block, and delays the process's own mmap calls.
"""

import re
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from watchdogd.base import proc
from watchdogd.base.files import read_or_empty

_PROPORTIONAL = re.compile(rb"\n(Pss_Anon|Pss_Shmem|SwapPss):\s+(\d+)")


class Resident(NamedTuple):
    """The resident bytes of a process's mappings. Of the driver's mappings, only the managed ranges count."""

    own_anonymous: int = 0
    own_mapped: int = 0  # of files and shared memory
    managed: int = 0


class Reading(NamedTuple):
    """One reading of smaps. The process runs on meanwhile, so its counters are read before and after."""

    before: proc.Usage
    resident: Resident
    after: proc.Usage


class Share(NamedTuple):
    """A process's proportional share of its pages: one that N processes map counts 1/N for each."""

    anonymous: int  # with swap
    shared: int
    usage: proc.Usage  # its counters, which have all those pages in full


def parse(lines: Iterable[bytes]) -> Resident:
    """Add up the mappings in /proc/PID/smaps."""
    resident: Counter[str] = Counter()
    anonymous: Counter[str] = Counter()
    kind = ""
    for line in lines:
        if line.startswith(b"Rss:"):
            resident[kind] += _bytes_in(line)
        elif line.startswith(b"Anonymous:"):
            anonymous[kind] += _bytes_in(line)
        elif not line[:1].isupper():  # a field begins with a capital, and a mapping with its address
            kind = _kind_of_mapping(line)
    return Resident(
        own_anonymous=anonymous["own"],
        own_mapped=resident["own"] - anonymous["own"],
        managed=resident["managed"],
    )


def _bytes_in(line: bytes) -> int:
    return int(line.split()[1]) * 1024


def _kind_of_mapping(header: bytes) -> str:
    if b"/dev/nvidia-uvm" in header:
        return "managed"
    if b"/dev/nv" in header:
        return "driver"
    return "own"


def read(pid: int) -> Reading | None:
    """Read a process's smaps. Return None if it has ended or may not be read."""
    before = proc.usage(pid)
    try:
        with open(f"/proc/{pid}/task/{proc.live_thread(pid)}/smaps", "rb") as file:
            resident = parse(file)
    except OSError:
        return None
    after = proc.usage(pid)
    if not before or not after:
        return None
    return Reading(before, resident, after)


def read_share(pid: int) -> Share | None:
    """Read a process's proportional share of anonymous and of shared memory, from `smaps_rollup`.

    Return None if the process has ended or may not be read, and before Linux 5.3.
    """
    # Read the counters first, so that what the process takes meanwhile is not mistaken for another's pages.
    usage = proc.usage(pid)
    rollup = read_or_empty(f"/proc/{pid}/task/{proc.live_thread(pid)}/smaps_rollup")
    sizes = {name: int(kib) * 1024 for name, kib in _PROPORTIONAL.findall(rollup)}
    if not usage or b"Pss_Anon" not in sizes:
        return None
    return Share(sizes[b"Pss_Anon"] + sizes[b"SwapPss"], sizes[b"Pss_Shmem"], usage)


def maps_library(pid: int, name: bytes) -> bool:
    """Tell whether a process has loaded a library whose file name starts with `name`."""
    try:
        with open(f"/proc/{pid}/task/{proc.live_thread(pid)}/maps", "rb") as file:
            return any(b"/" + name in line for line in file)
    except OSError:
        return False
