"""Sending signals, after checking identity and scope in the real /proc."""

import os
import signal

from watchdogd.base import libc, proc
from watchdogd.host.actions.scope import Scope


def open_pidfd(stat: proc.Stat) -> int | None:
    """None if the process has ended, even where its PID has a new owner."""
    try:
        pidfd = libc.pidfd_open(stat.pid)
    except OSError:
        return None
    if proc.is_running(stat.pid, stat.start):
        return pidfd
    os.close(pidfd)
    return None


class Signaller:
    def __init__(self, scope: Scope) -> None:
        self.scope = scope

    def may_signal(self, pid: int) -> bool:
        return pid not in (1, os.getpid()) and self.scope.contains(pid)

    def send(self, stat: proc.Stat, *numbers: int) -> bool:
        """Whether the first reached it. That one may end it before the next is sent."""
        pidfd, reached = open_pidfd(stat), False
        if pidfd is None:
            return False
        try:
            if not self.may_signal(stat.pid):
                return False
            for number in numbers:
                libc.pidfd_send_signal(pidfd, number)
                reached = True
        except (ProcessLookupError, PermissionError):
            pass
        finally:
            os.close(pidfd)
        return reached

    def send_to_handler(self, stat: proc.Stat, inner_tid: int, number: int) -> bool:
        """Aim at one thread, as another may be in uninterruptible sleep. Never where it would kill."""
        pid = stat.pid
        tid = next((tid for tid in proc.threads(pid) if proc.inner_id(pid, tid) == inner_tid), None)
        caught = 0 < number <= signal.SIGRTMAX and proc.signal_mask(f"/proc/{pid}/status", b"SigCgt") >> number & 1
        if not (tid and caught and proc.is_running(pid, stat.start) and self.may_signal(pid)):
            return False
        try:
            libc.syscall("tgkill", pid, tid, number)
        except OSError:
            return False
        return True
