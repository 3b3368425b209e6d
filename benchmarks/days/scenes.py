"""Draws a day of jobs. It knows how jobs behave, and nothing of how they are judged.

The healthy jobs always fit together at their peaks, with at least 2 GiB to spare. A faulty job's growth has no end.
"""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from watchdogd.base.units import GIB, MIB

DAY_S = 86400.0
TOTAL = 127600524 * 1024
IDLE = 5 * GIB  # the system's own
_LEAST_SPARE = 2 * GIB


class Ramp(NamedTuple):
    """A change in one kind of memory, spread evenly over some time."""

    start: float
    seconds: float
    bytes: float
    kind: str  # gpu, which passes the gate; graphics, which only NVML sees; hidden, which nothing sees; or host

    def at(self, now: float) -> float:
        return self.bytes * min(1.0, max(0.0, (now - self.start) / self.seconds))


@dataclass
class Plan:
    name: str
    start: float
    end: float
    ramps: list[Ramp] = field(default_factory=list)
    peak: float = 0
    gpu: bool = True
    survives_refusal: bool = False
    processes: int = 1  # that share its host memory
    fault: str = ""  # the kind of memory that it leaks, if any

    @property
    def guilty(self) -> bool:
        return bool(self.fault)

    def burst(self, start: float, size: float, rate: float, hold_s: float) -> None:
        seconds = size / rate
        self.ramps += [Ramp(start, seconds, size, "host"), Ramp(start + seconds + hold_s, 0.2, -size, "host")]


def _between(rng: random.Random, low: float, high: float) -> float:
    """Each scale is as likely as any other."""
    return math.exp(rng.uniform(math.log(low), math.log(high)))


def _loaded(rng: random.Random, name: str, size: float, start: float | None = None) -> tuple[Plan, float]:
    """Draw a job that starts by loading a model, in one call or from a slow disk. Return it and when it is ready."""
    if start is None:
        start = rng.uniform(0, DAY_S * 0.7)
    plan = Plan(name, start, start + _between(rng, 3600, 2 * DAY_S))
    own = _between(rng, 0.5 * GIB, 4 * GIB)
    seconds = size / _between(rng, 0.3 * GIB, 45 * GIB)
    plan.ramps += [Ramp(start, 8, own, "host"), Ramp(start + 8, seconds, size, "gpu")]
    plan.peak = own + size
    return plan, start + 8 + seconds


def trainer(rng: random.Random) -> Plan:
    plan, now = _loaded(rng, "trainer", _between(rng, 8 * GIB, 70 * GIB))
    size, every_s = _between(rng, GIB, 12 * GIB), _between(rng, 600, 3600)
    plan.peak += size
    if rng.random() < 0.3:  # a buffer that takes hours to fill
        plan.ramps.append(Ramp(now, _between(rng, 1800, 8 * 3600), _between(rng, GIB, 8 * GIB), "host"))
        plan.peak += plan.ramps[-1].bytes
    while (now := now + every_s) < min(plan.end, DAY_S):
        plan.burst(now, size, _between(rng, 0.3 * GIB, 3 * GIB), rng.uniform(2, 20))
    return plan


def server(rng: random.Random) -> Plan:
    """Its caches warm up, and each wave of requests takes a little for a while."""
    plan, now = _loaded(rng, "server", _between(rng, 8 * GIB, 100 * GIB))
    warm, wave = _between(rng, 0.2 * GIB, 3 * GIB), _between(rng, 0.1 * GIB, GIB)
    plan.ramps.append(Ramp(now, _between(rng, 300, 7200), warm, "host"))
    plan.peak += warm + wave
    while (now := now + 60 + rng.expovariate(1 / 1800)) < min(plan.end, DAY_S):
        plan.burst(now, wave * rng.random() + MIB, 0.2 * GIB, rng.uniform(5, 40))
    return plan


