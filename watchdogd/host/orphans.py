"""The rules that decide which GPU processes are orphans. They only look at what the sensors have read.

A process is an orphan if all three of these hold:

1. It has lost its parent (`_judge`).
2. It was that parent's helper, and was not meant to outlive it (`_classify`).
3. Nobody uses it any more (`_sign_of_use`, `_spare_servers` and `_spare_connected`).

Each process that meets the first gets an `Orphan` record, whose `verdict` says whether it meets the other two.
vLLM's engine, once its server is killed, meets all three. A job under `nohup` whose shell exits fails the second, and
a helper that still serves a client fails the third, so it is only listed as doubtful.

Structure decides, such as sessions, pipes and ignored signals. Known names, which roles.py has, give a process a
`role`. That only adds confidence, with two exceptions. A role that `needs_launcher`, such as a DataLoader's worker, is
useless alone, so it is a helper however it was detached, unless a shell started it. A role that `spins`, such as a
rank, looks busy while it waits. Only a client shows it to be in use, once its launcher has failed, or has ended in
any way if it needs one.

Between two readings a process is IDLE, does LIGHT_IO (reads or writes with next to no CPU time), is SPINNING (uses the
CPU with no input, output or new memory to show for it), or is WORKING.

An open port and a busy CPU count as use, with two exceptions. If the process has been watched ever since its parent
failed, we know that nobody called and nothing came of it. And ranks listen and spin only for each other
(`_only_serves_its_run`).

These rules can err. A job looks unused while it rests, only waits for the GPU or has yet to write its first results,
and a client that comes before the daemon's first look is missed. A server that handles SIGHUP hides its `nohup`, and
may be listed as doubtful. So may Ray's workers with a connected driver, if nobody saw how their parent ended.
"""

import enum
import os
import signal
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from watchdogd.base.text import printable
from watchdogd.base.units import MIB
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
from watchdogd.host.sensors.activity import Activity
from watchdogd.host.sensors.connections import (
    START_ERROR_TICKS,
    STDERR,
    STDIN,
    STDOUT,
    Address,
    Connections,
    History,
    Link,
)

# Bits in proc.signal_mask(), where bit N is signal N. nohup turns off the first, and a script's `&` the second.
_SIGHUP_BIT = 1 << signal.SIGHUP
_SIGQUIT_BIT = 1 << signal.SIGQUIT
# More than a start-up's logs, and less than a checkpoint.
_RESULTS_BYTES = MIB
_BROKEN_PIPES = "nobody is at the other end of the pipes or sockets that it was given"
_NOT_READ = Connections()


class OrphanVerdict(enum.Enum):
    """What a process that has lost its parent is. Each value names its list in `orphans --json`."""

    ORPHAN = "orphans"  # the only kind that is ever ended
    DOUBTFUL = "doubtful"
    DETACHED = "detached"  # it was meant to outlive its parent


