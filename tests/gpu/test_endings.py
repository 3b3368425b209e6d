"""A stop and an orphan: the process ends, the driver lets go of its memory, and a neighbour goes on working."""

import signal
import time
from types import SimpleNamespace

from tests.live.rig import wait_for
from tests.live.test_guard import AVAILABLE, TOTAL, grow_to_the_floor, grower
from tests.live.trees import Tree, lone_engine
from watchdogd.base.units import MIB
from watchdogd.demo.gpu import SimulatedGpu

HOLD = "block = cuda.alloc(64 * MIB)"
USE = "code_of(cuda.fill, block, 64 * MIB)"


def assert_released(machine, pid):
    wait_for(lambda: not machine.listed_bytes(pid), "the driver to let go of its memory")


def test_a_job_that_takes_the_host_to_its_floor_is_frozen_and_stopped(machine):
    """The host's memory figures are simulated, even on a real GPU, so that nothing runs out."""
    neighbour = machine.worker()
    neighbour.run(HOLD)
    gpu = machine.gpu
    with SimulatedGpu(machine.folder / "host", host_total=TOTAL, host_available=AVAILABLE) as host:
        machine.gpu = SimpleNamespace(env=gpu.env, close=gpu.close, proc_root=host.proc_root, take=host.take)
        machine.start("--memory-model=discrete", config="stop.enabled = true")
        culprit = grower(machine, HOLD)
        machine.known(culprit.pid)
        time.sleep(5)  # a load counts as finished only once it has been flat for a while
        grow_to_the_floor(machine, culprit.pid)
        incident = machine.incident("stopped", culprit.pid, "1 process ended on SIGTERM")
    assert culprit.process.wait() == -signal.SIGTERM
    assert "puppet.py" in machine.artefact(incident, "stacks.txt").read_text()
    assert_released(machine, culprit.pid)
    assert neighbour.run(USE) == 0 and not machine.incidents(pid=neighbour.pid)


def test_an_engine_that_outlives_its_server_is_ended(machine):
    machine.start("--orphan-grace=1s")
    neighbour = machine.worker()
    neighbour.run(HOLD)
    doomed = Tree(machine, lone_engine()).seen_by(machine)
    healthy = Tree(machine, lone_engine()).seen_by(machine)
    doomed["top"].kill()
    incident = machine.incident("orphan", doomed["engine"].pid, "1 process ended")
    assert not doomed.living and incident.details["held_bytes"] >= 64 * MIB
    assert_released(machine, doomed["engine"].pid)
    assert healthy.whole and neighbour.run(USE) == 0
