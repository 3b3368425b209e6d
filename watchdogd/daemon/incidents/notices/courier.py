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
from watchdogd.base.units import format_duration
from watchdogd.daemon.incidents.notices.owner import Owner, has_open, has_opened_anew, is_output_of
from watchdogd.daemon.incidents.notices.protocol import ERRAND_S, FAILURE_WITHIN_S, IF_IT_FAILS, TRIED

WRITE_WITHIN_S = 10
_OUTSTAY_S = 3.0  # a pipe's reader sees no end of file while we hold it
_LOOK_EVERY_S = 0.05
_RECENT_S = 10.0
_NEXT_COMMAND_WITHIN_S = 0.25
_JOURNAL = re.compile(r".*/systemd/journal(\.[^/]+)?/stdout")
_PTY_MASTER = os.makedev(5, 2)  # what is written there is typed
_LINE_BREAKS = termios.OPOST | termios.ONLCR  # curses clears the second, and raw mode the first


class Unfit(Exception):
    """It is no place for a message."""


class Stderr:
    def __init__(self, pidfd: int, pid: int, start: int, uid: int) -> None:
        self._pidfd, self._pid, self._uid = pidfd, pid, uid
        self.fd = libc.syscall("pidfd_getfd", pidfd, 2)
        status, stat = f"/proc/{pid}/status", proc.stat(pid)
        uids, gids, self._groups = (list(map(int, proc.status_field(status, n))) for n in (b"Uid", b"Gid", b"Groups"))
        flags = int(b"".join(proc.status_field(f"/proc/{pid}/fdinfo/2", b"flags")) or b"0", 8)
        limit = re.search(rb"Max file size +(\d+)", proc.read(f"/proc/{pid}/limits"))
        # With close-on-exec it is a file of the job's own, which took the number of a closed stderr.
        if not stat or stat.start != start or set(uids) != {uid} or flags & os.O_CLOEXEC or not flags & os.O_ACCMODE:
            raise Unfit
        self._gid, self._in_background = gids[0], stat.terminal_group not in (-1, stat.group)
        if limit:
            resource.setrlimit(resource.RLIMIT_FSIZE, (int(limit[1]),) * 2)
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
        """A local stream, as the journal's is. One that is also the job's input carries a conversation."""
        if not (name := os.readlink(f"/proc/self/fd/{self.fd}")).startswith("socket:"):
            return None
        found, stdin = socket.socket(fileno=self.fd), f"/proc/{self._pid}/fd/0"
        local = (found.family, found.type) == (socket.AF_UNIX, socket.SOCK_STREAM)
        if not local or (os.path.islink(stdin) and os.readlink(stdin) == name):
            raise Unfit
        return found

    def become_the_job(self) -> None:
        """Take its ids as the host sees them, and no capability: root's would pass quotas and keep a setuid bit."""
        if not self._socket:
            sandbox.drop_rights(self._uid, self._gid, tuple(self._groups))
            self._check_kind()

    def _check_kind(self) -> None:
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
        """Not if it is full or stopped, a program is drawing on it, or the job may not write there just now."""
        if not self._socket and os.isatty(self.fd):
            _, output, _, local, *_ = termios.tcgetattr(self.fd)
            if output & _LINE_BREAKS != _LINE_BREAKS or (local & termios.TOSTOP and self._in_background):
                return False
        return bool(select.select([], [self.fd], [], 0)[1])

    def write(self, data: bytes) -> None:
        if self._socket:
            # The journal files a line under its sender's unit, so the job is named as the sender while it lives.
            sender = os.getpid() if select.select([self._pidfd], [], [], 0)[0] or os.getuid() else self._pid
            credentials = (socket.SOL_SOCKET, socket.SCM_CREDENTIALS, struct.pack("iII", sender, self._uid, self._gid))
            self._socket.sendmsg([data], [credentials], socket.MSG_DONTWAIT)
        elif not self._is_file:
            os.write(self.fd, data)
        elif self._writes_at_the_end():
            libc.append(self.fd, data)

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
        """Otherwise the notice would move the job's place in the file."""
        size = os.fstat(self.fd).st_size  # first, as the job may be writing
        return self._appends() or os.lseek(self.fd, 0, os.SEEK_CUR) >= size


def _say(word: bytes) -> None:
    with contextlib.suppress(OSError):  # a daemon that is stopping has left its last notice behind
        os.write(0, word)


def main(uid: int, kernel: int, in_job: int, lineage: list[proc.Identity]) -> None:
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    sandbox.cap(ERRAND_S + FAILURE_WITHIN_S)
    pid, start = lineage[0]
    pidfd = libc.pidfd_open(pid)
    stderr = Stderr(pidfd, pid, start, uid)
    owner = None
    if not stderr.is_for_people(kernel):
        owner = Owner(stderr.fd, lineage, in_job)
    _say(str(owner.pid if owner else 0).encode())

    select.select([0, owner.pidfd if owner else pidfd], [], [])
    if not select.select([0], [], [], _OUTSTAY_S)[0] or not (message := os.read(0, select.PIPE_BUF)):
        return
    notice = message[1:]
    if owner and message.startswith(IF_IT_FAILS):
        _say(TRIED)
        since = time.monotonic()
        if not owner.fails(called_off=0):
            return
        if (age_s := time.monotonic() - since) > _RECENT_S:
            notice += f"{NAME}: That was {format_duration(age_s)} before the job failed.\n".encode()

    signal.alarm(WRITE_WITHIN_S)
    if owner and owner.has_ended() and stderr.has_passed_to_another_job():
        return
    stderr.become_the_job()
    if not stderr.is_ready():
        _say(TRIED)
        while not stderr.is_ready():
            time.sleep(_LOOK_EVERY_S)
    stderr.write(notice)
    _say(TRIED)


if __name__ == "__main__":
    user, kernel_pid, job_count, *pairs = map(int, sys.argv[1:])
    with contextlib.suppress(Unfit, OSError, termios.error):
        main(user, kernel_pid, job_count, list(zip(pairs[::2], pairs[1::2], strict=True)))