@dataclass
class Orphan:
    """A subtree that holds a GPU and has lost its parent, with the verdict on it."""

    root: Process
    members: list[Process]  # the root first
    dead_parent: Process | None  # if it was seen
    role: Role | None
    verdict: OrphanVerdict = OrphanVerdict.DOUBTFUL
    reason: str = ""
    # It is a kind of worker that spins and keeps ports open while it waits, and its launcher has surely left it.
    # Only a client then shows it to be in use.
    is_abandoned_worker: bool = False
    # It will be an orphan if the next reading finds it idle.
    unmeasured: bool = False

    @property
    def certain(self) -> bool:
        return self.verdict is OrphanVerdict.ORPHAN

    @property
    def history(self) -> History:
        """What any member has been seen to do since the parent was lost."""
        histories = [_connections(member).history for member in self.members]
        peak = max(history.peak for history in histories)
        # Any traffic with the outside is work. Light traffic among the members is only their heartbeat.
        if peak is not Activity.IDLE and not self.only_talks_to_itself:
            peak = Activity.WORKING
        elif peak is Activity.LIGHT_IO:
            peak = Activity.IDLE
        return History(
            peak=peak,
            took_client=any(history.took_client for history in histories),
            kept_client=any(history.kept_client for history in histories),
            has_gap=any(history.has_gap for history in histories),
        )

    @property
    def only_talks_to_itself(self) -> bool:
        """Whether its members have read exactly as much as they have written, as with heartbeats among them."""
        return sum(_connections(member).net_output_bytes for member in self.members) == 0

    @property
    def has_been_active(self) -> bool:
        return self.history.peak is not Activity.IDLE

    @property
    def has_served(self) -> bool:
        """Whether it has served a client since the parent was lost."""
        history = self.history
        # The ranks on other hosts stay connected to a known worker for a while, and are no clients.
        return history.took_client or (history.kept_client and not self.is_abandoned_worker)

    @property
    def addresses(self) -> set[Address]:
        """The ports and paths on which any member listens."""
        addresses: set[Address] = set()
        for member in self.members:
            addresses |= _connections(member).listening_on
        return addresses

    @property
    def is_watched_since_failure(self) -> bool:
        return _failed(self.dead_parent) and not self.history.has_gap

    @property
    def may_end_early(self) -> bool:
        """Whether the verdict owes so little to a long idle time that the grace period may be cut short."""
        if not self.certain:
            return False
        if self.is_abandoned_worker:  # which is an orphan even while it is busy
            return True
        if not self.role or self.has_been_active:
            return False
        return not any(_addresses_for_clients(self, member) for member in self.members)

    def mark_doubtful(self, why: str) -> None:
        if self.certain:
            self.reason += f", but {why}"
        else:
            self.reason += f"; {why}"
        self.verdict = OrphanVerdict.DOUBTFUL


def holders_and_ancestors(processes: Iterable[Process], roles: Roles) -> list[Process]:
    """List the processes that hold a GPU, and their ancestors within the job. Only these can be an orphan's root."""
    found: dict[Process, None] = {}  # an ordered set
    for process in processes:
        if not process.alive or not process.holds_gpu:
            continue
        found[process] = None
        for ancestor in process.ancestors():
            if ancestor in found or not ancestor.alive or roles.hosts_jobs(ancestor):
                break
            found[ancestor] = None
    return list(found)


def find_orphans(candidates: Iterable[Process], roles: Roles, ending: Collection[Process] = ()) -> list[Orphan]:
    """Find every subtree that holds a GPU and has lost its parent, and give each a verdict.

    `candidates` must be all holders and their ancestors, since one verdict can hang on another.
    `ending` are already being ended.
    """
    found = []
    for process in candidates:
        if process not in ending and (orphan := _judge(process, roles)):
            found.append(orphan)
    _spare_servers(found)
    _spare_connected(found, {process.pid for process in ending})

    # A subtree within a certain orphan is ended with that one.
    nested: set[Process] = set()
    for orphan in found:
        if orphan.certain:
            nested.update(orphan.members[1:])
    return [orphan for orphan in found if orphan.root not in nested]


# Has it lost its parent?


def _judge(process: Process, roles: Roles) -> Orphan | None:
    """Give a verdict on a process, leaving its connections for later. Return None if it still has its parent."""
    parent = process.parent
    first_parent = process.first_parent
    if not parent or not first_parent or not process.details or process.details.namespace_init:
        return None

    role = roles.worker_role(process)
    if first_parent.alive:
        # Nobody saw a parent die, though one may have died before we first looked.
        dead_parent = None
        if role and _looks_started_directly(process, role):
            role = None
        if not _looks_adopted(process, parent, role, roles):
            return None
        loss = f"it was found under {parent.label} with no launcher"
    else:
        dead_parent = first_parent
        loss = f"its parent {dead_parent.label} {_describe_ending(dead_parent)}"

    orphan = Orphan(process, subtree(process, roles), dead_parent, role)
    orphan.verdict, why = _classify(orphan, roles)
    orphan.reason = f"{loss}, and {why}"
    if role and role.spins:
        orphan.is_abandoned_worker = role.needs_launcher or _failed_its_workers(dead_parent, roles)
    if orphan.verdict is OrphanVerdict.DETACHED:
        return orphan

    if use := _sign_of_use(orphan, roles):
        orphan.mark_doubtful(use)
    elif orphan.certain and not orphan.is_abandoned_worker and not all(map(_is_measured, orphan.members)):
        orphan.unmeasured = True
        orphan.mark_doubtful("whether it works is not known")
    return orphan


