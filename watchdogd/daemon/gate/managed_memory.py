"""Enforces limits on managed memory. A managed range takes pages when it is touched, so there is no call to refuse."""

from typing import NamedTuple

from watchdogd.base import tasks
from watchdogd.base.text import printable
from watchdogd.daemon.ending.terminator import Terminator
from watchdogd.daemon.ending.victims import obstacle
from watchdogd.daemon.gate.kernel_limits import KernelLimits
from watchdogd.daemon.gate.limits import limit_title
from watchdogd.daemon.incidents.collect.collection import Depth
from watchdogd.daemon.incidents.incidents import Incidents
from watchdogd.daemon.mode import Mode
from watchdogd.daemon.view.view import HostView
from watchdogd.evidence import facts
from watchdogd.evidence.incidents import IncidentKind
from watchdogd.host.model import Job, Process
from watchdogd.host.room import Allowance, tightest_of
from watchdogd.host.series import Series

_REPORT_EVERY_S = 600.0  # for one job, which may be protected and so stay over its limit
# The process that has touched most in this time answers for a shared limit. One pass is too short: a neighbour's
# small step, or a late correction of its figure, can come between two steps of a runaway.
LATELY_S = 3.0


class _Offender(NamedTuple):
    """A process with managed memory, under a limit that has been passed."""

    process: Process
    allowance: Allowance
    grown_bytes: int  # what it has touched since the limit was passed
    recent_bytes: int  # the same, or what it has touched lately if that is more


class ManagedMemoryLimits:
    """Stops a process that passes a limit by touching managed memory."""

    def __init__(
        self, mode: Mode, view: HostView, limits: KernelLimits, incidents: Incidents, terminator: Terminator
    ) -> None:
        self._mode = mode
        self._view = view
        self._limits = limits
        self._incidents = incidents
        self._terminator = terminator
        self._baselines: dict[Process, int] = {}  # what each had touched when last within its limits, or first seen
        self._histories: dict[Process, Series] = {}  # what each has touched, over time
        self._reported_at: dict[Job, float] = {}
        self._was_acting = mode.acting

    def enforce(self, now: float) -> None:
        """For each limit that has been passed, stop the process that has touched most lately, once smaps agrees."""
        if not self._mode.config.gate:
            self._baselines = {}
            self._histories = {}
            return
        if self._mode.acting != self._was_acting:  # a job that was only reported is stopped if it touches more
            self._was_acting = self._mode.acting
            self._baselines = {}
            self._reported_at = {}
        self._reported_at = {job: at for job, at in self._reported_at.items() if now - at < _REPORT_EVERY_S}
        self._record_touched(now)
        noise_bytes = self._view.thresholds.noise_bytes
        for offenders in self._find_offenders(now):
            process, allowance, grown_bytes, _ = max(offenders, key=lambda offender: offender.recent_bytes)
            job = process.job
            gpu = process.gpu
            if not job or not gpu or job in self._reported_at or grown_bytes < noise_bytes:
                continue
            self._view.residency.hurry(gpu)
            excess_bytes = min(grown_bytes, -allowance.left_bytes)
            unconfirmed_bytes = max(0, gpu.touched.measured - gpu.touched.confirmed)
            if excess_bytes - unconfirmed_bytes >= noise_bytes:
                self._reported_at[job] = now
                tasks.spawn(self._stop(process, job, allowance, gpu.touched.measured))

    def _record_touched(self, now: float) -> None:
        """Extend the history of each process whose touched memory has been read, and forget the others."""
        earlier = self._histories
        self._histories = {}
        for process in self._view.tracker.gpu_processes:
            gpu = process.gpu
            if not gpu or gpu.touched.other_files is None:
                continue
            history = earlier.get(process) or Series(gpu.touched.measured)
            history.record_if_changed(now, gpu.touched.measured)
            self._histories[process] = history

    def _find_offenders(self, now: float) -> list[list[_Offender]]:
        """Update the baselines, and list the processes with managed memory under each limit that has been passed."""
        earlier_baselines = self._baselines
        self._baselines = {}
        # By the limit's name and those who share it, since every process's own limit has the same name.
        offenders: dict[tuple[str, frozenset[Process]], list[_Offender]] = {}
        for process, history in self._histories.items():
            touched_bytes = int(history.latest)
            baseline = touched_bytes
            tightest = tightest_of(self._limits.allowances(process))
            if tightest and tightest.left_bytes < 0:
                baseline = min(touched_bytes, earlier_baselines.get(process, touched_bytes))
                grown_bytes = touched_bytes - baseline
                recent_bytes = max(grown_bytes, int(history.change_since(now - LATELY_S)))
                under_limit = offenders.setdefault((tightest.name, frozenset(tightest.processes)), [])
                under_limit.append(_Offender(process, tightest, grown_bytes, recent_bytes))
            self._baselines[process] = baseline
        return list(offenders.values())

    async def _stop(self, process: Process, job: Job, allowance: Allowance, touched_bytes: int) -> None:
        """Take the process's stacks and end it, or warn if it may not be ended."""
        config = self._mode.config
        terminator = self._terminator
        chosen = [process] if terminator.may_end(process) else []
        why_not = obstacle(job, chosen, self._view.thresholds.may_stop, True, terminator.may_signal(process.pid))
        name = printable(allowance.name)
        cause = facts.TouchedPastLimit(
            who=process.label,
            touched_bytes=touched_bytes,
            limit=name,
            limit_title=limit_title(name, process),
            limit_bytes=allowance.limit_bytes,
            used_bytes=allowance.used_bytes,
        )
        kind: IncidentKind = "warning" if why_not else "stopped"
        is_dry_run = not why_not and not self._mode.acting
        if is_dry_run:
            why_not = self._mode.why_not_acting
        draft = self._incidents.draft(kind, process, cause, is_dry_run=is_dry_run)
        incident = self._incidents.open(draft, depth=Depth.OUTSIDE, deadline_s=config.stack_deadline_s)
        await incident.gathered
        if why_not:
            self._incidents.conclude(incident, facts.NotStopped(why_not))
        else:
            await terminator.terminate(incident, chosen, config.stop_grace_s)
