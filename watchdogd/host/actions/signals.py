"""Sending signals, after checking identity and scope in the real /proc."""

import os
import signal

from watchdogd.base import libc, proc
from watchdogd.host.actions.scope import Scope


def open_pidfd(stat: proc.Stat) -> int | None:
    """Open a pidfd for a process. Return None if the process has ended, even where its PID has a new owner."""
    try:
        pidfd = libc.pidfd_open(stat.pid)
    except OSError:
        return None
    # Checked after the opening, the start time proves which process the pidfd stands for.
    if proc.is_running(stat.pid, stat.start):
        return pidfd
    os.close(pidfd)
    return None


class Signaller:
    """Signals only processes in its scope, and never PID 1 or this process."""

    def __init__(self, scope: Scope) -> None:
        self.scope = scope

    def may_signal(self, pid: int) -> bool:
        return pid not in (1, os.getpid()) and self.scope.contains(pid)

    def send(self, stat: proc.Stat, *numbers: int) -> bool:
        """Send these signals in order. Return whether the first arrived, which may end the process before the next."""
        pidfd = open_pidfd(stat)
        if pidfd is None:
            return False
        arrived = False
        try:
            if self.may_signal(stat.pid):
                for number in numbers:
                    libc.pidfd_send_signal(pidfd, number)
                    arrived = True
        except (ProcessLookupError, PermissionError):
            pass
        finally:
            os.close(pidfd)
        return arrived

    def send_to_handler(self, stat: proc.Stat, inner_tid: int, number: int) -> bool:
        """Signal one thread, and only if the process has a handler, so that the signal cannot kill it.

        The kernel might otherwise pick a thread that is in uninterruptible sleep. `inner_tid` is the thread's id in
        its own PID namespace. Return whether the signal was sent.
        """
        tid = _find_thread(stat.pid, inner_tid)
        if not tid or not _has_handler(stat.pid, number):
            return False
        if not proc.is_running(stat.pid, stat.start) or not self.may_signal(stat.pid):
            return False
        try:
            libc.syscall("tgkill", stat.pid, tid, number)
        except OSError:
            return False
        return True


def _find_thread(pid: int, inner_tid: int) -> int | None:
    for tid in proc.threads(pid):
        if proc.inner_id(pid, tid) == inner_tid:
            return tid
    return None


def _has_handler(pid: int, number: int) -> bool:
    if not 0 < number <= signal.SIGRTMAX:
        return False
    caught = proc.signal_mask(f"/proc/{pid}/status", b"SigCgt")
    return bool(caught & (1 << number))
