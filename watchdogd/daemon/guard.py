"""Carries out the judge's decisions: warn, reclaim and stop."""

import logging
import math
import time
from dataclasses import dataclass
from typing import Any

from watchdogd.actions.terminate import Termination
from watchdogd.daemon.cases import Case, Cases, Once
from watchdogd.daemon.census import judged_jobs
from watchdogd.daemon.context import Context
from watchdogd.daemon.ending import end
from watchdogd.daemon.reclaimer import Reclaimer
from watchdogd.evidence.collect import Depth
from watchdogd.kernel.layout import read_holds
from watchdogd.model import Job, Process
from watchdogd.policy.fellows import with_fellows
from watchdogd.policy.jobs import victims
from watchdogd.policy.judge import RECENT_S, Action, Decision
from watchdogd.units import format_duration, format_size

_REPORT_EVERY_S = 600.0
# If a job is at the floor again this soon after losing its helpers, all of it goes.
_SECOND_CHANCE_S = 60.0
_POOL_EVERY_S = 5.0
log = logging.getLogger(__name__)


@dataclass
class _Stop:
    at: float
    chosen: list[Process]
    termination: Termination | None = None
    over: bool = False


def describe(job: Job, process: Process) -> str:
    return process.label if process in (job.root, job.command) else f"{process.label} in job {job.label}"


def _holdings(job: Job) -> str:
    """GPU memory where that is most of it."""
    gpu_bytes = job.backed_gpu_bytes
    return f"{format_size(gpu_bytes)} of GPU memory" if 2 * gpu_bytes > job.host_bytes else format_size(job.host_bytes)


