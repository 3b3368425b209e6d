"""Who is at the other end of other processes' local sockets. It takes the right to trace them.

The socket is copied with pidfd_getfd(). By then its number may stand for a file on a hung FUSE or NFS mount, and
closing that copy never returns, not even for SIGKILL. So a child process makes the copies, and leaves such a file
open until it has answered. It runs this file as a script, which is why only the standard library is imported.
"""

import contextlib
import ctypes
import marshal
import os
import select
import socket
import struct
import sys

_PIDFD_OPEN = 434  # some builds of Python lack os.pidfd_open()
_PIDFD_GETFD = 438

Descriptor = tuple[int, int]  # a PID, and a descriptor of that process
Peer = tuple[int, str, bool]  # its PID, its path, and whether it is still there


def is_open(fd: int) -> bool:
    """Return whether somebody has the other end of a pipe or a socket."""
    poll = select.poll()
    poll.register(fd, 0)  # hang-ups and errors are reported unasked
    return not poll.poll(0)


def _copy(pid: int, fd: int) -> int:
    syscall = ctypes.CDLL(None).syscall
    pidfd = syscall(_PIDFD_OPEN, pid, 0)
    if pidfd < 0:
        raise ProcessLookupError
    copy: int = syscall(_PIDFD_GETFD, pidfd, fd, 0)
    os.close(pidfd)
    if copy < 0:
        raise PermissionError
    return copy


def _peer(copy: int) -> Peer:
    """Close the copy if it is a socket, so that a hung exit keeps nobody's connection open. Leave any other open."""
    with socket.socket(fileno=copy) as end:
        if end.family != socket.AF_UNIX:
            raise FileNotFoundError
        (pid,) = struct.unpack("i8x", end.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
        return pid, os.fsdecode(end.getpeername()).replace("\0", "@"), is_open(copy)


def _answer() -> None:
    peers: dict[Descriptor, Peer] = {}
    for pid, fd in marshal.load(sys.stdin.buffer):
        with contextlib.suppress(OSError):
            peers[pid, fd] = _peer(_copy(pid, fd))
    marshal.dump(peers, sys.stdout.buffer)
    sys.stdout.buffer.flush()
    os._exit(0)


if __name__ == "__main__":
    _answer()
