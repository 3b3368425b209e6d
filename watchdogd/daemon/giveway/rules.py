"""Decides who gives way to a call, and how: the mildest way first, and no further than the call needs."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from watchdogd.config import Release
from watchdogd.host.model import Job, Process


class Surplus(NamedTuple):
    """What the jobs under one guarantee hold beyond it. However many of them give way, the rest stays kept."""

    name: str
    bytes: int


class Neighbour(NamedTuple):
    """Another job that holds GPU memory, does not outrank the call, and is not within a guarantee."""

    job: Job
    ram_bytes: int  # of its GPU processes and their descendants, which are what would be ended
    level: int = 0  # its priority, from 0 for low
    is_lower: bool = False  # than the call
    may_end: bool = False
    cache_bytes: int = 0  # torch's, which its shim could be asked to empty
    release: Release | None = None  # the command that asks it to let go
    surplus: Surplus | None = None
    is_idle: bool = False
    takes_along: frozenset[Job] = frozenset()  # the other ranks of its run, which would be ended with it

    @property
    def offer_bytes(self) -> int:
        """The most that it could give when asked. A busy equal is not, since it is about to need what it has."""
        if not (self.is_lower or self.is_idle):
            return 0
        return self.job.gpu_bytes if self.release else self.cache_bytes

    @property
    def all_bytes(self) -> int:
        return max(self.ram_bytes, self.job.gpu_bytes)

    @property
    def harm(self) -> tuple[bool, int, bool]:
        """Sorts first the job that loses least by giving way."""
        return self.surplus is not None, self.level, not self.is_idle


class Shortfall(NamedTuple):
    """By how much a call does not fit the host, or one of its limits."""

    bytes: int
    processes: Collection[Process] | None = None  # those that share the limit. None stands for the host's RAM.

    def held_by(self, neighbour: Neighbour) -> int:
        """Return how much of what is short a job holds."""
        if self.processes is None:
            return neighbour.ram_bytes
        return sum(member.gpu_bytes for member in neighbour.job.members if member in self.processes)

    def is_met_by(self, given: Mapping[Neighbour, int]) -> bool:
        freed: dict[Surplus | None, int] = {}
        for neighbour, size in given.items():
            freed[neighbour.surplus] = freed.get(neighbour.surplus, 0) + min(size, self.held_by(neighbour))
        usable = [min(size, surplus.bytes) if surplus else size for surplus, size in freed.items()]
        return sum(usable) >= self.bytes


def is_enough(shortfalls: Sequence[Shortfall], given: Mapping[Neighbour, int]) -> bool:
    """Tell whether the call would fit if each of these jobs gave up to that many bytes."""
    return all(shortfall.is_met_by(given) for shortfall in shortfalls)


def could_help(neighbour: Neighbour, shortfalls: Sequence[Shortfall]) -> bool:
    return any(shortfall.held_by(neighbour) for shortfall in shortfalls)


def offers(neighbours: Iterable[Neighbour]) -> dict[Neighbour, int]:
    return {neighbour: neighbour.offer_bytes for neighbour in neighbours}


def everything_of(neighbours: Iterable[Neighbour]) -> dict[Neighbour, int]:
    return {neighbour: neighbour.all_bytes for neighbour in neighbours}


def endable(neighbours: Iterable[Neighbour]) -> list[Neighbour]:
    return [neighbour for neighbour in neighbours if neighbour.is_lower and neighbour.may_end]


def next_to_ask(neighbours: Iterable[Neighbour], shortfalls: Sequence[Shortfall]) -> Neighbour | None:
    """Choose whom to ask now. Every cache comes before any command, and a large offer before a small one."""
    able = [neighbour for neighbour in neighbours if neighbour.offer_bytes and could_help(neighbour, shortfalls)]
    return min(able, key=lambda each: (not each.cache_bytes, each.harm, -each.offer_bytes), default=None)


def victims(neighbours: Iterable[Neighbour], shortfalls: Sequence[Shortfall]) -> list[Neighbour]:
    """Choose the jobs to end: the lowest first, idle before busy, as few as will do, and none if all will not.

    One rank stands for its whole run, since the others go with it.
    """
    candidates = endable(neighbours)

    def freed_by(ended: Sequence[Neighbour]) -> dict[Neighbour, int]:
        jobs = {neighbour.job for neighbour in ended}.union(*(neighbour.takes_along for neighbour in ended))
        return everything_of(neighbour for neighbour in candidates if neighbour.job in jobs)

    if not is_enough(shortfalls, everything_of(candidates)):
        return []
    chosen: list[Neighbour] = []
    while not is_enough(shortfalls, freed := freed_by(chosen)):
        remaining = [neighbour for neighbour in candidates if neighbour not in freed]
        least_harm = min(neighbour.harm for neighbour in remaining)
        equals = [neighbour for neighbour in remaining if neighbour.harm == least_harm]
        equals.sort(key=lambda neighbour: sum(freed_by([neighbour]).values()))
        sufficient = [neighbour for neighbour in equals if is_enough(shortfalls, freed_by([*chosen, neighbour]))]
        chosen.append(sufficient[0] if sufficient else equals[-1])
    # A later choice may have made an earlier one needless.
    for victim in chosen[::-1]:
        others = [neighbour for neighbour in chosen if neighbour is not victim]
        if is_enough(shortfalls, freed_by(others)):
            chosen = others
    return chosen
