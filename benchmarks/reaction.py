"""From crossing the floor to the grower being frozen, beside earlyoom's time to its signal. Runs in the guest."""

import argparse
import random
import statistics
import sys
import tempfile
from pathlib import Path

from tests.vm.harness.guest import Guest
from tests.vm.installed import installed_image
from tests.vm.scene import AS_WORKER, GPU, GPU_ENV, OURS, Stage, wait_for

# Both guards act at earlyoom's default, 10 % of RAM, where the guest is not yet slowed by reclaim.
CONFIG = "memory.reserve = '20%'\nprotect.names = ['dash']"
TARGET = 1 / 5
MOST_TRIES = 8


def trial(stage: Stage, floor_kib: int, rest_s: float) -> float | None:
    """Milliseconds, or None if the grower was frozen before it reached the floor."""
    guest = stage.guest
    for _ in range(MOST_TRIES):
        result = guest.run(f"{GPU_ENV} {AS_WORKER} trial {floor_kib} {int(rest_s * 1000)}; exit $?", 300).stdout.strip()
        wait_for(lambda: guest.run("pgrep -f 'py-sp[y]|collect.nativ[e]'", check=False).status, "the dumps to end")
        if result != "spoilt":
            return None if result == "before" else float(result)
        print(f"{stage.guard}: repeating a trial, as the floor was crossed during its rest", file=sys.stderr)
    sys.exit(f"{stage.guard}: the host keeps crossing the floor while the grower rests")


def measure(stage: Stage, trials: int, rests_s: list[float]) -> dict[tuple[float, str], list[float | None]]:
    floor_kib = stage.guest.meminfo()["MemTotal"] // 10240
    results = {}
    for guard in ("earlyoom", OURS):
        stage.use(guard)
        stage.assert_one_guard()
        for rest_s in rests_s:
            phases = random.Random(1)
            rests = [rest_s and rest_s + phases.random() for _ in range(trials)]
            results[rest_s, guard] = [trial(stage, floor_kib, rest) for rest in rests]
            print(f"{guard}, rest {rest_s:g} s: {results[rest_s, guard]}", file=sys.stderr, flush=True)
    return results


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.reaction", description=__doc__)
    parser.add_argument("--trials", type=int, default=11)
    parser.add_argument("--rest", type=float, nargs="+", default=[0, 1], help="Seconds spent just above the floor.")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, Guest(installed_image(), Path(folder), memory_mib=640) as guest:
        stage = Stage(guest, "none", CONFIG)
        guest.run(f"cc -O2 /opt/project/benchmarks/reaction.c {GPU}/lib/libcuda.so.1 -o /usr/local/bin/trial")
        results = measure(stage, options.trials, options.rest)
    print("| Growth | Guard | Median | Worst | Stopped before the floor |\n|---|---|---|---|---|")
    missed = False
    for rest_s in options.rest:
        figures = {}
        for guard in ("earlyoom", OURS):
            times = [time or 0.0 for time in results[rest_s, guard]]
            median, worst = figures[guard] = statistics.median(times), max(times)
            early = f"{results[rest_s, guard].count(None)} of {len(times)}"
            growth = f"Sudden, after {rest_s:g} s at rest" if rest_s else "Steady"
            print(f"| {growth} | {guard} | {median:.0f} ms | {worst:.0f} ms | {early} |")
        missed |= any(ours > theirs * TARGET for ours, theirs in zip(figures[OURS], figures["earlyoom"], strict=True))
    print(f"\nThe target, a fifth of earlyoom's median and worst, is {'MISSED' if missed else 'met'}.")
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