def _looks_started_directly(process: Process, role: Role) -> bool:
    """Tell whether a process with a worker's name was rather started as a service or as a shell's job.

    A service leads its session, and a shell's job its group. But torchrun gives each rank a session, and Ray gives
    each worker a group.
    """
    if not role.needs_launcher or role is ELASTIC_RANK:
        return False
    if process.name.startswith("ray::"):
        return _leads_session(process)
    return _leads_group(process)


def _looks_adopted(process: Process, parent: Process, role: Role | None, roles: Roles) -> bool:
    """Tell whether a process was handed to its present parent, when nobody saw an earlier parent die."""
    if process.root_forked or is_main_command(process, parent):
        return False
    if roles.cannot_have_started(parent, process):
        return True
    if role and role.needs_launcher and roles.starts_no_workers(parent):
        return True
    if not roles.is_init_or_subreaper(parent):
        return False
    if _leads_session(process):
        return role is not None or not is_service(process, parent)
    # A child is born into its parent's group, and a container's shell gives each job a group of its own.
    return role is FORK or process.stat.group not in (process.pid, parent.stat.group)


def _describe_ending(process: Process) -> str:
    wait_status = process.wait_status
    if wait_status is None:
        return "has ended"
    if os.WIFSIGNALED(wait_status):
        return f"has ended on signal {os.WTERMSIG(wait_status)}"
    return f"has ended with status {os.WEXITSTATUS(wait_status)}"


# Was it its parent's helper?


def _classify(orphan: Orphan, roles: Roles) -> tuple[OrphanVerdict, str]:
    """Decide whether the root was its parent's helper, and say what shows that. The first rule that fits decides."""
    process = orphan.root
    dead_parent = orphan.dead_parent
    role = orphan.role

    # These two settle it, whatever else the process shows.
    if dead_parent and is_shell(dead_parent):
        return OrphanVerdict.DETACHED, "a shell's job is its user's"
    if role and role.needs_launcher:
        return OrphanVerdict.ORPHAN, f"it is {role.name}"

    # Any sign that it was meant to live on spares it.
    if sign := _sign_of_detaching(process, dead_parent, role):
        if _detaching_is_unclear(orphan):
            return OrphanVerdict.DOUBTFUL, sign
        return OrphanVerdict.DETACHED, sign
    if not dead_parent and _looks_daemonised(orphan):
        return OrphanVerdict.DETACHED, "it has made itself a daemon"
    if _is_own_job(orphan, roles):
        return OrphanVerdict.DETACHED, "it is a job of its own"
    started_by_notebook = dead_parent is not None and is_kernel(dead_parent)
    if not role and (roles.is_launcher(process) or started_by_notebook):
        return OrphanVerdict.DOUBTFUL, "it may be a job of its own"

    # Only then do the signs of a helper count.
    if role and _failed_its_workers(dead_parent, roles):
        return OrphanVerdict.ORPHAN, f"it is {role.name}"
    if sign := _sign_of_helper(orphan, roles):
        return OrphanVerdict.ORPHAN, sign

    # With no sign either way, it is never ended. What is left to decide is whether to list it.
    if _exited_cleanly(dead_parent):
        why = "so may have left it running on purpose"
        if role or _connections(process).broken_fds:
            return OrphanVerdict.DOUBTFUL, why
        return OrphanVerdict.DETACHED, why
    if orphan.has_been_active:
        return OrphanVerdict.DOUBTFUL, "it has worked on without a parent"
    if role:
        return OrphanVerdict.DOUBTFUL, f"it is {role.name}, perhaps on purpose"
    return OrphanVerdict.DOUBTFUL, "nothing shows that it was a helper"


