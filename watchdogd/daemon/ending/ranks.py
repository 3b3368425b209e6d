"""Tells which GPU processes are ranks of one distributed run. When one goes, the others could only wait for it."""

from collections import defaultdict
from collections.abc import Collection, Iterable

from watchdogd.host.model import Job, Process
from watchdogd.host.sensors.rank_variables import RankPlace


def are_one_run(a: Job, b: Job) -> bool:
    """Tell whether two jobs hold ranks of the same run, from what has already been read."""
    return any(rank in b.members for rank in other_ranks(a.members, [*a.members, *b.members]))


def other_ranks(processes: Collection[Process], among: Iterable[Process]) -> list[Process]:
    """Find the other ranks of every run that one of these processes is a rank of."""
    found: set[Process] = set()
    for run in _named_runs(among):
        if not run.isdisjoint(processes):
            found |= run
    return sorted(found.difference(processes), key=lambda process: process.pid)


def _named_runs(processes: Iterable[Process]) -> list[set[Process]]:
    """Group one user's GPU processes by the run that their variables name."""
    runs: defaultdict[tuple[int, int], set[Process]] = defaultdict(set)
    for process in processes:
        place = _place(process)
        # Whatever a rank starts has its variables too.
        if place and place not in map(_place, process.ancestors()):
            runs[process.uid, place.run].add(process)
    # If a rank is there twice, the name is shared by several runs or by a pool, and so tells nothing.
    return [run for run in runs.values() if len(set(map(_place, run))) == len(run)]


def _place(process: Process) -> RankPlace | None:
    return process.details.rank_place if process.gpu and process.details else None
