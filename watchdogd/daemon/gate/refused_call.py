"""A call that did not fit, and the figures that its incident gives as the cause."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from watchdogd.base.text import printable
from watchdogd.daemon.gate.limits import limit_title
from watchdogd.daemon.incidents.collect.gatherer import HeldThread
from watchdogd.daemon.incidents.incidents import Incidents
from watchdogd.daemon.incidents.open_incidents import Draft
from watchdogd.daemon.view.view import HostView
from watchdogd.evidence import facts
from watchdogd.evidence.incidents import IncidentKind
from watchdogd.host.memory import swap_room
from watchdogd.host.model import Process
from watchdogd.host.room import Allowance
from watchdogd.kernel.layout import KINDS, Hold

_KINDS_MADE_IN_PIECES = ("vmm", "pinned")


class Topic(NamedTuple):
    """Who ran out of what. Only refusals with the same topic can share an incident."""

    process: Process
    ran_out_of: str
    is_dry_run: bool


@dataclass(frozen=True)
class RefusedCall:
    """A call that the gate refuses, or that the driver had no memory for.

    It may be only part of a request. With expandable segments, torch asks for one tensor as a run of equal cuMemCreate
    pieces, and gives them all back if one fails.
    """

    process: Process
    hold: Hold
    headroom_bytes: int = 0  # what the job could still have had of the host
    allowance: Allowance | None = None  # the limit that it would pass, if it is not the host that is full
    thread_pointer: int = 0
    earlier_pieces_bytes: int = 0
    by_driver: bool = False  # the gate had let it through
    is_dry_run: bool = False  # it would have been refused, but runs
    unrefused_bytes: int = 0  # what the process has only because this is a dry run
    kept_for: Mapping[str, int] = field(default_factory=dict)  # what others' guarantees keep from it, by their names
    would_fit: str = ""  # for an inference server, a flag and its value

    @property
    def kind(self) -> str:
        return KINDS[self.hold.kind]

    @property
    def request_bytes(self) -> int:
        """The size of the request. For one that is made in pieces, this is the least that was wanted."""
        return self.earlier_pieces_bytes + self.hold.size

    @property
    def thread(self) -> HeldThread:
        return HeldThread(self.hold, self.thread_pointer)

    @property
    def topic(self) -> Topic:
        ran_out_of = "the driver" if self.by_driver else "the host"
        if self.allowance:
            ran_out_of = self.allowance.name
        return Topic(self.process, ran_out_of, self.is_dry_run)

    def after_pieces(self, earlier_bytes: int) -> "RefusedCall":
        """Return the call as the last of a run of pieces, if requests of its kind are made that way."""
        if self.kind not in _KINDS_MADE_IN_PIECES:
            return self
        return dataclasses.replace(self, earlier_pieces_bytes=earlier_bytes)

    def is_met_by(self, grant: Hold) -> bool:
        """Tell whether the thread's next request got what was refused. Placed elsewhere, it may need a piece less."""
        granted_bytes = grant.request_bytes
        return grant.size == self.hold.size and granted_bytes >= self.earlier_pieces_bytes


def draft_incident(kind: IncidentKind, call: RefusedCall, view: HostView, incidents: Incidents) -> Draft:
    """Draft the incident of a call, with what it ran out of and any memory there that no job holds."""
    view.refresh()
    process = call.process
    shortfall: facts.HostFull | facts.OverLimit | facts.DriverFull
    unheld: facts.UnheldRam | facts.UnheldOnGpu | None = None
    if call.by_driver:
        shortfall, unheld = _driver_full(call, view)
    elif call.allowance:
        shortfall = _over_limit(call, call.allowance)
    else:
        short_bytes = call.hold.host_size - call.headroom_bytes
        shortfall = _host_full(call, short_bytes, view)
        unheld = _unheld_ram(process, short_bytes, view)
    cause = facts.Allocation(
        who=process.label,
        held_bytes=max(0, process.gpu_bytes - call.earlier_pieces_bytes - call.unrefused_bytes),
        size_bytes=call.request_bytes,
        size_is_exact=not call.earlier_pieces_bytes,
        call_bytes=call.hold.size,
        kind=call.kind,
        tid=call.hold.tid,
        shortfall=shortfall,
        unheld=unheld,
        would_fit=call.would_fit,
    )
    draft = incidents.draft(kind, process, cause, is_dry_run=call.is_dry_run)
    incidents.name_rivals(draft, call.allowance.processes if call.allowance else None)
    return draft


def _over_limit(call: RefusedCall, allowance: Allowance) -> facts.OverLimit:
    """Describe the limit as it was before the request. Its earlier pieces count as asked for, and not as held."""
    left_bytes = max(0, allowance.left_bytes + call.earlier_pieces_bytes)
    title = limit_title(allowance.name, call.process)
    return facts.OverLimit(printable(allowance.name), title, allowance.limit_bytes, left_bytes)


def _host_full(call: RefusedCall, short_bytes: int, view: HostView) -> facts.HostFull:
    level = view.trend.level
    thresholds = view.thresholds
    cma_bytes = level.cma_free + level.cma_cache
    evictable_bytes = level.arc + swap_room(level)
    return facts.HostFull(
        left_bytes=max(0, call.headroom_bytes + call.earlier_pieces_bytes),
        reserve_bytes=thresholds.reserve_bytes,
        cma_bytes=cma_bytes if cma_bytes >= thresholds.noise_bytes else 0,
        unevicted_bytes=evictable_bytes if 0 < short_bytes <= evictable_bytes else 0,
        kept_for=dict(call.kept_for),
    )


def _driver_full(
    call: RefusedCall, view: HostView
) -> tuple[facts.DriverFull, facts.UnheldRam | facts.UnheldOnGpu | None]:
    """Find where the driver ran out of memory, and what is there that no job holds."""
    if call.kind == "pinned" or view.thresholds.unified:
        short_bytes = call.hold.size - view.trend.level.available
        return facts.DriverFull(), _unheld_ram(call.process, short_bytes, view)
    gpu = view.devices.fullest_of(call.process)
    if not gpu:
        return facts.DriverFull(), None
    uses_several = len(view.devices.bytes_by_index(call.process)) > 1
    shortfall = facts.DriverFull(facts.Gpu(gpu.index, gpu.uuid), uses_several)
    return shortfall, view.unheld.explain_gpu(gpu, call.hold.size)


def _unheld_ram(process: Process, short_bytes: int, view: HostView) -> facts.UnheldRam | None:
    held_bytes = process.job.host_bytes if process.job else 0
    return view.unheld.explain(short_bytes, held_bytes, view.thresholds)
