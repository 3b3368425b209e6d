"""A refusal's incident. Repeats fold into the first, and cost no stack and almost no disk."""

import time
from dataclasses import dataclass

from watchdogd.daemon.cases import Case, Cases
from watchdogd.daemon.context import Context
from watchdogd.evidence.collect import Depth, Target
from watchdogd.kernel.layout import KINDS, Hold
from watchdogd.model import Process
from watchdogd.policy.gate import Allowance
from watchdogd.text import printable
from watchdogd.units import format_size

FOLD_WITHIN_S = 60.0


@dataclass(frozen=True)
class Refusal:
    hold: Hold
    headroom_bytes: int  # what the job could still have had of the host
    allowance: Allowance | None
    thread_pointer: int = 0


@dataclass
class _Fold:
    case: Case
    last_at: float
    saving: bool = False


class Refusals:
    def __init__(self, context: Context, cases: Cases) -> None:
        self._context, self._cases = context, cases
        self._folds: dict[tuple[Process, str, bool], _Fold] = {}
        self.count = 0

    def record(self, process: Process, refusal: Refusal) -> Case | None:
        """Returns the case if it is new. The thread should then stay held until its stack is gathered."""
        now = time.monotonic()
        self.count += 1
        key = (process, refusal.allowance.name if refusal.allowance else "", self._context.acting)
        fold = self._folds.get(key)
        if fold and now - fold.last_at < FOLD_WITHIN_S:
            incident = fold.case.incident
            fold.last_at, incident.last_time = now, time.time()
            incident.count += 1
            incident.details["last_size_bytes"] = refusal.hold.size
            if not fold.saving:
                fold.saving = True
                # Ever less often, as a retry loop may go on for days.
                self._context.loop.later(
                    min(FOLD_WITHIN_S, 0.5 + (time.time() - incident.time) / 4), lambda: self._save(fold)
                )
            return None
        self._folds = {
            k: other for k, other in self._folds.items() if k[0].alive and now - other.last_at < FOLD_WITHIN_S
        }
        case = self.open("refused", process, refusal)
        self._folds[key] = _Fold(case, now)
        if self._context.acting:
            self._cases.conclude(case, "The call was refused with CUDA_ERROR_OUT_OF_MEMORY.", key=case.incident.id)
        else:
            self._cases.conclude(
                case, f"It would have been refused, but {self._context.why_not_acting}.", key=case.incident.id
            )
        return case

    def open(self, kind: str, process: Process, refusal: Refusal) -> Case:
        context, hold, allowance = self._context, refusal.hold, refusal.allowance
        context.tracker.update(time.monotonic(), context.limits.unified)
        left = max(0, allowance.left_bytes if allowance else refusal.headroom_bytes)
        if allowance:
            limit = format_size(allowance.limit_bytes)
            cause = f"{printable(allowance.name)} has {format_size(left)} left of its {limit} limit"
        else:
            reserve = format_size(context.limits.reserve_bytes)
            cause = f"the host has {format_size(left)} to give above its {reserve} reserve"
        details = {
            "size_bytes": hold.size,
            "headroom_bytes": left,
            "allocation": KINDS[hold.kind],
            "tid": hold.tid,
            "limit": printable(allowance.name) if allowance else None,
            "limit_bytes": allowance.limit_bytes if allowance else None,
        }
        held = hold if context.acting else None  # in a dry run the thread has moved on
        return self._cases.open(
            kind,
            process,
            f"{process.label}, holding {format_size(process.gpu_bytes)}, "
            f"asked for {format_size(hold.size)}, and {cause}.",
            details,
            targets=[Target(process.stat, context.shims.link(process.stat), held, refusal.thread_pointer)],
            depth=Depth.OUTSIDE,
            deadline_s=context.config.stack_deadline_s,
        )

    def _save(self, fold: _Fold) -> None:
        fold.saving = False
        self._cases.save(fold.case)
        if fold.case.filed.done:
            self._cases.announce(fold.case, key=fold.case.incident.id)
