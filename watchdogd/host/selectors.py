"""Matches processes against the config's names, users, groups, units, containers and cgroups."""

import os.path
import re
from collections.abc import Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from typing import TypeVar

from watchdogd.base.proc import COMM_CHARS, cgroup_and_parents
from watchdogd.config import Guarantee, Priority, Release, Selector, View
from watchdogd.host.model import Process
from watchdogd.host.roles import Roles, is_shared_runtime, is_shell, is_system_program
from watchdogd.host.sensors.cgroups import Placement

# A container's pattern of this form may be an id, or the start of one. Any other is a name.
CONTAINER_ID = re.compile(r"\*|[0-9a-f]{4,64}")
_USERS_OWN_CGROUPS = re.compile(r"/user@\d+\.service/(.*)", re.DOTALL)
Rule = TypeVar("Rule", Guarantee, Priority, Release, View)


def match(selector: Selector, process: Process) -> str | None:
    """Return the name, uid, group, unit, container id or cgroup by which a selector matches a process, or None."""
    pattern = selector.pattern
    if selector.by == "name":
        return _match_name(pattern, process)
    if selector.by == "user":
        return _match_user(pattern, process)
    if selector.by == "group":
        return pattern if _user_of(process) in (selector.members or ()) else None
    place = process.placement
    if not place:
        return None
    if selector.by == "unit":
        return _first_match(pattern, reversed(place.units))  # the innermost that fits
    if selector.by == "container":
        return _match_container(pattern, place)
    return _first_match(pattern, reversed(cgroup_and_parents(place.cgroup)))  # the outermost that fits


def match_program(selector: Selector, process: Process) -> str | None:
    """Match as `match` does, except that a program's name also stands for its workers."""
    found = match(selector, process)
    if found or selector.by != "name":
        return found
    for server in _servers_above(process):
        if found := match(selector, server):
            return found
    return None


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
    """List what a process may be called: its name, its program as `status` shows it, and its script or module."""
    names = [process.stat.comm, process.name]
    if not process.details or not process.details.argv:
        return names
    program, *arguments = process.details.argv
    if shown := process.details.program.name:
        names.append(shown)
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


def _user_of(process: Process) -> int:
    """Return a process's uid. A rootless container's uids count as the user who was given them."""
    return process.subuid_owner.uid if process.subuid_owner else process.uid


def _match_user(pattern: str, process: Process) -> str | None:
    """Return the uid that the pattern picks."""
    user = str(_user_of(process))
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
        if match_program(selector, process):
            return True
        if selector.by in ("unit", "container", "cgroup") and not process.placement:
            return True  # its cgroup has not been read yet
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


def first_rule(rules: Sequence[Rule], process: Process) -> Rule | None:
    """Return the first rule that matches a process or the root of its job."""
    for rule in rules:
        found = match_program(rule.selector, process)
        if not found and process.job:
            found = match(rule.selector, process.job.root)
        if found and not (_raises_rank(rule) and _is_named_by_its_user(rule.selector, found, process)):
            return rule
    return None


def _raises_rank(rule: Rule) -> bool:
    return isinstance(rule, Guarantee) or (isinstance(rule, Priority) and rule.level != "low")


def _is_named_by_its_user(selector: Selector, found: str, process: Process) -> bool:
    """Tell whether a unit or a container lies under `systemd --user`, where its user can give it any name."""
    if selector.by not in ("unit", "container") or not process.placement:
        return False
    own_part = _USERS_OWN_CGROUPS.search(process.placement.cgroup)
    return own_part is not None and found in own_part[1]


def priority(process: Process, priorities: Sequence[Priority]) -> str:
    rule = first_rule(priorities, process)
    return rule.level if rule else "normal"
