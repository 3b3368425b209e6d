"""Reaches other processes' sockets, to find their peers or to watch them. It takes the right to trace those processes.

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
from collections.abc import Callable
from typing import Any, NamedTuple

from watchdogd.base import libc
from watchdogd.base.children import spawn

Descriptor = tuple[int, int]  # a PID, and a descriptor of that process
Peer = tuple[int, str, bool]  # the peer's PID, its path, and whether it is still there

# It must be shorter than the deadlines of those who read an orphan's connections.
_ANSWER_DEADLINE_S = 3.0
# The child's exit is what may hang, so it is waited for only briefly.
_EXIT_DEADLINE_S = 0.1
# With this many children that cannot exit, sockets go unexamined.
_MAX_STUCK_CHILDREN = 16
# struct ucred, of which only the PID is wanted.
_UCRED = struct.Struct("i8x")

_children: list["subprocess.Popen[bytes]"] = []


class Listener(NamedTuple):
    """A process's listening socket, and the epoll set of ours that is to watch it."""

    pid: int
    fd: int
    inode: int
    epoll_fd: int


def is_open(fd: int) -> bool:
    """Tell whether somebody has the other end of a pipe or a socket."""
    poll = select.poll()
    # With no events asked for, poll reports only hang-ups and errors.
    poll.register(fd, 0)
    return not poll.poll(0)


def find(descriptors: list[Descriptor]) -> dict[Descriptor, Peer]:
    """Find the peers of these Unix sockets. One that cannot be examined is left out."""
    return _ask_child("peers", descriptors, [])


def add_to_epolls(listeners: list[Listener]) -> list[int]:
    """Add each socket to its epoll set, where it stays until its owner closes it. Return the inodes of those added."""
    epoll_fds = [listener.epoll_fd for listener in listeners]
    added = _ask_child("watch", list(map(tuple, listeners)), epoll_fds)
    return list(added.values())


def _ask_child(action: str, items: list[Any], shared_fds: list[int]) -> dict[Descriptor, Any]:
    """Have a child do one of `_ACTIONS` for each item, which is a descriptor followed by the action's arguments."""
    _children[:] = [child for child in _children if child.poll() is None]
    if not items or len(_children) >= _MAX_STUCK_CHILDREN:
        return {}
    with open(libc.memfd_create("descriptors"), "w+b") as question:
        marshal.dump((action, items), question)
        question.seek(0)
        command = [sys.executable, "-E", "-S", "-m", __name__]
        try:
            child = spawn(command, stdin=question, stdout=subprocess.PIPE, pass_fds=shared_fds)
        except OSError:
            return {}
    assert child.stdout
    _children.append(child)

    found: dict[Descriptor, Any] = {}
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
    """Serve one question, in the child.

    Each copy is closed at once, so that a hung exit keeps nobody's connection open. One that is no socket stays open.
    """
    action, items = marshal.load(sys.stdin.buffer)
    found = {}
    for pid, fd, *arguments in items:
        with contextlib.suppress(OSError), socket.socket(fileno=_copy_descriptor(pid, fd)) as copy:
            found[pid, fd] = _ACTIONS[action](copy, *arguments)
    marshal.dump(found, sys.stdout.buffer)
    sys.stdout.buffer.flush()
    os._exit(0)


def _copy_descriptor(pid: int, fd: int) -> int:
    pidfd = libc.pidfd_open(pid)
    try:
        return libc.syscall("pidfd_getfd", pidfd, fd)
    finally:
        os.close(pidfd)


def _read_peer(copy: socket.socket) -> Peer:
    if copy.family != socket.AF_UNIX:
        raise OSError("not a Unix socket")
    (pid,) = _UCRED.unpack(copy.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _UCRED.size))
    # As in /proc/net/unix, "@" stands for the zero bytes of an abstract name.
    path = os.fsdecode(copy.getpeername()).replace("\0", "@")
    return pid, path, is_open(copy.fileno())


def _add_to_epoll(copy: socket.socket, inode: int, epoll_fd: int) -> int:
    if os.fstat(copy.fileno()).st_ino != inode:
        raise OSError("another socket")
    select.epoll.fromfd(epoll_fd).register(copy, select.EPOLLIN)
    return inode


_ACTIONS: dict[str, Callable[..., object]] = {"peers": _read_peer, "watch": _add_to_epoll}

if __name__ == "__main__":
    _answer()
