"""Taking memory back from the kernel and the driver without harming a process. These calls block."""

import errno
from pathlib import Path

# Values for drop_caches. Running the shrinkers is what empties the driver's page pools.
SHRINKERS = 2
PAGE_CACHE_TOO = 3
ROOT_RECLAIM = Path("/sys/fs/cgroup/memory.reclaim")  # Linux 5.19, with cgroup v2
# Each later form is for an older kernel, and takes more of the page cache along.
_SWAPPINESS_FORMS = (" swappiness=max", " swappiness=200", "")


def drop_caches(what: int) -> str:
    """Have the kernel drop its caches. Return why that failed, or "" if it worked."""
    try:
        Path("/proc/sys/vm/drop_caches").write_text(str(what))
    except OSError as error:
        return str(error)
    return ""


def swap_out(size: int) -> bool:
    """Have the kernel free this many bytes of the host's least used pages. Return whether it could."""
    for swappiness in _SWAPPINESS_FORMS:
        try:
            ROOT_RECLAIM.write_text(f"{size}{swappiness}")
            return True
        except OSError as error:
            form_is_unknown = error.errno == errno.EINVAL
            if not form_is_unknown:
                return False
    return False
