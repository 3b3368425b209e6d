"""Decides who gives way to a call, and how: the mildest way first, and no further than the call needs."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from watchdogd.config import Release
from watchdogd.host.model import Job, Process


class Shortfall(NamedTuple):
    """By how much a call does not fit the host, or one of its limits."""

    bytes: int
    processes: Collection[Process] | None = None  # those that share the limit. None stands for the host's RAM.

    def held_by(self, job: Job) -> int:
        """Return how much of what is short a job holds."""
        if self.processes is None:
            return job.host_bytes
        return sum(member.gpu_bytes for member in job.members if member in self.processes)


class Neighbour(NamedTuple):
    """Another job that holds GPU memory, does not outrank the call, and is not within a guarantee of its own."""

    job: Job
    level: int  # its priority, from 0 for low
    is_lower: bool  # than the call
    may_end: bool
    cache_bytes: int  # torch's, which its shim could be asked to empty
    release: Release | None  # the command that asks it to let go
    is_idle: bool = False

    @property
    def may_be_asked(self) -> bool:
        """A busy equal is left alone, since it is about to need what it would give up."""
        return self.is_lower or self.is_idle

    @property
    def offer_bytes(self) -> int:
        """The most that it could give without being ended."""
        if not self.may_be_asked:
            return 0
        return self.job.gpu_bytes if self.release else self.cache_bytes

    @property
    def harm(self) -> tuple[int, bool]:
        """Sorts first the job that loses least by giving way."""
        return self.level, not self.is_idle


def is_enough(shortfalls: Sequence[Shortfall], given: Mapping[Job, int]) -> bool:
    """Tell whether the call would fit if each of these jobs gave up to that many bytes."""
    for shortfall in shortfalls:
        freed_bytes = sum(min(size, shortfall.held_by(job)) for job, size in given.items())
        if freed_bytes < shortfall.bytes:
            return False
    return True


def offers(neighbours: Iterable[Neighbour]) -> dict[Job, int]:
    return {neighbour.job: neighbour.offer_bytes for neighbour in neighbours}


def everything_of(neighbours: Iterable[Neighbour]) -> dict[Job, int]:
    """Return what ending these jobs would give."""
    return {neighbour.job: max(neighbour.job.host_bytes, neighbour.job.gpu_bytes) for neighbour in neighbours}


def endable(neighbours: Iterable[Neighbour]) -> list[Neighbour]:
    return [neighbour for neighbour in neighbours if neighbour.is_lower and neighbour.may_end]


def next_to_ask(neighbours: Iterable[Neighbour], shortfalls: Sequence[Shortfall]) -> Neighbour | None:
    """Choose whom to ask now. Every cache comes before any command, and a large offer before a small one."""
    able = []
    for neighbour in neighbours:
        if neighbour.offer_bytes and any(shortfall.held_by(neighbour.job) for shortfall in shortfalls):
            able.append(neighbour)
    return min(able, key=lambda each: (not each.cache_bytes, each.harm, -each.offer_bytes), default=None)


def victims(neighbours: Sequence[Neighbour], shortfalls: Sequence[Shortfall]) -> list[Neighbour]:
    """Choose the jobs to end: the lowest first, idle before busy, as few as will do, and none if all will not."""
    sizes = everything_of(neighbours)
    remaining = endable(neighbours)
    if not is_enough(shortfalls, everything_of(remaining)):
        return []
    chosen: list[Neighbour] = []
    while not is_enough(shortfalls, everything_of(chosen)):
        least_harm = min(neighbour.harm for neighbour in remaining)
        equals = [neighbour for neighbour in remaining if neighbour.harm == least_harm]
        equals.sort(key=lambda neighbour: sizes[neighbour.job])
        sufficient = [neighbour for neighbour in equals if is_enough(shortfalls, everything_of([*chosen, neighbour]))]
        victim = sufficient[0] if sufficient else equals[-1]
        chosen.append(victim)
        remaining.remove(victim)
    # A later choice may have made an earlier one needless.
    for victim in chosen[::-1]:
        others = [neighbour for neighbour in chosen if neighbour is not victim]
        if is_enough(shortfalls, everything_of(others)):
            chosen = others
    return chosen
