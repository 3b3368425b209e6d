"""The shim's cap, observer, counters and snapshots, on torch's own CUDA bindings."""

import json
import os
import signal

import pytest

from tests.live.rig import wait_for
from tests.real.bench import JOBS
from watchdogd.base.units import GIB, MIB


def fraction_for(bench, size_bytes):
    return size_bytes / bench.job("tensors.py", "device", 0).said()["total"]


def test_the_cap_stops_torch_before_the_driver_and_the_observer_keeps_a_snapshot(bench):
    bench.start_with_room(32 * GIB)
    trace, cap = bench.folder / "trace", fraction_for(bench, GIB)
    job = bench.job("tensors.py", "survive", 1200, shim=True, TORCH_MEM_FRACTION=cap, TORCH_MEM_TRACE_DIR=trace)
    facts = job.said()
    assert facts["error"] and bench.status()["gate"]["held"] == 0
    assert "in mebibytes" in job.errors
    assert "<html" in bench.job("visualise.py", trace / f"mem-snapshot-pid{facts['pid']}.pickle").said()["page"]


def test_a_job_under_its_cap_leaves_only_its_counters(bench):
    bench.start_with_room(32 * GIB)
    trace, stats = bench.folder / "trace", bench.folder / "stats"
    variables = {"TORCH_MEM_FRACTION": fraction_for(bench, GIB), "TORCH_MEM_TRACE_DIR": trace}
    variables |= {"TORCH_MEM_STATS_DIR": stats, "TORCH_MEM_STATS_INTERVAL": 0.1}
    job = bench.job("tensors.py", "hold", 900, shim=True, **variables)
    facts = job.said()
    file = stats / f"mem-stats-pid{facts['pid']}.json"
    wait_for(lambda: file.exists() and json.loads(file.read_text())["allocated"] == 900 * MIB, "the counters")
    counters = json.loads(file.read_text())
    assert counters["reserved"] == facts["reserved"] <= counters["device_total"] - counters["device_free"]
    wait_for(lambda: (bench.process(facts["pid"])["torch"] or {}).get("tensors_bytes") == 900 * MIB, "status")
    assert job.finish() == 0 and not list(trace.glob("*.pickle"))
    bench.assert_no_incident()


@pytest.mark.parametrize("allocator", ["native", "expandable"])
def test_sigusr1_gives_a_snapshot_that_the_visualiser_loads_and_imports_nothing_heavy(bench, allocator):
    bench.start_with_room(16 * GIB)
    job = bench.job("tensors.py", "imports", 500, allocator=allocator, shim=True, TORCH_MEM_TRACE_DIR=bench.folder)
    pid = job.said()["pid"]
    os.kill(pid, signal.SIGUSR1)
    snapshot = bench.artefact(bench.incident("snapshot", pid), "snapshot.pickle")
    seen = bench.job("visualise.py", snapshot).said()
    assert seen["allocated"] == 500 * MIB and str(JOBS / "tensors.py") in seen["files"]
    assert "mebibytes" in seen["stacks"] and "500.0MiB" in seen["summary"]
    facts = job.ask()
    assert [name for name in facts["imported"] if not name.startswith("worker_shim")] == []
    assert facts["on_demand"] == "torch._inductor"
    assert job.finish() == 0
