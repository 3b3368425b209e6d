"""Plays a day on a simulated clock, with the gate's arithmetic and one rule for whom to end."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

from benchmarks.days.scenes import DAY_S, IDLE, TOTAL, Plan, Ramp
from watchdogd.base.proc import Stat
from watchdogd.config import Config
from watchdogd.daemon.gate.rules import margin_bytes
from watchdogd.daemon.stop.blame import growth_at_refusal
from watchdogd.daemon.stop.inquiry import inquire, likeliest_first, trial_for
from watchdogd.daemon.stop.judge import Action, Decision, Judge, Past
from watchdogd.daemon.view.forecast import is_growing
from watchdogd.daemon.view.trend import Trend, last_stretch
from watchdogd.host.model import Footprint, GpuUse, Job, Process
from watchdogd.host.sensors.host import Level, Pressure
from watchdogd.host.thresholds import Thresholds

THRESHOLDS = Thresholds.of(Config(), TOTAL, True)
_NO_PRESSURE = Pressure(0, 0)
KINDS = ("gpu", "graphics", "host", "hidden")
NVML_S = 0.5
LATENCY_S = 0.02  # from a decision to its effect


class Outcome(NamedTuple):
    lost: bool
    innocent: list[str]
    guilty_ended: bool


class Running:
    def __init__(self, plan: Plan, pid: int) -> None:
        self.plan, self.waiting = plan, sorted(plan.ramps, reverse=True)
        self.active: list[Ramp] = []
        self.sizes = dict.fromkeys(KINDS, 0.0)
        process = Process(
            Stat(pid, plan.name, "S", 1, pid, pid, -1, 0, 1, 0, False), gpu=GpuUse() if plan.gpu else None
        )
        self.job = process.job = Job(process, [process])
        self.counted, self.listed, self.paused, self.changed = Footprint(), 0.0, False, False


class Day:
    """Time moves in steps that shrink as the floor nears, to the daemon's own pace."""

    def __init__(self, plans: list[Plan]) -> None:
        self.now, self.lost, self._fault_has_gone = 0.0, False, False
        self.coming = sorted(plans, key=lambda plan: -plan.start)
        self.running: dict[Job, Running] = {}
        self.ended: list[Plan] = []
        self.available: float = TOTAL - IDLE
        self.trend, self.past = Trend(THRESHOLDS, Level(TOTAL - IDLE), _NO_PRESSURE), Past()
        self._pids, self._listed_at = itertools.count(100), 0.0

    def play(self, rule: "Callable[[Day], None] | None") -> Outcome:
        """With no rule, until one is first needed. Once the faulty job has gone none can be, as the others fit."""
        while self.now < DAY_S and not self.lost and not self._fault_has_gone:
            if self.available < THRESHOLDS.reserve_bytes:
                if not rule:
                    break
                rule(self)
            self.advance(self._step_s())
        return Outcome(self.lost, [p.name for p in self.ended if not p.guilty], any(p.guilty for p in self.ended))

    def _remove(self, each: Running) -> None:
        del self.running[each.job]
        self.available += sum(each.sizes.values())
        self._fault_has_gone = not any(plan.guilty for plan in [*self.coming, *(other.plan for other in self.running.values())])

    def _step_s(self) -> float:
        jobs = self.running.values()
        ramps = [ramp for each in jobs for ramp in each.active]
        edges = [DAY_S, *(plan.start for plan in self.coming[-1:]), *(each.plan.end for each in jobs)]
        edges += [each.waiting[-1].start for each in jobs if each.waiting]
        step_s = min(edges) - self.now
        for ramp in ramps:
            # About as fine as the daemon's thinned record. With room to spare, a burst's middle matters to nobody.
            grain_s = max(self.now - ramp.start, ramp.seconds / 50) / 8
            if ramp.kind != "gpu" and ramp.bytes < self.available - 2 * THRESHOLDS.warn_bytes and ramp.seconds < 60:
                grain_s = ramp.seconds
            step_s = min(step_s, max(0.1, grain_s), ramp.start + ramp.seconds - self.now)
        if rate := sum(ramp.bytes / ramp.seconds for ramp in ramps if ramp.bytes > 0):
            above = self.available - THRESHOLDS.reserve_bytes
            step_s = min(step_s, max(above / 2, THRESHOLDS.noise_bytes / 2) / rate)
        return max(step_s, 0.004)

    def advance(self, seconds: float) -> None:
        before, self.now = self.now, self.now + seconds
        while self.coming and self.coming[-1].start <= self.now:
            each = Running(self.coming.pop(), next(self._pids))
            self.running[each.job] = each
        for each in list(self.running.values()):
            if each.plan.end <= self.now:
                self._remove(each)
            elif each.paused:
                each.active, each.waiting = (
                    [r._replace(start=r.start + seconds) for r in rs] for rs in (each.active, each.waiting)
                )
            elif each.active or (each.waiting and each.waiting[-1].start <= self.now):
                self._grow(each, before)
        self.lost |= self.available <= 0
        self._observe()

    def _grow(self, each: Running, before: float) -> None:
        while each.waiting and each.waiting[-1].start <= self.now:
            each.active.append(each.waiting.pop())
        for ramp in list(each.active):
            change = ramp.at(self.now) - ramp.at(before)
            if ramp.kind == "gpu" and change > 0 and change > (room := self._gate_room(each.job)):
                self._take(each, "gpu", max(0, room))
                return self._refuse(each, ramp)
            self._take(each, ramp.kind, max(change, -each.sizes[ramp.kind]))
        each.active = [ramp for ramp in each.active if ramp.start + ramp.seconds > self.now]
        return None

    def _take(self, each: Running, kind: str, size: float) -> None:
        each.sizes[kind] += size
        self.available -= size
        each.changed = True

    def _gate_room(self, job: Job) -> float:
        room = self.available - THRESHOLDS.reserve_bytes
        near = room < THRESHOLDS.warn_bytes
        return room - (margin_bytes("normal", is_growing(self.now, job, THRESHOLDS), THRESHOLDS) if near else 0)

    def _refuse(self, each: Running, ramp: Ramp) -> None:
        """Most programs exit. A notebook keeps what it has, and so does half of what leaks: it catches the error."""
        self._observe()
        each.job.growth_at_refusal = growth_at_refusal(self.now, each.job, self.trend)
        each.active.remove(ramp)
        each.waiting = [later for later in each.waiting if later.kind != "gpu"]
        if not (each.plan.survives_refusal or (each.plan.guilty and int(each.plan.start) % 2)):
            self._remove(each)

    def _observe(self) -> None:
        asked = self.now - self._listed_at >= NVML_S
        self._listed_at = self.now if asked else self._listed_at
        available = self.available
        self.trend.observe(self.now, Level(max(0, int(available))), _NO_PRESSURE)
        for each in (each for each in self.running.values() if each.changed):
            each.listed = each.sizes["graphics"] if asked else each.listed
            each.changed = each.listed != each.sizes["graphics"]
            counted = Footprint(int(each.sizes["gpu"]), int(each.listed), int(each.sizes["host"]))
            # A job with no GPU is found late, and what it has by then is no growth.
            if counted != each.counted and (
                each.plan.gpu
                or available < 2 * THRESHOLDS.warn_bytes
                or counted.total > TOTAL / 10
                or each.job.growth.total
            ):
                each.job.growth.add(self.now, counted.minus(each.counted))
            each.counted = counted

    def end(self, job: Job) -> None:
        self.advance(LATENCY_S)
        if each := self.running.get(job):
            self._remove(each)
            self.ended.append(each.plan)
        self.past = self.past.after_stop(self.now)


