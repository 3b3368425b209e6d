"""Describes the memory that a held call needs from other jobs, and how long it may wait for it."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from watchdogd.daemon.giveway.rules import Shortfall, Surplus
from watchdogd.host.model import Job, Process


class RoomRequest(NamedTuple):
    """What a call lacks, and the rank that it has."""

    process: Process
    size_bytes: int
    shortfalls: Sequence[Shortfall] = ()
    guarantee: str = ""  # the one that covers the call, if any. That outranks every priority.
    same_guarantee: Collection[Process] = ()  # as the caller's. Among these, only priority counts.
    surpluses: Mapping[Job, Surplus] = {}  # of the jobs under other guarantees

    def less_on_host(self, size: int) -> "RoomRequest":
        """Take what reclaim or swap can give off the host's shortfall. That does nothing for a limit."""
        shortfalls = [Shortfall(each.bytes - size) if each.processes is None else each for each in self.shortfalls]
        return self._replace(shortfalls=shortfalls)


@dataclass
class Wait:
    """How a call is held, and for whom it has waited."""

    since: float = math.inf
    deadline: float = math.inf
    is_held: Callable[[], bool] = lambda: True
    is_retry: bool = False  # its thread's last call was refused
    only_asks: bool = False  # nobody is ended for a job that has not started
    for_jobs: set[Job] = field(default_factory=set)
