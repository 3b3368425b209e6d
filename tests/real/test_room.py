"""Programs that size themselves start with no memory flags, and take what their defaults would of their room."""

import os

import pytest

from tests.live.rig import wait_for
from tests.live.trees import Tree, lone_engine
from tests.real.bench import DEADLINE_S
from tests.real.engines import LlamaServer, start_engine
from watchdogd.base.units import GIB

# The smaller DGX Spark, because JAX really touches a byte for every 32 of its pool.
TOTAL_BYTES = 64 * GIB
CMA_BYTES = 10 * GIB
RESERVE_BYTES = GIB
ROOM_BYTES = 24 * GIB
BOUNDS = pytest.mark.parametrize("bound", ["limit", "cma"])


class Scene:
    """A daemon with its default settings, under which jobs have `room_bytes`. Half of what is available is cache."""

    def __init__(self, bench, bound, room_bytes, *flags):
        self._bench = bench
        self._room_bytes = room_bytes
        if bound == "limit":
            self._available_bytes = TOTAL_BYTES - 3 * GIB
            cma_bytes = 0
            config = f'[[limit]]\nuser = "*"\nsize = "{room_bytes}"'
        else:
            self._available_bytes = room_bytes + CMA_BYTES + RESERVE_BYTES
            cma_bytes = CMA_BYTES
            config = ""
        cache_bytes = (self._available_bytes - cma_bytes) // 2
        bench.simulate_host(self._available_bytes, TOTAL_BYTES, host_cma=cma_bytes, host_cache=cache_bytes)
        bench.start(*flags, config=config)

    def assert_taken(self, default_bytes):
        """Check that all jobs together, with their contexts, have nine tenths of this, and were refused nothing."""
        lines = (self._bench.gpu.proc_root / "meminfo").read_text().splitlines()
        (available_kib,) = (int(line.split()[1]) for line in lines if line.startswith("MemAvailable:"))
        taken_bytes = self._available_bytes - available_kib * 1024
        print(f"It took {taken_bytes / GIB:.2f} GiB, where its default is {default_bytes / GIB:.2f}.")
        assert 0.9 * default_bytes <= taken_bytes <= self._room_bytes
        assert self._bench.status()["gate"]["refused"] == 0


@BOUNDS
def test_vllm_takes_all_but_a_gibibyte(bench, bound):
    scene = Scene(bench, bound, ROOM_BYTES)
    job = start_engine(bench, "vllm", {}, host_meminfo=True)
    job.said()
    scene.assert_taken(ROOM_BYTES - GIB)
    assert job.finish() == 0
    bench.assert_no_incident()


@BOUNDS
def test_sglang_takes_the_fraction_that_it_chose(bench, bound):
    scene = Scene(bench, bound, ROOM_BYTES)
    job = start_engine(bench, "sglang", {}, host_meminfo=True)
    fraction = job.said()["fraction"]
    assert fraction > 0.7
    scene.assert_taken(fraction * ROOM_BYTES)
    assert job.finish() == 0
    bench.assert_no_incident()


@BOUNDS
def test_an_automatic_device_map_takes_nine_tenths_and_leaves_the_rest_on_disk(bench, bound):
    scene = Scene(bench, bound, 6 * GIB)
    job = bench.job("auto_device_map.py", host_meminfo=True)
    assert job.said()["places"] == ["0", "disk"]
    scene.assert_taken(0.9 * 6 * GIB)
    assert job.finish() == 0
    bench.assert_no_incident()


@pytest.mark.parametrize(("bound", "room_bytes"), [("limit", ROOM_BYTES), ("cma", 50 * GIB)], ids=["limit", "cma"])
def test_jax_takes_three_quarters_of_the_total(bench, bound, room_bytes):
    scene = Scene(bench, bound, room_bytes)
    total_bytes = TOTAL_BYTES
    if bound == "limit":
        total_bytes = room_bytes
    job = bench.job("jax_array.py", host_meminfo=True)
    assert job.said()["pool"] == pytest.approx(0.75 * total_bytes, rel=0.01)
    scene.assert_taken(0.75 * total_bytes)
    assert job.finish() == 0
    bench.assert_no_incident()


