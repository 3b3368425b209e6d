"""The ranks of one run go together under real launchers. They run gloo on the CPU, and hold the simulated GPU."""

import os

import pytest

from tests.live.rig import state_of, wait_for
from tests.live.test_victims import follows, rss, start
from tests.real.bench import JOBS
from tests.real.test_launchers import OFFLINE, QUIET
from watchdogd.base.units import MIB

ENV = "MASTER_ADDR=127.0.0.1 MASTER_PORT=29500 WORLD_SIZE=2"
# Shell commands, with {job} for one_run.py and its folder.
RUNS = {
    "torchrun": "torchrun --nproc-per-node=2 --master-addr=127.0.0.1 {job} train",
    "accelerate": "accelerate launch --multi_gpu --num_processes=2 {job} train",
    "deepspeed": "deepspeed --num_gpus=2 {job} train",
    "mpirun": "mpirun --allow-run-as-root --oversubscribe -n 2 python {job} mpi",
    "spawn": "python {job} spawn",
    "rank 0 as the parent": "python {job} again",
    "ray": "python {job} ray",
    "a loop with variables": f"for rank in 0 1; do {ENV} RANK=$rank python {{job}} train & done; wait",
    "a loop with arguments": "for rank in 0 1; do python {job} by_argument $rank & done; wait",
}
INDEPENDENT = {
    "dask": "python {job} dask",
    "a server and its client": "for role in 0 1; do python {job} talk $role & done; wait",
}


@pytest.fixture
def rig(rig):
    start(rig, 400 * MIB, "dump.enabled = false")
    return rig


def launch(rig, cache, command, network=OFFLINE):
    """Return the PIDs of the two workers, the younger last."""
    if "mpirun" in command and not (cache / "programs/bin/mpirun").exists():
        pytest.skip("there is no mpirun, which takes micromamba")
    folder = rig.folder / f"job{next(rig.numbers)}"
    folder.mkdir()
    env = QUIET | dict.fromkeys(("HOME", "TMPDIR", "RAY_TMPDIR"), str(rig.folder))
    env["PATH"] = f"{cache}/launchers/bin:{cache}/programs/bin:{os.environ['PATH']}"
    shell = rig.spawn([*network, "sh", "-c", command.format(job=f"{JOBS / 'one_run.py'} {folder}")], env, cwd=folder)

    def started():
        assert shell.poll() is None, "the launcher failed"
        return len(list(folder.glob("holder*.pid"))) == 2

    wait_for(started, "the workers", 180)
    pids = sorted(int(path.stem.removeprefix("holder")) for path in folder.glob("holder*.pid"))
    for pid in pids:
        rig.known(pid)
    return pids


def ended_for_a_leak(rig, leaker):
    (announced,) = rig.folder.glob(f"job*/holder{leaker}.pid")
    with follows(rig, rss(leaker)):
        announced.with_name(f"leak{leaker}").touch()
        return set(rig.incident("stopped", leaker, "ended").details["ended"])


@pytest.mark.parametrize("name", RUNS)
def test_the_other_rank_ends_in_the_leakers_incident(rig, cache, name):
    other, leaker = launch(rig, cache, RUNS[name])
    assert {other, leaker} <= ended_for_a_leak(rig, leaker)
    assert len(rig.incidents("stopped")) == 1


@pytest.mark.parametrize(("name", "shares_network"), [("spawn", True), ("a loop with variables", False)])
def test_a_second_run_of_the_same_script_is_left_alone(rig, cache, name, shares_network):
    ranks = launch(rig, cache, RUNS[name])
    network = ("nsenter", f"--net=/proc/{ranks[0]}/ns/net") if shares_network else OFFLINE
    second = launch(rig, cache, RUNS[name], network)
    assert ended_for_a_leak(rig, ranks[0]) == set(ranks)
    assert all(map(state_of, second))


@pytest.mark.parametrize("name", INDEPENDENT)
def test_a_connected_worker_that_is_no_rank_is_left_alone(rig, cache, name):
    other, leaker = launch(rig, cache, INDEPENDENT[name])
    assert ended_for_a_leak(rig, leaker) == {leaker}
    assert state_of(other)
