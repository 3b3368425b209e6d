"""Before a call is refused, an idle job is asked for its memory: torch through the shim, and llama.cpp by a rule."""

import json
import sys

import pytest

from tests.live.rig import wait_for
from tests.real.bench import DEADLINE_S
from tests.real.engines import LlamaServer
from watchdogd.base.units import GIB, MIB
from watchdogd.daemon.giveway.giveway import IDLE_FOR_S

ROOM_BYTES = 16 * GIB
CACHE_MIB = 10 * 1024
# The first fits only once the other job has let go, and the second fits beside it.
LARGE_BYTES = 8 * GIB
SMALL_BYTES = GIB
OUT_OF_MEMORY = 2
# The daemon then looks for work every second, and reminds nobody.
CONFIG = "idle.after = '2s'\nidle.min_size = '100%'\n"


def neighbour_of(bench, pid):
    """Start another job, and wait until the one with this process counts as idle."""
    neighbour = bench.worker(start_new_session=True)
    bench.await_probes(neighbour, "cuda.alloc(4 * KIB)")
    wait_for(lambda: (bench.process(pid)["idle_s"] or 0) >= IDLE_FOR_S, "the job to be idle")
    return neighbour


def allocate(neighbour, size_bytes):
    return neighbour.run(f"code_of(cuda.alloc, {size_bytes})")


def start_torch(bench, scene):
    """Start a job with the shim and a large cache. Return it, its first words and its neighbour."""
    bench.simulate_host(ROOM_BYTES + GIB, 64 * GIB)
    bench.start(config=CONFIG)
    job = bench.job("tensors.py", scene, CACHE_MIB, shim=True)
    facts = job.said()
    assert facts["reserved"] > CACHE_MIB * MIB
    return job, facts, neighbour_of(bench, facts["pid"])


def test_an_idle_job_empties_torchs_cache_for_a_neighbour(bench):
    job, before, neighbour = start_torch(bench, "cache")
    assert allocate(neighbour, LARGE_BYTES) == 0
    after = job.ask()
    assert after["allocated"] == before["allocated"] and after["reserved"] < GIB
    assert not bench.incidents("refused")


def test_torch_keeps_its_cache_while_a_neighbours_call_fits(bench):
    job, before, neighbour = start_torch(bench, "cache")
    assert allocate(neighbour, SMALL_BYTES) == 0
    assert job.ask()["reserved"] == before["reserved"]
    bench.assert_no_incident()


def test_torchs_cache_is_emptied_only_once_a_graphs_capture_has_ended(bench):
    job, before, neighbour = start_torch(bench, "capture")
    assert before["capturing"]
    assert allocate(neighbour, LARGE_BYTES) == OUT_OF_MEMORY
    assert "to empty torch's cache" in bench.log
    assert job.ask()["reserved"] == before["reserved"]
    assert not job.said()["capturing"]
    retry = f"time.sleep(1); code_of(cuda.alloc, {LARGE_BYTES})"
    wait_for(lambda: neighbour.run(retry) == 0, "the daemon to ask again")


_UNLOAD = """
import json, sys, urllib.request
body = json.dumps({"model": sys.argv[2]}).encode()
urllib.request.urlopen(urllib.request.Request(sys.argv[1], body, {"Content-Type": "application/json"}))
"""


def state_of_model(router):
    (model,) = router.request("/models")["data"]
    return model["status"]["value"]


@pytest.mark.parametrize(("size_bytes", "state"), [(LARGE_BYTES, "unloaded"), (SMALL_BYTES, "loaded")])
def test_llama_cpps_router_unloads_its_model_only_for_a_call_that_does_not_fit(bench, llama_model, size_bytes, state):
    bench.simulate_host(ROOM_BYTES + GIB, 64 * GIB)
    # This context takes 10 GiB.
    router = LlamaServer(bench, "--models-dir", llama_model.parent, "--ctx-size", 81920)
    unload = [sys.executable, "-c", _UNLOAD, f"{router.url}/models/unload", llama_model.stem]
    bench.start(config=f"{CONFIG}[[release]]\nname = 'llama-server'\ncommand = {json.dumps(unload)}")
    assert router.starts(), router.errors
    router.request("/models/load", {"model": llama_model.stem})
    wait_for(lambda: state_of_model(router) == "loaded", "the model to load", DEADLINE_S)
    (holder,) = (process for process in bench.status()["processes"] if process["gpu_bytes"] > 10 * GIB)
    neighbour = neighbour_of(bench, holder["pid"])

    assert allocate(neighbour, size_bytes) == 0
    wait_for(lambda: state_of_model(router) == state, f"the model to be {state}")
    assert not bench.incidents("refused")
