"""A process that writes one notice to a job's stderr.

Its arguments are `UID KERNEL N PID START...`.

KERNEL is the PID of the job's Jupyter kernel, or 0. The pairs lead from the process to be told through its ancestors,
and the first N of them are its job's.

The job chooses that descriptor, and even closing it can hang, so it never enters the daemon. It is the job's own open
file, not one opened anew: that needs no right to its path, and moves the offset at which the job writes next.
"""

import contextlib
import fcntl
import os
import re
import resource
import select
import signal
import socket
import struct
import sys
import termios
import time
from stat import S_ISFIFO, S_ISREG

from watchdogd import NAME
from watchdogd.base import libc, proc, sandbox
from watchdogd.base.files import read_or_empty
from watchdogd.base.units import format_duration
from watchdogd.daemon.incidents.notices.owner import Owner, has_open, has_opened_anew, is_output_of
from watchdogd.daemon.incidents.notices.protocol import FAILURE_WITHIN_S, IF_IT_FAILS, NOTICE_WITHIN_S, TRIED

WRITE_WITHIN_S = 10
_AFTER_EXIT_S = 3.0  # how long to wait for a notice once the job has ended. Its pipe has no end while we hold it.
_POLL_EVERY_S = 0.05
_RECENT_S = 10.0  # a notice that has waited longer than this says how old it is
_NEXT_COMMAND_WITHIN_S = 0.25  # for a script to start its next command, which may open the same file
_DAEMON = 0  # our stdin, which is a socket
_JOURNAL = re.compile(r".*/systemd/journal(\.[^/]+)?/stdout")
_PTY_MASTER = os.makedev(5, 2)  # what is written there is typed
_LINE_BREAKS = termios.OPOST | termios.ONLCR  # curses clears the second, and raw mode the first


class Unfit(Exception):
    """The job's stderr is no place for a message."""


def _is_readable(fd: int, within_s: float = 0) -> bool:
    readable, _, _ = select.select([fd], [], [], within_s)
    return bool(readable)


def _ids(pid: int, field: bytes) -> list[int]:
    return [int(word) for word in proc.status_field(f"/proc/{pid}/status", field)]


def _has_writable_stderr(pid: int) -> bool:
    words = proc.status_field(f"/proc/{pid}/fdinfo/2", b"flags")
    flags = int(words[0], 8) if words else 0
    if flags & os.O_CLOEXEC:
        return False  # it is a file of the job's own, which took the number of a closed stderr
    return flags & os.O_ACCMODE != os.O_RDONLY


def _file_size_limit(pid: int) -> int | None:
    found = re.search(rb"Max file size +(\d+)", read_or_empty(f"/proc/{pid}/limits"))
    return int(found[1]) if found else None


