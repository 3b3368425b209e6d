import argparse
import multiprocessing
import pickle
import sys
from collections.abc import Iterable, Sequence
from functools import partial

from benchmarks.days.host import RULES, Day, Outcome
from benchmarks.days.parts import WITHOUT
from benchmarks.days.scenes import draw, scene_of

OURS = "gpu-watchdogd"
_MOST_WRONG_PER_DAY = 10 / 10_000  # the goal, beside no host lost
_LONG_PAUSE_S = 60


def play(with_parts: bool, seed: int) -> dict[str, Outcome]:
    """Play a day under each rule, from the first moment at which they can differ."""
    day = Day(draw(seed))
    day.play(None)
    saved = pickle.dumps(day)
    outcomes = {name: pickle.loads(saved).play(rule) for name, rule in RULES.items()}
    if with_parts:
        for name, left_out in WITHOUT.items():
            with left_out():
                outcomes[f"without {name}"] = pickle.loads(saved).play(RULES[OURS])
    return outcomes


def print_table(title: str, rows: Iterable[tuple[str, Sequence[Outcome]]]) -> None:
    print(f"\n| {title} | Days | Hosts lost | Innocent ended | Innocent paused over {_LONG_PAUSE_S} s |")
    print("|---|---|---|---|---|")
    for name, days in rows:
        lost = sum(day.lost for day in days)
        ended = sum(bool(day.innocent) for day in days)
        paused = sum(day.innocent_paused_s > _LONG_PAUSE_S for day in days)
        print(f"| {name} | {len(days)} | {lost} | {ended} | {paused} |")


def kind_of(seed: int) -> str:
    faults = {plan.fault for plan in draw(seed) if plan.guilty}
    if not faults:
        return "nothing"
    return "memory that no figure shows" if "hidden" in faults else "memory that is measured"


def main() -> int:
    parser = argparse.ArgumentParser(description=sys.modules[__package__].__doc__)
    parser.add_argument("--days", type=int, default=10_000)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--parts", action="store_true", help="Also play each day without each part of the rule.")
    arguments = parser.parse_args()
    seeds = range(arguments.first_seed, arguments.first_seed + arguments.days)
    with multiprocessing.Pool() as pool:
        days = dict(zip(seeds, pool.map(partial(play, arguments.parts), seeds, 20), strict=True))

    print_table("Rule", ((name, [day[name] for day in days.values()]) for name in days[seeds[0]]))
    ours = {seed: day[OURS] for seed, day in days.items()}
    for title, group_of in (("Scene", scene_of), ("What leaks", kind_of)):
        groups: dict[str, list[Outcome]] = {}
        for seed, outcome in ours.items():
            groups.setdefault(group_of(seed), []).append(outcome)
        print_table(title, sorted(groups.items()))
    wrong = [seed for seed, outcome in ours.items() if outcome.lost or outcome.innocent]
    print("\nThe seeds that gpu-watchdogd gets wrong:", *wrong)
    is_any_lost = any(outcome.lost for outcome in ours.values())
    return int(is_any_lost or len(wrong) > _MOST_WRONG_PER_DAY * len(seeds))


if __name__ == "__main__":
    sys.exit(main())
