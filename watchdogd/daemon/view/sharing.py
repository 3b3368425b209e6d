"""Measures the pages that a job's processes share, so that each page counts once in the job's size."""

import math
import time
from functools import partial

from watchdogd.base import tasks
from watchdogd.base.units import MIB
from watchdogd.base.workers import Busy
from watchdogd.daemon.view.tracker import Tracker
from watchdogd.host import memory
from watchdogd.host.model import Duplicates, Job, Process
from watchdogd.host.sensors import smaps

# Below this, the most that could be counted twice is not worth a walk of the page tables.
_WORTH_READING_BYTES = 32 * MIB
# The readings of all jobs together take a core for one part in this many.
_REST_FACTOR = 200
_SHORTEST_REST_S = 2.0


def _most_duplicated_bytes(job: Job) -> int:
    """Return the most that could be counted twice: all but the job's largest process that is not a fork."""
    sizes = {process: sum(memory.own_memory(process)) for process in job.members}
    originals = (size for process, size in sizes.items() if not process.stat.forked)
    return sum(sizes.values()) - max(originals, default=0)


class Sharing:
    """Reads the proportional share of each job's processes, in rounds that are held to a small share of a core."""

    def __init__(self, tracker: Tracker) -> None:
        self._tracker = tracker
        self._due_at: dict[Job, float] = {}
        self._next_look_at = 0.0

    def update(self, now: float) -> None:
        """Start a round of readings if one is due. There is one at a time, so a stuck one costs one thread."""
        if now >= self._next_look_at:
            tasks.spawn(self._read_due_jobs(now))

    async def _read_due_jobs(self, now: float) -> None:
        self._next_look_at = math.inf
        try:
            self._due_at = {job: self._due_at.get(job, now) for job in self._tracker.jobs}
            for job, due_at in self._due_at.items():
                if due_at <= now:
                    await self._read(job)
        except Busy:
            pass  # the next round tries again
        finally:
            self._next_look_at = time.monotonic() + _SHORTEST_REST_S

    async def _read(self, job: Job) -> None:
        """Measure a job's shared pages, and set each member's duplicates."""
        members = list(job.members)
        if _most_duplicated_bytes(job) < _WORTH_READING_BYTES:
            for process in members:
                process.duplicates = Duplicates()
            return
        forked = [process.stat.forked for process in members]
        shares, cpu_s = await self._tracker.inspector.readers.run(partial(_read_shares, members))
        self._due_at[job] = time.monotonic() + _REST_FACTOR * cpu_s * len(self._due_at)
        valid = {}
        for process, was_forked, share in zip(members, forked, shares, strict=True):
            if share and process.alive and process.stat.forked == was_forked:
                valid[process] = share
        _set_duplicates(valid)


def _set_duplicates(shares: dict[Process, smaps.Share]) -> None:
    """Work out the duplicates of a job's processes from their shares. Parents come first."""
    measured = [memory.duplicates_of(process, share) for process, share in shares.items()]
    anonymous = memory.charge_to_eldest([each.anonymous for each in measured])
    shared = memory.charge_to_eldest([each.shared for each in measured])
    for index, (process, share) in enumerate(shares.items()):
        duplicates = Duplicates(anonymous[index], shared[index])
        parent = process.parent
        if process.stat.forked and not process.gpu and parent and parent in shares:
            duplicates = memory.with_untouched_pages(duplicates, share, parent)
        process.duplicates = duplicates


def _read_shares(processes: list[Process]) -> tuple[list[smaps.Share | None], float]:
    """Return each process's share, and the CPU time that reading them took."""
    started = time.thread_time()
    shares = [smaps.read_share(process.pid) for process in processes]
    return shares, time.thread_time() - started