class Stderr:
    """Our copy of a job's stderr."""

    def __init__(self, pidfd: int, pid: int, start: int, uid: int) -> None:
        """Take the descriptor from the process. Raises Unfit."""
        self._pidfd = pidfd
        self._pid = pid
        self._uid = uid
        self.fd = libc.syscall("pidfd_getfd", pidfd, 2)
        stat = proc.stat(pid)
        gids = _ids(pid, b"Gid")
        self._groups = _ids(pid, b"Groups")
        size_limit = _file_size_limit(pid)
        if not stat or stat.start != start or set(_ids(pid, b"Uid")) != {uid} or not _has_writable_stderr(pid):
            raise Unfit
        self._gid = gids[0]
        self._in_background = stat.terminal_group not in (-1, stat.group)
        if size_limit is not None:
            resource.setrlimit(resource.RLIMIT_FSIZE, (size_limit, size_limit))
        self._is_file = False
        self._socket = self._as_socket()
        if not self._socket:
            with contextlib.suppress(PermissionError):  # a FUSE file system answers only its user
                self._check_kind()

    def is_for_people(self, kernel: int) -> bool:
        """Tell whether it is a terminal, the journal or a notebook's cell, where no program expects the job's data."""
        if self._socket:
            return bool(_JOURNAL.fullmatch(os.fsdecode(self._socket.getpeername())))
        is_pipe = os.readlink(f"/proc/self/fd/{self.fd}").startswith("pipe:")
        if is_pipe:
            return bool(kernel) and is_output_of(kernel, self.fd) and has_open(kernel, self.fd, writing=False)
        return os.isatty(self.fd)

    def _as_socket(self) -> socket.socket | None:
        """Return the stream as a socket, if it is one. Raise Unfit unless it is local and only for output."""
        name = os.readlink(f"/proc/self/fd/{self.fd}")
        if not name.startswith("socket:"):
            return None
        found = socket.socket(fileno=self.fd)
        if found.family != socket.AF_UNIX or found.type != socket.SOCK_STREAM:
            raise Unfit
        stdin = f"/proc/{self._pid}/fd/0"
        if os.path.islink(stdin) and os.readlink(stdin) == name:
            raise Unfit  # it carries a conversation
        return found

    def become_the_job(self) -> None:
        """Take its ids as the host sees them, and no capability: root's would pass quotas and keep a setuid bit."""
        if not self._socket:
            sandbox.drop_rights(self._uid, self._gid, tuple(self._groups))
            self._check_kind()

    def _check_kind(self) -> None:
        """Raise Unfit unless the stream is an ordinary file, a pipe or a terminal."""
        info = os.fstat(self.fd)
        self._is_file = S_ISREG(info.st_mode)
        if self._is_file:
            # In a file system with no blocks, such as /proc, a write is a command.
            fit = os.fstatvfs(self.fd).f_blocks > 0
        else:
            fit = S_ISFIFO(info.st_mode) or (os.isatty(self.fd) and info.st_rdev != _PTY_MASTER)
        if not fit:
            raise Unfit

    def is_ready(self) -> bool:
        """Tell whether a write would neither block, nor spoil a program's screen, nor stop a background job."""
        if not self._socket and os.isatty(self.fd):
            _, output_modes, _, local_modes, *_ = termios.tcgetattr(self.fd)
            if output_modes & _LINE_BREAKS != _LINE_BREAKS:
                return False
            if local_modes & termios.TOSTOP and self._in_background:
                return False
        _, writable, _ = select.select([], [self.fd], [], 0)
        return bool(writable)

    def write(self, data: bytes) -> None:
        if self._socket:
            credentials = struct.pack("iII", self._sender_pid(), self._uid, self._gid)
            ancillary = [(socket.SOL_SOCKET, socket.SCM_CREDENTIALS, credentials)]
            self._socket.sendmsg([data], ancillary, socket.MSG_DONTWAIT)
        elif not self._is_file:
            os.write(self.fd, data)
        elif self._writes_at_the_end():
            libc.append(self.fd, data)

    def _sender_pid(self) -> int:
        """Name the job as the sender if we can, since the journal files a line under its sender's unit."""
        has_ended = _is_readable(self._pidfd)
        if has_ended or os.getuid() != 0:
            return os.getpid()
        return self._pid

    def has_passed_to_another_job(self) -> bool:
        """Tell whether the ended job's file has been opened anew, as by `big >out || small >out`."""
        if not self._is_file or self._appends():
            return False
        time.sleep(_NEXT_COMMAND_WITHIN_S)
        if os.fstat(self.fd).st_size != os.lseek(self.fd, 0, os.SEEK_CUR):
            return True
        # The next command may have written just as much so far, or nothing.
        return any(has_opened_anew(pid, self.fd) for pid in proc.pids())

    def _appends(self) -> bool:
        return bool(fcntl.fcntl(self.fd, fcntl.F_GETFL) & os.O_APPEND)

    def _writes_at_the_end(self) -> bool:
        """Tell whether the job writes at its file's end. Otherwise the notice would move its place in the file."""
        size = os.fstat(self.fd).st_size  # first, as the job may be writing
        return self._appends() or os.lseek(self.fd, 0, os.SEEK_CUR) >= size


def _say(word: bytes) -> None:
    with contextlib.suppress(OSError):  # a daemon that is stopping has left its last notice behind
        os.write(_DAEMON, word)


def _receive(pidfd: int, owner: Owner | None) -> bytes:
    """Wait for the daemon's message, but only briefly once the process has ended. Return it, or nothing."""
    awaited = [_DAEMON, owner.pidfd if owner else pidfd]
    while not select.select(awaited, [], [], _POLL_EVERY_S)[0]:
        if owner:
            owner.watch_lending()
    if not _is_readable(_DAEMON, _AFTER_EXIT_S):
        return b""
    return os.read(_DAEMON, select.PIPE_BUF)


def main(uid: int, kernel: int, in_job: int, lineage: list[proc.Identity]) -> None:
    """Take the job's stderr, wait for the daemon's notice, and write it when that is safe."""
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    sandbox.cap(NOTICE_WITHIN_S + FAILURE_WITHIN_S)
    pid, start = lineage[0]
    pidfd = libc.pidfd_open(pid)
    stderr = Stderr(pidfd, pid, start, uid)
    owner = None
    if not stderr.is_for_people(kernel):
        owner = Owner(stderr.fd, lineage, in_job)
    _say(str(owner.pid if owner else 0).encode())

    message = _receive(pidfd, owner)
    if not message:
        return
    notice = message[1:]
    if owner and message.startswith(IF_IT_FAILS):
        _say(TRIED)
        received_at = time.monotonic()
        if not owner.fails(called_off=_DAEMON):
            return
        age_s = time.monotonic() - received_at
        if age_s > _RECENT_S:
            notice += f"{NAME}: That was {format_duration(age_s)} before the job failed.\n".encode()

    signal.alarm(WRITE_WITHIN_S)
    if owner and owner.has_ended() and stderr.has_passed_to_another_job():
        return
    stderr.become_the_job()
    if not stderr.is_ready():
        _say(TRIED)
        while not stderr.is_ready():
            time.sleep(_POLL_EVERY_S)
    stderr.write(notice)
    _say(TRIED)


if __name__ == "__main__":
    user, kernel_pid, job_count, *pairs = map(int, sys.argv[1:])
    with contextlib.suppress(Unfit, OSError, termios.error):
        main(user, kernel_pid, job_count, list(zip(pairs[::2], pairs[1::2], strict=True)))
