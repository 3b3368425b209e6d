"""What the gate would hold a new job to, if a client started one now."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from watchdogd.base import proc
from watchdogd.daemon.gate.kernel_limits import KernelLimits
from watchdogd.daemon.mode import Mode
from watchdogd.daemon.sockets.control import Client
from watchdogd.daemon.view.view import HostView
from watchdogd.host.model import Process
from watchdogd.host.room import Allowance
from watchdogd.host.sensors import cgroups

# Well within the time that `exec` gives a status.
_READ_WITHIN_S = 1.0
# The job is yet to be, so no rule by name matches it.
_UNBORN = proc.Stat(0, "", "R", 0, 0, 0, -1, 0, 1, 0, False)


class Terms(NamedTuple):
    margin_bytes: int = 0
    allowances: Sequence[Allowance] = ()  # those that its processes share
    process_limit_bytes: int = 0


class Newcomers:
    def __init__(self, mode: Mode, view: HostView, limits: KernelLimits) -> None:
        self._mode, self._view, self._limits = mode, view, limits

    async def terms(self, client: Client) -> Terms:
        """It waits only if a rule turns on the client's cgroup, which is read off the loop."""
        config, limits, place = self._mode.config, self._limits, None
        if not (config.gate and self._mode.acting):
            return Terms()
        selectors = (*(rule.selector for rule in config.limits), *(rule.selector for rule in config.priorities))
        if config.cgroup_memory_max or any(s.by not in ("user", "name") for s in (*selectors, *config.protected)):
            read = partial(_place_of, client.pid, config.cgroup_memory_max)
            place = await self._view.read_cgroups(_READ_WITHIN_S, read)
        placement, maxes = place or (cgroups.Placement(), {})
        example = Process(_UNBORN, usage=proc.Usage(uid=max(0, client.uid)), placement=placement)
        example.subuid_owner = self._view.subuid_owner(example.uid)
        margin = limits.margin_if(example, growing=True)  # as any job is while it loads
        allowances = limits.awaiting(example, client.pid, maxes)
        return Terms(margin, allowances, self._view.thresholds.process_limit_bytes)


def _place_of(pid: int, with_maxes: bool) -> tuple[cgroups.Placement, dict[str, cgroups.MemoryMax | None]]:
    placement = cgroups.placement(pid)
    paths = proc.cgroup_and_parents(placement.memory_cgroup) if with_maxes else ()
    return placement, {path: cgroups.memory_max(path) for path in paths}
