"""The ledger lets go of memory when the driver does, and no sooner. NVML is the witness."""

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


def start_worker(machine):
    """Start a worker that the probes see from cuInit on. Only then are its primary context's references counted."""
    worker = machine.worker(gpu=False)
    worker.run(f"SIZE = {SIZE}; cuda = Cuda()")

    def is_followed():
        worker.run("cuda.call('cuInit', 0)")
        return machine.process(worker.pid).get("exact")

    wait_for(is_followed, "the probes to fire")
    worker.run("cuda.init(), cuda.alloc(4 * KIB)")
    return worker


def play(machine, steps):
    """Return how many blocks the ledger and NVML each have after every step. NVML may give no figures."""
    worker = start_worker(machine)
    listed_before = machine.listed_bytes(worker.pid)
    counted = []
    listed = []
    for step in steps:
        worker.run(step)
        counted.append(round(machine.counted_bytes(worker.pid) / SIZE))
        grown_bytes = machine.listed_bytes(worker.pid) - listed_before
        listed.append(min(1, round(grown_bytes / SIZE)))  # a second context takes more than a block itself
    worker.process.kill()
    return counted, listed if listed_before else None


def test_memory_is_counted_for_as_long_as_the_driver_holds_it(machine):
    machine.start_with_probes()
    for name, steps in STORIES.items():
        held = [1] * (len(steps) - 1) + [0]
        counted, listed = play(machine, steps)
        assert counted == held, name
        assert listed in (held, None), name
