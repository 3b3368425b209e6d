"""Where the real driver and kernel count each kind of memory. Each test prints what it finds."""

import pytest

from tests.live.rig import wait_for
from watchdogd.base import proc
from watchdogd.base.units import MIB
from watchdogd.host.sensors import smaps

SIZE = 512 * MIB


def about(size):
    return pytest.approx(size, abs=SIZE // 8)


@pytest.fixture
def worker(machine):
    machine.start_with_probes()
    worker = machine.worker()
    machine.await_probes(worker, "cuda.alloc(4 * KIB)")
    worker.run("cuda.free(cuda.alloc(MIB)), cuda.free(cuda.managed(MIB))")  # the first of each loads more
    wait_for(lambda: machine.process(worker.pid).get("nvml_bytes") == (machine.listed_bytes(worker.pid) or None))
    return worker


def grows_by(machine, worker, source, size, field="host_bytes"):
    before, usage, listed = machine.process(worker.pid), proc.usage(worker.pid), machine.listed_bytes(worker.pid)
    worker.run(source)
    after = proc.usage(worker.pid)
    changes = {name: getattr(after, name) - getattr(usage, name) for name in ("anonymous", "shared", "file")}
    print(source, changes | {"nvml": machine.listed_bytes(worker.pid) - listed})
    wait_for(lambda: machine.process(worker.pid)["nvml_bytes"] == (machine.listed_bytes(worker.pid) or None), "NVML")
    wait_for(lambda: machine.process(worker.pid)[field] - before[field] == about(size), f"{field} to follow")
    assert machine.process(worker.pid)["kinds"]["other"] == about(before["kinds"]["other"])


def test_device_memory_is_counted_once(machine, worker):
    unified = machine.status()["host"]["memory_model"] == "unified"
    grows_by(machine, worker, f"cuda.alloc({SIZE})", SIZE * unified)


def test_pinned_memory_is_counted_once_and_hides_no_context(machine, worker):
    grows_by(machine, worker, f"cuda.pinned({SIZE})", SIZE)


@pytest.mark.parametrize("by", ["cpu", "gpu"])
def test_touched_managed_pages_are_measured_and_untouched_ones_are_nothing(machine, worker, by):
    if by == "gpu" and machine.status()["host"]["memory_model"] != "unified":
        pytest.skip("what a discrete GPU touches is not in RAM")
    grows_by(machine, worker, f"address = cuda.managed({2 * SIZE})", 0)
    touch = {
        "cpu": f"ctypes.memset(address, 1, {SIZE})",
        "gpu": f"cuda.fill(address, {SIZE})",
    }
    # The stand-in's addresses are only names, so the CPU cannot write to them.
    grows_by(machine, worker, touch["gpu" if machine.simulated else by], SIZE)
    assert smaps.read(worker.pid).resident.managed == about(SIZE), "smaps lacks them, so the daemon had to guess"
