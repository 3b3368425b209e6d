"""Which GPU processes have lost their parent, and which of those were only its helpers.

Three questions settle it: was it adopted, did it belong to its parent, and is it still in use?
"""

import enum
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from watchdogd.base.text import printable
from watchdogd.host.jobs import subtree
from watchdogd.host.model import Process
from watchdogd.host.roles import (
    ELASTIC_RANK,
    FORK,
    KERNEL,
    RANK,
    RANK_STARTER,
    Role,
    Roles,
    forked_to_detach,
    is_kernel,
    is_main_command,
    is_service,
    is_shell,
    runs_kernels,
)
from watchdogd.host.sensors.ties import Ties

_SIGHUP, _SIGQUIT = 1 << 1, 1 << 3
_CUT_OFF = "nobody is at the other end of the pipes or sockets that it was given"


class Verdict(enum.Enum):
    """Each value is its list in `orphans --json`. Only an orphan is ever ended."""

    ORPHAN = "orphans"
    DOUBTFUL = "doubtful"
    DETACHED = "detached"


@dataclass
class Orphan:
    root: Process
    members: list[Process]
    launcher: Process | None  # its dead parent, if that was seen
    role: Role | None
    verdict: Verdict = Verdict.DOUBTFUL
    reason: str = ""
    spins: bool = False  # a known worker whose launcher has surely failed it: only a client shows it to be in use
    unmeasured: bool = False  # an orphan, if the next reading of its ties finds it idle

    @property
    def certain(self) -> bool:
        return self.verdict is Verdict.ORPHAN

    @property
    def has_worked(self) -> bool:
        """Since it lost its parent."""
        return any(member.ties and member.ties.has_worked for member in self.members)

    @property
    def is_plain(self) -> bool:
        """Whether the verdict owes little to how long it has been idle."""
        return self.certain and (self.spins or bool(self.role and not self.has_worked))

    def doubt(self, why: str) -> None:
        self.reason += f", but {why}" if self.certain else f"; {why}"
        self.verdict = Verdict.DOUBTFUL


def lineage(processes: Iterable[Process], roles: Roles) -> list[Process]:
    """The holders among them, and their ancestors within the job. Only these can be the top of an orphan."""
    found: dict[Process, None] = {}
    for holder in (process for process in processes if process.alive and process.holds_gpu):
        found[holder] = None
        for ancestor in holder.ancestors():
            if ancestor in found or not ancestor.alive or roles.hosts_jobs(ancestor):
                break
            found[ancestor] = None
    return list(found)


def find_orphans(candidates: Iterable[Process], roles: Roles, going: Collection[Process] = ()) -> list[Orphan]:
    """Every subtree that holds a GPU and has lost its parent, with the verdict on it.

    `candidates` is a whole `lineage`, since one verdict can hang on another. `going` are already being ended.
    """
    found = [orphan for process in candidates if process not in going and (orphan := _judge(process, roles))]
    _spare_the_connected(found, {process.pid for process in going})
    # One within a certain orphan goes with it.
    inner = {member for orphan in found if orphan.certain for member in orphan.members[1:]}
    return [orphan for orphan in found if orphan.root not in inner]


def _judge(process: Process, roles: Roles) -> Orphan | None:
    parent, former = process.parent, process.first_parent
    if not parent or not former or not process.details or process.details.namespace_init:
        return None
    role, launcher = roles.worker_role(process), None if former.alive else former
    # A service leads its session, and a shell's job its group. torchrun and Ray do the same for workers.
    leads = process.pid == (process.stat.session if process.name.startswith("ray::") else process.stat.group)
    if not launcher and leads and role and role.certain and role is not ELASTIC_RANK:
        role = None
    if not launcher and not _looks_adopted(process, parent, role, roles):
        return None
    loss = f"its parent {former.label} {_ending(former)}" if launcher else f"it was found under {parent.label}"
    loss += "" if launcher else " with no launcher"
    orphan = Orphan(process, subtree(process, roles), launcher, role)
    orphan.verdict, why = _belonging(orphan, roles)
    orphan.reason = f"{loss}, and {why}"
    orphan.spins = bool(role and role.spins and (role.certain or _failed_its_workers(launcher, roles)))
    if orphan.verdict is not Verdict.DETACHED and (use := _use(orphan, roles)):
        orphan.doubt(use)
    elif orphan.certain and not orphan.spins and any(not m.ties or m.ties.busy is None for m in orphan.members):
        orphan.unmeasured = True
        orphan.doubt("whether it works is not known")
    return orphan