def notebook(rng: random.Random) -> Plan:
    """Its user loads and drops things, minutes or hours apart."""
    plan, now = _loaded(rng, "notebook", _between(rng, 0.3 * GIB, 4 * GIB))
    plan.survives_refusal, base, kept = True, plan.peak, []
    for _ in range(rng.randrange(12)):
        now += _between(rng, 60, 7200)
        if kept and rng.random() < 0.4:
            plan.ramps.append(
                (dropped := kept.pop(rng.randrange(len(kept))))._replace(start=now, bytes=-dropped.bytes, seconds=0.2)
            )
        else:
            size = _between(rng, 0.2 * GIB, 16 * GIB)
            kept.append(Ramp(now, size / _between(rng, 0.5 * GIB, 5 * GIB), size, rng.choice(["gpu", "host"])))
            plan.ramps.append(kept[-1])
        plan.peak = max(plan.peak, base + sum(ramp.bytes for ramp in kept))
    return plan


def build(rng: random.Random) -> Plan:
    start, compilers = rng.uniform(0, DAY_S), rng.choice([4, 6, 16])
    plan = Plan("build", start, start, gpu=False, processes=compilers, peak=compilers * _between(rng, 0.2 * GIB, GIB))
    for _ in range(rng.randrange(1, 8)):
        seconds = rng.uniform(10, 60)
        plan.burst(plan.end, plan.peak, plan.peak / seconds, 1)
        plan.end += seconds + 2
    return plan


class Fault(NamedTuple):
    begins: float
    bytes_per_s: float
    kind: str


def _fault(rng: random.Random, plan: Plan) -> Fault:
    """Draw growth that begins with the job or hours later, and fills the host in hours or in seconds."""
    begins = plan.start + rng.choice([10, _between(rng, 60, 4 * 3600)])
    kinds = ["gpu"] * 5 + ["host"] * 4 + ["graphics", "hidden"]
    kind = rng.choice(kinds) if plan.gpu else "host"
    return Fault(begins, _between(rng, 2 * MIB, 4 * GIB), kind)


def _add_fault(rng: random.Random, plan: Plan, fault: Fault) -> None:
    """Make the job grow without end: smoothly, or in steps that may be uneven."""
    begins, rate, kind = fault
    if not plan.gpu:
        plan.ramps = []
    plan.fault = kind
    plan.end = math.inf
    if rng.random() < 0.7 or kind == "hidden":
        plan.ramps.append(Ramp(begins, TOTAL / rate, TOTAL, kind))
        return
    step = _between(rng, 0.5 * GIB, 10 * GIB)
    evenly = rng.random() < 0.5
    for _ in range(int(TOTAL / step) + 1):
        plan.ramps.append(Ramp(begins, min(step / rate, step / (2 * GIB)), step, kind))
        begins += step / rate * (1 if evenly else rng.expovariate(1))


def _room(rng: random.Random) -> float:
    """Draw how much the healthy jobs may take together."""
    return TOTAL - IDLE - _between(rng, _LEAST_SPARE, 40 * GIB)


def _any_job(rng: random.Random) -> Plan:
    return rng.choice([trainer, trainer, server, server, notebook, notebook, build])(rng)


def _with_neighbours(rng: random.Random, plans: list[Plan], room: float) -> list[Plan]:
    """Add as many of a dozen more jobs as fit beside these."""
    for _ in range(12):
        plan = _any_job(rng)
        taken = sum(other.peak for other in plans if other.start < plan.end and plan.start < other.end)
        if plan.peak + taken <= room:
            plans.append(plan)
    return plans


def _job_that_fits(rng: random.Random, room: float) -> Plan:
    while (plan := _any_job(rng)).peak > room:
        pass
    return plan


def _small_job(rng: random.Random, start: float) -> tuple[Plan, float]:
    return _loaded(rng, "small job", _between(rng, 0.3 * GIB, 4 * GIB), start)


def _filler(rng: random.Random, start: float, room: float) -> tuple[Plan, float]:
    """Draw a server that loads as much as there is room for, and is then flat."""
    plan, ready = _loaded(rng, "flat server", room - 4 * GIB, start)
    plan.ramps.append(Ramp(start, 8, room - plan.peak, "host"))
    plan.peak = room
    plan.end = DAY_S
    return plan, ready


