"""Which GPU memory limits apply to a process, and how much of each is used."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from watchdogd.base.proc import cgroup_and_parents
from watchdogd.base.text import printable
from watchdogd.config import Limit, Selector
from watchdogd.host.memory import pinned_shared, uncharged_by_probes
from watchdogd.host.model import Process
from watchdogd.host.selectors import CONTAINER_ID, match
from watchdogd.host.sensors.cgroups import SLURM_UNITS, MemoryMax


@dataclass
class Group:
    name: str
    limit_bytes: int
    charged_bytes: int = 0  # what the kernel already counts against it
    processes: list[Process] = field(default_factory=list)


def used_bytes(process: Process) -> int:
    return process.gpu.account.counted + uncharged_by_probes(process) if process.gpu else 0


def _name(selector: Selector, kind: str, value: str, process: Process) -> str:
    """A container is shown as the rule picks it: by id, or by name."""
    if selector.by == "container" and process.placement:
        value = value[:12] if CONTAINER_ID.fullmatch(selector.pattern) else process.placement.container_name or value
    return f"{kind} {value}"


def _subject(selector: Selector, process: Process) -> tuple[str, str] | None:
    """The kind and the name of what a rule limits. Slurm's jobs share a unit, but each is a workload as a unit is."""
    if not (value := match(selector, process)):
        return None
    job = process.placement and process.placement.slurm_job
    if job and selector.by == "unit" and value.endswith(SLURM_UNITS):
        return "Slurm job", job
    return selector.by, value


def limit_title(name: str, member: Process) -> str:
    """Name a limit for people. A user's is keyed by the uid, which is known before the name has been looked up."""
    owner = member.subuid_owner
    if owner and name == f"user {owner.uid}":
        return f"user {owner.name}"
    if name == f"user {member.uid}":
        return f"user {member.user}"
    return printable(name)


def groups(
    processes: Iterable[Process],
    limits: Sequence[Limit],
    total_bytes: int,
    memory_maxes: Mapping[str, MemoryMax | None] = {},
) -> dict[str, Group]:
    """A rule gives each unit, Slurm job, container, cgroup or user that it matches a limit of its own."""
    found: dict[str, Group] = {}
    first_rules: dict[tuple[str, str], Limit] = {}

    def join(process: Process, name: str, limit_bytes: int, charged_bytes: int = 0) -> None:
        group = found.setdefault(name, Group(name, limit_bytes, charged_bytes))
        if process not in group.processes[-1:]:
            group.processes.append(process)

    for process in processes:
        # Where two rules name the same thing the first wins, so an exception can go above a wildcard.
        for limit in limits:
            if not (subject := _subject(limit.selector, process)):
                continue
            rule = first_rules.setdefault(subject, limit)
            if rule.size is not None:
                join(process, _name(rule.selector, *subject, process), rule.size.of(total_bytes))
        for cgroup in cgroup_and_parents(process.placement.memory_cgroup) if memory_maxes and process.placement else ():
            if memory := memory_maxes.get(cgroup):
                join(process, f"memory.max of {cgroup}", memory.limit, memory.charged)
                found[f"memory.max of {cgroup}"].charged_bytes -= pinned_shared(process)  # in both figures
    return found
