"""Reads how a process ended, for a reader that is not its parent."""

import fcntl
import struct

from watchdogd.base import proc
from watchdogd.base.files import read_or_empty

_PIDFD_INFO = struct.Struct("Q52xi")  # of struct pidfd_info, the mask and the exit code
_PIDFD_GET_INFO = 0xC040FF0B
_PIDFD_INFO_EXIT = 1 << 3


def wait_status(pid: int, start: int, pidfd: int) -> int | None:
    """Return the status that wait() gives for a process, or None if it is alive or the status is lost.

    A zombie shows its status in /proc. Once the parent has collected it, only a pidfd on Linux 6.15 or later has it.
    """
    data = read_or_empty(f"/proc/{pid}/stat")
    stat = proc.parse_stat(data)
    if not stat or stat.start != start:
        return _status_from_pidfd(pidfd)
    if not stat.ended:
        return None
    return int(data.split()[-1])


def _status_from_pidfd(pidfd: int) -> int | None:
    request = _PIDFD_INFO.pack(_PIDFD_INFO_EXIT, 0)
    try:
        answer = fcntl.ioctl(pidfd, _PIDFD_GET_INFO, request)
    except OSError:
        return None
    mask, status = _PIDFD_INFO.unpack(answer)
    if not mask & _PIDFD_INFO_EXIT:
        return None
    return int(status)
