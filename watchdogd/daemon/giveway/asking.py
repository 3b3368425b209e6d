"""Asks a job to let go of GPU memory: through its shim, or with the command of its `[[release]]` rule."""

import logging
import math
import time
from dataclasses import replace
from functools import partial

from watchdogd.base import proc, tasks
from watchdogd.base.children import ChildFailed, output_of
from watchdogd.base.units import format_size
from watchdogd.base.users import login_environment
from watchdogd.base.workers import in_thread
from watchdogd.config import Release
from watchdogd.daemon.incidents.incidents import Incidents
from watchdogd.daemon.mode import Mode
from watchdogd.daemon.sockets.shims import Link
from watchdogd.daemon.view.view import HostView
from watchdogd.host.model import Job, Process
from watchdogd.host.selectors import first_rule

_SHIM_WITHIN_S = 5.0  # the driver takes a second or two to free all of a DGX Spark
ASK_AGAIN_AFTER_S = 10.0  # so that a neighbour's retry loop costs the job little
_LOOK_EVERY_S = 0.02
log = logging.getLogger(__name__)


class Asker:
    """Asks one job in one way, and waits for what comes of it."""

    def __init__(self, mode: Mode, view: HostView, incidents: Incidents) -> None:
        self._mode = mode
        self._view = view
        self._incidents = incidents
        self._caches_asked_at: dict[Job, float] = {}
        self._commands_run_at: dict[Job, float] = {}

    def cache_to_ask_for(self, job: Job, call_began_at: float) -> int:
        """Return how much torch has cached in a job, or 0 if the job is not to be asked for it now."""
        if not self._mode.config.reclaim or not _is_due(self._caches_asked_at, job, call_began_at):
            return 0
        return sum(link.cache_bytes for link in self._shims_with_cache(job))

    def command_to_run(self, job: Job, call_began_at: float) -> Release | None:
        """Return a job's release rule, unless its command is not to be run now."""
        rules = self._mode.config.releases
        if not rules or not _is_due(self._commands_run_at, job, call_began_at):
            return None
        return first_rule(rules, job.largest_holder)

    async def empty_cache(self, job: Job, caller: Process) -> None:
        """Have each of the job's shims empty torch's cache, and wait until they have."""
        links = self._shims_with_cache(job)
        label = job.largest_holder.label
        held_bytes = job.gpu_bytes
        asked_at = time.monotonic()
        for link in links:
            link.ask_to_empty_cache()

        def have_answered() -> bool:
            return all(link.emptied_at > asked_at for link in links) or not job.root.alive

        await tasks.until(have_answered, asked_at + _SHIM_WITHIN_S, _LOOK_EVERY_S)
        _note_time(self._caches_asked_at, job)
        self._log_outcome(job, label, "empty torch's cache", caller, held_bytes)

    async def run_command(self, job: Job, rule: Release, caller: Process, within_s: float) -> None:
        """Run the rule's command, and wait within its deadline for the job to let go of most of what it holds."""
        held_bytes = job.gpu_bytes
        rule = replace(rule, deadline=min(rule.deadline, within_s))
        deadline = time.monotonic() + rule.deadline
        holder = job.largest_holder
        running = in_thread("release", partial(_run_as_owner, rule, holder.stat))
        failure = running.result() if await tasks.within(rule.deadline + 1, running) else "it is stuck"

        def has_let_go() -> bool:
            self._view.refresh()
            return 2 * job.gpu_bytes < held_bytes

        if failure:
            log.warning(f"The command that asks {holder.label} to let go failed: {failure}.")
        else:
            await tasks.until(has_let_go, deadline, _LOOK_EVERY_S)  # a server may answer first, and unload after
            self._log_outcome(job, holder.label, "let go", caller, held_bytes)
        _note_time(self._commands_run_at, job)

    def _shims_with_cache(self, job: Job) -> list[Link]:
        links = filter(None, map(self._incidents.shim_of, job.members))
        return [link for link in links if link.cache_bytes >= self._view.thresholds.noise_bytes]

    def _log_outcome(self, job: Job, label: str, what: str, caller: Process, held_bytes: int) -> None:
        self._view.refresh()
        freed = format_size(max(0, held_bytes - job.gpu_bytes))
        log.info(f"Asked {label} to {what} for {caller.label}, and it freed {freed}.")


def _is_due(times: dict[Job, float], job: Job, call_began_at: float) -> bool:
    """Tell whether a job may be asked: it has not been for a while, and not since the call began."""
    asked_at = times.get(job, -math.inf)
    return asked_at < min(call_began_at, time.monotonic() - ASK_AGAIN_AFTER_S)


def _note_time(times: dict[Job, float], job: Job) -> None:
    for ended in [each for each in times if not each.root.alive]:
        del times[ended]
    times[job] = time.monotonic()


def _run_as_owner(rule: Release, holder: proc.Stat) -> str:
    """Run the command with the user and the groups of a process. Return what went wrong, if anything did."""
    status = f"/proc/{holder.pid}/status"
    uids = proc.status_field(status, b"Uid")
    gids = proc.status_field(status, b"Gid")
    groups = proc.status_field(status, b"Groups")
    if not uids or not gids or not proc.is_running(*holder.identity):
        return ""
    uid = int(uids[0])
    is_contained = len(proc.status_field(status, b"NSpid")) > 1
    if uid == 0 and is_contained and rule.selector.by == "name":
        return "root in a container can take any name, so match this job by its container"
    gid = int(gids[0])
    extra_gids = list(map(int, groups))
    env = login_environment(uid) | {"GPU_PID": str(holder.pid)}
    try:
        output_of(rule.command, rule.deadline, expendable=True, env=env, user=uid, group=gid, extra_groups=extra_gids)
    except ChildFailed as error:
        return str(error)
    return ""
