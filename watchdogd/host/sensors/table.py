"""The process tree, kept current at a cost that follows the number of forks, not of processes."""

import os
from collections import deque

from watchdogd.base import proc
from watchdogd.host.model import Process

# Bounds one pass of the loop, at about 20 us a process.
_LOOKS_PER_REFRESH = 256


class ProcessTable:
    def __init__(self) -> None:
        self.processes: dict[int, Process] = {}
        self._loadavg = os.open("/proc/loadavg", os.O_RDONLY)
        self._last_pid = self._newest_pid()
        self._unseen: deque[int] = deque()
        for pid in proc.pids():
            self.find(pid)

    def close(self) -> None:
        os.close(self._loadavg)

    @property
    def behind(self) -> bool:
        return bool(self._unseen)

    def refresh(self) -> list[Process]:
        """Take in the processes that were forked since the last call, and return them."""
        newest = self._newest_pid()
        if 0 <= newest - self._last_pid <= 4 * _LOOKS_PER_REFRESH - len(self._unseen):
            self._unseen.extend(range(self._last_pid + 1, newest + 1))
        else:
            low, wrapped = self._last_pid, newest < self._last_pid
            self._unseen = deque(
                pid
                for pid in proc.pids()
                if pid not in self.processes or ((pid > low) + (pid <= newest)) == (1 if wrapped else 2)
            )
        self._last_pid = newest
        batch = [self._unseen.popleft() for _ in range(min(len(self._unseen), _LOOKS_PER_REFRESH))]
        return [process for pid in batch if (process := self.find(pid))]

    def find(self, pid: int, depth: int = 0) -> Process | None:
        """Read the process afresh. A reused PID gives a new object."""
        stat = proc.stat(pid)
        known = self.processes.get(pid)
        if known and (not stat or stat.ended or stat.start != known.stat.start):
            self.remove(known)
            known = None
        if not stat or stat.ended or stat.is_thread or stat.in_kernel:
            return None
        if known:
            known.stat = stat
        else:
            known = self.processes[pid] = Process(stat)
        if not known.parent or known.parent.pid != stat.ppid:
            parent = self.find(stat.ppid, depth + 1) if stat.ppid and depth < 64 else None
            self._link(known, parent)
            known.first_parent = known.first_parent or parent
        return known

    def remove(self, process: Process) -> None:
        process.alive = False
        process.first_parent = None  # or a chain of dead ancestors would grow without end
        self._link(process, None)
        if self.processes.get(process.pid) is process:
            del self.processes[process.pid]

    def tally(self) -> bytes:
        """It changes whenever any process or thread comes or goes."""
        return os.pread(self._loadavg, 128, 0).partition(b"/")[2]

    def prune(self, missing: set[int]) -> None:
        for pid in missing:
            self.find(pid)

    @staticmethod
    def _link(process: Process, parent: Process | None) -> None:
        if process.parent and process.parent.children:
            process.parent.children.discard(process)
        process.parent = parent
        if parent:
            parent.children = parent.children or set()
            parent.children.add(process)

    def _newest_pid(self) -> int:
        return int(os.pread(self._loadavg, 128, 0).split()[-1])
