"""vLLM and SGLang, with the shim installed and nothing else changed: their own loaders find its plugin."""

import pytest

from tests.live.rig import wait_for
from tests.real.engines import ENGINES, start_engine
from watchdogd.base.units import GIB, MIB

# A key and a value in each of DistilGPT2's 6 layers, each of 768 half floats.
TOKEN_BYTES = 2 * 6 * 768 * 2


def start(bench, engine, cache_gib):
    settings = {
        "vllm": {"gpu_memory_utilization": 0.01, "kv_cache_memory_bytes": cache_gib * GIB},
        "sglang": {"mem_fraction_static": 0.5, "max_total_tokens": cache_gib * GIB // TOKEN_BYTES},
    }
    return start_engine(bench, engine, settings[engine], host_meminfo=True)


@pytest.mark.parametrize("engine", ENGINES)
def test_an_engine_starts_with_its_worker_armed_and_counted(bench, engine):
    bench.start_with_room(32 * GIB)
    job = start(bench, engine, 1)
    front_end = job.said()["pid"]
    if bench.on_gpu:  # a request's progress depends on values, which the stand-in does not compute
        assert job.ask("Is anyone there?")["new_tokens"] == 4
    (worker,) = (process for process in bench.status()["processes"] if process["name"] == ENGINES[engine])
    assert worker["shim"] and worker["job"] == bench.known(front_end)["job"]
    assert bench.ledger_bytes(worker["pid"]) > GIB + 100 * MIB
    wait_for(lambda: bench.process(worker["pid"])["torch"]["tensors_bytes"] > GIB, "torch's counters")
    assert job.finish() == 0
    bench.assert_no_incident()


@pytest.mark.parametrize("engine", ENGINES)
def test_a_cache_past_the_limit_is_refused_with_the_engines_line_and_snapshot(bench, engine):
    # SGLang would shrink its cache to a limit that it could see.
    bench.start_with_room(32 * GIB, "--process-limit=2G", config='[[view]]\nuser = "*"\nsees = "driver"')
    job = start(bench, engine, 3)
    assert job.finish() != 0 and "OutOfMemoryError" in job.errors
    incident = bench.refusal(None)
    assert incident.process["name"] == ENGINES[engine] and f"/{engine}/" in incident.line.file
    assert bench.job("visualise.py", bench.artefact(incident, "snapshot.pickle")).said()["allocated"] > 100 * MIB