def _sign_of_detaching(process: Process, dead_parent: Process | None, role: Role | None) -> str | None:
    """Say what a process did, or had done to it, in order to outlive its parent."""
    newly_ignored = 0
    # Only a new program gets its signals from nohup or `&`. A fork's count only if we know its parent's.
    if not process.stat.forked or (dead_parent and dead_parent.details):
        newly_ignored = _ignored_signals(process) & ~_ignored_signals(dead_parent)
    if newly_ignored & _SIGHUP_BIT:
        return "it ignores SIGHUP, as under nohup"
    if newly_ignored:
        return "it ignores SIGQUIT, as a script's background job does"
    if forked_to_detach(process):
        return "it forked twice to detach itself"
    if not _leads_group(process) or _launcher_gives_group(process, dead_parent, role):
        return None
    if _leads_session(process):
        return "it leads a session of its own"
    return "it leads a process group of its own"


def _looks_daemonised(orphan: Orphan) -> bool:
    """Tell whether the root is as a double fork leaves it. The forks come before it opens a GPU, and so go unseen."""
    stat = orphan.root.stat
    connections = _connections(orphan.root)
    if not stat.forked or stat.group != stat.session or connections.session_has_leader:
        return False
    # The same holds for a fork of any dead session leader. But that has its parent's pipes, or no CUDA use of its own.
    if connections.broken_fds or not any(member.gpu for member in orphan.members):
        return False
    null_streams = connections.null_streams
    return STDIN in null_streams and (STDOUT in null_streams or bool(orphan.addresses))


def _launcher_gives_group(process: Process, dead_parent: Process | None, role: Role | None) -> bool:
    """Tell whether launchers give this kind of worker a group or a session, so as to signal it with its children."""
    if role is KERNEL:
        return True
    if not role or not role.spins:
        return False
    # With no launcher seen, a session of its own could as well come from `setsid`.
    return dead_parent is not None or not _leads_session(process)


def _detaching_is_unclear(orphan: Orphan) -> bool:
    """Tell whether a sign of detaching may be the launcher's doing, and not the user's wish."""
    # A worker inherits ignored signals from a launcher that was itself detached.
    if orphan.role and not orphan.dead_parent:
        return True
    # A worker may have been given a group, which means little if its launcher then failed.
    root = orphan.root
    only_leads_group = _leads_group(root) and not _leads_session(root) and not _ignored_signals(root)
    return only_leads_group and _failed(orphan.dead_parent)


def _is_own_job(orphan: Orphan, roles: Roles) -> bool:
    """Tell whether the root or its dead parent starts unrelated jobs, as tmux and sshd do."""
    if roles.hosts_jobs(orphan.root):
        return True
    dead_parent = orphan.dead_parent
    if not dead_parent or not roles.hosts_jobs(dead_parent):
        return False
    # A notebook server starts unrelated jobs too, but its kernels depend on it.
    return not (orphan.role and runs_kernels(dead_parent))


def _sign_of_helper(orphan: Orphan, roles: Roles) -> str | None:
    """Say what shows that a process was its parent's helper, where its name does not."""
    # Where its parent ran under nohup too, nothing would show that an unknown program was given its own nohup.
    if not orphan.role and _ignored_signals(orphan.root):
        return None
    has_broken_extra_pipe = any(fd > STDERR for fd in _connections(orphan.root).broken_fds)
    if has_broken_extra_pipe and not _exited_cleanly(orphan.dead_parent):
        return _BROKEN_PIPES
    # The other signs also fit a job that carries on alone. One that has shown itself to be such a job may rest.
    if orphan.has_been_active:
        return None
    return _weak_sign_of_helper(orphan, roles)


def _weak_sign_of_helper(orphan: Orphan, roles: Roles) -> str | None:
    """Say what suggests that a process was its parent's helper, without proving it."""
    process = orphan.root
    dead_parent = orphan.dead_parent
    role = orphan.role
    if role and dead_parent and roles.starts_workers(dead_parent):
        return f"it is {role.name}"
    if _exited_cleanly(dead_parent):
        return None
    broken_fds = _connections(process).broken_fds
    if STDIN in broken_fds and STDOUT in broken_fds:
        return _BROKEN_PIPES
    # A pipeline also leaves one stream broken, so that takes a failed parent or a known worker besides.
    if broken_fds and (_failed(dead_parent) or role not in (None, FORK)):
        return _BROKEN_PIPES
    if _is_fork_server(orphan):
        return "its own workers keep open the pipe that it was given"
    if role in (RANK, RANK_STARTER, KERNEL) and not _leads_group(process):
        return f"it is {role.name}"
    # A server that reloads on SIGHUP, as gunicorn does, has wiped out the only trace that nohup leaves.
    if orphan.addresses and _handles_sighup(process):
        return None
    if dead_parent and _failed(dead_parent) and process.stat.session == dead_parent.stat.session:
        return "it shared that parent's session"
    return None


