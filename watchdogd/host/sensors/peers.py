"""Finds who is at the other end of other processes' Unix sockets. It takes the right to trace those processes.

Each socket is copied with pidfd_getfd(). By then its number may stand for a file on a hung FUSE or NFS mount, and
closing that copy never returns, not even for SIGKILL. So a child process makes the copies, and leaves such a file
open until it has answered. That child runs this module without site-packages, so import no other package here.
"""

import contextlib
import marshal
import os
import select
import socket
import struct
import subprocess
import sys

from watchdogd.base import libc
from watchdogd.base.children import spawn

Descriptor = tuple[int, int]  # a PID, and a descriptor of that process
Peer = tuple[int, str, bool]  # the peer's PID, its path, and whether it is still there

# It must be shorter than the deadlines of those who read an orphan's connections.
_ANSWER_DEADLINE_S = 3.0
# The child's exit is what may hang, so it is waited for only briefly.
_EXIT_DEADLINE_S = 0.1
# With this many children that cannot exit, Unix sockets go unexamined.
_MAX_STUCK_CHILDREN = 16
# struct ucred, of which only the PID is wanted.
_UCRED = struct.Struct("i8x")

_children: list["subprocess.Popen[bytes]"] = []


def is_open(fd: int) -> bool:
    """Tell whether somebody has the other end of a pipe or a socket."""
    poll = select.poll()
    # With no events asked for, poll reports only hang-ups and errors.
    poll.register(fd, 0)
    return not poll.poll(0)


def find(descriptors: list[Descriptor]) -> dict[Descriptor, Peer]:
    """Ask a child process for the peers of these sockets. One that it cannot examine is left out."""
    _children[:] = [child for child in _children if child.poll() is None]
    if not descriptors or len(_children) >= _MAX_STUCK_CHILDREN:
        return {}
    with open(libc.memfd_create("descriptors"), "w+b") as question:
        marshal.dump(descriptors, question)
        question.seek(0)
        try:
            child = spawn([sys.executable, "-E", "-S", "-m", __name__], stdin=question, stdout=subprocess.PIPE)
        except OSError:
            return {}
    assert child.stdout
    _children.append(child)

    found: dict[Descriptor, Peer] = {}
    with child.stdout, contextlib.suppress(EOFError):
        poll = select.poll()
        poll.register(child.stdout, select.POLLIN)
        if poll.poll(_ANSWER_DEADLINE_S * 1000):
            found = marshal.load(child.stdout)
    child.kill()
    with contextlib.suppress(subprocess.TimeoutExpired):
        child.wait(_EXIT_DEADLINE_S)
    return found


def _answer() -> None:
    """Serve one question, in the child."""
    found: dict[Descriptor, Peer] = {}
    for pid, fd in marshal.load(sys.stdin.buffer):
        with contextlib.suppress(OSError):
            found[pid, fd] = _read_peer(_copy_descriptor(pid, fd))
    marshal.dump(found, sys.stdout.buffer)
    sys.stdout.buffer.flush()
    os._exit(0)


def _copy_descriptor(pid: int, fd: int) -> int:
    pidfd = libc.pidfd_open(pid)
    try:
        return libc.syscall("pidfd_getfd", pidfd, fd)
    finally:
        os.close(pidfd)


def _read_peer(copy: int) -> Peer:
    """Read a copied socket's peer, and close the copy, so that a hung exit keeps nobody's connection open.

    A copy that is no socket raises OSError, and stays open.
    """
    with socket.socket(fileno=copy) as end:
        if end.family != socket.AF_UNIX:
            raise OSError("not a Unix socket")
        (pid,) = _UCRED.unpack(end.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _UCRED.size))
        # As in /proc/net/unix, "@" stands for the zero bytes of an abstract name.
        path = os.fsdecode(end.getpeername()).replace("\0", "@")
        return pid, path, is_open(copy)


if __name__ == "__main__":
    _answer()
