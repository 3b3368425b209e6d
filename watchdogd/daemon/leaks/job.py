"""The processes of a watched job, as they come and go."""

import contextlib
import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from watchdogd.base import proc
from watchdogd.daemon.leaks.member import WatchedProcess
from watchdogd.daemon.leaks.messages import GpuFigures
from watchdogd.daemon.leaks.meters import Files, ProcessMeter
from watchdogd.daemon.leaks.others import Others
from watchdogd.daemon.leaks.pace_rules import FOR_A_LEAK_S
from watchdogd.daemon.leaks.probes import MAX_PROCESSES, Probes
from watchdogd.daemon.leaks.program import Program
from watchdogd.daemon.leaks.ram_files import RamFiles
from watchdogd.daemon.leaks.result import ProcessBooks
from watchdogd.daemon.leaks.switch import Switch

_PROBED_FROM_S = 1.0  # of a new fork's life. Most end or run another program sooner.


class Opened(NamedTuple):
    stat: proc.Stat
    program: Program
    files: Files


class WatchedJob:
    """The processes of a watched job. Those in `members` have probes, and the rest are only measured."""

    def __init__(self, opened: Iterable[Opened], probes: Probes, switch: Switch) -> None:
        self._probes = probes
        self._switch = switch
        self.members: dict[int, WatchedProcess] = {}
        for process in opened:
            self._add(process)
        self._first_pids = set(self.members)
        self._others = Others()
        self._ram_files = RamFiles()
        self._seen_at: dict[int, float] = {}  # when each of the others was first seen, until it has been tried

    @property
    def has_ended(self) -> bool:
        return next(iter(self.members.values())).has_ended

    @property
    def living(self) -> list[WatchedProcess]:
        return [member for member in self.members.values() if not member.has_ended]

    def sample(self, now: float, figures: Mapping[int, GpuFigures | None]) -> None:
        """Measure each process, and probe the forks that have come to stay."""
        for member in self.living:
            member.sample(now, figures.get(member.pid), self._ram_files)
        newcomers = {pid: gpu for pid, gpu in figures.items() if pid not in self._first_pids}
        self._others.sample(now, newcomers, probed=self.members.keys())
        self._seen_at = {pid: self._seen_at.get(pid, now) for pid in newcomers}
        for pid, seen_at in self._seen_at.items():
            if now - seen_at >= _PROBED_FROM_S and len(self.living) < MAX_PROCESSES:
                self._seen_at[pid] = math.inf  # so that it is tried only once
                self._add_fork(pid)

    def is_on_trial(self, member: WatchedProcess, now: float) -> bool:
        """Tell whether a member came too lately to be judged. Any worker grows at first, and most soon end."""
        return member.pid not in self._first_pids and now - member.began_at < FOR_A_LEAK_S

    def books_of_others(self, now: float) -> list[ProcessBooks]:
        return self._others.books(now)

    def _add(self, process: Opened) -> None:
        stat, program, files = process
        self.members[stat.pid] = WatchedProcess(
            stat, program, ProcessMeter(stat.pid, files), self._probes, self._switch
        )

    def _add_fork(self, pid: int) -> None:
        stat = proc.stat(pid)
        if not stat or not stat.forked or stat.ppid not in self.members:
            return
        with contextlib.suppress(OSError):
            files = self._switch.open_fork(pid)
            self._add(Opened(stat, self.members[stat.ppid].program.in_fork(files.mem), files))
