"""The shim under real CUDA torch. None of this needs eBPF."""

import json
import os
import pickle
import signal

import pytest

from tests.gpu.machine import BACKENDS
from tests.live.rig import wait_for
from watchdogd.base.units import MIB

LEAK = """
    small = torch.ones(32 * MIB, dtype=torch.uint8, device="cuda")
    large = torch.ones(128 * MIB, dtype=torch.uint8, device="cuda")
"""

pytestmark = pytest.mark.usefixtures("cuda_torch")


def leak(worker):
    snippet = worker.start(LEAK)
    worker.result()
    return str(snippet)


def live_sizes(path):
    blocks = [block for segment in pickle.loads(path.read_bytes())["segments"] for block in segment["blocks"]]
    return sorted(block["requested_size"] for block in blocks if block["state"] == "active_allocated")


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_snapshot_through_the_daemon(machine, backend):
    machine.start("--loader=none")
    worker = machine.torch_worker(backend, shim=True, TORCH_MEM_TRACE_DIR=machine.folder / "trace")
    snippet = leak(worker)
    wait_for(lambda: (machine.process(worker.pid).get("torch") or {}).get("tensors_bytes") == 160 * MIB)
    machine.cli("snapshot", worker.pid, check=True)
    incident = machine.incident("snapshot", worker.pid)
    states = {artefact.name: artefact.state for artefact in incident.artefacts}
    assert states["stacks.txt"] == states["counters.json"] == "present"
    if backend != "cudaMallocAsync":  # which has no snapshot
        assert (incident.line.file, incident.line.line, incident.line.bytes) == (snippet, 2, 128 * MIB)
        assert live_sizes(machine.artefact(incident, "snapshot.pickle")) == [32 * MIB, 128 * MIB]
    assert worker.run("fits(MIB)")


def test_a_plain_kill_and_the_stats_file_with_no_daemon(machine):
    trace, stats = machine.folder / "trace", machine.folder / "stats"
    variables = {"TORCH_MEM_TRACE_DIR": trace, "TORCH_MEM_STATS_DIR": stats, "TORCH_MEM_STATS_INTERVAL": 0.1}
    worker = machine.torch_worker(shim=True, **variables)
    leak(worker)
    os.kill(worker.pid, signal.SIGUSR1)
    (path,) = wait_for(lambda: list(trace.glob("dump-*/snapshot.pickle")))
    assert live_sizes(path) == [32 * MIB, 128 * MIB]

    path = stats / f"mem-stats-pid{worker.pid}.json"
    wait_for(lambda: path.exists() and json.loads(path.read_text())["allocated"] == 160 * MIB)
    assert json.loads(path.read_text())["device_total"] == worker.run("torch.cuda.mem_get_info()[1]")


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_cap_and_the_out_of_memory_observer(machine, backend):
    trace = machine.folder / "trace"
    fraction = 512 * MIB / machine.worker().run("cuda.memory_info()[1]")
    worker = machine.torch_worker(backend, shim=True, TORCH_MEM_TRACE_DIR=trace, TORCH_MEM_FRACTION=fraction)
    leak(worker)
    assert worker.run("[fits(size) for size in (GIB, 64 * MIB, GIB)]") == [False, True, False]
    if backend != "cudaMallocAsync":  # which has no observer
        assert machine.worker_log.count("requested 1024.0 MiB") == 2 and "in tensor" in machine.worker_log
        assert live_sizes(trace / f"mem-snapshot-pid{worker.pid}.pickle") == [32 * MIB, 128 * MIB]
