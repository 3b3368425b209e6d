"""A refusal's incident. Repeats of one size and line fold into the first, and cost few stacks and almost no disk."""

import asyncio
import dataclasses
import time
from dataclasses import dataclass
from functools import partial

from watchdogd.base import proc, tasks
from watchdogd.base.text import printable
from watchdogd.daemon.gate.limits import limit_title
from watchdogd.daemon.gate.requests import RETRIED_KINDS, TORCH_ALLOCATOR, Ask, errors_of_torch
from watchdogd.daemon.gate.rules import stage_above
from watchdogd.daemon.incidents.collect.collection import Collection, Depth
from watchdogd.daemon.incidents.collect.gatherer import HeldThread, has_python_stacks
from watchdogd.daemon.incidents.incidents import Incidents
from watchdogd.daemon.incidents.open_incidents import Draft, OpenIncident
from watchdogd.daemon.mode import Mode
from watchdogd.daemon.sockets.shims import Link
from watchdogd.daemon.stop.blame import growth_at_refusal
from watchdogd.daemon.view.view import HostView
from watchdogd.evidence import facts
from watchdogd.evidence.facts import Result
from watchdogd.evidence.incidents import IncidentKind, Line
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

    @property
    def thread(self) -> HeldThread:
        return HeldThread(self.hold, self.thread_pointer)

    def after_run(self, run_bytes: int) -> "Refusal":
        return dataclasses.replace(self, run_bytes=run_bytes if KINDS[self.hold.kind] in ("vmm", "pinned") else 0)


