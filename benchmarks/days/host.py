"""Plays a day on a simulated clock, with the gate's arithmetic and one rule for whom to end."""

import itertools
import math
import random
from collections.abc import Callable
from typing import NamedTuple

from benchmarks.days.scenes import DAY_S, IDLE, TOTAL, Plan, Ramp
from watchdogd.base.proc import Stat
from watchdogd.base.units import MIB
from watchdogd.config import Config
from watchdogd.daemon.gate.rules import margin_bytes
from watchdogd.daemon.stop.blame import Standing, largest, runs
from watchdogd.daemon.stop.judge import Scene, StopJudge
from watchdogd.daemon.view.forecast import is_growing
from watchdogd.daemon.view.trend import Trend, last_stretch
from watchdogd.host.model import Footprint, GpuUse, Job, Process
from watchdogd.host.sensors.host import Level, Pressure
from watchdogd.host.thresholds import Thresholds

THRESHOLDS = Thresholds.of(Config(), TOTAL, True)
KINDS = ("gpu", "graphics", "host", "hidden")
NVML_S = 0.5  # between two of its answers
LATENCY_S = 0.02  # from a decision to its effect
_JITTER_BYTES = 8 * MIB  # how far a reading of the host may be off
_SHORTEST_STEP_S = 0.004
_NO_PRESSURE = Pressure(0, 0)


class Outcome(NamedTuple):
    lost: bool
    innocent: list[str]  # the names of those that were ended
    innocent_paused_s: float  # the longest that any was paused, in all


class Running:
    """A job that has started, and what the daemon knows of it."""

    def __init__(self, plan: Plan, pid: int) -> None:
        self.plan = plan
        self.waiting = sorted(plan.ramps, reverse=True)
        self.active: list[Ramp] = []
        self.sizes = dict.fromkeys(KINDS, 0.0)
        stat = Stat(pid, plan.name, "S", 1, pid, pid, -1, 0, 1, 0, False)
        self.process = Process(stat, gpu=GpuUse() if plan.gpu else None)
        self.job = self.process.job = Job(self.process, [self.process])
        self.counted = Footprint()
        self.listed_bytes = 0.0  # its graphics memory, at NVML's last answer
        self.has_changed = False
        self.is_paused = False
        self.paused_s = 0.0  # its own clock is this far behind the host's

    def next_edge(self) -> float:
        """Return when it next starts to grow, or ends."""
        own_time = min(self.plan.end, self.waiting[-1].start) if self.waiting else self.plan.end
        return own_time + self.paused_s


