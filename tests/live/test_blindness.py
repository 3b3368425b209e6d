"""Memory that gets past the probes is reported, and memory that they are not meant to count is not.

The GPU is simulated. A copy of libcuda under another name stands for a driver whose allocators the probes miss.
"""

import shutil

from tests.live.rig import wait_for
from watchdogd.base.units import GIB, MIB

CONTEXT_BYTES = 1536 * MIB
GRAPH = """
    from tests.cuda import AllocNodeParameters, Properties
    node = AllocNodeParameters(Properties(1, 0, 1), size=8 * GIB)
    cuda.get("cuGraphAddMemAllocNode", 1, None, 0, ctypes.byref(node))
    cuda.call("cuGraphLaunch", ctypes.c_void_p(1), None)
"""
ARRAY = """
    from tests.cuda import ArrayShape
    cuda.get("cuArrayCreate_v2", ctypes.byref(ArrayShape(1 << 16, 1 << 15, 1, 4)))
"""
POOL_THAT_KEEPS = """
    cuda.call("cuMemPoolSetAttribute", cuda.default_pool(), 4, ctypes.byref(ctypes.c_uint64(64 * GIB)))
    cuda.free_async(cuda.alloc_async(8 * GIB))
"""


def allocate_unseen(rig, worker, size):
    copy = shutil.copy(rig.gpu.libcuda, rig.folder / f"libcompute{worker.pid}.so")
    worker.run(f"unseen = Cuda({str(copy)!r}); unseen.init(); unseen.alloc({size})")


def await_readings(rig, witness, count=3):
    """Each change in the witness's figure takes a new answer from NVML."""
    for _ in range(count):
        before = wait_for(lambda: rig.process(witness.pid).get("nvml_bytes"))
        witness.run("cuda.alloc(2 * MIB)")
        wait_for(lambda before=before: rig.process(witness.pid)["nvml_bytes"] > before, "NVML's next answer")


def await_blindness(rig, witness):
    await_readings(rig, witness)
    return wait_for(lambda: rig.status()["missing"].get("blind"), "the gate to be called blind")


def test_a_process_that_the_probes_never_saw_is_named_once_in_status_and_an_alert(rig):
    rig.simulate(context_overhead=300 * MIB)
    rig.start()
    witness = rig.worker()
    small = rig.worker(gpu=False)
    allocate_unseen(rig, small, MIB)
    await_readings(rig, witness)
    assert rig.process(small.pid)["gpu_bytes"] and "blind" not in rig.status()["missing"]

    unseen = rig.worker(gpu=False)
    allocate_unseen(rig, unseen, GIB)
    assert f"(PID {unseen.pid}) got 1.3 GiB" in await_blindness(rig, witness)
    unseen.process.kill()
    allocate_unseen(rig, rig.worker(gpu=False), GIB)
    await_readings(rig, witness)
    assert "The gate is blind" in rig.cli("status").stdout
    rig.stop()
    assert rig.log.count("blind: The gate is blind") == 1


def test_it_is_found_though_no_probe_says_that_a_gpu_is_open(rig):
    rig.start()
    unseen = rig.worker(gpu=False)
    allocate_unseen(rig, unseen, 8 * GIB)
    assert f"(PID {unseen.pid})" in wait_for(lambda: rig.status()["missing"].get("blind"))


def test_only_the_process_whose_allocator_was_missed_is_named(rig):
    gpu = rig.simulate(context_overhead=CONTEXT_BYTES)
    (rig.folder / "skipped").mkdir()
    skipped_library = shutil.copy(gpu.libcuda, rig.folder / "skipped")
    (gpu.folder / "graphics").mkdir()
    older = rig.worker()
    older.run("cuda.alloc(8 * GIB)")
    rig.start(config=f"probes.skip_libcuda = [{skipped_library!r}]\n[warn]\nenabled = false")

    skipped = rig.worker(env={"LD_LIBRARY_PATH": str(rig.folder / "skipped")})
    skipped.run("cuda.alloc(8 * GIB)")
    graphics = rig.worker(gpu=False)
    (gpu.folder / "graphics" / str(graphics.pid)).touch()
    allocate_unseen(rig, graphics, 8 * GIB)
    healthy = [older, skipped, graphics]
    for source in (GRAPH, ARRAY, POOL_THAT_KEEPS, "[cuda.create_context() for _ in range(5)]"):
        healthy.append(rig.worker())
        healthy[-1].run(source)
    witness = rig.worker()
    await_readings(rig, witness)
    assert all(rig.process(worker.pid)["kinds"]["other"] >= 8 * GIB for worker in healthy)
    assert "blind" not in rig.status()["missing"]

    half_seen = rig.worker()
    allocate_unseen(rig, half_seen, 8 * GIB)
    assert f"(PID {half_seen.pid})" in await_blindness(rig, witness)


def test_a_process_outside_the_daemons_scope_is_not_missed(rig):
    root = rig.worker(gpu=False)
    rig.start(only_under=root.pid)
    insider = "from tests.cuda import Cuda; import time; Cuda().init(); time.sleep(600)"
    insider_pid = root.run(f"subprocess.Popen([sys.executable, '-c', {insider!r}]).pid")
    wait_for(lambda: rig.process(insider_pid), "a GPU to be in use")
    outsider = rig.worker(gpu=False)
    allocate_unseen(rig, outsider, 8 * GIB)
    for _ in range(3):
        size = wait_for(lambda: rig.process(outsider.pid).get("gpu_bytes"))
        outsider.run("unseen.alloc(4 * GIB)")
        wait_for(lambda size=size: rig.process(outsider.pid)["gpu_bytes"] > size, "NVML's next answer")
    assert "blind" not in rig.status()["missing"]
