"""Keeps a job still while its evidence is taken. The tracer does it, and lets go if the daemon falls silent."""

import contextlib
from collections.abc import Iterator

from watchdogd.base import proc
from watchdogd.daemon.tracer.link import TracerLink
from watchdogd.daemon.tracer.messages import Freeze
from watchdogd.host.model import Process

FREEZE_TAKES_S = 0.1


class Freezer:
    def __init__(self, tracer: TracerLink) -> None:
        self._tracer = tracer
        self._frozen: dict[int, list[Process]] = {}

    @contextlib.contextmanager
    def frozen(self, processes: list[Process]) -> Iterator[None]:
        """Thaws on any exit. A change to the list meanwhile takes effect at the next `apply`."""
        try:
            self._frozen[id(processes)] = processes
            self.renew()
            yield
        finally:
            del self._frozen[id(processes)]
            self.apply()

    def renew(self) -> None:
        if self._frozen:
            self.apply()

    @staticmethod
    def are_still(processes: list[Process]) -> bool:
        threads = (proc.stat(tid) for process in processes for tid in proc.threads(process.pid))
        return all(not thread or thread.state in "tTZX" for thread in threads)

    def apply(self) -> None:
        self._tracer.send(Freeze([p.stat.identity for each in self._frozen.values() for p in each]))