def _is_fork_server(orphan: Orphan) -> bool:
    """Tell whether the root reads a pipe from its parent, whose writing end was handed to the workers that it forked.

    That is how a fork server learns that its program and all its workers have gone.
    """
    root = orphan.root
    awaited = _connections(root).awaited_pipes
    for member in orphan.members[1:]:
        # A pipe that the root made as it started looks inherited too, but then its child is as old as the root.
        is_later_fork = member.stat.forked and member.stat.start > root.stat.start + START_ERROR_TICKS
        if is_later_fork and awaited & _connections(member).written_pipes:
            return True
    return False


# Does anybody still use it?


def _sign_of_use(orphan: Orphan, roles: Roles) -> str | None:
    """Say why somebody may still want a subtree, apart from its connections."""
    if detached := _detached_member(orphan, roles):
        return f"{detached.label} below it was detached on purpose"
    if orphan.is_abandoned_worker:
        return None
    for member in orphan.members:
        if sign := _sign_of_use_in_member(orphan, member):
            return sign
    if not orphan.role and _connections(orphan.root).stdin_has_writer:
        return "somebody can still write to its input"
    return None


def _detached_member(orphan: Orphan, roles: Roles) -> Process | None:
    """Find a process below the root that was detached on purpose, and so must not be ended with it."""
    for member in orphan.members[1:]:
        inherited = _ignored_signals(member.parent) | _ignored_signals(orphan.dead_parent)
        newly_ignored = _ignored_signals(member) & ~inherited
        detached = _leads_session(member) or newly_ignored
        if not detached or roles.worker_role(member):
            continue
        # Ranks and engines give sessions to their loggers, which must not keep a dead run's GPU for ever.
        if not orphan.is_abandoned_worker or any(below.holds_gpu for below in subtree(member, roles)):
            return member
    return None


def _sign_of_use_in_member(orphan: Orphan, member: Process) -> str | None:
    connections = _connections(member)
    subject = "it" if member is orphan.root else member.label
    addresses = _addresses_for_clients(orphan, member)
    if addresses and not orphan.is_watched_since_failure:
        return f"{subject} listens on {printable(min(addresses).text)}, and may have clients"
    if _is_at_work(orphan, member):
        return f"{subject} is at work"
    if member.stat.state == "T":
        return f"{subject} is stopped, and may have work to do"
    if connections.has_unreadable_sockets and not orphan.role:
        return f"the sockets of {member.label} cannot be examined"
    return None


def _addresses_for_clients(orphan: Orphan, member: Process) -> frozenset[Address]:
    """Return the ports and paths on which a member may be waiting for somebody outside its job."""
    if _only_serves_its_run(orphan, member):
        return _connections(member).public_ports
    addresses = _connections(member).listening_on
    if orphan.role is KERNEL:  # it always listens, for the program that started it
        return addresses - _connections(orphan.root).listening_on
    return addresses


def _is_at_work(orphan: Orphan, member: Process) -> bool:
    activity = _connections(member).activity
    if activity is Activity.LIGHT_IO:
        return not orphan.only_talks_to_itself
    if activity is not Activity.SPINNING:
        return activity is Activity.WORKING
    # A job that has read or written since may be between two results, and a notebook keeps its results in memory.
    if orphan.history.peak is Activity.WORKING or orphan.role is KERNEL:
        return True
    if _only_serves_its_run(orphan, member):
        return False
    # With no fellow to wait for, a job that has written results before may well be computing the next.
    return not orphan.is_watched_since_failure or any(map(_has_written_results, orphan.members))