def _failed_its_workers(parent: Process | None, roles: Roles) -> bool:
    """Where its status is not known, the name must do: a launcher stays for as long as its workers."""
    if not parent:
        return False
    return roles.is_launcher(parent) if parent.wait_status is None else parent.wait_status != 0


def _ending(process: Process) -> str:
    if (status := process.wait_status) is None:
        return "has ended"
    return f"has ended on signal {status & 0x7F}" if status & 0x7F else f"has ended with status {status >> 8}"


def _looks_adopted(process: Process, parent: Process, role: Role | None, roles: Roles) -> bool:
    """For a process whose parent nobody saw die."""
    stat = process.stat
    if process.root_forked or is_main_command(process, parent):
        return False
    if roles.was_adopted(process, parent) or (role and role.certain and roles.adopts(parent)):
        return True
    if not roles.collects_orphans(parent):
        return False
    if stat.pid == stat.session:
        return bool(role) or not is_service(process, parent)
    # A child is born into its parent's group, and a container's shell gives each job its own.
    return role is FORK or stat.group not in (stat.pid, parent.stat.group)


def _belonging(orphan: Orphan, roles: Roles) -> tuple[Verdict, str]:
    """Whether it was its parent's helper, and what shows that."""
    process, launcher, role = orphan.root, orphan.launcher, orphan.role
    stat, ties, status = process.stat, process.ties or Ties(), launcher.wait_status if launcher else None
    if launcher and is_shell(launcher):
        return Verdict.DETACHED, "a shell's job is its user's"
    if role and role.certain:
        return Verdict.ORPHAN, f"it is {role.name}"
    if sign := _detachment(process, launcher, role):
        # A worker inherits ignored signals from a launcher that was itself detached, and may be given a group.
        only_a_group = stat.pid == stat.group != stat.session and not _ignored(process)
        unclear = (role and not launcher) or (status and only_a_group)
        return Verdict.DOUBTFUL if unclear else Verdict.DETACHED, sign
    if roles.hosts_jobs(process) or (launcher and roles.hosts_jobs(launcher) and not (role and runs_kernels(launcher))):
        return Verdict.DETACHED, "it is a job of its own"
    if not role and (roles.is_launcher(process) or (launcher and is_kernel(launcher))):
        return Verdict.DOUBTFUL, "it may be a job of its own"
    if role and _failed_its_workers(launcher, roles):
        return Verdict.ORPHAN, f"it is {role.name}"
    # Where its parent ran under nohup too, nothing would show that it was given its own.
    immune = not role and _ignored(process)
    if max(ties.cut, default=0) > 2 and status != 0 and not immune:
        return Verdict.ORPHAN, _CUT_OFF
    # The other signs also fit a job that carries on alone, and one that has shown itself to be such may rest.
    if not (immune or orphan.has_worked) and (sign := _circumstance(orphan, roles)):
        return Verdict.ORPHAN, sign
    if status == 0:
        return Verdict.DOUBTFUL if role or ties.cut else Verdict.DETACHED, "so may have left it running on purpose"
    if orphan.has_worked:
        return Verdict.DOUBTFUL, "it has worked on without a parent"
    return Verdict.DOUBTFUL, f"it is {role.name}, perhaps on purpose" if role else "nothing shows that it was a helper"