class Day:
    """Time moves in steps that shrink as the floor nears, to the daemon's own pace."""

    def __init__(self, plans: list[Plan]) -> None:
        self.now = 0.0
        self.coming = sorted(plans, key=lambda plan: -plan.start)
        self.running: dict[Job, Running] = {}
        self.available: float = TOTAL - IDLE
        self.trend = Trend(THRESHOLDS, Level(TOTAL - IDLE), _NO_PRESSURE)
        self.judge = StopJudge(self.trend)
        self.open_since: float | None = None  # the last event of a shortage that the judge has open
        self._started: list[Running] = []
        self._ended: list[Plan] = []
        self._faults_left = sum(plan.guilty for plan in plans)
        self._is_lost = False
        self._pids = itertools.count(100)
        self._listed_at = 0.0
        self._rng = random.Random(len(plans))

    def play(self, rule: "Callable[[Day], None] | None") -> Outcome:
        """Play until the faulty jobs have gone, since the others fit. With no rule, stop when one is first needed."""
        while self.now < DAY_S and not self._is_lost and self._faults_left:
            if self.available < THRESHOLDS.reserve_bytes or self.open_since is not None:
                if not rule:
                    break
                rule(self)
            else:
                self.judge.falls.observe(self.now, self.jobs)
            self.advance(self._step_s())
        return Outcome(
            lost=self._is_lost,
            innocent=[plan.name for plan in self._ended if not plan.guilty],
            innocent_paused_s=max((each.paused_s for each in self._started if not each.plan.guilty), default=0),
        )

    @property
    def jobs(self) -> list[Job]:
        """The jobs that the daemon has found."""
        return [job for job, each in self.running.items() if each.process.footprint]

    def _remove(self, each: Running) -> None:
        del self.running[each.job]
        self.available += sum(each.sizes.values())
        self._faults_left -= each.plan.guilty

    def _step_s(self) -> float:
        awake = [each for each in self.running.values() if not each.is_paused]
        edges = [DAY_S, *(plan.start for plan in self.coming[-1:]), *(each.next_edge() for each in awake)]
        step_s = min(edges) - self.now
        rate = 0.0
        for each in awake:
            for ramp in each.active:
                age_s = self.now - each.paused_s - ramp.start
                # About as fine as the daemon's thinned record. With room to spare, a burst's middle matters to nobody.
                grain_s = max(age_s, ramp.seconds / 50) / 8
                has_room = ramp.bytes < self.available - 2 * THRESHOLDS.warn_bytes
                if ramp.kind != "gpu" and has_room and ramp.seconds < 60:
                    grain_s = ramp.seconds
                step_s = min(step_s, max(0.1, grain_s), ramp.seconds - age_s)
                rate += max(0, ramp.bytes / ramp.seconds)
        if rate:
            above_bytes = self.available - THRESHOLDS.reserve_bytes
            step_s = min(step_s, max(above_bytes / 2, THRESHOLDS.noise_bytes / 4) / rate)
        if self.open_since is not None:
            step_s = min(step_s, max(0.01, (self.now - self.open_since) / 4))
        return max(step_s, _SHORTEST_STEP_S)

    def advance(self, seconds: float) -> None:
        self.now += seconds
        while self.coming and self.coming[-1].start <= self.now:
            each = Running(self.coming.pop(), next(self._pids))
            self.running[each.job] = each
            self._started.append(each)
        for each in list(self.running.values()):
            own_time = self.now - each.paused_s
            if each.is_paused:
                each.paused_s += seconds
            elif each.plan.end <= own_time:
                self._remove(each)
            else:
                self._grow(each, own_time - seconds, own_time)
        self._is_lost |= self.available <= 0
        self._observe()

    def _grow(self, each: Running, since: float, until: float) -> None:
        while each.waiting and each.waiting[-1].start <= until:
            each.active.append(each.waiting.pop())
        for ramp in list(each.active):
            change = ramp.at(until) - ramp.at(since)
            if ramp.kind == "gpu" and change > 0 and change > (room := self._gate_room(each.job)):
                self._take(each, "gpu", max(0, room))
                self._refuse(each, change - max(0, room))
                return
            self._take(each, ramp.kind, max(change, -each.sizes[ramp.kind]))
        each.active = [ramp for ramp in each.active if ramp.start + ramp.seconds > until]

    def _take(self, each: Running, kind: str, size: float) -> None:
        each.sizes[kind] += size
        self.available -= size
        each.has_changed = True

    def _gate_room(self, job: Job) -> float:
        room = self.available - THRESHOLDS.reserve_bytes
        if room >= THRESHOLDS.warn_bytes:
            return room
        return room - margin_bytes("normal", is_growing(self.now, job, THRESHOLDS), THRESHOLDS)

    def _refuse(self, each: Running, asked_bytes: float) -> None:
        self._observe()
        each.job.record_refusal(largest(runs(each.job.growth.peaks, self.now)), math.ceil(asked_bytes))
        self._give_up_growing(each)

    def _give_up_growing(self, each: Running) -> None:
        """Most programs exit. A notebook keeps what it has, and so does half of what leaks: it catches the error."""
        each.active = [ramp for ramp in each.active if ramp.kind != "gpu"]
        each.waiting = [ramp for ramp in each.waiting if ramp.kind != "gpu"]
        catches_error = each.plan.guilty and int(each.plan.start + each.plan.peak) % 2
        if not each.plan.survives_refusal and not catches_error:
            self._remove(each)

    def _observe(self) -> None:
        reading = self.available + self._rng.uniform(-_JITTER_BYTES, _JITTER_BYTES)
        self.trend.observe(self.now, Level(max(0, int(reading))), _NO_PRESSURE)
        nvml_answers = self.now - self._listed_at >= NVML_S
        if nvml_answers:
            self._listed_at = self.now
        for each in self.running.values():
            if each.has_changed:
                self._count(each, nvml_answers)

    def _count(self, each: Running, nvml_answers: bool) -> None:
        if nvml_answers:
            each.listed_bytes = each.sizes["graphics"]
        each.has_changed = each.listed_bytes != each.sizes["graphics"]
        counted = Footprint(int(each.sizes["gpu"]), int(each.listed_bytes), int(each.sizes["host"]))
        # A job with no GPU is found late, and what it has by then is no growth.
        is_noticed = self.available < 2 * THRESHOLDS.warn_bytes or counted.total > TOTAL / 10
        if each.plan.gpu or is_noticed or each.process.footprint:
            each.job.growth.add(self.now, counted.minus(each.counted))
            each.process.footprint = counted
        each.counted = counted

    def pause(self, jobs: list[Job]) -> None:
        """Have these jobs paused, and no others. A pause takes a moment to take hold."""
        if any(not self.running[job].is_paused for job in jobs):
            self.advance(LATENCY_S)
        for job, each in self.running.items():
            if each.is_paused != (job in jobs):
                each.is_paused = job in jobs
                self.open_since = self.now

    def end(self, job: Job) -> None:
        self.advance(LATENCY_S)
        if each := self.running.get(job):
            self._remove(each)
            self._ended.append(each.plan)
        self._observe()


def ours(day: Day) -> None:
    """Do what the judge says. Every job may be ended, has the same priority, and is at work."""
    jobs = day.jobs
    work = dict.fromkeys(jobs, 1.0)
    scene = Scene(
        day.now, jobs, True, lambda _: Standing(may_end=True), lambda: work, Config.stop_pause_s, lambda: True
    )
    day.judge.observe(scene)
    ruling = day.judge.rule(scene)
    day.pause(ruling.paused if ruling else [])
    if not ruling or ruling.is_over:
        day.open_since = None
    elif ruling.verdict:
        day.end(ruling.verdict.victim)
        day.judge.start_afresh(day.now)
        day.pause([])
    elif ruling.fall.until == scene.now:
        day.open_since = day.now


def _at_the_floor(score: Callable[[Day, Running], float]) -> Callable[[Day], None]:
    def rule(day: Day) -> None:
        if day.available < THRESHOLDS.floor_bytes * 1.5:
            day.end(max(day.running.values(), key=lambda each: score(day, each)).job)

    return rule


def _last_growth(day: Day, each: Running) -> float:
    newest_first = day.trend.available_with_swap.newest_first()
    since, _ = last_stretch(newest_first, day.available, THRESHOLDS.margin_bytes * 2)
    return each.job.growth.change_since(since or day.now).total


RULES: dict[str, Callable[[Day], None]] = {
    "gpu-watchdogd": ours,
    "largest RSS": _at_the_floor(lambda _, each: each.sizes["host"] / each.plan.processes),
    "largest total": _at_the_floor(lambda _, each: each.counted.total),
    "grew last": _at_the_floor(_last_growth),
}
