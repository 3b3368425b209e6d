"""Taking back what is free to take from the kernel and the driver."""

from pathlib import Path

SHRINKERS, PAGE_CACHE_TOO = 2, 3


def drop_caches(what: int) -> str:
    """Running the shrinkers is what empties the driver's pools. Blocks. Returns why it failed, if it did."""
    try:
        Path("/proc/sys/vm/drop_caches").write_text(str(what))
    except OSError as error:
        return str(error)
    return ""
