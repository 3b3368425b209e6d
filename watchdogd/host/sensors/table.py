"""The process tree, kept current at a cost that follows the number of forks, not the number of processes.

The kernel hands out PIDs in order, and /proc/loadavg has the latest. So the new processes are among the PIDs between
its last value and its present one. A fork has its PID a moment before /proc shows it, and for longer if it loses the
CPU just then. So the latest PIDs that led to no process are tried again whenever a process has come or gone.
"""

import os
from collections import deque

from watchdogd.base import proc
from watchdogd.host.model import Process

_READS_PER_REFRESH = 256  # bounds one pass of the loop, at about 20 us a process
_MAX_BACKLOG = 4 * _READS_PER_REFRESH  # with more PIDs to try than this, /proc is listed to see which exist
_MISSES_KEPT = 16  # few forks are half done at once, and most misses are threads or processes that have ended
_MAX_DEPTH = 64  # bounds the recursion through a process's ancestors
_LOADAVG_BYTES = 128


class ProcessTable:
    """Every living process but the kernel's threads, by PID, with links to its parent and children."""

    def __init__(self) -> None:
        self.processes: dict[int, Process] = {}
        self._loadavg = os.open("/proc/loadavg", os.O_RDONLY)
        self._last_pid = self._newest_pid()
        self._backlog: deque[int] = deque()  # PIDs that may be new, and have not been read
        self._misses: deque[int] = deque(maxlen=_MISSES_KEPT)
        self._last_fingerprint = b""
        for pid in proc.pids():
            self.find(pid)

    def close(self) -> None:
        os.close(self._loadavg)

    @property
    def behind(self) -> bool:
        """Tell whether the last refresh left PIDs unread."""
        return bool(self._backlog)

    def refresh(self) -> list[Process]:
        """Take in the processes that were forked since the last call, up to a limit, and return them."""
        self._queue_new_pids()
        self._queue_misses()
        found = []
        for _ in range(min(len(self._backlog), _READS_PER_REFRESH)):
            pid = self._backlog.popleft()
            process = self.find(pid)
            if process:
                found.append(process)
            else:
                self._misses.append(pid)
        return found

    def _queue_misses(self) -> None:
        fingerprint = self.fingerprint()
        if fingerprint != self._last_fingerprint:
            self._last_fingerprint = fingerprint
            self._backlog.extendleft(reversed(self._misses))
            self._misses.clear()

    def _queue_new_pids(self) -> None:
        previous = self._last_pid
        newest = self._newest_pid()
        if previous <= newest and len(self._backlog) + newest - previous <= _MAX_BACKLOG:
            self._backlog.extend(range(previous + 1, newest + 1))
        else:
            # A PID that is known is read again if it may have been reused.
            self._backlog = deque(
                pid for pid in proc.pids() if pid not in self.processes or _is_between(pid, previous, newest)
            )
        self._last_pid = newest

    def find(self, pid: int, depth: int = 0) -> Process | None:
        """Read a process afresh, and update the table. Return None if it has gone. A reused PID gives a new object."""
        stat = proc.stat(pid)
        process = self.processes.get(pid)
        if process and (not stat or stat.ended or stat.start != process.stat.start):
            self.remove(process)
            process = None
        if not stat or stat.ended or stat.is_thread or stat.in_kernel:
            return None

        if process:
            process.stat = stat
        else:
            process = Process(stat)
            self.processes[pid] = process

        if not process.parent or process.parent.pid != stat.ppid:
            parent = None
            if stat.ppid and depth < _MAX_DEPTH:
                parent = self.find(stat.ppid, depth + 1)
            _set_parent(process, parent)
            if not process.first_parent:
                process.first_parent = parent
        return process

    def remove(self, process: Process) -> None:
        """Mark a process as dead, and take it out of the tree."""
        process.alive = False
        process.first_parent = None  # or a chain of dead ancestors would grow without end
        _set_parent(process, None)
        if self.processes.get(process.pid) is process:
            del self.processes[process.pid]

    def fingerprint(self) -> bytes:
        """Return a value that changes whenever a process or thread comes or goes: their number, and the newest PID."""
        _, _, count_and_newest = self._read_loadavg().partition(b"/")
        return count_and_newest

    def prune(self, missing: set[int]) -> None:
        """Check the PIDs that a listing of /proc lacked, and remove the processes that have indeed gone."""
        for pid in missing:
            self.find(pid)

    def _newest_pid(self) -> int:
        return int(self._read_loadavg().split()[-1])

    def _read_loadavg(self) -> bytes:
        return os.pread(self._loadavg, _LOADAVG_BYTES, 0)


def _is_between(pid: int, previous: int, newest: int) -> bool:
    """Tell whether the kernel came to `pid` after `previous` and no later than `newest`. PIDs wrap around."""
    if newest < previous:
        return pid > previous or pid <= newest
    return previous < pid <= newest


def _set_parent(process: Process, parent: Process | None) -> None:
    if process.parent and process.parent.children:
        process.parent.children.discard(process)
    process.parent = parent
    if parent:
        if parent.children is None:
            parent.children = set()
        parent.children.add(process)
