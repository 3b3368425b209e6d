import argparse
import multiprocessing
import pickle
import sys

from benchmarks.days.host import RULES, Day, Outcome
from benchmarks.days.scenes import draw, scene_of


def play(seed: int) -> dict[str, Outcome]:
    """Under each rule, from the first moment at which they can differ."""
    (day := Day(draw(seed))).play(None)
    saved = pickle.dumps(day)
    return {name: pickle.loads(saved).play(rule) for name, rule in RULES.items()}


def main() -> int:
    parser = argparse.ArgumentParser(description=sys.modules[__package__].__doc__)
    parser.add_argument("--days", type=int, default=10_000)
    parser.add_argument("--first-seed", type=int, default=0)
    arguments = parser.parse_args()
    seeds = range(arguments.first_seed, arguments.first_seed + arguments.days)
    with multiprocessing.Pool() as pool:
        days = pool.map(play, seeds, 20)
    print("| Rule | Hosts lost | Days with an innocent job ended | Innocent jobs ended | Faulty jobs ended |")
    print("|---|---|---|---|---|")
    for name in RULES:
        lost, innocent, guilty = zip(*(day[name] for day in days), strict=True)
        print(f"| {name} | {sum(lost)} | {sum(map(bool, innocent))} | {sum(map(len, innocent))} | {sum(guilty)} |")
    missed = {
        seed: outcome
        for seed, day in zip(seeds, days, strict=True)
        if (outcome := day["gpu-watchdogd"]).lost or outcome.innocent
    }
    print(f"\nThe first seeds that gpu-watchdogd gets wrong: {list(missed)[:20]}\n")
    faults = [scene_of(seed)+" "+draw(seed)[0].fault for seed in seeds]
    print("| What leaks | Days | Hosts lost | Days with an innocent job ended |\n|---|---|---|---|")
    for fault in sorted(set(faults)):
        ours = [day["gpu-watchdogd"] for day, kind in zip(days, faults, strict=True) if kind == fault]
        print(
            f"| {fault} | {len(ours)} | {sum(day.lost for day in ours)} | {sum(bool(day.innocent) for day in ours)} |"
        )
    return bool(missed)


if __name__ == "__main__":
    sys.exit(main())
