"""Chooses whom one round of `reap` ends, and says why it must leave the others."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from watchdogd.base import proc
from watchdogd.commands.reap import causes
from watchdogd.commands.reap.causes import Cause
from watchdogd.commands.reap.survey import Survey
from watchdogd.commands.reap.targets import Targets
from watchdogd.config import Config
from watchdogd.host.actions.scope import Scope
from watchdogd.host.jobs import subtree
from watchdogd.host.model import Process
from watchdogd.host.orphans import Orphan, OrphanVerdict
from watchdogd.host.roles import KEEPER, command, invocation, is_engine, is_python, is_server
from watchdogd.host.selectors import is_protected

# Why a process was chosen. This is `role` in --json.
ORPHAN = "orphan"
HOLDER = "holder"  # it has a GPU open
ENGINE = "engine"  # it holds no GPU yet, but is about to
CHILD = "child"  # of another victim
ORCHESTRATOR = "orchestrator"  # it would start the next job

_KNOWN_ORCHESTRATORS = re.compile(r"(^|[ /])run_(suite|tests)\.py( |$)")
# These open the device to ask NVML, and hold no memory.
_MONITORS = re.compile(
    r"(^|[ /])(nvidia-smi|nvtop|nvitop|gpustat|jtop|dcgm\S*|nvidia-device-plugin|gpu-watchdogd)( |$)"
    r"|-m watchdogd( |$)| watchdogd\.host\.sensors\.nvml_helper( |$)"
)
_EXEC_WITH_NEED = re.compile(r"\S+ (\S*gpu-watchdogd|-m watchdogd) exec( \S+)* --need[ =]")


@dataclass
class Plan:
    """One round's choice. Each process comes with the role for which it was chosen."""

    victims: dict[Process, str] = field(default_factory=dict)  # parents before children
    spared: dict[Process, tuple[str, Cause]] = field(default_factory=dict)