class Guard:
    def __init__(self, context: Context, cases: Cases, reclaimer: Reclaimer) -> None:
        self._context, self._cases, self._reclaimer = context, cases, reclaimer
        self._stops: dict[Job, _Stop] = {}
        self._spared: dict[Job, float] = {}
        self._reclaimed_at = -math.inf

    def update(self, now: float) -> None:
        context = self._context
        level, limits = context.judge.level, context.limits
        self._stops = {j: s for j, s in self._stops.items() if not s.over or now - s.at < _SECOND_CHANCE_S}
        self._spared = {job: at for job, at in self._spared.items() if now - at < _REPORT_EVERY_S}
        for decision in context.judge.decide(now, judged_jobs(context)):
            if decision.action == Action.RECLAIM:
                self._reclaimer.reclaim(limits.reserve_bytes, stalled=True)
            elif not decision.job:
                self._unexplained(decision, now)
            elif decision.action == Action.STOP:
                self._stop(decision, decision.job, now)
            elif context.config.warn:
                self._warn(decision, decision.job)
        if level.available < limits.warn_bytes and now - self._reclaimed_at > _POOL_EVERY_S:
            self._reclaimed_at = now
            short = limits.reserve_bytes - level.available
            if self._reclaimer.pooled_bytes() or (
                short > 0 and context.judge.fall_since(now - 30) > limits.noise_bytes
            ):
                self._reclaimer.reclaim(0 if short <= 0 else 1)

    def _warn(self, decision: Decision, job: Job) -> None:
        context, outlook = self._context, decision.forecast
        assert outlook
        grower = job.growers(decision.since)[0]
        left = f"in about {format_duration(outlook.seconds_left)}" if outlook.seconds_left else "already"
        summary = (
            f"{describe(job, grower)} holds {_holdings(job)} and is growing by {format_size(outlook.bytes_per_s)}/s. "
            f"{format_size(context.judge.level.available)} is available, so the host is at its reserve {left}."
        )
        if decision.action == Action.NOTE:
            if job.holds_gpu:
                log.info(
                    f"{describe(job, grower)} is growing by {format_size(outlook.bytes_per_s)}/s, with room to spare."
                )
            return
        details = {
            "growth_bytes_per_s": int(outlook.bytes_per_s),
            "seconds_to_exhaustion": round(outlook.seconds_left, 2),
        }
        # The shim may be in the server whose compilers are growing.
        others = [member for member in job.members if member.gpu and member is not grower][:1]
        targets = [self._cases.target(process) for process in (grower, *others)] if job.holds_gpu else []
        case = self._cases.open("warning", grower, summary, details, targets=targets)
        self._cases.conclude(case, "Nothing has been stopped.")

    def _unexplained(self, decision: Decision, now: float) -> None:
        if any(not stop.termination for stop in self._stops.values()):
            self._context.judge.not_reported()  # it may be the last pages of a job that has just been frozen
            return
        self._context.alerts.send(
            "shortage",
            f"{self._plight(decision)}, and no one job explains it. Nothing is stopped. "
            + "".join(f"{job.label} grew by {format_size(size)}. " for job, size in decision.candidates[:3])
            + "`gpu-watchdogd status` shows where the memory is.",
            {"available_bytes": self._context.judge.level.available, "fall_bytes": decision.fall_bytes},
            key="host",
        )

    def _plight(self, decision: Decision) -> str:
        available = format_size(self._context.judge.level.available)
        if decision.stalled:
            return f"The host is stalling in reclaim with {available} available"
        return f"The host is down to {available} available"

    def _stop(self, decision: Decision, job: Job, now: float) -> None:
        context, earlier = self._context, self._stops.get(job)
        if earlier and not earlier.over and self._press_on(earlier, decision, job, now):
            return
        chosen = self._choose(job, decision, now, whole=earlier is not None)
        if obstacle := self._obstacle(job, chosen):
            if job not in self._spared:
                self._spared[job] = now
                would = chosen and context.limits.may_stop and not context.acting
                case = self._open("stopped" if would else "warning", decision, job, chosen or job.members, now)
                self._cases.conclude(case, f"It is not stopped, because {obstacle}.")
            return
        self._freeze(chosen, now)
        stop = self._stops[job] = _Stop(now, chosen)
        before, limits = context.judge.level.available, context.limits
        # No figure shows that a stall is over.
        enough = None if decision.stalled else max(limits.reserve_bytes, before + 2 * limits.margin_bytes)
        case = self._open("stopped", decision, job, chosen, now)
        reclaimed = self._reclaimer.reclaim((enough or limits.reserve_bytes) - context.host.level().available)
        case.gathered.then(lambda: reclaimed.then(lambda: self._finish(stop, case, enough)))

    def _press_on(self, stop: _Stop, decision: Decision, job: Job, now: float) -> bool:
        """The job grows while it is being stopped. False if that stop has nothing more to give."""
        if not stop.termination:
            if more := [p for p in self._choose(job, decision, now, whole=False) if p not in stop.chosen]:
                self._freeze(more, now)
                stop.chosen += more
            return True
        if not stop.termination.killed:
            stop.termination.kill()
            self._context.judge.acted(now)
            return True
        return job.growers(decision.since)[0] in stop.termination.signalled

    def _choose(self, job: Job, decision: Decision, now: float, whole: bool) -> list[Process]:
        may_end = self._context.may_end
        caught = victims(job, decision.since, whole, may_end)
        return with_fellows(job, caught, now - RECENT_S, self._context.limits.noise_bytes, may_end)

    def _freeze(self, processes: list[Process], now: float) -> None:
        context = self._context
        held = {hold.pid for hold in read_holds(context.ledger.maps["holds"])} if context.ledger else set()
        context.freezer.freeze((process.stat for process in processes), held)
        context.judge.acted(now)

    def _obstacle(self, job: Job, chosen: list[Process]) -> str:
        context = self._context
        if not context.limits.may_stop:
            return "stopping is switched off"
        if not job.holds_gpu and not context.config.stop_any_job:
            return "it holds no GPU"
        if not chosen:
            return "it is protected" if context.signaller.may_signal(job.root.pid) else "it is outside --only-under"
        return "" if context.acting else context.why_not_acting

    def _open(self, kind: str, decision: Decision, job: Job, among: list[Process], now: float) -> Case:
        growers = [process for process in job.growers(decision.since) if process in among]
        took_s = max(now - decision.since, 0.001)
        summary = (
            f"{self._plight(decision)}. {describe(job, growers[0])} is the cause: the job grew by "
            f"{format_size(decision.grown_bytes)} in {format_duration(took_s)}, to {format_size(job.host_bytes)}."
        )
        details: dict[str, Any] = {
            "grown_bytes": decision.grown_bytes,
            "fall_bytes": decision.fall_bytes,
            "growth_bytes_per_s": int(decision.grown_bytes / took_s),
            "stalled": decision.stalled,
            "candidates": [{"job": j.root.pid, "name": j.name, "grown_bytes": n} for j, n in decision.candidates],
        }
        witnesses = dict.fromkeys([growers[0], *[member for member in job.members if member.gpu][:2], *growers[1:2]])
        return self._cases.open(
            kind,
            growers[0],
            summary,
            details,
            targets=[self._cases.target(process) for process in witnesses],
            depth=Depth.OUTSIDE,
            deadline_s=min(self._context.config.stack_deadline_s, self._cases.dump_deadline_s),
        )

    def _finish(self, stop: _Stop, case: Case, enough: int | None) -> None:
        context, chosen = self._context, stop.chosen
        available = context.host.level().available
        recovered = enough is not None and available >= enough
        if recovered or not context.acting:
            context.freezer.thaw(process.stat for process in chosen)
            self._stops = {job: other for job, other in self._stops.items() if other is not stop}
            case.incident.kind = "warning"
            why = f"{format_size(available)} became available" if recovered else context.why_not_acting
            self._cases.conclude(case, f"It was frozen for a moment and runs on, because {why}.")
            return

        def over() -> None:
            stop.over, stop.at = True, time.monotonic()

        ended = Once()
        ended.then(over)
        stop.termination = end(context, self._cases, case, chosen, context.config.stop_grace_s, ended)
