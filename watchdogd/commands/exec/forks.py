"""Forking the supervisor's child processes, and passing numbers between them."""

import contextlib
import ctypes
import fcntl
import os
import signal
import socket
from collections.abc import Callable, Iterator, Sequence

from watchdogd.base import libc
from watchdogd.base.files import read_or_empty
from watchdogd.commands.exec.messages import FAILED, STDERR, say

# Every process of `exec` blocks these and takes them with sigwait, so no signal interrupts or ends one.
ALL_SIGNALS = signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}

# arg_start and arg_end in /proc/PID/stat, counted from the field after the name.
_ARGV_ADDRESS_FIELDS = slice(45, 47)
# Room for any number in decimal.
_MESSAGE_BYTES = 32


class Channel:
    """One end of a socket pair that carries numbers between two processes."""

    def __init__(self, end: socket.socket) -> None:
        self._socket = end
        self.hung_up = False

    def enable_sigio(self) -> None:
        """Raise SIGIO at each message and at a hang-up, so that one sigwait covers signals and messages."""
        fcntl.fcntl(self._socket, fcntl.F_SETOWN, os.getpid())
        flags = fcntl.fcntl(self._socket, fcntl.F_GETFL)
        fcntl.fcntl(self._socket, fcntl.F_SETFL, flags | os.O_ASYNC)

    def send(self, number: int, deadline_s: float | None = 0) -> None:
        """Send a number. By default, drop it if the queue is full, since the other process may be stopped."""
        self._socket.settimeout(deadline_s)
        with contextlib.suppress(OSError):
            self._socket.send(b"%d" % number, socket.MSG_NOSIGNAL)

    def receive(self, deadline_s: float | None = None) -> int | None:
        """Wait for a number. Return None at the deadline, or if the other process has hung up."""
        self._socket.settimeout(deadline_s)
        try:
            data = self._socket.recv(_MESSAGE_BYTES)
        except (BlockingIOError, TimeoutError):
            return None
        except ConnectionResetError:
            # The other process left some of our messages unread. Its own are still in the queue.
            return self.receive(deadline_s)
        if not data:
            self.hung_up = True
            return None
        return int(data)

    def pending(self) -> Iterator[int]:
        """Yield the numbers that have already arrived."""
        while (number := self.receive(0)) is not None:
            yield number

    def discard_pending(self) -> None:
        for _ in self.pending():
            pass

    def close(self) -> None:
        self._socket.close()


def fork(title: str, main: Callable[[Channel], object], close_in_child: Sequence[Channel] = ()) -> tuple[int, Channel]:
    """Run `main` in a child process, with a channel to this one. Return the child's PID and our end."""
    our_end, their_end = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    pid = os.fork()
    if pid:
        their_end.close()
        return pid, Channel(our_end)
    try:
        _set_title(title.encode())
        our_end.close()
        for channel in close_in_child:
            channel.close()
        main(Channel(their_end))
        os._exit(0)
    except Exception as error:
        say(f"{title} failed: {error!r}")
    finally:
        os._exit(FAILED)


def _set_title(title: bytes) -> None:
    """Overwrite this process's name and command line.

    A fork's command line holds the job's, so `pkill -9 -f "vllm serve"` would otherwise kill the keeper too.
    """
    fields = read_or_empty("/proc/self/stat").rpartition(b") ")[2].split()
    start, end = map(int, fields[_ARGV_ADDRESS_FIELDS])
    size = end - start
    padded = title[: size - 1].ljust(size, b"\0")
    ctypes.memmove(start, padded, size)
    libc.prctl(libc.PR_SET_NAME, title)


def drop_streams() -> None:
    """Let go of stdin and stdout, so that the job's neighbours in a pipeline see when the job closes them."""
    null = os.open(os.devnull, os.O_RDWR)
    os.dup2(null, 0)
    os.dup2(null, 1)


def fill_closed_streams() -> None:
    """Open /dev/null in place of each closed standard stream, so that no descriptor of ours takes its number.

    These close at exec, so the job still finds the streams closed.
    """
    fd = os.open(os.devnull, os.O_RDWR)
    while fd <= STDERR:
        fd = os.open(os.devnull, os.O_RDWR)
    os.close(fd)


def collect_children() -> list[tuple[int, int]]:
    """Return the PID and wait status of each child that has ended, stopped or continued. Never block."""
    changes = []
    with contextlib.suppress(ChildProcessError):
        while True:
            pid, wait_status = os.waitpid(-1, os.WNOHANG | os.WUNTRACED | os.WCONTINUED)
            if not pid:
                break
            changes.append((pid, wait_status))
    return changes


def has_ended(wait_status: int) -> bool:
    return os.WIFEXITED(wait_status) or os.WIFSIGNALED(wait_status)
