"""Matches processes against the config's names, users, units, containers and cgroups."""

import os.path
import re
from collections.abc import Iterable, Iterator, Sequence
from fnmatch import fnmatchcase

from watchdogd.base.proc import COMM_CHARS, cgroup_and_parents
from watchdogd.config import Priority, Selector
from watchdogd.host.model import Process
from watchdogd.host.roles import Roles, is_shared_runtime, is_shell, is_system_program
from watchdogd.host.sensors.cgroups import Placement

# A container's pattern of this form may be an id, or the start of one. Any other is a name.
CONTAINER_ID = re.compile(r"\*|[0-9a-f]{4,64}")


def match(selector: Selector, process: Process) -> str | None:
    """Return the name, uid, unit, container id or cgroup by which a selector matches a process, or None."""
    pattern = selector.pattern
    if selector.by == "name":
        return _match_name(pattern, process)
    if selector.by == "user":
        return _match_user(pattern, process)
    place = process.placement
    if not place:
        return None
    if selector.by == "unit":
        return _first_match(pattern, reversed(place.units))  # the innermost that fits
    if selector.by == "container":
        return _match_container(pattern, place)
    return _first_match(pattern, reversed(cgroup_and_parents(place.cgroup)))  # the outermost that fits


def _first_match(pattern: str, candidates: Iterable[str]) -> str | None:
    for candidate in candidates:
        if candidate == pattern or fnmatchcase(candidate, pattern):
            return candidate
    return None


def _match_name(pattern: str, process: Process) -> str | None:
    # Until the command line has been read, the start of the name that the kernel keeps is all there is.
    comm = process.stat.comm
    if not process.details and len(comm) == COMM_CHARS and pattern.startswith(comm):
        return pattern
    return _first_match(pattern, _names(process))


def _names(process: Process) -> list[str]:
    """List what a process may be called: its name, its program, and for Python its script or module."""
    names = [process.stat.comm, process.name]
    if not process.details or not process.details.argv:
        return names
    program, *arguments = process.details.argv
    names.append(os.path.basename(program))
    if names[-1].startswith("python"):
        for argument in arguments:
            if not argument.startswith("-"):
                names.append(os.path.basename(argument))
                break
    return names


def _match_container(pattern: str, place: Placement) -> str | None:
    matches_id = CONTAINER_ID.fullmatch(pattern) and fnmatchcase(place.container or "", pattern + "*")
    if matches_id or fnmatchcase(place.container_name or "", pattern):
        return place.container
    return None


def _match_user(pattern: str, process: Process) -> str | None:
    """Return the uid that the pattern picks. A rootless container's uids count as the user who was given them."""
    user = str(process.subuid_owner.uid if process.subuid_owner else process.uid)
    if pattern in ("*", user):
        return user
    if pattern == str(process.uid):
        return pattern
    return None


def is_protected(process: Process, protected: Sequence[Selector]) -> bool:
    """Tell whether the process must never be ended. A program that is protected by name protects its workers too."""
    if process.pid == 1 or is_system_program(process):
        return True
    for selector in protected:
        if match(selector, process):
            return True
        if selector.by in ("unit", "container", "cgroup") and not process.placement:
            return True  # its cgroup has not been read yet
    names = [selector for selector in protected if selector.by == "name"]
    if not names:
        return False
    for server in _servers_above(process):
        for name in names:
            if match(name, server):
                return True
    return False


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
    """Return the level of the first rule that matches a process or the root of its job."""
    for rule in priorities:
        if match(rule.selector, process):
            return rule.level
        if process.job and match(rule.selector, process.job.root):
            return rule.level
    return "normal"
