"""Draws a day of jobs. It knows how jobs behave, and nothing of how they are judged.

The healthy jobs always fit together, at their peaks. At most one job is at fault: its growth has no end.
"""

import math
import random
from dataclasses import dataclass, field
from typing import NamedTuple

from watchdogd.base.units import GIB, MIB

DAY_S = 86400.0
TOTAL = 127600524 * 1024
IDLE = 5 * GIB  # the system's own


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
    guilty: bool = False

    def burst(self, start: float, size: float, rate: float, hold_s: float) -> None:
        seconds = size / rate
        self.ramps += [Ramp(start, seconds, size, "host"), Ramp(start + seconds + hold_s, 0.2, -size, "host")]


def _between(rng: random.Random, low: float, high: float) -> float:
    """Each scale is as likely as any other."""
    return math.exp(rng.uniform(math.log(low), math.log(high)))


def _loaded(rng: random.Random, name: str, size: float) -> tuple[Plan, float]:
    """A job that starts by loading a model, in one call or from a slow disk, and when it is ready."""
    start = rng.uniform(0, DAY_S * 0.7)
    plan = Plan(name, start, start + _between(rng, 3600, 2 * DAY_S))
    own, seconds = _between(rng, 0.5 * GIB, 4 * GIB), size / _between(rng, 0.3 * GIB, 45 * GIB)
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


def _add_fault(rng: random.Random, plan: Plan) -> None:
    """From some moment on it grows without end: smoothly, or in steps that may be uneven, over hours or in seconds."""
    begins = plan.start + rng.choice([10, _between(rng, 60, 4 * 3600)])
    kinds = ["gpu"] * 5 + ["host"] * 4 + ["graphics", "hidden"]
    kind, rate = rng.choice(kinds) if plan.gpu else "host", _between(rng, 2 * MIB, 4 * GIB)
    plan.ramps = [ramp for ramp in plan.ramps if plan.gpu or ramp.start < plan.start]
    plan.guilty, plan.end, plan.name = True, math.inf, f"{plan.name} that leaks {kind}"
    if rng.random() < 0.7 or kind == "hidden":
        plan.ramps.append(Ramp(begins, TOTAL / rate, TOTAL, kind))
    else:
        step, evenly = _between(rng, 0.5 * GIB, 10 * GIB), rng.random() < 0.5
        for _ in range(int(TOTAL / step) + 1):
            plan.ramps.append(Ramp(begins, min(step / rate, step / (2 * GIB)), step, kind))
            begins += step / rate * (1 if evenly else rng.expovariate(1))


def draw(seed: int) -> list[Plan]:
    rng, plans = random.Random(seed), []
    room = TOTAL - IDLE - _between(rng, 2 * GIB, 40 * GIB)
    for _ in range(12):
        plan = rng.choice([trainer, trainer, server, server, notebook, notebook, build])(rng)
        if (
            plan.peak
            + sum(p.peak for p in plans if p.start < plan.end and plan.start < p.end + DAY_S * (p is plans[0]))
            <= room
        ):
            plans.append(plan)
    if rng.random() < 0.9:
        _add_fault(rng, plans[0])
    return plans
