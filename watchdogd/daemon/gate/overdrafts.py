"""A limit that is passed by touching managed memory. No call is made, so there is none to refuse."""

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
from watchdogd.host.model import GpuUse, Job, Process
from watchdogd.host.room import Allowance, tightest_of

_REPORT_EVERY_S = 600.0


class Overdrafts:
    def __init__(
        self, mode: Mode, view: HostView, limits: KernelLimits, incidents: Incidents, terminator: Terminator
    ) -> None:
        self._mode, self._view = mode, view
        self._limits, self._incidents, self._terminator = limits, incidents, terminator
        self._marks: dict[Process, int] = {}  # what each had touched when it was last within its limits, or first seen
        self._reported_at: dict[Job, float] = {}

    def update(self, now: float) -> None:
        """Of those under one limit, it acts on whichever has touched most since they went over, once smaps agrees."""
        noise, marks, self._marks = self._view.thresholds.noise_bytes, self._marks, {}
        self._reported_at = {job: at for job, at in self._reported_at.items() if now - at < _REPORT_EVERY_S}
        over: dict[Allowance, list[tuple[int, Process, GpuUse]]] = {}
        for process in self._view.tracker.gpu_processes if self._mode.config.gate else ():
            if (gpu := process.gpu) and gpu.touched.other_files is not None:
                measured = self._marks[process] = gpu.touched.measured
                tightest = tightest_of(self._limits.allowances(process))
                if tightest and tightest.left_bytes < 0:
                    self._marks[process] = min(measured, marks.get(process, measured))
                    over.setdefault(tightest, []).append((measured - self._marks[process], process, gpu))
        for allowance, touchers in over.items():
            grown, process, gpu = max(touchers, key=lambda toucher: toucher[0])
            if process.job and process.job not in self._reported_at and grown >= noise:
                self._view.residency.hurry(gpu)
                unconfirmed = max(0, gpu.touched.measured - gpu.touched.confirmed)
                if min(grown, -allowance.left_bytes) - unconfirmed >= noise:
                    self._reported_at[process.job] = now
                    tasks.spawn(self._stop(process, process.job, allowance, gpu.touched.measured))

    async def _stop(self, process: Process, job: Job, allowance: Allowance, touched: int) -> None:
        config, terminator, name = self._mode.config, self._terminator, printable(allowance.name)
        chosen = [process] if terminator.may_end(process) else []
        why = obstacle(job, chosen, self._view.thresholds.may_stop, True, terminator.may_signal(process.pid))
        cause = facts.TouchedPastLimit(
            who=process.label,
            touched_bytes=touched,
            limit=name,
            limit_title=limit_title(name, process),
            limit_bytes=allowance.limit_bytes,
            used_bytes=allowance.used_bytes,
        )
        draft = self._incidents.draft("warning" if why else "stopped", process, cause)
        incident = self._incidents.open(draft, depth=Depth.OUTSIDE, deadline_s=config.stack_deadline_s)
        await incident.gathered
        if why or not self._mode.acting:
            self._incidents.conclude(incident, facts.NotStopped(why or self._mode.why_not_acting))
        else:
            await terminator.terminate(incident, chosen, config.stop_grace_s)
