"""The rounds of `reap`: look, end, and look again."""

import functools
import time
from collections.abc import Callable

from watchdogd.base import proc
from watchdogd.base.proc import Identity
from watchdogd.base.units import Size
from watchdogd.commands.reap import causes, levels
from watchdogd.commands.reap import survey as surveys
from watchdogd.commands.reap.plan import ORCHESTRATOR, Plan, Planner
from watchdogd.commands.reap.record import record_ending, record_survival
from watchdogd.commands.reap.report import ENDED, SURVIVED, WOULD_END, Doubt, Fate, GpuResult, Report
from watchdogd.commands.reap.survey import Survey
from watchdogd.host.actions import mps
from watchdogd.host.actions.ladder import end_now
from watchdogd.host.actions.reclaim import SHRINKERS, drop_caches
from watchdogd.host.actions.signals import Signaller
from watchdogd.host.model import Process
from watchdogd.host.sensors.host import Host

_PAUSE_S = 0.5
_EXIT_WAIT_S = 2.0


class Sweep:
    def __init__(self, planner: Planner, clean_below: Size, timeout_s: float, note: Callable[[str], object]) -> None:
        self._planner, self._config, self._limit = planner, planner.config, clean_below
        self._deadline = time.monotonic() + timeout_s
        self._signaller = Signaller(planner.scope)
        self._say = functools.cache(note)  # each message once
        self._fates: dict[Identity, Fate] = {}
        self._unsafe: dict[Identity, causes.Cause] = {}
        self._host: Host | None = None

    def run(self, survey: Survey) -> Report:
        config, targets = self._config, self._planner.targets
        unified = survey.board.is_unified(survey.reading.devices, config.memory_model)
        self._host = Host(config.proc_root) if unified else None
        report = Report(False, config.dry_run, survey.reading.driver or None, "unified" if unified else "discrete")
        before = after = levels.measure(survey, targets, self._host)
        plan, started = self._planner.plan(survey), False
        # One round at least, however short the timeout.
        while not config.dry_run and (plan.victims or self._must_wait(after)) and (self._left_s or not started):
            started = True
            if plan.victims:
                report.rounds += 1
                self._end(plan)
            else:
                self._wait_for_memory()
            survey = surveys.take(config)
            plan, after = self._planner.plan(survey), levels.measure(survey, targets, self._host)
        report.processes = self._final_fates(survey, plan)
        report.doubtful = [
            Doubt(o.root.pid, o.root.name, o.reason, o.root.placed_title()) for o in self._planner.doubtful(survey)
        ]
        report.gpus = [self._result(*pair, survey) for pair in zip(before, after, strict=True)]
        in_the_way = [fate for fate in report.processes if fate.outcome == SURVIVED and fate.role == "orphan"]
        if self._planner.everything:
            report.clean = not self._too_full(after)
        else:
            report.clean = all(fate.cause == causes.PROTECTED.code for fate in in_the_way)
        return report

    @property
    def _left_s(self) -> float:
        return max(0, self._deadline - time.monotonic())

    def _too_full(self, now: list[levels.GpuFill]) -> bool:
        return self._planner.everything and not all(level.is_below(self._limit) for level in now)

    def _must_wait(self, now: list[levels.GpuFill]) -> bool:
        """A large process takes long to exit, and meanwhile no longer looks like an orphan."""
        exiting = any(fate.signal and proc.is_running(*identity) for identity, fate in self._fates.items())
        return self._too_full(now) if self._planner.everything else exiting

    def _fate(self, process: Process, part: str) -> Fate:
        fate = Fate(
            process.pid, process.name, process.user, part, process.gpu_bytes, ENDED, title=process.placed_title()
        )
        return self._fates.setdefault(process.stat.identity, fate)

    def _end(self, plan: Plan) -> None:
        fates = {process: self._fate(process, part) for process, part in plan.victims.items()}
        deadline_s = max(self._left_s, mps.LIST_DEADLINE_S)
        detachment = mps.detach_clients([process.stat for process in fates], self._planner.scope, deadline_s)
        for problem in detachment.problems:
            self._say(f"{problem}.")
        self._unsafe = {}
        for process, fate in fates.items():
            fate.mps_detached |= process.pid in detachment.detached
            if problem := detachment.unsafe.get(process.pid, ""):
                # Its parents' death could kill it too.
                self._unsafe |= dict.fromkeys(
                    (p.stat.identity for p in (process, *process.ancestors())), causes.mps(problem)
                )
        doomed = {process: fate for process, fate in fates.items() if process.stat.identity not in self._unsafe}
        # No SIGTERM for these: a handler could start the next test.
        first = {process: fate for process, fate in doomed.items() if plan.victims[process] == ORCHESTRATOR}
        self._signal(first, 0)
        rest = {process: fate for process, fate in doomed.items() if process not in first}
        self._signal(rest, min(self._config.stop_grace_s, self._left_s / 2))
        if self._unsafe or not any(fate.signal for fate in doomed.values()):
            time.sleep(min(_PAUSE_S, self._left_s))

    def _signal(self, fates: dict[Process, Fate], grace_s: float) -> None:
        for fate in fates.values():
            if not fate.signal:
                record_ending(fate)
        sent, _ = end_now(self._signaller, lambda: (process.stat for process in fates), grace_s, _EXIT_WAIT_S)
        for identity, number in sent.items():
            self._fates[identity].signal = number.name

    def _wait_for_memory(self) -> None:
        config, host = self._config, self._host
        self._say("Nothing more can be ended. Waiting for the memory to come back, until --timeout.")
        host_wide = self._planner.everything and config.reclaim and config.only_under is None
        if host and host_wide and host.driver_has_pools():
            failure = drop_caches(SHRINKERS)
            self._say(f"Cannot empty the driver's pools: {failure}." if failure else "Emptied the driver's pools.")
        time.sleep(min(_PAUSE_S, self._left_s))

    def _final_fates(self, survey: Survey, plan: Plan) -> list[Fate]:
        for process, part in plan.victims.items():
            fate = self._fate(process, part)
            if self._config.dry_run:
                fate.outcome = WOULD_END
        for (pid, start), fate in self._fates.items():
            if not self._config.dry_run and (stat := proc.stat(pid)) and proc.is_running(pid, start):
                unsignalled = self._unsafe.get((pid, start), causes.RESTARTED)
                fate.survive(causes.after_kill(stat) if fate.signal else unsignalled)
                record_survival(fate)
        for process, (part, cause) in plan.spared.items():
            # One that has ended since the survey looks as if it were out of scope.
            if proc.is_running(*process.stat.identity):
                self._fate(process, part).survive(cause)
        fates = list(self._fates.values())
        uuids = {choice.gpu.uuid for choice in self._planner.targets.choices}
        for pid, held in survey.ghosts.items() if self._planner.everything else ():
            if uuids & held.keys():
                fates.append(Fate(pid, "", "", "holder", sum(held.values()), SURVIVED))
                fates[-1].survive(causes.DEAD)
        return fates

    def _result(self, before: levels.GpuFill, after: levels.GpuFill, survey: Survey) -> GpuResult:
        clean = after.is_below(self._limit)
        total = after.total_bytes or before.total_bytes
        result = GpuResult(after.label, after.uuid, total, before.used_bytes, after.used_bytes, clean)
        if self._too_full([after]) and (cause := levels.unexplained(after, self._limit, survey, bool(self._host))):
            result.cause, result.explanation, result.remedy = cause
        return result