def _only_serves_its_run(orphan: Orphan, member: Process) -> bool:
    """Tell whether a worker is connected to a fellow, as ranks are. They listen for each other, and spin as they wait.

    If that fellow lives on, `_spare_connected` spares the worker too.
    """
    if not orphan.role or _exited_cleanly(orphan.dead_parent):
        return False
    peer_pids = {link.peer for link in _connections(member).links if link.peer}
    if not peer_pids:
        return False
    # A server and its own workers are not fellows.
    below = [other for other in orphan.members if member in other.ancestors()]
    relatives = [member, *member.ancestors(), *below]
    return bool(peer_pids - {relative.pid for relative in relatives})


def _spare_servers(found: list[Orphan]) -> None:
    """Mark as doubtful each orphan that has served a client, or shares a port with one that has."""
    served: set[Address] = set()
    for orphan in found:
        if orphan.has_served:
            served |= orphan.addresses
    for orphan in found:
        if orphan.verdict is not OrphanVerdict.DETACHED and (orphan.has_served or orphan.addresses & served):
            orphan.mark_doubtful("it has served a client since")


def _spare_connected(found: list[Orphan], ending_pids: set[int]) -> None:
    """Mark as doubtful each orphan that is connected to a process that would live on.

    Ranks talk to each other, so a connection does not count if its other end is ended too. Sparing one orphan can
    therefore spare another, and this repeats until nothing changes.
    """
    all_pids = _member_pids(found)
    while True:
        certain = [orphan for orphan in found if orphan.certain]
        doomed_pids = ending_pids | _member_pids(certain)
        spared_pids = all_pids - doomed_pids
        for orphan in certain:
            links = _links_to_survivors(orphan, doomed_pids)
            if any(link.inbound for link in links):
                orphan.mark_doubtful("it serves a client")
            elif any(link.peer in spared_pids or not orphan.is_abandoned_worker for link in links):
                orphan.mark_doubtful("it is connected to a process that lives on")
        if all(orphan.certain for orphan in certain):
            return


def _member_pids(orphans: list[Orphan]) -> set[int]:
    pids: set[int] = set()
    for orphan in orphans:
        pids.update(member.pid for member in orphan.members)
    return pids


def _links_to_survivors(orphan: Orphan, doomed_pids: set[int]) -> list[Link]:
    links: list[Link] = []
    for member in orphan.members:
        links.extend(link for link in _connections(member).links if link.peer not in doomed_pids)
    return links


# Facts about one process


def _connections(process: Process) -> Connections:
    return process.connections or _NOT_READ


def _is_measured(process: Process) -> bool:
    return _connections(process).activity is not None


def _has_written_results(process: Process) -> bool:
    counters = _connections(process).counters
    return counters is not None and counters.written_bytes >= _RESULTS_BYTES


def _handles_sighup(process: Process) -> bool:
    return process.details is not None and bool(process.details.handled & _SIGHUP_BIT)


def _leads_group(process: Process) -> bool:
    return process.pid == process.stat.group


def _leads_session(process: Process) -> bool:
    return process.pid == process.stat.session


def _ignored_signals(process: Process | None) -> int:
    """Return which of SIGHUP and SIGQUIT a process ignores, as a mask. Bash always ignores SIGQUIT."""
    if not process or not process.details:
        return 0
    if is_shell(process):
        return process.details.ignored & _SIGHUP_BIT
    return process.details.ignored & (_SIGHUP_BIT | _SIGQUIT_BIT)


def _exited_cleanly(dead_parent: Process | None) -> bool:
    """Tell whether a parent is known to have exited with status 0."""
    return dead_parent is not None and dead_parent.wait_status == 0


def _failed(dead_parent: Process | None) -> bool:
    """Tell whether a parent is known to have been killed, or to have exited with an error."""
    return dead_parent is not None and dead_parent.wait_status not in (None, 0)


def _failed_its_workers(dead_parent: Process | None, roles: Roles) -> bool:
    """Tell whether a parent ended without meaning to leave its workers."""
    # Where its status is not known, its name must do: a launcher stays for as long as its workers.
    if dead_parent and dead_parent.wait_status is None:
        return roles.is_launcher(dead_parent)
    return _failed(dead_parent)
