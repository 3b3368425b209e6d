"""The rounds of `reap`: end the victims, look again, and repeat until nothing is left or the time is up."""

import time

from watchdogd.base import proc
from watchdogd.base.proc import Identity
from watchdogd.base.units import Size
from watchdogd.commands.reap import causes, levels
from watchdogd.commands.reap.levels import GpuLevel
from watchdogd.commands.reap.plan import HOLDER, ORCHESTRATOR, ORPHAN, Plan, Planner
from watchdogd.commands.reap.report import (
    ENDED,
    SURVIVED,
    WOULD_END,
    DoubtfulProcess,
    GpuResult,
    ProcessResult,
    Report,
    log_ending,
    log_survival,
    note,
)
from watchdogd.commands.reap.survey import Survey, take_survey
from watchdogd.host.actions import mps
from watchdogd.host.actions.ladder import end_now
from watchdogd.host.actions.reclaim import SHRINKERS, drop_caches
from watchdogd.host.actions.signals import Signaller
from watchdogd.host.model import Process
from watchdogd.host.orphans import Orphan
from watchdogd.host.selectors import is_protected
from watchdogd.host.sensors.host import Host

# After a round that achieved nothing, so that the rounds do not spin.
_PAUSE_S = 0.5
# After SIGKILL. A victim that takes longer is seen to in the next round, so that it delays no other.
_EXIT_WAIT_S = 2.0


