"""The contiguous memory area (CMA). MemAvailable counts it, but it takes only movable pages, never a GPU's."""

import mmap
import re
from pathlib import Path

_PAGES_PER_BLOCK = re.compile(r"Pages per block: +(\d+)")
_BLOCKS = "Number of blocks type"


def parse_area(pagetypeinfo: str) -> int:
    header, *zones = pagetypeinfo.partition(_BLOCKS)[2].split("\n\n")[0].split("\n")
    types, pages = header.split(), _PAGES_PER_BLOCK.search(pagetypeinfo)
    if not pages or "CMA" not in types:
        return 0
    column = types.index("CMA") - len(types)
    return sum(int(zone.split()[column]) for zone in zones if zone) * int(pages[1]) * mmap.PAGESIZE


def area_bytes(proc_root: Path) -> int:
    """CmaTotal omits what kexec handover sets aside, 9 GiB on a Spark with Linux 7.0. Only root can read this."""
    try:
        return parse_area((proc_root / "pagetypeinfo").read_text())
    except OSError:
        return 0
