"""Ending an incident's processes, and seeing what came back."""

import time
from collections.abc import Sequence

from watchdogd.actions.terminate import UNKILLABLE_AFTER_S, Termination
from watchdogd.daemon.cases import Case, Cases, Once
from watchdogd.daemon.context import Context
from watchdogd.evidence.collect import KERNEL_STACK
from watchdogd.evidence.stacks import kernel_stacks
from watchdogd.model import Process
from watchdogd.policy.jobs import subtree
from watchdogd.units import format_duration, format_size

# The driver may hand the closing of its device to a kernel thread.
_SETTLE_S = 0.3


def end(
    context: Context, cases: Cases, case: Case, victims: Sequence[Process], grace_s: float, ended: Once
) -> Termination:
    def unused() -> int:
        return context.host.unused_bytes() + context.host.level().swap_free

    started, before = time.monotonic(), unused()
    incident, tracker = case.incident, context.tracker

    def targets() -> list[Process]:
        tracker.update(time.monotonic(), context.limits.unified)
        family = (p for victim in victims if victim.alive for p in subtree(victim, tracker.roles))
        return [process for process in dict.fromkeys(family) if context.may_end(process)]

    def gone() -> None:
        took_s = time.monotonic() - started
        ended.fire()
        context.loop.later(_SETTLE_S, lambda: report(took_s))

    def report(took_s: float) -> None:
        returned = max(0, unused() - before)
        count = len(termination.signalled)
        incident.details |= {"returned_bytes": returned, "ended": [p.pid for p in termination.signalled]}
        how = f"{count} process{'es' * (count != 1)} ended on {'SIGKILL' if termination.killed else 'SIGTERM'}"
        outcome = f"{how} in {format_duration(took_s)}, and {format_size(returned)} came back."
        cases.conclude(case, outcome if count else "It had already ended.")

    def stuck(survivors: list[Process]) -> None:
        incident.details["unkillable"] = [process.pid for process in survivors]
        names = ", ".join(process.label for process in survivors[:4])
        incident.action = (
            f"{names} is unkillable: still there {UNKILLABLE_AFTER_S:g} s after SIGKILL. "
            f"Its kernel stack is in {KERNEL_STACK}, and nobody else is stopped in its place."
        )
        cases.announce(case, "unkillable")
        cases.publish(case)
        context.chores.submit(
            lambda: "\n".join(kernel_stacks(process.pid) for process in survivors[:4]),
            lambda text: cases.save(case, {KERNEL_STACK: text.encode()}),
        )

    incident.action = "It is being terminated."
    cases.save(case)
    termination = Termination(context.loop, context.signaller, targets, gone, stuck)
    termination.start(grace_s)
    context.freezer.thaw(victim.stat for victim in victims)
    return termination