def shared_host(rng: random.Random) -> list[Plan]:
    """Several people's jobs. On nine days in ten, one is faulty."""
    room = _room(rng)
    first = _job_that_fits(rng, room)
    if rng.random() < 0.9:
        _add_fault(rng, first, _fault(rng, first))
    return _with_neighbours(rng, [first], room)


def little_room(rng: random.Random) -> list[Plan]:
    """A server leaves a few GiB. One job takes and frees a batch every few seconds, and another leaks."""
    spare = _between(rng, _LEAST_SPARE, 6 * GIB)
    batch = _between(rng, 0.2 * GIB, 4 * GIB)
    healthy, ready = _small_job(rng, 3600)
    leaker, _ = _small_job(rng, rng.uniform(600, 3600))
    filler, _ = _filler(rng, 0, TOTAL - IDLE - spare - batch - healthy.peak - leaker.peak)
    every_s = _between(rng, 2, 20)
    rate = _between(rng, 10 * MIB, GIB)
    begins = ready + every_s * rng.uniform(1, 20)
    _add_fault(rng, leaker, _fault(rng, leaker)._replace(begins=begins, bytes_per_s=rate))
    while ready < begins + 2 * (spare + batch) / rate + 300:
        healthy.burst(ready, batch, batch / (every_s * 0.4), every_s * 0.2)
        ready += every_s
    return [leaker, healthy, filler]


def jobs_come_and_go(rng: random.Random) -> list[Plan]:
    """A queue runs short jobs back to back on a shared host, while another job leaks."""
    size = _between(rng, GIB, 24 * GIB)
    room = _room(rng) - size - 4 * GIB
    leaker = _job_that_fits(rng, room)
    fault = _fault(rng, leaker)
    _add_fault(rng, leaker, fault)
    plans = _with_neighbours(rng, [leaker], room)
    queued_jobs = 12
    work_s = max(5, TOTAL / fault.bytes_per_s / queued_jobs)
    start = max(0, fault.begins - 2 * work_s)
    for _ in range(queued_jobs):
        plan, ready = _loaded(rng, "short job", size, start)
        plan.end = ready + work_s * rng.uniform(0.5, 1.5)
        plans.append(plan)
        start = plan.end + 1
    return plans


def two_culprits(rng: random.Random) -> list[Plan]:
    """Two jobs on a shared host leak at once, half of the time in the same way."""
    room = _room(rng)
    first = _job_that_fits(rng, room - 8 * GIB)
    fault = _fault(rng, first)
    _add_fault(rng, first, fault)
    second, _ = _small_job(rng, max(0, fault.begins - _between(rng, 30, 3600)))
    kind = rng.choice([fault.kind, _fault(rng, second).kind])
    rate = min(4 * GIB, fault.bytes_per_s * _between(rng, 1 / 4, 4))
    _add_fault(rng, second, Fault(fault.begins + rng.uniform(0, 10), rate, kind))
    return _with_neighbours(rng, [first, second], room)


def load_just_ended(rng: random.Random) -> list[Plan]:
    """A server's load leaves a few GiB, and its caches warm up. Within two minutes a small job begins to leak."""
    leaker, _ = _small_job(rng, 0)
    spare = _between(rng, _LEAST_SPARE, 10 * GIB)
    warm = _between(rng, 0.2 * GIB, 3 * GIB)
    loader, ready = _filler(rng, _between(rng, 60, 3600), TOTAL - IDLE - spare - warm - leaker.peak)
    loader.ramps.append(Ramp(ready, _between(rng, 300, 7200), warm, "host"))
    loader.peak += warm
    _add_fault(rng, leaker, _fault(rng, leaker)._replace(begins=ready + _between(rng, 0.1, 120)))
    return [leaker, loader]


SCENES: tuple[Callable[[random.Random], list[Plan]], ...] = (
    shared_host,
    little_room,
    jobs_come_and_go,
    two_culprits,
    load_just_ended,
)


def scene_of(seed: int) -> str:
    return SCENES[seed % len(SCENES)].__name__.replace("_", " ")


def draw(seed: int) -> list[Plan]:
    """Draw a day. The scenes take turns, and a faulty job comes first."""
    return SCENES[seed % len(SCENES)](random.Random(seed))
