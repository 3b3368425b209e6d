"""Matching processes against the config's names, users, units, containers and cgroups."""

import os.path
import re
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase

from watchdogd.base.proc import lineage
from watchdogd.config import Priority, Selector
from watchdogd.host.model import Process
from watchdogd.host.roles import Roles, is_shared_runtime, is_shell, is_system_program

# Any other pattern is a name.
CONTAINER_ID = re.compile(r"\*|[0-9a-f]{4,64}")


def _names(process: Process) -> list[str]:
    argv = process.details.argv if process.details else ()
    names = [process.stat.comm, process.name, *map(os.path.basename, argv[:1])]
    if names[-1].startswith("python"):
        names += [os.path.basename(word) for word in argv[1:] if not word.startswith("-")][:1]  # script or module
    return names


def _match_user(pattern: str, process: Process) -> str | None:
    """Return the uid that the pattern picks. A rootless container's uids count as the user who was given them."""
    user = str(process.subuid_owner.uid if process.subuid_owner else process.uid)
    if pattern in ("*", user):
        return user
    if pattern == str(process.uid):
        return pattern
    return None


def match(selector: Selector, process: Process) -> str | None:
    """The name, user, unit, container or cgroup of the process that the selector picks out."""
    place, pattern = process.placement, selector.pattern
    if selector.by == "name":
        # Until the command line has been read, the kernel's 15 characters are all there is.
        if not process.details and len(process.stat.comm) == 15 and pattern.startswith(process.stat.comm):
            return pattern
        values = _names(process)
    elif selector.by == "user":
        return _match_user(pattern, process)
    elif not place:
        values = []
    elif selector.by == "unit":
        values = place.units[::-1]
    elif selector.by == "container":
        by_id = CONTAINER_ID.fullmatch(pattern) and fnmatchcase(place.container or "", pattern + "*")
        return place.container if by_id or fnmatchcase(place.container_name or "", pattern) else None
    else:
        values = lineage(place.cgroup)[::-1]
    return next((value for value in values if value == pattern or fnmatchcase(value, pattern)), None)


def is_protected(process: Process, protected: Sequence[Selector]) -> bool:
    """Tell whether the process must never be ended. A program that is protected by name protects its workers too."""
    if process.pid == 1 or is_system_program(process):
        return True
    for selector in protected:
        if match(selector, process):
            return True
        if selector.by in ("unit", "cgroup") and not process.placement:
            return True  # its cgroup has not been read yet
    names = [selector for selector in protected if selector.by == "name"]
    if not names:
        return False
    return any(match(name, server) for server in _servers_above(process) for name in names)


def _servers_above(process: Process) -> Iterator[Process]:
    """Yield the living ancestors that the process works for, up to whatever starts unrelated jobs."""
    roles = Roles()
    for ancestor in process.ancestors():
        if not ancestor.alive or roles.hosts_jobs(ancestor) or is_shared_runtime(ancestor):
            return
        if not is_shell(ancestor):
            yield ancestor
        elif ancestor.stat.group == ancestor.pid:
            # A login or a batch script leads its process group. The shell of a server's system() call does not.
            return


def priority(process: Process, priorities: Sequence[Priority]) -> str:
    """The first rule that matches the process or the root of its job."""
    subjects = (process, process.job.root) if process.job else (process,)
    return next((rule.level for rule in priorities if any(match(rule.selector, s) for s in subjects)), "normal")