@dataclass(frozen=True)
class Planner:
    config: Config
    scope: Scope
    targets: Targets
    all_jobs: bool  # --all; otherwise only orphans are ended
    orchestrators: Sequence[re.Pattern[str]] = ()

    def plan(self, survey: Survey) -> Plan:
        plan = Plan()
        # Without NVML, nothing says who is on which GPU.
        if survey.reading.error and not self.targets.all_gpus:
            return plan
        if self.all_jobs:
            self._add_all_jobs(plan, survey)
        else:
            self._add_orphans(plan, survey)
        parents_first = sorted(plan.victims, key=_depth)
        plan.victims = {process: plan.victims[process] for process in parents_first}
        return plan

    def doubtful(self, survey: Survey) -> list[Orphan]:
        """List the subtrees that have lost their parent, but are left alone."""
        if self.all_jobs:
            return []
        return self._orphans_on_targets(survey, OrphanVerdict.DOUBTFUL)

    def _add(self, plan: Plan, process: Process, role: str, survey: Survey) -> None:
        """Make a process a victim if it may be ended. If not, list it as spared, provided that it matters."""
        cause = self._obstacle(process, survey)
        if not cause:
            plan.victims.setdefault(process, role)
        elif role == ORCHESTRATOR or process.holds_gpu:
            plan.spared.setdefault(process, (role, cause))

    def _obstacle(self, process: Process, survey: Survey) -> Cause | None:
        """Say why `reap` may not end a process. Return None if it may."""
        this_process = survey.processes[os.getpid()]
        if process is this_process or process in this_process.ancestors():
            return causes.ANCESTOR
        if not self.scope.contains(process.pid):
            return causes.OUT_OF_SCOPE
        if not _in_same_container(process, this_process):
            return causes.NAMESPACE
        if is_protected(process, self.config.protected):
            return causes.PROTECTED
        if _signals_are_denied(process):
            return causes.PERMISSION
        return None

    def _orphans_on_targets(self, survey: Survey, verdict: OrphanVerdict) -> list[Orphan]:
        found = []
        for orphan in survey.orphans:
            root = orphan.root
            if orphan.verdict is verdict and self.scope.contains(root.pid) and self.targets.includes(root, survey):
                found.append(orphan)
        return found

    def _add_orphans(self, plan: Plan, survey: Survey) -> None:
        for orphan in self._orphans_on_targets(survey, OrphanVerdict.ORPHAN):
            blocked = [member for member in orphan.members if self._obstacle(member, survey)]
            can_free_memory = any(member.holds_gpu and member not in blocked for member in orphan.members)
            worth_ending = can_free_memory and orphan.root not in blocked
            for member in orphan.members:
                # Where ending the rest would achieve nothing, only report those that are in the way.
                if worth_ending or member in blocked:
                    self._add(plan, member, ORPHAN, survey)

    def _add_all_jobs(self, plan: Plan, survey: Survey) -> None:
        for process in survey.processes.values():
            role = _gpu_role(process)
            if not role:
                continue
            # Outside --only-under, only a process that takes memory is worth a mention.
            if not process.gpu and not self.scope.contains(process.pid):
                continue
            if self.targets.includes(process, survey):
                self._add(plan, process, role, survey)

        for victim in list(plan.victims):
            for child in subtree(victim, survey.roles)[1:]:
                if self.targets.includes(child, survey):
                    self._add(plan, child, CHILD, survey)
            for orchestrator in self._orchestrators_above(victim, survey):
                self._add(plan, orchestrator, ORCHESTRATOR, survey)
                # This role outranks any other, since it decides the order of the signals.
                if orchestrator in plan.victims:
                    plan.victims[orchestrator] = ORCHESTRATOR

    def _orchestrators_above(self, victim: Process, survey: Survey) -> list[Process]:
        """List a victim's ancestors up to the topmost orchestrator.

        Those in between count too, since a test runner there would go on to its next test.
        """
        this_process = survey.processes[os.getpid()]
        our_line = {this_process, *this_process.ancestors()}
        patterns = (_KNOWN_ORCHESTRATORS, *self.orchestrators)
        ancestors: list[Process] = []
        up_to_topmost: list[Process] = []
        for ancestor in victim.ancestors():
            if ancestor in our_line or survey.roles.hosts_jobs(ancestor):
                break
            ancestors.append(ancestor)
            if any(pattern.search(command(ancestor)) for pattern in patterns):
                up_to_topmost = list(ancestors)
        return up_to_topmost


def _depth(process: Process) -> int:
    return len(list(process.ancestors()))


def _gpu_role(process: Process) -> str | None:
    """Return HOLDER or ENGINE for a process that --all ends in its own right."""
    if process.gpu:
        return HOLDER
    if process.details and process.details.opened_a_gpu and not _MONITORS.search(invocation(process)):
        return HOLDER
    if is_engine(process) or is_server(process) or _waits_for_memory(process):
        return ENGINE
    return None


def _waits_for_memory(process: Process) -> bool:
    """Recognise an `exec --need` that has not started its job, and would do so as soon as the GPU was clean."""
    has_started = any(child.stat.comm == KEEPER for child in process.children or ())
    if has_started or not is_python(process):
        return False
    own_words = command(process).partition(" -- ")[0]
    return bool(_EXEC_WITH_NEED.match(own_words))


def _in_same_container(process: Process, this_process: Process) -> bool:
    """Tell whether a process is in our PID namespace and our container."""
    # Unlike the namespace's link, how deeply a PID is nested can be read by anyone.
    if len(proc.status_field(f"/proc/{process.pid}/status", b"NSpid")) > 1:
        return False
    assert process.placement and this_process.placement
    # Seen from inside a cgroup namespace, whatever is outside it has a path that climbs out.
    if process.placement.cgroup.startswith("/.."):
        return False
    return process.placement.container == this_process.placement.container


def _signals_are_denied(process: Process) -> bool:
    try:
        os.kill(process.pid, 0)
    except PermissionError:
        return True
    except ProcessLookupError:
        pass
    return False
