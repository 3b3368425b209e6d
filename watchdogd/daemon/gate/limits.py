"""Which GPU memory limits apply to a process, and how much of each is used."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from watchdogd.base.proc import cgroup_and_parents
from watchdogd.base.text import printable
from watchdogd.config import Limit, Selector
from watchdogd.host.memory import pinned_shared, uncharged_by_probes
from watchdogd.host.model import Process
from watchdogd.host.room import Allowance
from watchdogd.host.selectors import CONTAINER_ID, match_program
from watchdogd.host.sensors.cgroups import SLURM_UNITS, MemoryMax
from watchdogd.protocol.limits import CGROUP_PREFIX, UNGUARANTEED, USER_PREFIX

_SHORT_ID_LENGTH = 12  # as `docker ps` shows the id of a container


@dataclass
class Group:
    """The processes that share one limit."""

    name: str
    limit_bytes: int
    charged_bytes: int = 0  # what the kernel already counts against it
    processes: list[Process] = field(default_factory=list)
    is_limit: bool = True  # or else it only has a meter, for the guarantees
    kept_bytes: int = 0  # what the guarantees of others keep from it
    counts_ram: bool = False

    def allowance(self, used_bytes: int) -> Allowance:
        """Describe the limit, with that much of it in use."""
        name = self.name if self.is_limit else UNGUARANTEED
        return Allowance(name, self.limit_bytes, used_bytes, self.processes, self.counts_ram)


def used_bytes(process: Process) -> int:
    """Return the GPU memory that counts against a process's limits."""
    if not process.gpu:
        return 0
    return process.gpu.account.counted + uncharged_by_probes(process)


def limit_title(name: str, member: Process) -> str:
    """Name a limit for people. A user's is keyed by the uid, which is known before the name has been looked up."""
    owner = member.subuid_owner
    if owner and name == f"{USER_PREFIX}{owner.uid}":
        return f"user {owner.name}"
    if name == f"{USER_PREFIX}{member.uid}":
        return f"user {member.user}"
    return printable(name)


def groups(
    processes: Iterable[Process],
    limits: Sequence[Limit],
    total_bytes: int,
    memory_maxes: Mapping[str, MemoryMax | None] = {},
) -> dict[str, Group]:
    """Group processes by limit. Each program, unit, Slurm job, user and so on that a rule matches has its own."""
    found: dict[str, Group] = {}
    first_rules: dict[tuple[str, str], Limit] = {}

    def join(process: Process, name: str, limit_bytes: int, charged_bytes: int = 0) -> Group:
        group = found.setdefault(name, Group(name, limit_bytes, charged_bytes))
        has_joined = bool(group.processes) and group.processes[-1] is process
        if not has_joined:
            group.processes.append(process)
        return group

    for process in processes:
        for limit in limits:
            subject = _subject(limit.selector, process)
            if not subject:
                continue
            # Where two rules name the same thing the first wins, so an exception can go above a wildcard.
            rule = first_rules.setdefault(subject, limit)
            if rule.size is not None:
                join(process, _name(rule.selector, subject, process), rule.size.of(total_bytes))
        if not memory_maxes or not process.placement:
            continue
        for cgroup in cgroup_and_parents(process.placement.memory_cgroup):
            memory = memory_maxes.get(cgroup)
            if memory:
                group = join(process, CGROUP_PREFIX + cgroup, memory.limit, memory.charged)
                group.counts_ram = True
                group.charged_bytes -= pinned_shared(process)  # both the kernel and the probes count this
    return found


def _subject(selector: Selector, process: Process) -> tuple[str, str] | None:
    """Return the kind and the name of what a rule limits, or None if it does not match the process."""
    value = match_program(selector, process)
    if not value:
        return None
    slurm_job = process.placement.slurm_job if process.placement else None
    if slurm_job and selector.by == "unit" and value.endswith(SLURM_UNITS):
        return "Slurm job", slurm_job  # Slurm's jobs share a unit, but each is a workload as a unit is
    return selector.by, value


def _name(selector: Selector, subject: tuple[str, str], process: Process) -> str:
    """Name a rule's limit on one subject. A container is named as the rule picks it: by id, or by name."""
    kind, value = subject
    if selector.by == "user":
        return USER_PREFIX + value
    if selector.by == "name":
        return f"program {value}"
    if selector.by == "container" and process.placement:
        if CONTAINER_ID.fullmatch(selector.pattern):
            value = value[:_SHORT_ID_LENGTH]
        else:
            value = process.placement.container_name or value
    return f"{kind} {value}"
