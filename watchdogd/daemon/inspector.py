"""Fetches, off the loop, what can only be read about a process at the risk of blocking."""

from collections.abc import Callable
from functools import partial

from watchdogd.loop import Loop, Workers
from watchdogd.model import Process
from watchdogd.sensors import cgroups, details, proc


class Inspector:
    def __init__(self, loop: Loop, changed: Callable[[Process], object]) -> None:
        self._changed = changed
        # Apart, so that processes stuck on their mmap locks cannot delay a limit or a protection.
        self.placer = Workers(loop, "cgroups", backlog=4096)
        self._readers = Workers(loop, "details", threads=3, backlog=4096)
        self._busy: dict[Process, bool] = {}  # whether it must be read again afterwards

    def inspect(self, process: Process) -> None:
        if process in self._busy:
            self._busy[process] = True
        elif self._readers.submit(partial(self._read, process.stat), partial(self._take_details, process)):
            self._busy[process] = False
            self.placer.submit(partial(cgroups.placement, process.pid), partial(self._take_placement, process))

    def is_busy(self, process: Process) -> bool:
        return process in self._busy

    def find_holders(self, then: Callable[[list[int]], object]) -> None:
        self._readers.submit(lambda: [pid for pid in proc.pids() if details.open_devices(proc.live_thread(pid))], then)

    @staticmethod
    def _read(stat: proc.Stat) -> details.Details | None:
        found = details.inspect(stat.pid)
        # One that is exiting has already lost its command line.
        return found if found and found.argv and proc.is_running(stat.pid, stat.start) else None

    def _take_details(self, process: Process, found: details.Details | None) -> None:
        again = self._busy.pop(process)
        if found and found != process.details:
            process.details = found
            self._changed(process)
        if again and process.alive:
            self.inspect(process)

    def _take_placement(self, process: Process, found: cgroups.Placement) -> None:
        if found != process.placement:
            process.placement = found
            self._changed(process)
