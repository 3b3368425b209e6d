"""Free pages that MemAvailable leaves out.

From Linux 6.7 a CPU's own free list grows to hundreds of MiB after a burst of frees, and then shrinks by
a few MiB a second. Just after a job frees its cache, that can be all of the memory that it freed.
"""

import mmap
import re
from collections.abc import Container
from pathlib import Path

_NODE = re.compile(rb"(?:Node )?(\d{1,4}),")
_LOW = re.compile(rb"\n +low +(\d+)")
_LIST = re.compile(rb"count: +(\d+)\s+high: +\d+\s+batch: +(\d+)(?:\s+high_min: +(\d+))?")


def parse_surplus(zoneinfo: bytes, nodes: Container[int] | None = None) -> int:
    pages = 0
    for zone in zoneinfo.split(b"\nNode "):
        if nodes is not None and (node := _NODE.match(zone)) and int(node[1]) not in nodes:
            continue
        lists, low = _LIST.findall(zone), _LOW.search(zone)
        for count, batch, high_min in lists:
            # Linux 6.12 does not print high_min. It is the zone's low watermark, split among the CPUs.
            usual = int(high_min) if high_min else max(int(low[1]) // len(lists) if low else 0, 4 * int(batch))
            pages += max(0, int(count) - usual)
    return pages * mmap.PAGESIZE


def per_cpu_surplus(proc_root: Path, nodes: Container[int] | None = None) -> int:
    try:
        return parse_surplus((proc_root / "zoneinfo").read_bytes(), nodes)
    except OSError:
        return 0
