"""Fetches, off the loop, what can only be read about a process at the risk of blocking."""

import contextlib
from collections.abc import Callable
from functools import partial

from watchdogd.base import proc, tasks
from watchdogd.base.workers import Busy, Workers
from watchdogd.host.model import Process
from watchdogd.host.sensors import cgroups, details


class Inspector:
    def __init__(self, changed: Callable[[Process], object]) -> None:
        self._changed = changed
        # Apart, so that processes stuck on their mmap locks cannot delay a limit or a protection.
        self.placer = Workers("cgroups", backlog=4096)
        self.readers = Workers("details", threads=3, backlog=4096)
        self._busy: dict[Process, bool] = {}  # whether it must be read again afterwards

    def inspect(self, process: Process) -> None:
        if process in self._busy:
            self._busy[process] = True
        else:
            tasks.spawn(self._inspect(process))

    def is_busy(self, process: Process) -> bool:
        return process in self._busy

    async def find_holders(self) -> list[int]:
        """The PIDs that have a GPU open."""
        return await self.readers.run(lambda: [p for p in proc.pids() if details.open_devices(proc.live_thread(p))])

    async def _inspect(self, process: Process) -> None:
        self._busy[process] = False
        try:
            reading = self.readers.run(partial(_read, process.stat))
            tasks.spawn(self._place(process))
            found = await reading
        except Busy:
            return
        finally:
            again = self._busy.pop(process)
        if found and found != process.details:
            process.details = found
            self._changed(process)
        if again and process.alive:
            self.inspect(process)

    async def _place(self, process: Process) -> None:
        with contextlib.suppress(Busy):
            if (found := await self.placer.run(partial(cgroups.placement, process.pid))) != process.placement:
                process.placement = found
                self._changed(process)


def _read(stat: proc.Stat) -> details.Details | None:
    found = details.inspect(stat.pid)
    # One that is exiting has already lost its command line.
    return found if found and found.argv and proc.is_running(*stat.identity) else None
