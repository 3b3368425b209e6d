"""Which GPU processes have lost their launcher."""

from collections.abc import Iterable
from dataclasses import dataclass

from watchdogd.model import Process
from watchdogd.policy.jobs import subtree
from watchdogd.policy.roles import Roles, is_shell


@dataclass(frozen=True)
class Orphan:
    root: Process
    members: list[Process]
    certain: bool  # the doubtful are reported, and never killed
    reason: str
    launcher: Process | None


def _verdict(process: Process, roles: Roles) -> tuple[bool, str] | None:
    parent, former = process.parent, process.first_parent
    if not parent or not former or not process.details or process.details.namespace_init:
        return None
    role = roles.worker_role(process)
    seen_leaving = not former.alive
    if not role:
        if seen_leaving and roles.starts_workers(former) and process.holds_gpu and not is_shell(process):
            return False, f"its parent {former.label} has ended, but it is no known kind of worker"
        return None
    if seen_leaving and (former.details or is_shell(former) or former.used_gpu):
        if roles.starts_workers(former):
            return True, f"it is {_article(role.name)}, and its launcher {former.label} has ended"
        if is_shell(former):
            return None  # detached on purpose
        return False, f"it is {_article(role.name)}, but its ended parent {former.label} is no known launcher"
    if not seen_leaving and not roles.adopts(parent):
        return None
    stat = process.stat
    # A service leads its session, and a shell's job its group. torchrun and Ray do the same for workers.
    leads = stat.pid == (stat.session if process.name.startswith("ray::") else stat.group)
    if not seen_leaving and leads and role.name != "torchrun rank":
        return None
    found = f"it is {_article(role.name)}, found under {parent.label} with no launcher"
    return (True, found) if role.certain else (False, f"{found}, which may be on purpose")


def _article(noun: str) -> str:
    return f"{'an' if noun[0] in 'aeiouAEIOU' else 'a'} {noun}"


def find_orphans(candidates: Iterable[Process], roles: Roles) -> list[Orphan]:
    """Each orphan with its subtree, which must hold a GPU."""
    orphans = []
    for process in candidates:
        if process.alive and (verdict := _verdict(process, roles)):
            members = subtree(process, roles)
            if any(member.holds_gpu for member in members):
                former = process.first_parent
                orphans.append(Orphan(process, members, *verdict, former if former and not former.alive else None))
    return orphans
