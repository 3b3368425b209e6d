"""Keeps a job still while its evidence is taken. The tracer does the freezing, and lets go if the daemon is silent."""

import contextlib
from collections.abc import Iterator

from watchdogd.base import proc
from watchdogd.daemon.tracer.link import TracerLink
from watchdogd.daemon.tracer.messages import Freeze
from watchdogd.host.model import Process

# After this long, processes count as frozen even if they have not been seen stopped.
FREEZE_TAKES_S = 0.1
_STILL_STATES = "tTZX"  # in /proc/PID/stat: traced, stopped, zombie and dead


class Freezer:
    """Tells the tracer which processes to keep frozen, for all the stops under way together."""

    def __init__(self, tracer: TracerLink) -> None:
        self._tracer = tracer
        self._groups: dict[int, list[Process]] = {}  # by the list's id, since two lists may be equal

    @contextlib.contextmanager
    def frozen(self, processes: list[Process]) -> Iterator[None]:
        """Freeze the processes, and thaw them on any exit. A change to the list takes effect at the next `apply`."""
        try:
            self._groups[id(processes)] = processes
            self.apply()
            yield
        finally:
            del self._groups[id(processes)]
            self.apply()

    def renew(self) -> None:
        """Repeat the order, if there is one, so that the tracer does not take the daemon for dead."""
        if self._groups:
            self.apply()

    def apply(self) -> None:
        """Send the tracer the whole list. It thaws whatever is no longer on it."""
        identities: list[proc.Identity] = []
        for group in self._groups.values():
            identities += [process.stat.identity for process in group]
        self._tracer.send(Freeze(identities))


def are_still(processes: list[Process]) -> bool:
    """Tell whether every thread of the processes has stopped or ended."""
    for process in processes:
        for tid in proc.threads(process.pid):
            thread = proc.stat(tid)
            if thread and thread.state not in _STILL_STATES:
                return False
    return True
