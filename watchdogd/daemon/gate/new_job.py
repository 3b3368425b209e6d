"""What the gate would hold a new job to, if a client started one now. `status` and `exec --need` ask this."""

import itertools
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from watchdogd.base import proc
from watchdogd.config import Config
from watchdogd.config.values import PRIORITIES
from watchdogd.daemon.gate.kernel_limits import KernelLimits
from watchdogd.daemon.gate.rooms import Rooms
from watchdogd.daemon.mode import Mode
from watchdogd.daemon.sockets.control import Client
from watchdogd.daemon.view.view import HostView
from watchdogd.host.model import Process
from watchdogd.host.room import Allowance
from watchdogd.host.selectors import priority
from watchdogd.host.sensors import cgroups

_READ_WITHIN_S = 1.0  # well within the time that `exec` gives a status
_NAMELESS = proc.Stat(0, "", "R", 0, 0, 0, -1, 0, 1, 0, False)


class NewJobTerms(NamedTuple):
    """The room and the limits that a job would have."""

    host_bytes: int | None = None  # what it could have of unified memory before any limit, if the gate acts
    allowances: Sequence[Allowance] = ()  # those that its processes share
    process_limit_bytes: int = 0
    level: int = PRIORITIES.index("normal")
    guaranteed_bytes: int = 0  # what is unused of its own guarantee
    others_guarantees_bytes: int = 0
    example: Process | None = None  # stands for the job


async def terms_for_new_job(
    client: Client, program: str, mode: Mode, view: HostView, limits: KernelLimits, rooms: Rooms
) -> NewJobTerms:
    """Find the terms of a program with the client's user and cgroup. Wait only if a rule depends on the cgroup."""
    config = mode.config
    if not config.gate or not mode.acting:
        return NewJobTerms()
    place = None
    if _depends_on_cgroup(config):
        place = await view.read_cgroups(_READ_WITHIN_S, partial(_read_place, client.pid, config.cgroup_memory_max))
    placement, memory_maxes = place or (cgroups.Placement(), {})
    example = Process(
        _NAMELESS._replace(pid=client.pid, comm=program), usage=proc.Usage(uid=max(0, client.uid)), placement=placement
    )
    example.subuid_owner = view.subuid_owner(example.uid)
    claims = limits.guarantees.claims_for(example)
    shared = limits.allowances_of_child(example, client.pid, memory_maxes)
    return NewJobTerms(
        host_bytes=rooms.free_on_host(example, claims),
        allowances=shared + limits.guarantees.on_gpus(claims, 0),
        process_limit_bytes=view.thresholds.process_limit_bytes,
        level=PRIORITIES.index(priority(example, config.priorities)),
        guaranteed_bytes=claims.own_bytes,
        example=example,
        others_guarantees_bytes=sum(claim.size_bytes for claim in claims.others),
    )


def _depends_on_cgroup(config: Config) -> bool:
    if config.cgroup_memory_max:
        return True
    selectors = itertools.chain.from_iterable(config.selectors_by_key().values())
    return any(selector.by in ("unit", "container", "cgroup") for selector in selectors)


def _read_place(pid: int, with_memory_maxes: bool) -> tuple[cgroups.Placement, dict[str, cgroups.MemoryMax | None]]:
    """Read a process's cgroups, and if asked the memory.max of each that it is under. It blocks."""
    placement = cgroups.placement(pid)
    if not with_memory_maxes:
        return placement, {}
    paths = proc.cgroup_and_parents(placement.memory_cgroup)
    return placement, {path: cgroups.memory_max(path) for path in paths}
