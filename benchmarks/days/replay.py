"""Replays generated days with real processes under the real daemon. `python -m benchmarks.days.replay SEED...`

The GPU and the host are simulated, at full size. Ordinary memory of that size cannot be had, so CUDA arrays stand for
it: NVML shows them, and the gate cannot refuse them. The day's clock runs fast, and slows as the floor nears.
"""

import argparse
import contextlib
import io
import math
import select
import sys
import time

from benchmarks.days.host import KINDS, THRESHOLDS, Day, Outcome, Running, ours
from benchmarks.days.scenes import IDLE, TOTAL, draw, scene_of
from tests.live.rig import Rig, Worker
from watchdogd.base.units import MIB, format_size
from watchdogd.config import Config
from watchdogd.host.sensors.host import Host

_TICK_S = 0.02  # of real time, for one step of the day
_LEAST_TICKS = 800  # so that the daemon, which looks once a second when all is calm, sees the day's shape
_MOST_BYTES_PER_TICK = 256 * MIB  # of growth that could fill the host
_SHORTEST_PAUSE_S = 5  # of real time, for `stop.pause`
_PROGRAM = """
    from tests.cuda import ArrayShape
    managed = cuda.managed(128 * GIB) if {hidden} else 0
    blocks = {{"gpu": [], "host": [], "graphics": [], "hidden": []}}

    def take(kind, mib):
        if kind == "gpu":
            return cuda.alloc(mib * MIB)
        if kind == "hidden":
            return cuda.touch(managed + held(kind) * MIB, mib * MIB)
        return cuda.get("cuArrayCreate_v2", ctypes.byref(ArrayShape(65536, 16 * mib, 1, 1)))

    def held(kind):
        return blocks[kind][-1][0] if blocks[kind] else 0

    def resize(sizes):
        for kind, mib in sizes.items():
            while held(kind) > mib:
                _, block = blocks[kind].pop()
                cuda.free(block) if kind == "gpu" else cuda.call("cuArrayDestroy", block)
            if held(kind) < mib:
                blocks[kind].append((mib, take(kind, mib - held(kind))))
"""


class Replay(Day):
    """A day whose jobs are processes. The daemon pauses, refuses and ends them, and the day follows."""

    def __init__(self, rig: Rig, seed: int) -> None:
        plans = draw(seed)
        super().__init__(plans)
        simulated = Day(plans)
        simulated.play(ours)
        self.now = min(plan.start for plan in plans)
        self._longest_step_s = (simulated.now - self.now) / _LEAST_TICKS
        pause_s = max(_SHORTEST_PAUSE_S, min(1, _TICK_S / self._longest_step_s) * Config.stop_pause_s)

        self._host = Host(rig.simulate(total=TOTAL, available=TOTAL - IDLE).proc_root)
        rig.start(config=f"stop.pause = '{pause_s:.0f}s'\nwarn.enabled = false\nnotices.enabled = false")
        self._workers: dict[int, Worker] = {}
        for plan in plans:
            worker = self._workers[id(plan)] = rig.worker()
            worker.run(_PROGRAM.format(hidden=plan.fault == "hidden"))
        self._asked: set[Running] = set()  # those that have yet to answer
        self.lowest_bytes = TOTAL

    def _step_s(self) -> float:
        step_s = min(super()._step_s(), self._longest_step_s)
        for each in self.running.values():
            for ramp in each.active:
                if not each.is_paused and ramp.bytes > self.available - 2 * THRESHOLDS.warn_bytes:
                    step_s = min(step_s, _MOST_BYTES_PER_TICK * ramp.seconds / abs(ramp.bytes))
        return step_s

    def _gate_room(self, job: object) -> float:
        return math.inf  # the real gate decides

    def _remove(self, each: Running) -> None:
        super()._remove(each)
        self._workers[id(each.plan)].process.kill()

    def _observe(self) -> None:
        """Have each process take its new size, and find out after a tick what has become of them."""
        for each in self.running.values():
            if each.has_changed and each not in self._asked:
                each.has_changed = False
                sizes = {kind: int(each.sizes[kind]) // MIB for kind in KINDS}
                with contextlib.suppress(AssertionError, OSError):  # it has just been ended
                    self._workers[id(each.plan)].start(f"code_of(resize, {sizes}), held('gpu')")
                    self._asked.add(each)
        time.sleep(_TICK_S)
        for each in list(self.running.values()):
            self._follow(each, self._workers[id(each.plan)])
        self.lowest_bytes = min(self.lowest_bytes, self._host.level().available)
        self._is_lost = self.lowest_bytes <= 0

    def _follow(self, each: Running, worker: Worker) -> None:
        has_answer = each in self._asked and select.select([worker.process.stdout], [], [], 0)[0]
        code = 0
        if has_answer:
            self._asked.remove(each)
            with contextlib.suppress(AssertionError):
                code, gpu_mib = worker.result()
        each.is_paused = each in self._asked
        if not worker.alive:
            self._remove(each)
            self._ended.append(each.plan)
        elif code:
            self._take(each, "gpu", gpu_mib * MIB - each.sizes["gpu"])
            self._give_up_growing(each)


def replay(seed: int) -> tuple[Outcome, int, list[str]]:
    """Return what came of a day, the least that was available, and the grounds of each stop."""
    with contextlib.redirect_stdout(io.StringIO()), Rig() as rig:
        day = Replay(rig, seed)
        outcome = day.play(lambda _: None)
        rig.stop()
        return outcome, day.lowest_bytes, [stop.details["grounds"] for stop in reversed(rig.incidents("stopped"))]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seeds", metavar="SEED", type=int, nargs="+")
    print("| Seed | Scene | Leaks | Innocent ended, simulated | In the replay | Lowest | Stops |")
    print("|---|---|---|---|---|---|---|")
    is_any_lost = False
    for seed in parser.parse_args().seeds:
        simulated = Day(draw(seed)).play(ours)
        outcome, lowest_bytes, grounds = replay(seed)
        is_any_lost |= outcome.lost
        faults = [plan.fault for plan in draw(seed) if plan.guilty]
        lists = [", ".join(names) or "-" for names in (faults, simulated.innocent, outcome.innocent)]
        cells = [str(seed), scene_of(seed), *lists, format_size(lowest_bytes), ", ".join(grounds) or "-"]
        print(f"| {' | '.join(cells)} |", flush=True)
    return int(is_any_lost)


if __name__ == "__main__":
    sys.exit(main())
