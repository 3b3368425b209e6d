"""A refusal's incident. Repeats of one size and line fold into the first, and cost few stacks and almost no disk."""

import asyncio
import dataclasses
import time
from dataclasses import dataclass
from functools import partial
from typing import Any

from watchdogd.base import proc, tasks
from watchdogd.base.text import printable
from watchdogd.base.units import format_size
from watchdogd.daemon.gate.limits import limit_title
from watchdogd.daemon.gate.requests import RETRIED_KINDS, TORCH_ALLOCATOR, Ask, errors_of_torch
from watchdogd.daemon.gate.rules import stage_above
from watchdogd.daemon.incidents.collect.collection import Collection, Depth, Target
from watchdogd.daemon.incidents.collect.shim_dump import STACKS
from watchdogd.daemon.incidents.notices.notices import WAIT_S
from watchdogd.daemon.incidents.open_incidents import Incidents, OpenIncident
from watchdogd.daemon.mode import Mode
from watchdogd.daemon.stop.blame import cut_short
from watchdogd.daemon.view.view import HostView
from watchdogd.evidence.incidents import Incident, IncidentKind, Line
from watchdogd.host.memory import swap_room
from watchdogd.host.model import Process
from watchdogd.host.room import Allowance
from watchdogd.host.sensors import smaps
from watchdogd.kernel.layout import KINDS, Hold

FOLD_WITHIN_S = 60.0
_ASK_SHIM_WITHIN_S = 0.25
_MAPS_WITHIN_S = 2.0
_NVML_WITHIN_S = 1.0
_MOST_AT_ONCE = 8  # incidents for one process, past which a search over sizes folds into the last
# Only a stack shows a repeat's line. A retry loop pays for the first few, and then for one now and then.
_FREE_LOOKS, _LOOK_EVERY_S = 3, 2.0


@dataclass(frozen=True)
class Refusal:
    hold: Hold
    headroom_bytes: int  # what the job could still have had of the host
    allowance: Allowance | None
    thread_pointer: int = 0
    run_bytes: int = 0  # the earlier pieces of the same request, which the job is about to give back
    by_driver: bool = False  # the gate had let it through
    phantom_bytes: int = 0  # what the process has only because this is a dry run

    @property
    def ask(self) -> Ask:
        return Ask(self.hold.size, self.run_bytes + self.hold.size)

    @property
    def kind(self) -> IncidentKind:
        return "failed" if self.by_driver else "refused"

    def after_run(self, run_bytes: int) -> "Refusal":
        return dataclasses.replace(self, run_bytes=run_bytes if KINDS[self.hold.kind] in ("vmm", "pinned") else 0)


@dataclass(eq=False)
class Report:
    """A refusal as things stood when it happened, not yet filed."""

    process: Process
    refusal: Refusal
    draft: Incident | None  # none if it will only be a repeat
    stacks: Collection | None = None
    source: asyncio.Future[Line | None] | None = None  # its line with the text, for the notice
    is_rehearsal: bool = False  # and so never filed
    calls: int = 1  # 2 once its retry has been refused too
    located: asyncio.Future[None] | None = None  # NVML has had its time to say which GPU failed

    @property
    def topic(self) -> tuple[Process, str]:
        refusal = self.refusal
        return self.process, refusal.allowance.name if refusal.allowance else "the driver" * refusal.by_driver


@dataclass
class _Fold:
    incident: OpenIncident
    last_at: float
    call_bytes: int
    line: Line | None
    looked_at: float
    calls: int
    uses_torch: asyncio.Future[bool | None] | None  # none if torch would not retry this call
    looks: int = 0
    saving: bool = False