@BOUNDS
def test_llama_cpp_fits_its_context_to_all_but_a_gibibyte(bench, bound, llama_model):
    scene = Scene(bench, bound, ROOM_BYTES)
    server = LlamaServer(bench, "--model", llama_model, under_exec=True)
    assert server.starts(), server.errors
    scene.assert_taken(ROOM_BYTES - GIB)
    bench.assert_no_incident()


@BOUNDS
def test_llama_cpp_out_of_reach_is_refused_with_a_flag_that_makes_it_start(bench, bound, llama_model):
    Scene(bench, bound, ROOM_BYTES)
    assert not LlamaServer(bench, "--model", llama_model).starts()
    advice = bench.refusal(None).details["would_fit"]
    server = LlamaServer(bench, "--model", llama_model, *advice.split())
    assert server.starts(), server.errors
    assert sum(process["gpu_bytes"] for process in bench.status()["processes"]) > 0.8 * ROOM_BYTES


@pytest.mark.parametrize("phase", ["loading", "profiling"])
def test_an_orphan_that_is_reaped_while_vllm_starts_does_not_trip_its_check(bench, phase):
    """vLLM asserts that no more is free after its profile than before it loaded the model."""
    scene = Scene(bench, "cma", ROOM_BYTES, "--orphan-grace=200ms")
    neighbour = Tree(bench, lone_engine(mib=8192)).seen_by(bench)
    fifo = bench.folder / "pause"
    os.mkfifo(fifo)
    job = start_engine(bench, "vllm", {}, host_meminfo=True, PAUSE_WHILE=phase)

    def open_once_it_pauses():
        assert job.process.poll() is None, job.errors
        try:
            return os.open(fifo, os.O_WRONLY | os.O_NONBLOCK)
        except OSError:
            return None

    descriptor = wait_for(open_once_it_pauses, f"vLLM to be {phase}", DEADLINE_S)
    neighbour["top"].kill()
    bench.incident("orphan", neighbour["engine"].pid, "came back")
    bench.caught_up()
    os.close(descriptor)
    job.said()
    scene.assert_taken(ROOM_BYTES - 9 * GIB)
    assert job.finish() == 0
    assert [incident.kind for incident in bench.incidents()] == ["orphan"]


def assert_one_quiet_record(bench):
    wait_for(lambda: any(each.details.get("backed_off") for each in bench.incidents()), "the record of the back-off")
    bench.stop()
    assert [each.details.get("backed_off") for each in bench.incidents()] == [True]
    assert " refused: " not in bench.log


def test_jax_backs_off_on_a_busy_host_and_leaves_one_quiet_record(bench):
    Scene(bench, "cma", ROOM_BYTES)
    job = bench.job("jax_array.py", host_meminfo=True)
    assert 0.85 * ROOM_BYTES < job.said()["pool"] < ROOM_BYTES
    assert_one_quiet_record(bench)


@pytest.mark.parametrize("shim", [False, True])
def test_a_batch_size_finder_leaves_one_quiet_record(bench, shim):
    # It tries 65 and then 58. The first is over the limit and the second under it, with or without the context.
    bench.start_with_room(32 * GIB, "--process-limit=4G")
    tried = bench.job("find_batch_size.py", 128, shim=shim).said()["tried"]
    assert len(tried) > 5 and 50 < tried[-1] <= 58
    assert_one_quiet_record(bench)


def test_a_batch_size_finder_whose_first_size_fits_leaves_no_record(bench):
    bench.start_with_room(32 * GIB, "--process-limit=2G")
    job = bench.job("find_batch_size.py", 16)
    assert job.said()["tried"] == [16] and job.finish() == 0
    bench.assert_no_incident()
