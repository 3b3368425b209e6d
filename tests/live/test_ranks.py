"""The ranks of one run go together. Processes, sockets and signals are real, the GPU and the host simulated."""

from tests.live.test_victims import TAKE, follows, rss, start
from watchdogd.base.units import MIB


def variables(rank, port=29500):
    return {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": "2", "RANK": str(rank)}


def test_the_ranks_of_one_run_go_together(rig):
    start(rig, 400 * MIB)
    leaker = rig.worker(env=variables(0))
    other = rig.worker(env=variables(1))
    of_another_run = rig.worker(env=variables(1, port=29501))
    for worker in (leaker, other, of_another_run):
        rig.known(worker.pid)
    with follows(rig, rss(leaker.pid)):
        leaker.start(TAKE.format(400, 0.01))
        assert set(rig.incident("stopped", leaker.pid, "ended").details["ended"]) == {leaker.pid, other.pid}
    assert of_another_run.run("1")
