"""Groups processes into jobs.

A job is the subtree below the nearest shell, multiplexer, notebook server, container shim or service manager. Each
worker of Ray or Dask is a job of its own, and a build is one job, shells and all.
"""

import itertools

from watchdogd.host.model import Process
from watchdogd.host.roles import KEEPER, Roles, eldest, is_shared_runtime, is_shell

MAX_MEMBERS = 2048  # bounds the work of one pass, even for a fork bomb
_MAX_NESTED_EXECS = 8  # `exec` can run `exec`, and stale links could form a ring


def job_root(process: Process, roles: Roles) -> Process:
    """Find the top of a process's job: the highest ancestor below the nearest shell.

    A shell under a launcher or a GPU process is inside the job. For a process that is watched only because it grows,
    so is any shell in its process group, since a build has one for each compiler. Such a job never reaches past its
    session, to the runner that started it.
    """
    if _separates_jobs(process, roles):
        return process
    chain = [process]
    found_launcher = False
    for ancestor in process.ancestors():
        if not ancestor.alive or _separates_jobs(ancestor, roles):
            break
        if ancestor.gpu or roles.is_launcher(ancestor):
            # Everything below this ancestor is in its job, so the search starts again from here.
            found_launcher = True
            chain.clear()
        chain.append(ancestor)

    may_be_a_build = process.grower and not found_launcher and not process.used_gpu
    for child, parent in itertools.pairwise(chain):
        if may_be_a_build and child.stat.session != parent.stat.session:
            return child
        inside_build = may_be_a_build and child.stat.group == parent.stat.group
        if is_shell(parent) and not inside_build:
            return child
    return chain[-1]


def _separates_jobs(process: Process, roles: Roles) -> bool:
    return roles.hosts_jobs(process) or is_shared_runtime(process)


def subtree(root: Process, roles: Roles) -> list[Process]:
    """List a process and its living descendants, parents first. Leave out whatever hosts jobs of its own."""
    members = [root]
    if roles.hosts_jobs(root):
        return members
    for member in members:  # the list grows as it is walked
        if not member.children:
            continue
        children = [child for child in member.children if child.alive and not roles.hosts_jobs(child)]
        children.sort(key=lambda child: child.pid)
        members += children[: MAX_MEMBERS - len(members)]
    return members


def guarded_command(root: Process) -> Process | None:
    """Return the command that a `gpu-watchdogd exec` process runs, or None if `root` is something else."""
    command = None
    for _ in range(_MAX_NESTED_EXECS):
        inner = _first_child_of_keeper(command or root)
        if inner is None:
            break
        command = inner
    return command


def _first_child_of_keeper(process: Process) -> Process | None:
    started: list[Process] = []
    for child in process.children or ():
        if child.stat.comm == KEEPER and child.children:
            started += child.children
    return eldest(started)
