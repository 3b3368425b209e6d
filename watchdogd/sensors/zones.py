"""Free pages that MemAvailable leaves out.

From Linux 6.7 a CPU's own free list grows to hundreds of MiB after a burst of frees, and then shrinks by
a few MiB a second. Just after a job frees its cache, that can be all of the memory that it freed.
"""

import mmap
import re
from pathlib import Path

_LIST = re.compile(rb"count: +(\d+)\n[^c]*(?:batch: +\d+\n[^c]*)?high_min: +(\d+)")


def parse_surplus(zoneinfo: bytes) -> int:
    return sum(max(0, int(count) - int(usual)) for count, usual in _LIST.findall(zoneinfo)) * mmap.PAGESIZE


def per_cpu_surplus(proc_root: Path) -> int:
    try:
        return parse_surplus((proc_root / "zoneinfo").read_bytes())
    except OSError:
        return 0