def ours(day: Day) -> None:
    judge = Judge(day.now, day.trend, list(day.running), day.past, gated=True)
    decision = judge.emergency()
    day.past = judge.remember([decision] if decision else [])
    if decision and decision.action == Action.STOP and decision.job:
        day.end(decision.job)
    elif decision and decision.action == Action.INQUIRE and (job := _inquire(day, decision)):
        day.end(job)


def _inquire(day: Day, decision: Decision) -> Job | None:
    if not (trial := trial_for(decision.bytes_per_s, day.trend)):
        return None
    steps = inquire(likeliest_first(day.running, decision.candidates), None)
    try:
        paused = next(steps)
        while True:
            day.advance(LATENCY_S / 2)
            for each in day.running.values():
                each.paused = each.job in paused
            until, before = day.now + trial.seconds, day.available
            while day.now < until and before - day.available < trial.bytes:
                day.advance(max(0.004, min(trial.seconds / 16, trial.bytes / decision.bytes_per_s / 2)))
            paused = steps.send(before - day.available >= trial.bytes)
    except StopIteration as end:
        return end.value.job
    finally:
        for each in day.running.values():
            each.paused = False


def _at_the_floor(score: Callable[[Day, Running], float]) -> Callable[[Day], None]:
    def rule(day: Day) -> None:
        if day.available < THRESHOLDS.floor_bytes * 1.5:
            day.end(max(day.running.values(), key=lambda each: score(day, each)).job)

    return rule


def _last_growth(day: Day, each: Running) -> float:
    since, _ = last_stretch(
        zip(reversed(day.trend.spare.times), reversed(day.trend.spare.values), strict=True),
        day.available,
        THRESHOLDS.margin_bytes * 2,
    )
    return each.job.growth.since(since or day.now).total


RULES: dict[str, Callable[[Day], None]] = {
    "gpu-watchdogd": ours,
    "largest RSS": _at_the_floor(lambda _, each: each.sizes["host"] / each.plan.processes),
    "largest total": _at_the_floor(lambda _, each: each.counted.total),
    "grew last": _at_the_floor(_last_growth),
}
