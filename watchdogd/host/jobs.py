"""Grouping processes into jobs."""

import itertools

from watchdogd.host.model import Process
from watchdogd.host.roles import KEEPER, Roles, is_shared_runtime, is_shell

MAX_MEMBERS = 2048
_MOST_NESTED = 8


def job_root(process: Process, roles: Roles) -> Process:
    """The top of the subtree below the nearest shell. A shell under a launcher or a GPU process is inside.

    For a process that is known only for growing, so is any shell in its process group: a build has one per compiler.
    Such a job never reaches past its session, to the runner that started it.
    """
    if roles.hosts_jobs(process) or is_shared_runtime(process):
        return process
    chain = [process]
    for ancestor in process.ancestors():
        if not ancestor.alive or roles.hosts_jobs(ancestor) or is_shared_runtime(ancestor):
            break
        chain.append(ancestor)
    top = max(index for index, member in enumerate(chain) if not index or member.gpu or roles.is_launcher(member))
    through_shells = process.grower and not top and not process.used_gpu
    for inner, outer in itertools.pairwise(chain[top:]):
        in_a_build = through_shells and inner.stat.group == outer.stat.group
        if (is_shell(outer) and not in_a_build) or (through_shells and inner.stat.session != outer.stat.session):
            return inner
    return chain[-1]


def subtree(root: Process, roles: Roles) -> list[Process]:
    """Parents before children. It stops at anything that hosts jobs of its own."""
    members = [root]
    if not roles.hosts_jobs(root):
        for member in members:
            children = (child for child in member.children or () if child.alive and not roles.hosts_jobs(child))
            members += sorted(children, key=lambda child: child.pid)[: MAX_MEMBERS - len(members)]
    return members


def guarded_command(root: Process) -> Process | None:
    """If the process is `exec`, what it runs: its keeper's first child."""
    command = None
    for _ in range(_MOST_NESTED):
        keepers = [child for child in (command or root).children or () if child.stat.comm == KEEPER]
        if not (started := [child for keeper in keepers for child in keeper.children or ()]):
            break
        command = min(started, key=lambda child: (child.stat.start, child.pid))
    return command
