"""Reads how a process ended, for a reader that is not its parent."""

import contextlib
import fcntl
import struct

from watchdogd.base import proc

_PIDFD_INFO = struct.Struct("Q52xi")  # the mask and the exit code
_PIDFD_GET_INFO = 0xC040FF0B
_PIDFD_INFO_EXIT = 1 << 3


def wait_status(pid: int, start: int, pidfd: int) -> int | None:
    """Return the status from the zombie. Once that has been collected, only Linux 6.15 and later still know it."""
    data = proc.read(f"/proc/{pid}/stat")
    stat = proc.parse_stat(data)
    if stat and stat.start == start:
        return int(data.split()[-1]) if stat.ended else None
    with contextlib.suppress(OSError):
        mask, status = _PIDFD_INFO.unpack(fcntl.ioctl(pidfd, _PIDFD_GET_INFO, _PIDFD_INFO.pack(_PIDFD_INFO_EXIT, 0)))
        if mask & _PIDFD_INFO_EXIT:
            return int(status)
    return None