class Sweep:
    """One run of `reap`, from its first survey to its report."""

    def __init__(self, planner: Planner, survey: Survey, clean_below: Size, timeout_s: float) -> None:
        self._planner = planner
        self._config = planner.config
        self._survey = survey  # the latest
        self._clean_below = clean_below
        self._deadline = time.monotonic() + timeout_s
        self._unified_host: Host | None = None
        if survey.board.is_unified(survey.reading.devices, self._config.memory_model):
            self._unified_host = Host(self._config.proc_root)
        self._results: dict[Identity, ProcessResult] = {}
        # Those that the latest round left running, for the sake of other MPS clients.
        self._unsafe: dict[Identity, causes.Cause] = {}
        self._noted: set[str] = set()

    def run(self) -> Report:
        report = Report(
            clean=False,
            dry_run=self._config.dry_run,
            driver=self._survey.reading.driver or None,
            memory_model="unified" if self._unified_host else "discrete",
        )
        before = self._measure()
        after = before
        plan = self._planner.plan(self._survey)
        while not self._config.dry_run and (plan.victims or self._must_wait(after)):
            if plan.victims:
                report.rounds += 1
                self._end_victims(plan)
            else:
                self._wait_for_memory()
            self._survey = take_survey(self._config)
            plan = self._planner.plan(self._survey)
            after = self._measure()
            # Checked last, so that there is one round however short the timeout.
            if not self._time_left_s():
                break

        report.processes = self._process_results(plan)
        report.doubtful = list(map(self._doubtful_result, self._planner.doubtful(self._survey)))
        for first, last in zip(before, after, strict=True):
            report.gpus.append(self._gpu_result(first, last))
        if self._planner.all_jobs:
            report.clean = all(gpu.clean for gpu in report.gpus)
        else:
            has_survivors = any(map(_is_unprotected_survivor, report.processes))
            report.clean = not has_survivors and all(process.protected for process in report.doubtful)
        return report

    def _time_left_s(self) -> float:
        return max(0, self._deadline - time.monotonic())

    def _pause(self) -> None:
        time.sleep(min(_PAUSE_S, self._time_left_s()))

    def _note_once(self, message: str) -> None:
        if message not in self._noted:
            self._noted.add(message)
            note(message)

    def _measure(self) -> list[GpuLevel]:
        return levels.measure(self._survey, self._planner.targets, self._unified_host)

    def _must_wait(self, gpu_levels: list[GpuLevel]) -> bool:
        """Tell whether memory has yet to come back, although there is nobody left to end."""
        if self._planner.all_jobs:
            return not all(level.is_below(self._clean_below) for level in gpu_levels)
        # A large process takes long to exit, and meanwhile no longer looks like an orphan.
        return any(result.signal and proc.is_running(*identity) for identity, result in self._results.items())

    def _result_for(self, process: Process, role: str) -> ProcessResult:
        """Return a process's entry in the report, which is made when the process is first chosen."""
        identity = process.stat.identity
        if identity not in self._results:
            self._results[identity] = ProcessResult(
                process.pid, process.name, process.user, role, process.gpu_bytes, ENDED, title=process.placed_title()
            )
        return self._results[identity]

    def _end_victims(self, plan: Plan) -> None:
        results = {process: self._result_for(process, role) for process, role in plan.victims.items()}
        self._unsafe = self._detach_from_mps(results)
        safe = [process for process in plan.victims if process.stat.identity not in self._unsafe]
        orchestrators = [process.stat for process in safe if plan.victims[process] == ORCHESTRATOR]
        others = [process.stat for process in safe if plan.victims[process] != ORCHESTRATOR]

        # Orchestrators go first, and get no SIGTERM, because a handler could start the next test.
        self._signal(orchestrators, grace_s=0)
        # Half of the time that is left is kept for SIGKILL to work.
        self._signal(others, grace_s=min(self._config.stop_grace_s, self._time_left_s() / 2))
        if self._unsafe or not any(results[process].signal for process in safe):
            self._pause()

    def _detach_from_mps(self, results: dict[Process, ProcessResult]) -> dict[Identity, causes.Cause]:
        """Detach the victims that are MPS clients. Return the processes that it is not safe to signal."""
        deadline_s = max(self._time_left_s(), mps.LIST_DEADLINE_S)
        detachment = mps.detach_clients([process.stat for process in results], self._planner.scope, deadline_s)
        for problem in detachment.problems:
            self._note_once(f"{problem}.")
        unsafe = {}
        for process, result in results.items():
            if process.pid in detachment.detached:
                result.mps_detached = True
            if process.pid in detachment.unsafe:
                cause = causes.mps(detachment.unsafe[process.pid])
                # The death of an ancestor could kill the client too.
                for relative in (process, *process.ancestors()):
                    unsafe[relative.stat.identity] = cause
        return unsafe

    def _signal(self, victims: list[proc.Stat], grace_s: float) -> None:
        for victim in victims:
            result = self._results[victim.identity]
            if not result.signal:
                log_ending(result)
        sent, _ = end_now(Signaller(self._planner.scope), lambda: victims, grace_s, _EXIT_WAIT_S)
        for identity, number in sent.items():
            self._results[identity].signal = number.name

    def _wait_for_memory(self) -> None:
        self._note_once("Nothing more can be ended. Waiting for the memory to come back, until --timeout.")
        # Emptying the pools affects the whole host, which --only-under forbids.
        may_reclaim = self._planner.all_jobs and self._config.reclaim and self._config.only_under is None
        if may_reclaim and self._unified_host and self._unified_host.driver_has_pools():
            if failure := drop_caches(SHRINKERS):
                self._note_once(f"Cannot empty the driver's pools: {failure}.")
            else:
                self._note_once("Emptied the driver's pools.")
        self._pause()

    def _process_results(self, last_plan: Plan) -> list[ProcessResult]:
        """Settle the outcome of every process that any round chose."""
        for process, role in last_plan.victims.items():
            result = self._result_for(process, role)
            if self._config.dry_run:
                result.outcome = WOULD_END
        if not self._config.dry_run:
            self._mark_survivors()
        for process, (role, cause) in last_plan.spared.items():
            # One that has ended since the survey only looked as if it were out of scope.
            if proc.is_running(*process.stat.identity):
                self._result_for(process, role).mark_survived(cause)
        results = list(self._results.values())
        if self._planner.all_jobs:
            results.extend(self._dead_holders())
        return results

    def _doubtful_result(self, orphan: Orphan) -> DoubtfulProcess:
        root = orphan.root
        holders = [member for member in orphan.members if member.holds_gpu]
        return DoubtfulProcess(
            pid=root.pid,
            name=root.name,
            reason=orphan.reason,
            title=root.placed_title(),
            gpu_bytes=sum(holder.gpu_bytes for holder in holders),
            protected=all(is_protected(holder, self._config.protected) for holder in holders),
        )

    def _mark_survivors(self) -> None:
        for identity, result in self._results.items():
            stat = proc.stat(result.pid)
            if not stat or not proc.is_running(*identity):
                continue
            if result.signal:
                result.mark_survived(causes.after_kill(stat))
            else:
                result.mark_survived(self._unsafe.get(identity, causes.RESTARTED))
            log_survival(result)

    def _dead_holders(self) -> list[ProcessResult]:
        """Report the PIDs that NVML lists on a target, though no process here has them."""
        target_uuids = {choice.gpu.uuid for choice in self._planner.targets.choices}
        results = []
        for pid, sizes in self._survey.unmatched.items():
            if target_uuids & sizes.keys():
                result = ProcessResult(pid, "", "", HOLDER, sum(sizes.values()), SURVIVED)
                result.mark_survived(causes.DEAD)
                results.append(result)
        return results

    def _gpu_result(self, before: GpuLevel, after: GpuLevel) -> GpuResult:
        total_bytes = after.total_bytes or before.total_bytes
        clean = after.is_below(self._clean_below)
        result = GpuResult(after.label, after.uuid, total_bytes, before.used_bytes, after.used_bytes, clean)
        if self._planner.all_jobs and not clean:
            unified = self._unified_host is not None
            if cause := levels.explain_unlisted(after, self._clean_below, self._survey, unified):
                result.explain(cause)
        return result


def _is_unprotected_survivor(result: ProcessResult) -> bool:
    return result.role == ORPHAN and result.outcome == SURVIVED and result.cause != causes.PROTECTED.code
