"""The supervisor's forked helpers, and the line between them."""

import contextlib
import ctypes
import fcntl
import os
import signal
import socket
from collections.abc import Callable, Iterator

from watchdogd.base import libc, proc
from watchdogd.commands.exec.messages import FAILED, say

# Blocked in every helper, and taken with sigwait, so no signal interrupts or ends one.
ALL_SIGNALS = signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}


def fork(title: str, main: Callable[["Line"], object], *not_its_own: "Line") -> tuple[int, "Line"]:
    """Starts a helper, whose `main` gets the other end of the line that is returned."""
    ours, theirs = map(Line, socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET))
    if pid := os.fork():
        theirs.close()
        return pid, ours
    try:
        _retitle(title.encode())
        for line in (ours, *not_its_own):
            line.close()
        main(theirs)
        os._exit(0)
    except Exception as error:
        say(f"{title} failed: {error!r}")
    finally:
        os._exit(FAILED)


def _retitle(title: bytes) -> None:
    """A fork's command line holds the job's, so `pkill -9 -f "vllm serve"` would kill the keeper too."""
    start, end = map(int, proc.read("/proc/self/stat").rpartition(b") ")[2].split()[45:47])
    ctypes.memmove(start, title[: end - start - 1].ljust(end - start, b"\0"), end - start)
    libc.prctl(libc.PR_SET_NAME, title)


def drop_streams() -> None:
    """So that the job's neighbours in a pipeline see it close its ends."""
    null = os.open(os.devnull, os.O_RDWR)
    for fd in (0, 1):
        os.dup2(null, fd)


def fill_closed_streams() -> None:
    """Otherwise our own descriptors would take their numbers. The job still finds them closed."""
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(fd)


def reap() -> Iterator[tuple[int, int]]:
    """The PID and wait status of each child that has ended, stopped or continued."""
    with contextlib.suppress(ChildProcessError):
        while (change := os.waitpid(-1, os.WNOHANG | os.WUNTRACED | os.WCONTINUED))[0]:
            yield change


def has_ended(status: int) -> bool:
    return os.WIFEXITED(status) or os.WIFSIGNALED(status)


class Line:
    """Carries numbers between two processes."""

    def __init__(self, end: socket.socket) -> None:
        self._socket = end
        self.hung_up = False

    def ring(self) -> None:
        """From now on a number or a hang-up raises SIGIO, so one sigwait covers everything."""
        fcntl.fcntl(self._socket, fcntl.F_SETOWN, os.getpid())
        fcntl.fcntl(self._socket, fcntl.F_SETFL, fcntl.fcntl(self._socket, fcntl.F_GETFL) | os.O_ASYNC)

    def send(self, number: int, deadline_s: float | None = 0) -> None:
        """By default it drops what does not fit, since the other end may be stopped."""
        self._socket.settimeout(deadline_s)
        with contextlib.suppress(OSError):
            self._socket.send(b"%d" % number, socket.MSG_NOSIGNAL)

    def receive(self, deadline_s: float | None = None) -> int | None:
        self._socket.settimeout(deadline_s)
        try:
            data = self._socket.recv(32)
        except (BlockingIOError, TimeoutError):
            return None
        except ConnectionResetError:  # it left some of ours unread, and its own are still to come
            return self.receive(deadline_s)
        self.hung_up = not data
        return int(data) if data else None

    def waiting(self) -> Iterator[int]:
        while (number := self.receive(0)) is not None:
            yield number

    def close(self) -> None:
        self._socket.close()
