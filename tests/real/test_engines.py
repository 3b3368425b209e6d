"""vLLM and SGLang, with the shim installed and nothing else changed: their own loaders find its plugin."""

import pytest

from tests.live.rig import wait_for
from watchdogd.base.units import GIB, MIB

# The title of the process that has the GPU, and the job's argument for a KV cache of 1 GiB.
ENGINES = {"vllm": ("VLLM::EngineCore", 1024), "sglang": ("sglang::scheduler", GIB // (2 * 6 * 768 * 2))}
VARIABLES = {
    "VLLM_LOGGING_STREAM": "ext://sys.stderr",
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",  # on the stand-in its front end touches CUDA, with or without us
    "VLLM_USE_FLASHINFER_SAMPLER": 0,  # which needs the whole CUDA toolkit
}


def start(bench, engine, cache_gib):
    return bench.job(f"{engine}_engine.py", ENGINES[engine][1] * cache_gib, environment=engine, **VARIABLES)


@pytest.mark.parametrize("engine", ENGINES)
def test_an_engine_starts_with_its_worker_armed_and_counted(bench, engine):
    bench.start_with_room(32 * GIB)
    job = start(bench, engine, 1)
    front_end = job.said()["pid"]
    if bench.on_gpu:  # a request's progress depends on values, which the stand-in does not compute
        assert job.ask("Is anyone there?")["new_tokens"] == 4
    (worker,) = (process for process in bench.status()["processes"] if process["name"] == ENGINES[engine][0])
    assert worker["shim"] and worker["job"] == bench.known(front_end)["job"]
    assert bench.ledger_bytes(worker["pid"]) > GIB + 100 * MIB
    wait_for(lambda: bench.process(worker["pid"])["torch"]["tensors_bytes"] > GIB, "torch's counters")
    assert job.finish() == 0
    bench.assert_no_incident()


@pytest.mark.parametrize("engine", ENGINES)
def test_a_cache_past_the_limit_is_refused_with_the_engines_line_and_snapshot(bench, engine):
    bench.start_with_room(32 * GIB, "--process-limit=2G")
    job = start(bench, engine, 3)
    assert job.finish() != 0 and "OutOfMemoryError" in job.errors
    incident = bench.refusal(None)
    assert incident.process["name"] == ENGINES[engine][0] and f"/{engine}/" in incident.line.file
    assert bench.job("visualise.py", bench.artefact(incident, "snapshot.pickle")).said()["allocated"] > 100 * MIB
