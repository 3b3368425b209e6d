"""Which of a process's resident pages are its own, and which the driver's. Reading takes its mmap lock."""

import re
from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from watchdogd.base import proc

_PROPORTIONAL = re.compile(rb"\n(Pss_Anon|Pss_Shmem|SwapPss):\s+(\d+)")


class Resident(NamedTuple):
    own_anonymous: int = 0
    own_mapped: int = 0  # of files and shared memory
    managed: int = 0


class Reading(NamedTuple):
    """The process runs on meanwhile, so its counters are read on both sides."""

    before: proc.Usage
    resident: Resident
    after: proc.Usage


class Share(NamedTuple):
    """A process's proportional share of its pages: one that N processes map counts 1/N for each."""

    anonymous: int  # with swap
    shared: int
    usage: proc.Usage  # its counters, which have all those pages in full


def parse(lines: Iterable[bytes]) -> Resident:
    sizes: Counter[tuple[str, bytes]] = Counter()
    whose = ""
    for line in lines:
        if line.startswith((b"Rss:", b"Anonymous:")):
            sizes[whose, line[:3]] += int(line.split()[1]) * 1024
        elif not line[:1].isupper():
            whose = "managed" if b"/dev/nvidia-uvm" in line else "driver" if b"/dev/nv" in line else "own"
    return Resident(sizes["own", b"Ano"], sizes["own", b"Rss"] - sizes["own", b"Ano"], sizes["managed", b"Rss"])


def read(pid: int) -> Reading | None:
    """None if it has ended."""
    before = proc.usage(pid)
    try:
        with open(f"/proc/{pid}/task/{proc.live_thread(pid)}/smaps", "rb") as file:
            resident = parse(file)
    except OSError:
        return None
    return Reading(before, resident, after) if before and (after := proc.usage(pid)) else None


def read_share(pid: int) -> Share | None:
    """Read `smaps_rollup`. Return None if the process has ended or may not be read, and before Linux 5.3."""
    # The counters first, so that what it takes during the reading is not mistaken for another process's pages.
    usage = proc.usage(pid)
    rollup = proc.read(f"/proc/{pid}/task/{proc.live_thread(pid)}/smaps_rollup")
    sizes = {name: int(kib) * 1024 for name, kib in _PROPORTIONAL.findall(rollup)}
    if not usage or b"Pss_Anon" not in sizes:
        return None
    return Share(sizes[b"Pss_Anon"] + sizes[b"SwapPss"], sizes[b"Pss_Shmem"], usage)


def maps_library(pid: int, name: bytes) -> bool:
    """Return whether the process has loaded a library whose file name starts so."""
    try:
        with open(f"/proc/{pid}/task/{proc.live_thread(pid)}/maps", "rb") as file:
            return any(b"/" + name in line for line in file)
    except OSError:
        return False
