"""Whom one round of `reap` ends, and whom it must leave."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from watchdogd.commands.reap.causes import Cause, obstacle
from watchdogd.commands.reap.survey import Survey
from watchdogd.commands.reap.targets import Targets
from watchdogd.config import Config
from watchdogd.host.actions.scope import Scope
from watchdogd.host.jobs import subtree
from watchdogd.host.model import Process
from watchdogd.host.orphans import Orphan, Verdict
from watchdogd.host.roles import KEEPER, command, invocation, is_engine, is_python, is_server

ORCHESTRATOR = "orchestrator"
_ORCHESTRATORS = re.compile(r"(^|[ /])run_(suite|tests)\.py( |$)")
# They open the device to ask NVML, and hold no memory.
_MONITORS = re.compile(
    r"(^|[ /])(nvidia-smi|nvtop|nvitop|gpustat|jtop|dcgm\S*|nvidia-device-plugin|gpu-watchdogd)( |$)"
    r"|-m watchdogd( |$)| watchdogd\.sensors\.nvml_helper( |$)"
)
_EXEC_WITH_NEED = re.compile(r"\S+ (\S*gpu-watchdogd|-m watchdogd) exec( \S+)* --need[ =]")


@dataclass
class Plan:
    """Each process has the part that it plays. Parents come before children."""

    victims: dict[Process, str] = field(default_factory=dict)
    spared: dict[Process, tuple[str, Cause]] = field(default_factory=dict)


@dataclass(frozen=True)
class Planner:
    config: Config
    scope: Scope
    targets: Targets
    everything: bool  # --all
    orchestrators: Sequence[re.Pattern[str]] = ()

    def plan(self, survey: Survey) -> Plan:
        plan = Plan()
        if survey.reading.error and not self.targets.everything:
            return plan  # nothing says who is on which GPU

        def consider(process: Process, part: str) -> None:
            if not (cause := obstacle(process, survey, self.config, self.scope)):
                plan.victims.setdefault(process, part)
            elif part == ORCHESTRATOR or process.holds_gpu:
                plan.spared.setdefault(process, (part, cause))

        for process, part in self._wanted(survey) if self.everything else self._orphans(survey):
            consider(process, part)
        if self.everything:
            for victim in list(plan.victims):
                for child in subtree(victim, survey.roles)[1:]:
                    if self.targets.includes(child, survey):
                        consider(child, "child")
                for above in self._orchestrating(victim, survey):
                    consider(above, ORCHESTRATOR)
                    if above in plan.victims:
                        plan.victims[above] = ORCHESTRATOR
        plan.victims = dict(sorted(plan.victims.items(), key=lambda entry: len(list(entry[0].ancestors()))))
        return plan

    def doubtful(self, survey: Survey) -> list[Orphan]:
        found = () if self.everything else survey.orphans
        return [orphan for orphan in found if orphan.verdict is Verdict.DOUBTFUL and self._concerns(orphan, survey)]

    def _concerns(self, orphan: Orphan, survey: Survey) -> bool:
        return self.scope.contains(orphan.root.pid) and self.targets.includes(orphan.root, survey)

    def _orphans(self, survey: Survey) -> Iterator[tuple[Process, str]]:
        for orphan in survey.orphans:
            root = orphan.root
            if not (orphan.certain and self._concerns(orphan, survey)):
                continue
            # Not one whose holders are all out of reach: ending the rest would free nothing.
            holders = [member for member in orphan.members if member.holds_gpu]
            in_reach = not obstacle(root, survey, self.config, self.scope) and any(
                not obstacle(holder, survey, self.config, self.scope) for holder in holders
            )
            for member in orphan.members:
                if in_reach or obstacle(member, survey, self.config, self.scope):
                    yield member, "orphan"

    def _wanted(self, survey: Survey) -> Iterator[tuple[Process, str]]:
        for process in survey.processes.values():
            opened = process.details and process.details.opened_a_gpu and not _MONITORS.search(invocation(process))
            coming = is_engine(process) or is_server(process) or _waits_for_memory(process)
            part = "holder" if process.gpu or opened else "engine" if coming else ""
            # Outside --only-under, only what takes memory is worth a mention.
            relevant = part and (process.gpu or self.scope.contains(process.pid))
            if relevant and self.targets.includes(process, survey):
                yield process, part

    def _orchestrating(self, victim: Process, survey: Survey) -> list[Process]:
        """Up to the topmost orchestrator. A test runner between the two would go on to its next test."""
        ours = survey.processes[os.getpid()]
        ours_too = {ours, *ours.ancestors()}
        line: list[Process] = []
        found: list[Process] = []
        for ancestor in victim.ancestors():
            if ancestor in ours_too or survey.roles.hosts_jobs(ancestor):
                break
            line.append(ancestor)
            if any(pattern.search(command(ancestor)) for pattern in (_ORCHESTRATORS, *self.orchestrators)):
                found = list(line)
        return found


def _waits_for_memory(process: Process) -> bool:
    """An `exec --need` that has not started its job, and would as soon as the GPU was clean."""
    started = any(child.stat.comm == KEEPER for child in process.children or ())
    return not started and is_python(process) and bool(_EXEC_WITH_NEED.match(command(process).partition(" -- ")[0]))
