"""Taking back what is free to take from the kernel and the driver."""

import errno
from pathlib import Path

SHRINKERS, PAGE_CACHE_TOO = 2, 3
ROOT_RECLAIM = Path("/sys/fs/cgroup/memory.reclaim")  # Linux 5.19, with cgroup v2


def drop_caches(what: int) -> str:
    """Running the shrinkers is what empties the driver's pools. Blocks. Returns why it failed, if it did."""
    try:
        Path("/proc/sys/vm/drop_caches").write_text(str(what))
    except OSError as error:
        return str(error)
    return ""


def swap_out(size: int) -> bool:
    """Has the kernel free this much, from the host's least used pages. Blocks. Returns whether it could."""
    # Each later form is for an older kernel, and takes more of the page cache along.
    for preference in (" swappiness=max", " swappiness=200", ""):
        try:
            ROOT_RECLAIM.write_text(f"{size}{preference}")
        except OSError as error:
            if error.errno != errno.EINVAL:
                break
        else:
            return True
    return False