class RefusalIncidents:
    def __init__(self, mode: Mode, view: HostView, incidents: Incidents) -> None:
        self._mode, self._view = mode, view
        self._incidents, self._gatherer, self._notices = incidents, incidents.gatherer, incidents.notices
        self._folds: dict[tuple[Process, str, bool], list[_Fold]] = {}
        self._repeating: dict[Process, tuple[_Fold, int]] = {}  # with the probe's count so far
        self._uses_torch: dict[Process, asyncio.Future[bool | None]] = {}
        self.count = 0

    @property
    def dry(self) -> bool:
        return not self._mode.acting

    def note(self, process: Process, refusal: Refusal) -> Report:
        self.count += not refusal.by_driver
        report, now = Report(process, refusal, None), time.monotonic()
        if self._is_rehearsal(process):
            report.is_rehearsal = True
            return report
        if process.job and not (refusal.allowance or refusal.by_driver or self.dry):
            process.job.cut_short = cut_short(now, process.job, self._view.trend)
        self._look_for_torch(process)
        fold = self._fold_of(report)
        if not fold or self._is_due_a_look(report, fold):
            report.draft = self._draft(refusal.kind, process, refusal)
            if fold:
                fold.looks, fold.looked_at = fold.looks + 1, now
            elif self._lacks_its_gpu(process, refusal):
                report.located = tasks.spawn(self._locate(report))
        return report

    def _is_rehearsal(self, process: Process) -> bool:
        """Say whether root's `doctor` or `demo` runs the process under a private daemon, other than this one."""
        stage = stage_above(process)
        if not stage or stage.pid == self._mode.config.only_under:
            return False
        usage = proc.usage(stage.pid)
        return usage is not None and usage.uid == 0

    def _look_for_torch(self, process: Process) -> None:
        """Start at its first refusal, since it may exit on the second."""
        if process not in self._uses_torch:
            self._uses_torch = {known: answer for known, answer in self._uses_torch.items() if known.alive}
            look = partial(smaps.maps_library, process.pid, TORCH_ALLOCATOR)
            readers = self._view.tracker.inspector.readers
            self._uses_torch[process] = tasks.spawn(readers.attempt(_MAPS_WITHIN_S, look))

    def _lacks_its_gpu(self, process: Process, refusal: Refusal) -> bool:
        devices = self._view.devices
        on_a_device = refusal.by_driver and KINDS[refusal.hold.kind] != "pinned"
        return on_a_device and bool(devices.discrete) and not devices.fullest_of(process)

    async def _locate(self, report: Report) -> None:
        """Draft a failure again once NVML lists its process, which a job that fails at its start has not yet been."""
        await self._view.await_driver(_NVML_WITHIN_S)
        if self._view.devices.fullest_of(report.process):
            report.draft = self._draft(report.refusal.kind, report.process, report.refusal)

    async def take_stacks(self, report: Report, held: Refusal) -> None:
        """`held` is the call that the thread is held in now."""
        if report.draft and not report.stacks:
            if not self._fold_of(report):
                self._notices.expect(report.process, report.draft)
            report.stacks = await self._gatherer.stacks(report.draft, self._target(report.process, held))
            line = report.draft.line = report.stacks.line()
            if line and self._notices.is_expected(report.process):
                report.source = tasks.spawn(self._gatherer.with_source(report.stacks, line, WAIT_S))
            await self._notices.until_taken(report.process)

    async def confirm(self, report: Report, held: Refusal) -> None:
        """Files it while a thread is held, so that the shim takes its snapshot before torch raises the error."""
        await self.take_stacks(report, held)
        if report.source:
            await report.source
        if incident := self.file(report, held=True):
            if self._gatherer.target(report.process).link:
                await tasks.within(_ASK_SHIM_WITHIN_S, incident.asked)
            if incident.told:
                await incident.told

    def explain(self, report: Report) -> None:
        """To the shim, whether or not the refusal is final: only torch knows if it will retry."""
        if record := fold.incident.record if (fold := self._fold_of(report)) else report.draft:
            self._notices.tell_shim(report.process, record)

    def drop(self, report: Report) -> None:
        """There is nothing new to tell of it."""
        self._notices.call_off(report.process)

    def file(self, report: Report, held: bool = False) -> OpenIncident | None:
        """Opens the incident and has it announced. None for a repeat, which is counted in the first."""
        mode, incidents, process, now = self._mode, self._incidents, report.process, time.monotonic()
        if report.is_rehearsal:
            return None
        if fold := self._fold_of(report):
            tasks.spawn(self._repeat(fold, 1, report.calls, report.refusal.ask.total_bytes))
            self.drop(report)
            return None
        refusal, target = report.refusal, self._gatherer.target(process)
        draft = report.draft or self._draft(refusal.kind, process, refusal)
        stacks = report.stacks or self._gatherer.collection(draft)
        if not report.stacks:
            stacks.problems[STACKS] = "the job had moved on"
        ask_shim = held and target.link and (STACKS not in stacks.texts or stacks.only_native)  # it is at its line
        depth = Depth.FULL if target.link else Depth.OUTSIDE
        draft.line = (report.source and report.source.done() and report.source.result()) or stacks.line()
        incident = incidents.open(draft, process, depth=depth, stacks=None if ask_shim else stacks)
        tasks.spawn(self._learn_size(incident, refusal, target))
        action = f"The call {'failed' if refusal.by_driver else 'was refused'} with CUDA_ERROR_OUT_OF_MEMORY."
        action = f"It would have been refused, but {mode.why_not_acting}." if draft.dry_run else action
        is_retried = KINDS[refusal.hold.kind] in RETRIED_KINDS and not draft.dry_run
        uses_torch = self._uses_torch.get(process) if is_retried else None
        fold = _Fold(incident, now, refusal.hold.size, stacks.line(), now, calls=report.calls, uses_torch=uses_torch)
        folds = [*self._folds_of(report), fold]
        self._folds = {key: kept for key, kept in self._folds.items() if key[0].alive}
        self._folds[(*report.topic, mode.acting)] = folds
        incidents.conclude(incident, action, key=draft.id)
        if not ask_shim:  # the line is known, or never will be
            incidents.tell_owner(incident)
        return incident

    def would_repeat(self, process: Process, refusal: Refusal) -> bool:
        """Whether more like it would only be counted. If so, those that the probe makes alone go to that incident."""
        report = Report(process, refusal, None)
        if (fold := self._fold_of(report)) and not self._is_due_a_look(report, fold):
            earlier = process.gpu.account.refused if process.gpu else 0  # under another daemon
            self._repeating[process] = (fold, self._repeating.get(process, (fold, earlier))[1])
            return True
        return False

    def count_repeats(self) -> None:
        for process, (fold, counted) in list(self._repeating.items()):
            if not process.gpu:
                del self._repeating[process]
            elif (refused := process.gpu.account.refused) != counted:
                self._repeating[process] = (fold, refused)
                calls = max(0, refused - counted)
                tasks.spawn(self._repeat(fold, calls, calls, process.gpu.account.hopeless_size))

    def open(self, kind: IncidentKind, process: Process, refusal: Refusal, obstacle: str) -> OpenIncident:
        """Opens the incident of a call that could not be refused."""
        draft, targets = self._draft(kind, process, refusal), [self._target(process, refusal)]
        draft.summary += f" The call cannot be refused, because {obstacle}."
        return self._incidents.open(draft, process, targets, Depth.OUTSIDE, self._mode.config.stack_deadline_s)

    def _target(self, process: Process, refusal: Refusal) -> Target:
        return Target(process.stat, self._gatherer.target(process).link, refusal.hold, refusal.thread_pointer)

    def _folds_of(self, report: Report) -> list[_Fold]:
        folds = self._folds.get((*report.topic, self._mode.acting), ())
        return [fold for fold in folds if time.monotonic() - fold.last_at < FOLD_WITHIN_S]

    def _fold_of(self, report: Report) -> _Fold | None:
        """The incident that it repeats. With no line of its own, that is the last one of its size to be repeated."""
        folds, line = self._folds_of(report), report.stacks.line() if report.stacks else None
        sized = (fold for fold in folds if fold.call_bytes == report.refusal.hold.size)
        same = [fold for fold in sized if not line or fold.line in (None, line)]
        return max(same, key=lambda fold: fold.last_at) if same else folds[-1] if len(folds) >= _MOST_AT_ONCE else None

    def _is_due_a_look(self, report: Report, fold: _Fold) -> bool:
        due = fold.looks < _FREE_LOOKS or time.monotonic() - fold.looked_at > _LOOK_EVERY_S
        return due and fold.line is not None and len(self._folds_of(report)) < _MOST_AT_ONCE

    def _draft(self, kind: IncidentKind, process: Process, refusal: Refusal) -> Incident:
        view, hold, allowance, run = self._view, refusal.hold, refusal.allowance, refusal.run_bytes
        view.refresh()
        left = max(0, (allowance.left_bytes if allowance else refusal.headroom_bytes) + run)
        extra: tuple[str, dict[str, Any]] = ("", {})
        if refusal.by_driver:
            cause = "the driver had no memory for it"
            if KINDS[hold.kind] == "pinned" or view.thresholds.unified:
                extra = self._explain_ram(process, hold.size - view.trend.level.available)
            elif gpu := view.devices.fullest_of(process):
                several = len(view.devices.bytes_by_index(process)) > 1
                cause += f"{', probably' * several} on GPU {gpu.index}"
                unheld, items = view.unheld.explain_gpu(gpu, hold.size)
                extra = (unheld, items | {"gpu": gpu.index, "gpu_uuid": gpu.uuid})
        elif allowance:
            limit = format_size(allowance.limit_bytes)
            cause = f"{limit_title(allowance.name, process)} has {format_size(left)} left of its {limit} limit"
        else:
            reserve = format_size(view.thresholds.reserve_bytes)
            cause = f"the host has {format_size(left)} to give above its {reserve} reserve"
            level = view.trend.level
            if (cma := level.cma_free + level.cma_cache) >= view.thresholds.noise_bytes:
                cause += f" ({format_size(cma)} of MemAvailable is CMA, which the GPU cannot use)"
            if 0 < hold.host_size - refusal.headroom_bytes <= (more := level.arc + swap_room(level)):
                cause += f" (another {format_size(more)} in ZFS's ARC or for swap could not, or may not, be had)"
            extra = self._explain_ram(process, hold.host_size - refusal.headroom_bytes)
        details = {
            "size_bytes": refusal.ask.total_bytes,
            "size_is_exact": not run,
            "call_bytes": hold.size,
            "headroom_bytes": None if refusal.by_driver else left,
            "allocation": KINDS[hold.kind],
            "tid": hold.tid,
            "limit": printable(allowance.name) if allowance else None,
            "limit_bytes": allowance.limit_bytes if allowance else None,
        }
        holding = format_size(max(0, process.gpu_bytes - run - refusal.phantom_bytes))
        summary = f"{process.label}, holding {holding}, {_asked_for(refusal.ask, exact=not run)}, and {cause}."
        return self._incidents.draft(kind, process, summary + extra[0], details | extra[1])

    def _explain_ram(self, process: Process, short_bytes: int) -> tuple[str, dict[str, Any]]:
        held_bytes = process.job.host_bytes if process.job else 0
        return self._view.unheld.explain(short_bytes, held_bytes, self._view.thresholds)

    async def _learn_size(self, incident: OpenIncident, refusal: Refusal, target: Target) -> None:
        """Gives a refused run its true size. Only torch knows it, and its shim has said so once it has dumped."""
        await incident.filed
        record, (said_at, size) = incident.record, target.link.out_of_memory if target.link else (0.0, 0)
        if refusal.run_bytes and said_at * 1e9 > refusal.hold.time_ns and size > refusal.run_bytes:
            whole = _asked_for(refusal.ask._replace(total_bytes=size), exact=True)
            record.summary = record.summary.replace(_asked_for(refusal.ask, exact=False), whole)
            record.details |= {"size_bytes": size, "size_is_exact": True}
            self._incidents.save(incident)

    async def _repeat(self, fold: _Fold, requests: int, calls: int, size_bytes: int) -> None:
        """Count further refusals in the incident: one for each error that the program has seen."""
        record = fold.incident.record
        fold.last_at = time.monotonic()
        fold.calls += calls
        if fold.uses_torch and await fold.uses_torch:
            requests = errors_of_torch(fold.calls) - record.count
        if requests <= 0:
            return
        record.last_time = time.time()
        record.count += requests
        record.details["last_size_bytes"] = size_bytes
        if not fold.saving:
            fold.saving = True
            # Ever less often, as a retry loop may go on for days.
            await asyncio.sleep(min(FOLD_WITHIN_S, 0.5 + (time.time() - record.time) / 4))
            fold.saving = False
            self._incidents.conclude(fold.incident, record.action, key=record.id)


def _asked_for(ask: Ask, exact: bool) -> str:
    pieces = f" in pieces of {format_size(ask.call_bytes)}" * (ask.total_bytes != ask.call_bytes)
    return f"asked for {'' if exact else 'at least '}{format_size(ask.total_bytes)}{pieces}"