@dataclass(eq=False)
class Report:
    """A refusal as things stood when it happened, not yet filed."""

    process: Process
    refusal: Refusal
    draft: Draft | None  # none if it will only be a repeat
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
    outcome: facts.Outcome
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
        self._incidents = incidents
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
            process.job.record_refusal(growth_at_refusal(now, process.job, self._view.trend))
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
            self._uses_torch[process] = tasks.spawn(self._view.read_processes(_MAPS_WITHIN_S, look))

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
                self._incidents.prepare_notice(report.process, report.draft)
            report.stacks = await self._incidents.take_held_stacks(report.draft, report.process, held.thread)
            line = report.stacks.line()
            report.draft.found(line)
            if line and self._incidents.is_notice_prepared(report.process):
                report.source = tasks.spawn(self._incidents.read_source(report.stacks, line))
            await self._incidents.wait_for_stderr(report.process)

    async def confirm(self, report: Report, held: Refusal) -> None:
        """Files it while a thread is held, so that the shim takes its snapshot before torch raises the error."""
        await self.take_stacks(report, held)
        if report.source:
            await report.source
        if incident := self.file(report, held=True):
            if self._incidents.shim_of(report.process):
                await tasks.within(_ASK_SHIM_WITHIN_S, incident.asked)
            if incident.told:
                await incident.told

    def explain(self, report: Report) -> None:
        """To the shim, whether or not the refusal is final: only torch knows if it will retry."""
        fold = self._fold_of(report)
        refusal = fold.incident if fold else report.draft
        if refusal:
            self._incidents.tell_shim(report.process, refusal)

    def drop(self, report: Report) -> None:
        """There is nothing new to tell of it."""
        self._incidents.cancel_notice(report.process)

    def file(self, report: Report, held: bool = False) -> OpenIncident | None:
        """Opens the incident and has it announced. None for a repeat, which is counted in the first."""
        mode, incidents, process, now = self._mode, self._incidents, report.process, time.monotonic()
        if report.is_rehearsal:
            return None
        if fold := self._fold_of(report):
            tasks.spawn(self._repeat(fold, 1, report.calls, report.refusal.ask.total_bytes))
            self.drop(report)
            return None
        refusal = report.refusal
        shim = incidents.shim_of(process)
        draft = report.draft or self._draft(refusal.kind, process, refusal)
        stacks = report.stacks or incidents.no_stacks(draft, "the job had moved on")
        ask_shim = held and shim and not has_python_stacks(stacks)  # it is at its line
        depth = Depth.FULL if shim else Depth.OUTSIDE
        with_source = report.source.result() if report.source and report.source.done() else None
        draft.found(with_source or stacks.line())
        incident = incidents.open(draft, depth=depth, stacks=None if ask_shim else stacks)
        tasks.spawn(self._learn_size(incident, refusal, shim))
        outcome: facts.Outcome = Result.FAILED if refusal.by_driver else Result.REFUSED
        if draft.record.dry_run:
            outcome = facts.WouldHave("refused", mode.why_not_acting)
        is_retried = KINDS[refusal.hold.kind] in RETRIED_KINDS and not draft.record.dry_run
        uses_torch = self._uses_torch.get(process) if is_retried else None
        fold = _Fold(
            incident, outcome, now, refusal.hold.size, stacks.line(), now, calls=report.calls, uses_torch=uses_torch
        )
        folds = [*self._folds_of(report), fold]
        self._folds = {key: kept for key, kept in self._folds.items() if key[0].alive}
        self._folds[(*report.topic, mode.acting)] = folds
        incidents.conclude(incident, outcome, key=incident.record.id)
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
                tasks.spawn(self._repeat(fold, calls, calls, process.gpu.account.repeat_size))

    def open(self, kind: IncidentKind, process: Process, refusal: Refusal, obstacle: str) -> OpenIncident:
        """Opens the incident of a call that could not be refused."""
        draft = self._draft(kind, process, refusal)
        draft.amend(obstacle=obstacle)
        deadline_s = self._mode.config.stack_deadline_s
        return self._incidents.open(draft, held=refusal.thread, depth=Depth.OUTSIDE, deadline_s=deadline_s)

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

    def _draft(self, kind: IncidentKind, process: Process, refusal: Refusal) -> Draft:
        self._view.refresh()
        hold = refusal.hold
        shortfall: facts.HostFull | facts.OverLimit | facts.DriverFull
        unheld: facts.UnheldRam | facts.UnheldOnGpu | None = None
        if refusal.by_driver:
            shortfall, unheld = self._explain_driver(process, hold)
        elif allowance := refusal.allowance:
            left_bytes = max(0, allowance.left_bytes + refusal.run_bytes)
            title = limit_title(allowance.name, process)
            shortfall = facts.OverLimit(printable(allowance.name), title, allowance.limit_bytes, left_bytes)
        else:
            shortfall = self._explain_host(refusal)
            unheld = self._unheld_ram(process, hold.host_size - refusal.headroom_bytes)
        cause = facts.Allocation(
            who=process.label,
            held_bytes=max(0, process.gpu_bytes - refusal.run_bytes - refusal.phantom_bytes),
            size_bytes=refusal.ask.total_bytes,
            size_is_exact=not refusal.run_bytes,
            call_bytes=hold.size,
            kind=KINDS[hold.kind],
            tid=hold.tid,
            shortfall=shortfall,
            unheld=unheld,
        )
        return self._incidents.draft(kind, process, cause)

    def _explain_driver(
        self, process: Process, hold: Hold
    ) -> tuple[facts.DriverFull, facts.UnheldRam | facts.UnheldOnGpu | None]:
        """Find where the driver ran out of memory, and what is there that no job holds."""
        view = self._view
        if KINDS[hold.kind] == "pinned" or view.thresholds.unified:
            return facts.DriverFull(), self._unheld_ram(process, hold.size - view.trend.level.available)
        gpu = view.devices.fullest_of(process)
        if not gpu:
            return facts.DriverFull(), None
        uses_several = len(view.devices.bytes_by_index(process)) > 1
        return facts.DriverFull(facts.Gpu(gpu.index, gpu.uuid), uses_several), view.unheld.explain_gpu(gpu, hold.size)

    def _explain_host(self, refusal: Refusal) -> facts.HostFull:
        level = self._view.trend.level
        thresholds = self._view.thresholds
        cma_bytes = level.cma_free + level.cma_cache
        evictable_bytes = level.arc + swap_room(level)
        short_bytes = refusal.hold.host_size - refusal.headroom_bytes
        return facts.HostFull(
            left_bytes=max(0, refusal.headroom_bytes + refusal.run_bytes),
            reserve_bytes=thresholds.reserve_bytes,
            cma_bytes=cma_bytes if cma_bytes >= thresholds.noise_bytes else 0,
            unevicted_bytes=evictable_bytes if 0 < short_bytes <= evictable_bytes else 0,
        )

    def _unheld_ram(self, process: Process, short_bytes: int) -> facts.UnheldRam | None:
        held_bytes = process.job.host_bytes if process.job else 0
        return self._view.unheld.explain(short_bytes, held_bytes, self._view.thresholds)

    async def _learn_size(self, incident: OpenIncident, refusal: Refusal, shim: Link | None) -> None:
        """Give a refused run its true size. Only torch knows it, and its shim has said so once it has dumped."""
        await incident.filed
        if not shim or not refusal.run_bytes:
            return
        said_at, size_bytes = shim.out_of_memory
        if said_at * 1e9 > refusal.hold.time_ns and size_bytes > refusal.run_bytes:
            incident.amend(size_bytes=size_bytes, size_is_exact=True)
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
        fold.incident.add_repeats(requests, size_bytes, time.time())
        if not fold.saving:
            fold.saving = True
            # Ever less often, as a retry loop may go on for days.
            await asyncio.sleep(min(FOLD_WITHIN_S, 0.5 + (time.time() - record.time) / 4))
            fold.saving = False
            self._incidents.conclude(fold.incident, fold.outcome, key=record.id)
