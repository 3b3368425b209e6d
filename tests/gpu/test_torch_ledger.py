"""The ledger and the gate under real torch, with each allocator back end."""

import pytest

from tests.gpu.machine import BACKENDS
from tests.live.rig import wait_for
from watchdogd.base.units import GIB, MIB

KIND = {"native": "device", "expandable": "vmm", "cudaMallocAsync": "pool"}
# Page tables, and a pool's rounding. A tensor that was missed or counted twice is larger.
SLACK_BYTES = 96 * MIB

pytestmark = [pytest.mark.usefixtures("probes", "cuda_torch"), pytest.mark.parametrize("backend", BACKENDS)]


def changes(machine, backend, read):
    """Yields the change in torch's reserved bytes and in `read(worker)`, as tensors come and go."""
    machine.start_with_probes()
    worker = machine.torch_worker(backend)
    reserved_before, before = worker.run("settle()"), read(worker)
    for step, live in (
        ("held = [tensor(n * MIB) for n in (128, 200, 312)]", 640),
        ("del held[1]", 440),
        ("del held", 0),
    ):
        worker.run(step)
        reserved = worker.run("settle()") - reserved_before
        assert reserved == pytest.approx(live * MIB, abs=SLACK_BYTES)
        yield worker, reserved, [now - then for now, then in zip(read(worker), before, strict=True)]


def test_the_ledger_follows_torchs_reserved_bytes(machine, backend):
    def read(worker):
        return machine.process(worker.pid)["kinds"][KIND[backend]], worker.run("torch.cuda.memory_allocated()")

    for worker, reserved, (ledger, allocated) in changes(machine, backend, read):
        # The probes see what is taken from a pool, and not what the pool keeps.
        assert ledger == (allocated if backend == "cudaMallocAsync" else reserved)
        assert machine.process(worker.pid)["exact"]


def test_the_ledger_agrees_with_nvml(machine, backend):
    def read(worker):
        if not (nvml := machine.listed_bytes(worker.pid)):
            pytest.skip("NVML gives no figure under this PID, as in a container or on Jetson")
        return machine.process(worker.pid)["kinds"][KIND[backend]], nvml

    for worker, _, (ledger, nvml) in changes(machine, backend, read):
        assert ledger == pytest.approx(nvml, abs=SLACK_BYTES)
        total = pytest.approx(machine.listed_bytes(worker.pid), abs=SLACK_BYTES)
        wait_for(lambda pid=worker.pid, total=total: machine.process(pid)["gpu_bytes"] == total, "status to match NVML")


def test_torch_raises_out_of_memory_at_a_limit_and_carries_on(machine, backend):
    machine.start_with_probes("--process-limit=2GiB")
    worker = machine.torch_worker(backend)
    worker.run("kept = tensor(128 * MIB)")
    assert worker.run("[fits(size) for size in (2 * GIB, 128 * MIB, 2 * GIB, 256 * MIB)]") == [False, True] * 2
    assert worker.run("kept[-1].item() == ONE")
    incident = machine.incident("refused", worker.pid)
    assert (incident.details["limit_bytes"], incident.details["allocation"]) == (2 * GIB, KIND[backend])
    assert "in tensor" in machine.artefact(incident, "stacks.txt").read_text()
