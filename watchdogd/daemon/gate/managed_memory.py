"""Enforces limits on managed memory. A managed range takes pages when it is touched, so there is no call to refuse."""

from typing import NamedTuple

from watchdogd.base import tasks
from watchdogd.base.text import printable
from watchdogd.daemon.ending.terminator import Terminator
from watchdogd.daemon.ending.victims import obstacle
from watchdogd.daemon.gate.kernel_limits import KernelLimits
from watchdogd.daemon.gate.limits import limit_title, used_bytes
from watchdogd.daemon.incidents.collect.collection import Depth
from watchdogd.daemon.incidents.incidents import Incidents
from watchdogd.daemon.mode import Mode
from watchdogd.daemon.view.view import HostView
from watchdogd.evidence import facts
from watchdogd.evidence.incidents import IncidentKind
from watchdogd.host.model import Job, Process
from watchdogd.host.room import Allowance, tightest_of
from watchdogd.host.series import Series
from watchdogd.host.thresholds import usual_reserve_bytes

_REPORT_EVERY_S = 600.0  # for one job, which may be protected and so stay over its limit
LATELY_S = 3.0  # how long a runaway may rest between two steps, and still be taken for one


class _Offender(NamedTuple):
    """A process with managed memory, under a limit that has been passed."""

    process: Process
    allowance: Allowance
    grown_bytes: int  # what it has touched since the limit was passed
    lately_bytes: int  # what it has touched in the last LATELY_S, whether within the limit or not


def _culprit(offenders: list[_Offender], tolerated_bytes: int) -> _Offender | None:
    """Pick the process that has touched most since the limit was passed, or None if it is too early to tell.

    A neighbour's small step can pass the limit between two steps of a runaway. So while another has lately touched
    more, the verdict waits for that one's next step, unless the growth is already too much to tolerate.
    """
    top_grower = max(offenders, key=lambda offender: offender.grown_bytes)
    most_lately_bytes = max(offender.lately_bytes for offender in offenders)
    another_touched_more = most_lately_bytes > max(top_grower.grown_bytes, top_grower.lately_bytes)
    if another_touched_more and top_grower.grown_bytes < tolerated_bytes:
        return None
    return top_grower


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
        self._victims: set[Process] = set()  # those that are to be ended, but have had no signal yet
        self._was_acting = mode.acting

    def enforce(self, now: float) -> None:
        """For each limit that has been passed, stop the process that is to blame, once smaps agrees."""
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
        tolerated_bytes = usual_reserve_bytes(self._view.thresholds.total_bytes)  # small beside any host's RAM
        for offenders in self._find_offenders(now):
            culprit = _culprit(offenders, tolerated_bytes)
            if not culprit:
                continue
            process, allowance, grown_bytes, _ = culprit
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
            if self._is_leaving(process):  # if it grew on, it would take the blame for every other
                continue
            touched_bytes = int(history.latest)
            baseline = touched_bytes
            passed = filter(self._stays_passed, self._limits.allowances(process))
            if tightest := tightest_of(passed):
                baseline = min(touched_bytes, earlier_baselines.get(process, touched_bytes))
                grown_bytes = touched_bytes - baseline
                lately_bytes = int(history.change_since(now - LATELY_S))
                under_limit = offenders.setdefault((tightest.name, frozenset(tightest.processes)), [])
                under_limit.append(_Offender(process, tightest, grown_bytes, lately_bytes))
            self._baselines[process] = baseline
        return list(offenders.values())

    def _stays_passed(self, allowance: Allowance) -> bool:
        """Tell whether a limit is passed even without the processes that are being ended, which need no second stop."""
        if allowance.left_bytes >= 0:
            return False
        leaving_bytes = sum(used_bytes(process) for process in allowance.processes if self._is_leaving(process))
        return allowance.left_bytes + leaving_bytes < 0

    def _is_leaving(self, process: Process) -> bool:
        return process.is_ending or process in self._victims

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
        if why_not:
            await incident.gathered
            self._incidents.conclude(incident, facts.NotStopped(why_not))
            return
        self._victims.add(process)
        try:
            await incident.gathered
            await terminator.terminate(incident, chosen, config.stop_grace_s)
        finally:
            self._victims.discard(process)
