"""What an ending gives back, and one that never completes. The GPU and the host are simulated."""

import ctypes
import os

import pytest

from tests.live.rig import wait_for
from tests.live.trees import Tree, lone_engine, node
from watchdogd.base.units import GIB

PTRACE_SEIZE = 0x4206
PTRACE_DETACH = 17
PTRACE_O_TRACEEXIT = 0x40
QUICK = '[stop]\ngrace = "300ms"\n'


def test_a_discrete_gpus_memory_is_said_to_have_come_back(rig):
    rig.simulate(model="discrete")
    rig.start("--orphan-grace=200ms", config=QUICK)
    engine = Tree(rig, lone_engine(mib=11 << 10)).seen_by(rig)
    loader = Tree(rig, node("top", node("worker", how="fork", comm="pt_data_worker"), mib=7 << 10)).seen_by(rig)
    wait_for(lambda: rig.process(loader["top"].pid)["nvml_bytes"])
    for tree, orphan, gibibytes in ((engine, "engine", 11), (loader, "worker", 7)):
        tree["top"].kill()
        incident = rig.incident("orphan", tree[orphan].pid, "came back")
        assert f"and {gibibytes}.0 GiB of GPU memory and " in incident.action
        assert incident.details["returned_gpu_bytes"] == gibibytes * GIB


def test_gpu_memory_is_not_said_to_have_come_back_if_nvml_does_not_say_so(rig):
    rig.simulate(model="discrete")
    rig.start("--orphan-grace=200ms", config=QUICK)
    tree = Tree(rig, lone_engine(mib=11 << 10)).seen_by(rig)
    wait_for(lambda: rig.process(tree["engine"].pid)["nvml_bytes"])
    rig.gpu.hang()
    tree["top"].kill()
    incident = rig.incident("orphan", tree["engine"].pid, "came back")
    assert "NVML does not say whether the 11.0 GiB of GPU memory did" in incident.action
    assert incident.details["returned_gpu_bytes"] is None


def test_memory_that_a_waiting_call_takes_at_once_has_come_back(rig):
    rig.simulate(available=60 * GIB)
    rig.start("--orphan-grace=10m", config='gate.reclaim_deadline = "10s"')
    tree = Tree(rig, lone_engine(mib=50 << 10)).seen_by(rig)
    worker = rig.worker()
    tree["top"].kill()
    wait_for(lambda: rig.status()["orphans"])
    assert worker.run("code_of(cuda.alloc, 50 * GIB)") == 0
    incident = rig.incident("orphan", tree["engine"].pid, "came back")
    assert incident.details["returned_bytes"] == pytest.approx(50 * GIB, rel=0.01)


def test_no_call_waits_for_an_unkillable_orphan(rig):
    """A tracer that has asked to see a process exit keeps it, with its memory, even after SIGKILL."""
    rig.simulate(available=10 * GIB)
    # A call that did wait would outlast the rig's own deadline.
    rig.start("--orphan-grace=200ms", config='gate.reclaim_deadline = "60s"\nstop.grace = "0s"')
    tree = Tree(rig, lone_engine(mib=6 << 10)).seen_by(rig)
    engine = tree["engine"]
    worker = rig.worker()
    ptrace = ctypes.CDLL(None).ptrace
    assert ptrace(PTRACE_SEIZE, engine.pid, None, ctypes.c_void_p(PTRACE_O_TRACEEXIT)) == 0
    try:
        tree["top"].kill()
        rig.incident("orphan", engine.pid, "unkillable")
        assert worker.run("code_of(cuda.alloc, 6 * GIB)") == 2
    finally:
        os.waitpid(engine.pid, os.WNOHANG)
        ptrace(PTRACE_DETACH, engine.pid, None, None)
    rig.incident("orphan", engine.pid, "came back")
    assert worker.run("code_of(cuda.alloc, 6 * GIB)") == 0
