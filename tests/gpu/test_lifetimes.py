"""The ledger lets go of memory when the driver does, and no sooner. NVML is the witness."""

import pytest

from tests.live.rig import wait_for
from watchdogd.base.units import MIB

SIZE = 256 * MIB
MAPPED = "handle = cuda.create(SIZE); address = cuda.reserve(SIZE); cuda.map(address, SIZE, handle)"
IN_A_NEW_CONTEXT = "context = cuda.create_context(); "
DESTROY_CONTEXT = "cuda.destroy_context(context)"
# Each story's steps hold the memory, until the last one frees it.
STORIES = {
    "pitched": ["address, _ = cuda.pitched(64 * KIB - 100, 4096)", "cuda.free(address)"],
    "a context's end": [IN_A_NEW_CONTEXT + "cuda.alloc(SIZE)", DESTROY_CONTEXT],
    "another context's end": ["address = cuda.alloc(SIZE)", IN_A_NEW_CONTEXT + DESTROY_CONTEXT, "cuda.free(address)"],
    "a reset": ["cuda.alloc(SIZE)", "cuda.call('cuDevicePrimaryCtxReset_v2', 0); cuda.init()"],
    "the primary context's last release": [
        "cuda.init(); cuda.alloc(SIZE)",
        "cuda.call('cuDevicePrimaryCtxRelease_v2', 0)",
        "cuda.call('cuDevicePrimaryCtxRelease_v2', 0); cuda.init()",
    ],
    "released while mapped": [MAPPED, "cuda.release(handle)", "cuda.unmap(address, SIZE)"],
    "unmapped before its release": [MAPPED, "cuda.unmap(address, SIZE)", "cuda.release(handle)"],
    "retained": [
        MAPPED,
        "again = cuda.retain(address); cuda.release(handle); cuda.unmap(address, SIZE)",
        "cuda.release(again)",
    ],
    "a handle outlives its context": [
        IN_A_NEW_CONTEXT + "handle = cuda.create(SIZE); " + DESTROY_CONTEXT,
        "cuda.release(handle)",
    ],
    "a pool's block outlives its context": [
        IN_A_NEW_CONTEXT + "address = cuda.alloc_async(SIZE); cuda.synchronize(); " + DESTROY_CONTEXT,
        "cuda.free_async(address); cuda.synchronize()",
    ],
    "a pool's block is freed at once": [
        "address = cuda.alloc_async(SIZE); cuda.synchronize()",
        "cuda.free(address); cuda.synchronize()",
    ],
    "a pool is destroyed before its block is freed": [
        "pool = cuda.create_pool(); address = cuda.alloc_async(SIZE, pool); cuda.synchronize()",
        "cuda.call('cuMemPoolDestroy', pool)",
        "cuda.free_async(address); cuda.synchronize()",
    ],
}


@pytest.mark.parametrize("story", STORIES)
def test_memory_is_counted_for_as_long_as_the_driver_holds_it(machine, story):
    machine.start_with_probes()
    worker = machine.worker(gpu=False)
    worker.run(f"SIZE = {SIZE}; cuda = Cuda()")

    def is_followed():
        """A primary context's references are counted only in a process that the probes have seen from cuInit on."""
        worker.run("cuda.call('cuInit', 0)")
        return machine.process(worker.pid).get("exact")

    wait_for(is_followed, "the probes to fire")
    worker.run("cuda.init(), cuda.alloc(4 * KIB)")
    listed_before = machine.listed_bytes(worker.pid)

    def blocks_counted():
        return round(machine.counted_bytes(worker.pid) / SIZE)

    def blocks_listed():
        return round((machine.listed_bytes(worker.pid) - listed_before) / SIZE)

    *holding, freeing = STORIES[story]
    for step in holding:
        worker.run(step)
        assert blocks_counted() == 1, step
        if listed_before and not step.startswith(IN_A_NEW_CONTEXT + "cuda.alloc"):  # a context takes as much again
            assert blocks_listed() == 1, step
    worker.run(freeing)
    assert not listed_before or blocks_listed() == 0
    assert blocks_counted() == 0
