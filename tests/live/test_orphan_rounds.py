"""Seeded rounds of killing a random member of a random real tree, over the simulated GPU.

GPU_WATCHDOGD_FULL=1 runs 200 rounds against the daemon and 200 against `reap`.
"""

import itertools
import os
import random

import pytest

from tests.live.rig import NO_EVIDENCE
from tests.live.trees import Tree, caught_up, gone, lone_engine, node, vllm, walk

ROUNDS = 200 if os.environ.get("GPU_WATCHDOGD_FULL") else 5
AT_ONCE = 5
TITLES = ("VLLM::EngineCore", "VLLM::Worker_TP1", "sglang::scheduler_TP0", "sgl_diffusion::scheduler", "ray::Actor")
LAUNCHERS = ("vllm serve m", "-m sglang.launch_server", "-m ipykernel_launcher", "ray/raylet")
STARTS = (
    {},
    {"start_new_session": True},
    {"shell": 'nohup "$@" >/dev/null &'},
    {"shell": '{ "$@"; } 2>/dev/null; true'},
)


def random_tree(rng):
    """Every parent is a launcher or a GPU process, and every leaf holds the GPU."""
    names = (f"n{number}" for number in itertools.count())

    def workers(depth, parent_has_gpu):
        return [worker(depth, parent_has_gpu) for _ in range(rng.randint(1, 2))]

    def worker(depth, parent_has_gpu):
        kind = rng.choice(["titled", "titled", "spawn", *["loader"] * parent_has_gpu])
        stubborn = rng.random() < 0.2
        if kind == "loader":
            return node(next(names), how="fork", comm="pt_data_worker", stubborn=stubborn)
        leaf = depth == 2 or rng.random() < 0.4
        has_gpu = leaf or kind == "spawn" or rng.random() < 0.5
        traits = (
            {"how": "spawn"} if kind == "spawn" else {"how": rng.choice(["exec", "fork"]), "title": rng.choice(TITLES)}
        )
        children = [] if leaf else workers(depth + 1, has_gpu)
        return node(next(names), *children, stubborn=stubborn, **traits, **{"mib": 4} if has_gpu else {})

    trainer = rng.random() < 0.3
    top = node("top", *workers(1, trainer), **{"mib": 4} if trainer else {"words": rng.choice(LAUNCHERS)})
    if rng.random() < 0.4:
        engine = node("its-engine", title="VLLM::EngineCore", mib=4)
        top["children"].append(node("server", engine, words="vllm serve m", session=rng.random() < 0.5))
    return top


def must_end(victim):
    """The victim and all below it, except a server of its own."""
    return {victim["name"]}.union(*(must_end(child) for child in victim["children"] if child["name"] != "server"))


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("reaper", ["daemon", "reap"])
def test_no_orphan_is_left_and_no_healthy_server_is_harmed(rig, reaper):
    config = f'{NO_EVIDENCE}stop.grace = "100ms"\n'
    if reaper == "daemon":
        rig.start("--orphan-grace=100ms", config=config)
    else:
        rig.write("config.toml", config)
    healthy = [Tree(rig, vllm(), **start).ready() for start in STARTS[2:]]
    orphaned = spared = 0
    for first in range(0, ROUNDS, AT_ONCE):
        rounds = []
        for seed in range(first, first + AT_ONCE):
            rng = random.Random(seed)
            spec = random_tree(rng)
            members = list(walk(spec))
            # Parents are likelier, since a leaf's death makes no orphan.
            (victim,) = rng.choices(members, [3 if member["children"] else 1 for member in members])
            rounds.append((seed, Tree(rig, spec, **rng.choice(STARTS)), victim))
        for _, tree, _ in rounds:
            tree.ready()
        if reaper == "daemon":
            last = Tree(rig, lone_engine()).seen_by(rig)
        for _, tree, victim in rounds:
            tree[victim["name"]].kill()
        if reaper == "daemon":
            caught_up(rig)
            last["top"].kill()  # once this later orphan has gone, the daemon has had its say on the others
            gone([*last.members, *(tree[name] for _, tree, victim in rounds for name in must_end(victim))])
        else:
            done = rig.cli("reap", f"--only-under={os.getpid()}")
            assert done.returncode == 0, done.stdout + done.stderr
        for seed, tree, victim in rounds:
            assert tree.living == {spec["name"] for spec in walk(tree.spec)} - must_end(victim), f"seed {seed}"
            orphaned = orphaned + len(must_end(victim)) - 1
            spared = spared + len(tree.living)
            tree.end()
        assert all(tree.whole for tree in healthy)
    assert orphaned and spared
    print(f"{reaper}: {ROUNDS} rounds, {orphaned} orphaned processes ended, {spared} others untouched")
