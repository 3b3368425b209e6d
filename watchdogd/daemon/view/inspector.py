"""Fetches, off the loop, what can only be read about a process at the risk of blocking."""

from collections.abc import Callable
from functools import partial

from watchdogd.base import proc, tasks
from watchdogd.base.workers import Busy, Workers
from watchdogd.host.model import Process
from watchdogd.host.sensors import cgroups, details

_BACKLOG = 4096  # of each pool. A process that finds it full is read at a later change, or by the housekeeping.


class Inspector:
    """Reads each process's details and cgroup on threads, and calls `changed` when they differ from before."""

    def __init__(self, changed: Callable[[Process], object]) -> None:
        self._changed = changed
        # Two pools, so that processes stuck on their mmap locks cannot delay a limit or a protection.
        self.placer = Workers("cgroups", backlog=_BACKLOG)
        self.readers = Workers("details", threads=3, backlog=_BACKLOG)
        self._being_read: set[Process] = set()
        self._to_read_again: set[Process] = set()

    def inspect(self, process: Process) -> None:
        """Start reading a process. If a reading is under way, another follows it."""
        if process in self._being_read:
            self._to_read_again.add(process)
        else:
            tasks.spawn(self._inspect(process))

    def is_busy(self, process: Process) -> bool:
        return process in self._being_read

    async def find_holders(self, list_pids: Callable[[], list[int]]) -> list[int]:
        """Find those of the listed processes that have a GPU open."""

        def find() -> list[int]:
            return [pid for pid in list_pids() if details.open_devices(proc.live_thread(pid))]

        return await self.readers.run(find)

    async def _inspect(self, process: Process) -> None:
        self._being_read.add(process)
        try:
            reading = self.readers.run(partial(details.inspect_running, process.stat))
            tasks.spawn(self._place(process))
            found = await reading
        except Busy:
            return
        finally:
            again = process in self._to_read_again
            self._to_read_again.discard(process)
            self._being_read.discard(process)
        if found and found != process.details:
            process.details = found
            self._changed(process)
        if again and process.alive:
            self.inspect(process)

    async def _place(self, process: Process) -> None:
        try:
            placement = await self.placer.run(partial(cgroups.placement, process.pid))
        except Busy:
            return
        if placement != process.placement:
            process.placement = placement
            self._changed(process)
