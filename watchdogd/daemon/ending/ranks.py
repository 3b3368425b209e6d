"""Tells which GPU processes are ranks of one distributed run. When one goes, the others could only wait for it.

They are one user's, and either their variables name one run, or they run one program and their process groups are
connected. A wrong kill is worse than a rank left behind, so whatever could also be two runs counts as none.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping

from watchdogd.host.model import Job, Process
from watchdogd.host.programs import Program
from watchdogd.host.sensors.process_groups import GroupMember
from watchdogd.host.sensors.rank_variables import RankPlace


def are_one_distributed_job(a: Job, b: Job) -> bool:
    """Tell whether two jobs hold ranks of the same run, from what has already been read."""
    return any(rank in b.members for rank in other_ranks(a.members, [*a.members, *b.members]))


def other_ranks(processes: Collection[Process], among: Iterable[Process]) -> list[Process]:
    """Find the other ranks of every run that one of these processes is a rank of."""
    found: set[Process] = set()
    for run in _named_runs(among):
        if not run.isdisjoint(processes):
            found |= run
    for process in processes:
        found.update(process.connected_ranks)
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


def lookalikes(processes: Iterable[Process]) -> list[list[Process]]:
    """Group the processes in which one user runs one program several times. Only their connections matter."""
    groups: defaultdict[tuple[int, Program], list[Process]] = defaultdict(list)
    for process in processes:
        if details := process.namesake.details:
            groups[process.uid, details.program].append(process)
    return [group for group in groups.values() if len(group) > 1]


def connected_runs(group: Iterable[Process], members: Mapping[int, GroupMember]) -> list[set[Process]]:
    """Divide lookalikes into runs. A chain of connections is enough, since NCCL joins its ranks in a ring."""
    unplaced = {process.pid: process for process in group if process.pid in members}
    runs = []
    while unplaced:
        _, first = unplaced.popitem()
        run = [first]
        for rank in run:  # the list grows as it is walked
            run += [unplaced.pop(pid) for pid in members[rank.pid].peers if pid in unplaced]
        # A run has one store and one name. With more, these are runs that talk to each other, as client and server.
        stores = [rank for rank in run if members[rank.pid].hosts_store]
        names = {place.run for place in map(_place, run) if place}
        if len(run) > 1 and len(stores) <= 1 and len(names) <= 1:
            runs.append(set(run))
    return runs