def _circumstance(orphan: Orphan, roles: Roles) -> str | None:
    """What suggests that it was a helper, without proving it."""
    stat, launcher, role = orphan.root.stat, orphan.launcher, orphan.role
    cut, status = (orphan.root.ties or Ties()).cut, launcher.wait_status if launcher else None
    if role and launcher and roles.starts_workers(launcher):
        return f"it is {role.name}"
    if status == 0:
        return None
    # A pipeline leaves one stream cut.
    if {0, 1} <= cut or (cut and (status or role not in (None, FORK))):
        return _CUT_OFF
    if role in (RANK, RANK_STARTER, KERNEL) and stat.pid != stat.group:
        return f"it is {role.name}"
    return "it shared that parent's session" if status and launcher and stat.session == launcher.stat.session else None


def _ignored(process: Process | None) -> int:
    """Which of the signals that nohup and `&` turn off it ignores. Bash always ignores the second."""
    if not process or not process.details:
        return 0
    return process.details.ignored & (_SIGHUP if is_shell(process) else _SIGHUP | _SIGQUIT)


def _detachment(process: Process, parent: Process | None, role: Role | None) -> str | None:
    """What it did, or had done to it, in order to outlive its parent."""
    stat = process.stat
    # Only a new program gets its signals from nohup or `&`.
    ignored = _ignored(process) & ~_ignored(parent) if not stat.forked or (parent and parent.details) else 0
    if ignored & _SIGHUP:
        return "it ignores SIGHUP, as under nohup"
    if ignored:
        return "it ignores SIGQUIT, as a script's background job does"
    if forked_to_detach(process):
        return "it forked twice to detach itself"
    # Launchers give these a session or a group, so as to signal each with its children.
    excused = role is KERNEL or (role and role.spins and (parent or stat.pid != stat.session))
    if stat.pid == stat.group and not excused:
        return f"it leads a {'session' if stat.pid == stat.session else 'process group'} of its own"
    return None


def _use(orphan: Orphan, roles: Roles) -> str | None:
    """Why somebody may still want it, apart from its connections."""
    for member in orphan.members[1:]:
        inherited = _ignored(member.parent) | _ignored(orphan.launcher)
        on_purpose = member.pid == member.stat.session or _ignored(member) & ~inherited
        if not on_purpose or roles.worker_role(member):
            continue
        # Ranks and engines give sessions to their loggers, which must not keep a dead run's GPU for ever.
        if not orphan.spins or any(below.holds_gpu for below in subtree(member, roles)):
            return f"{member.label} below it was detached on purpose"
    if orphan.spins:
        return None
    own = orphan.root.ties or Ties()
    for member in orphan.members:
        ties, who = member.ties or Ties(), "it" if member is orphan.root else member.label
        ports = ties.ports - own.ports if orphan.role is KERNEL else ties.ports
        in_a_group = orphan.role in (RANK, RANK_STARTER) and any(link.peer for link in ties.links)
        if ports and not in_a_group:
            return f"{who} waits for clients on {printable(min(ports))}"
        if ties.busy:
            return f"{who} is at work"
        if member.stat.state == "T":
            return f"{who} is stopped, and may have work to do"
        if ties.blind and not orphan.role:
            return f"the sockets of {member.label} cannot be examined"
    return "somebody can still write to its input" if own.fed and not orphan.role else None


def _spare_the_connected(found: list[Orphan], ending: set[int]) -> None:
    """Ranks talk to each other, so a connection counts unless its other end goes too. Sparing one can spare more."""
    while True:
        going = [orphan for orphan in found if orphan.certain]
        doomed = ending | {member.pid for orphan in going for member in orphan.members}
        spared = {member.pid for orphan in found for member in orphan.members} - doomed
        for orphan in going:
            links = [link for m in orphan.members if m.ties for link in m.ties.links if link.peer not in doomed]
            if any(link.inbound for link in links):
                orphan.doubt("it serves a client")
            elif any(link.peer in spared or not orphan.spins for link in links):
                orphan.doubt("it is connected to a process that lives on")
        if all(orphan.certain for orphan in going):
            return
