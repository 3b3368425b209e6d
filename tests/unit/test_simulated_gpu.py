"""The stand-in driver behaves as NVIDIA's is documented to, since every other test rests on it."""

import _ctypes
import ctypes
import fcntl
import os
import struct
import subprocess
import sys
import tempfile
import textwrap
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import psutil
import pynvml
import pytest

from tests.cuda import (
    SIGNATURES,
    AllocNodeParameters,
    ArrayShape,
    Cuda,
    CudaError,
    IpcHandle,
    Kind,
    Properties,
)
from watchdogd.base import proc
from watchdogd.base.units import GIB, MIB
from watchdogd.demo.gpu import BUILT, SimulatedGpu

# CUDA's error codes.
INVALID_VALUE = 1
OUT_OF_MEMORY = 2
INVALID_DEVICE = 101
ALREADY_REGISTERED = 712

TOTAL = 128 * GIB
AVAILABLE = 100 * GIB
PRELUDE = "import os, sys\nfrom tests.cuda import Cuda\ncuda = Cuda()\n"
WAIT = "\nprint('ready', flush=True)\nsys.stdin.read()"
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root")


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def simulate(stack, monkeypatch):
    def make(**options):
        # Not tmp_path, which other users cannot enter.
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        options = {"host_total": TOTAL, "host_available": AVAILABLE, **options}
        gpu = stack.enter_context(SimulatedGpu(folder, **options))
        monkeypatch.setenv("GPU_WATCHDOGD_SIM_DIR", gpu.env["GPU_WATCHDOGD_SIM_DIR"])
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        monkeypatch.setattr(pynvml, "nvmlLib", ctypes.CDLL(gpu.libnvml))
        monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})
        stack.callback(_ctypes.dlclose, pynvml.nvmlLib._handle)
        pynvml.nvmlInit()
        return gpu

    return make


@pytest.fixture
def gpu(simulate):
    return simulate()


@pytest.fixture
def load(stack):
    def load(gpu):
        cuda = Cuda(gpu.libcuda)
        # Left mapped, it would make the test runner a GPU process to the daemons of later tests.
        stack.callback(_ctypes.dlclose, cuda.lib._handle)
        return cuda

    return load


@pytest.fixture
def cuda(gpu, load):
    return load(gpu)


@pytest.fixture
def start(stack):
    def start(gpu, code, *, prefix=(), **env):
        command = [*prefix, sys.executable, "-c", PRELUDE + textwrap.dedent(code) + WAIT]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        worker = stack.enter_context(subprocess.Popen(command, env=os.environ | gpu.env | env, **pipes))
        assert worker.stdout.readline() == "ready\n"
        return worker

    return start


def meminfo(gpu):
    lines = (gpu.proc_root / "meminfo").read_text().splitlines()
    return {line.split(":")[0]: int(line.split()[1]) << 10 for line in lines}


def taken(gpu):
    """Return how much of the simulated host's memory has been taken."""
    return AVAILABLE - meminfo(gpu)["MemAvailable"]


def listed(index=0):
    """Return NVML's bytes for each PID on a device."""
    processes = pynvml.nvmlDeviceGetComputeRunningProcesses(pynvml.nvmlDeviceGetHandleByIndex(index))
    return {process.pid: process.usedGpuMemory for process in processes}


def error_of(call, *arguments):
    with pytest.raises(CudaError) as caught:
        call(*arguments)
    return caught.value.code


def real_bytes(worker):
    """Return the real RAM behind a worker's simulated memory."""
    descriptors = Path(f"/proc/{worker.pid}/fd").iterdir()
    return sum(fd.stat().st_blocks * 512 for fd in descriptors if "simulated-gpu" in os.readlink(fd))


def test_every_export_has_its_own_address(cuda):
    addresses = {ctypes.cast(getattr(cuda.lib, name), ctypes.c_void_p).value for name in SIGNATURES}
    assert len(addresses) == len(SIGNATURES)


def test_host_follows_each_kind_of_allocation(gpu, cuda):
    inode = (gpu.proc_root / "meminfo").stat().st_ino
    device = cuda.alloc(GIB)
    pinned = cuda.pinned(2 * GIB)
    pitched, pitch = cuda.pitched(1000, 1024)
    assert pitch == 1024
    assert taken(gpu) == cuda.live_bytes() == 3 * GIB + MIB
    assert cuda.memory_info() == (AVAILABLE - 3 * GIB - MIB, TOTAL)
    cuda.free(device)
    cuda.free(pitched)
    cuda.free_pinned(pinned)
    assert taken(gpu) == cuda.live_bytes() == 0
    assert (gpu.proc_root / "meminfo").stat().st_ino == inode


def test_bad_calls_fail_and_change_nothing(cuda):
    address = cuda.alloc(MIB)
    assert error_of(cuda.alloc, 0) == INVALID_VALUE
    assert error_of(cuda.alloc, 1 << 60) == OUT_OF_MEMORY
    assert error_of(cuda.free, address + 512) == INVALID_VALUE
    assert error_of(cuda.free_pinned, address) == INVALID_VALUE
    assert error_of(cuda.create, MIB, 3) == INVALID_DEVICE
    assert cuda.live_bytes() == MIB
    cuda.free(address)
    assert error_of(cuda.free, address) == INVALID_VALUE
    assert cuda.alloc(MIB) == address


def test_an_injected_failure_hits_one_call_of_one_thread(cuda):
    cuda.fail_next(999)
    with ThreadPoolExecutor() as pool:
        pool.submit(cuda.alloc, MIB).result()
    assert error_of(cuda.alloc, MIB) == 999
    cuda.alloc(MIB)
    assert cuda.live_bytes() == 2 * MIB


def test_a_request_beyond_the_host_succeeds(gpu, cuda):
    cuda.alloc(400 * 10**9)
    assert meminfo(gpu)["MemAvailable"] == 0


def test_managed_pages_come_once_on_touch_and_nvml_omits_them(gpu, cuda):
    address = cuda.managed(8 * GIB)
    assert taken(gpu) == 0
    cuda.touch(address, 2 * GIB)
    cuda.touch(address + GIB, 2 * GIB)
    assert taken(gpu) == 3 * GIB
    assert listed() == {os.getpid(): 0}
    assert error_of(cuda.touch, address + GIB, 8 * GIB) == INVALID_VALUE
    cuda.free(address)
    assert taken(gpu) == 0


def test_every_page_that_stands_for_managed_memory_is_locked_against_eviction(simulate, load):
    gpu = simulate(managed_mapped=True)
    cuda = load(gpu)
    address = cuda.managed(GIB)
    cuda.touch(address, GIB)
    [locked_kib, _] = proc.status_field("/proc/self/status", b"VmLck")
    cuda.free(address)
    assert int(locked_kib) << 10 >= (gpu.dev_root / "nvidia-uvm").stat().st_size > 0


def test_one_unmap_frees_many_released_handles(gpu, cuda):
    base = cuda.reserve(GIB)
    for index in range(10):
        handle = cuda.create(2 * MIB)
        cuda.map(base + index * 2 * MIB, 2 * MIB, handle)
        cuda.release(handle)
    assert error_of(cuda.unmap, base, 3 * MIB) == INVALID_VALUE
    assert taken(gpu) == 20 * MIB
    cuda.unmap(base, 20 * MIB)
    assert taken(gpu) == 0


def test_retain_release_unmap_release_frees_at_the_last_step(cuda):
    base = cuda.reserve(GIB)
    handle = cuda.create(2 * MIB)
    cuda.map(base, 2 * MIB, handle)
    assert cuda.retain(base + MIB) == handle
    cuda.release(handle)
    cuda.unmap(base, 2 * MIB)
    assert cuda.live_bytes() == 2 * MIB
    cuda.release(handle)
    assert cuda.live_bytes() == 0
    assert error_of(cuda.release, handle) == INVALID_VALUE


def test_exported_memory_lives_until_descriptors_and_imports_are_gone(cuda):
    handle = cuda.create(2 * MIB, shareable=True)
    first = cuda.export_handle(handle)
    second = cuda.export_handle(handle)
    cuda.release(handle)
    os.close(first)
    imported = cuda.import_handle(second)
    os.close(second)
    assert cuda.live_bytes() == 2 * MIB
    cuda.release(imported)
    assert cuda.live_bytes() == 0


def test_a_pool_keeps_freed_memory_until_trim_or_synchronise(gpu, cuda):
    cuda.free_async(cuda.alloc_async(4 * GIB))
    cuda.alloc_async(GIB)
    assert taken(gpu) == 4 * GIB
    assert cuda.live_bytes() == GIB
    cuda.trim(cuda.default_pool(), 3 * GIB)
    assert taken(gpu) == 3 * GIB
    cuda.synchronize()
    assert taken(gpu) == GIB


def test_a_destroyed_pool_waits_for_its_allocations(gpu, cuda):
    pool = cuda.create_pool()
    address = cuda.alloc_async(GIB, pool)
    cuda.call("cuMemPoolDestroy", pool)
    assert taken(gpu) == GIB
    cuda.free(address)
    assert taken(gpu) == 0


def test_destroying_a_context_spares_created_and_async_memory_and_other_contexts(cuda):
    cuda.init()
    cuda.alloc(GIB)
    context = cuda.create_context()
    for allocate in (cuda.alloc, cuda.pinned, cuda.managed, cuda.create, cuda.alloc_async):
        allocate(2 * MIB)
    cuda.get("cuArrayCreate_v2", ctypes.byref(ArrayShape(1024, 256, 0x20, 1)))
    assert cuda.live_bytes(Kind.ARRAY) == MIB
    cuda.destroy_context(context)
    assert cuda.live_bytes(*Kind) == GIB + 4 * MIB


def test_the_primary_context_resets_on_its_last_release(cuda):
    cuda.init()
    cuda.init()
    cuda.alloc(GIB)
    cuda.call("cuDevicePrimaryCtxRelease", 0)
    assert cuda.live_bytes() == GIB
    cuda.call("cuDevicePrimaryCtxRelease_v2", 0)
    assert cuda.live_bytes() == 0
    assert listed() == {}


def test_imports_and_registrations_take_nothing(gpu, cuda):
    cuda.call("cuMemHostRegister_v2", 4096, GIB, 0)
    address = cuda.get("cuIpcOpenMemHandle_v2", IpcHandle(), 1)
    assert taken(gpu) == 0
    assert cuda.lib.cuMemHostRegister_v2(8192, 4096, 0) == ALREADY_REGISTERED
    assert [cuda.lib.cuIpcCloseMemHandle(address) for _ in range(2)] == [0, INVALID_VALUE]


def test_graph_memory_comes_at_launch_and_goes_at_trim(gpu, cuda):
    graph = 1
    node = AllocNodeParameters(pool=Properties(1, 0, 1, 0), size=GIB)
    cuda.get("cuGraphAddMemAllocNode", graph, None, 0, ctypes.byref(node))
    cuda.get("cuGraphAddMemFreeNode", graph, None, 0, node.address)
    assert taken(gpu) == 0
    cuda.call("cuGraphLaunch", graph, None)
    assert taken(gpu) == GIB
    cuda.call("cuDeviceGraphMemTrim", 0)
    assert taken(gpu) == 0


def test_threads_hold_a_hundred_thousand_allocations(cuda):
    with ThreadPoolExecutor(4) as pool:
        batches = list(pool.map(lambda count: [cuda.alloc(4096) for _ in range(count)], [25_000] * 4))
        assert len(set().union(*batches)) == 100_000
        assert listed() == {os.getpid(): 100_000 * 4096}
        list(pool.map(lambda batch: [cuda.free(address) for address in batch], batches))
    assert cuda.live_bytes() == 0


def test_other_memory_and_cache_show_in_meminfo(simulate):
    gpu = simulate(host_cache=10 * GIB)
    before = meminfo(gpu)
    assert before["MemFree"] + before["Cached"] == AVAILABLE
    gpu.take(90 * GIB)
    gpu.take(4 * GIB, "driver")
    after = meminfo(gpu)
    assert after["AnonPages"] - before["AnonPages"] == 90 * GIB
    assert after["MemFree"] == 0
    assert after["Cached"] == 6 * GIB
    assert after["MemAvailable"] == 6 * GIB
    gpu.give(90 * GIB)
    assert taken(gpu) == 4 * GIB


def test_a_killed_workers_memory_comes_back(gpu, start):
    worker = start(gpu, "cuda.alloc(1 << 30)")
    assert taken(gpu) == GIB
    assert listed() == {worker.pid: GIB}
    worker.kill()
    worker.wait()
    gpu.settle()
    assert taken(gpu) == 0
    assert listed() == {}


def test_a_forked_child_owns_nothing_but_pins_its_dead_parent(gpu, start):
    code = """
        cuda.alloc(1 << 30)
        if os.fork():
            os.wait()
        assert cuda.live_bytes() == 0
    """
    worker = start(gpu, code)
    (child,) = psutil.Process(worker.pid).children()
    worker.kill()
    worker.wait()
    assert listed() == {worker.pid: GIB}
    assert str(gpu.dev_root / "nvidia0") in [file.path for file in child.open_files()]
    worker.stdin.close()
    with (gpu.dev_root / "nvidiactl").open("wb") as control:
        fcntl.lockf(control, fcntl.LOCK_EX)  # Granted once the child has let go.
    assert listed() == {}


@needs_root
def test_nvml_gives_host_pids_for_an_unprivileged_worker_in_its_own_namespaces(gpu, start):
    code = "os.setuid(65534); assert os.getpid() == 1; cuda.alloc(1 << 30)"
    launcher = start(gpu, code, prefix=["unshare", "--pid", "--fork", "--mount-proc"])
    (worker,) = psutil.Process(launcher.pid).children()
    assert taken(gpu) == GIB
    assert listed() == {worker.pid: GIB}


@pytest.mark.alone
def test_ram_backing_is_capped_across_simulations_and_unseen_by_rss(simulate, start):
    first = start(simulate(backing="ram"), "cuda.alloc(64 << 20); cuda.free(cuda.alloc(64 << 20))")
    second = start(simulate(backing="ram"), "cuda.alloc(400 * 10**9)")
    assert real_bytes(first) <= 64 * MIB
    # Another simulation on this machine may hold part of the budget.
    assert 0 < real_bytes(first) + real_bytes(second) <= GIB
    assert psutil.Process(second.pid).memory_info().rss < 64 * MIB


def test_gb10_has_no_device_memory_and_adds_the_context(simulate, load):
    load(simulate(context_overhead=300 * MIB)).alloc(GIB)
    device = pynvml.nvmlDeviceGetHandleByIndex(0)
    assert pynvml.nvmlDeviceGetName(device) == "NVIDIA GB10"
    with pytest.raises(pynvml.NVMLError_NotSupported):
        pynvml.nvmlDeviceGetMemoryInfo(device)
    assert listed() == {os.getpid(): GIB + 300 * MIB}


def test_discrete_gpus_fill_apart_from_the_host(simulate, start, load):
    gpu = simulate(model="discrete", devices=2, device_total=80 * GIB)
    worker = start(gpu, "cuda.alloc(79 << 30); cuda.pinned(1 << 30)", CUDA_VISIBLE_DEVICES=gpu.uuids[1])
    assert taken(gpu) == GIB
    assert listed(0) == {}
    assert listed(1) == {worker.pid: 79 * GIB}
    device = pynvml.nvmlDeviceGetHandleByUUID(gpu.uuids[1])
    assert pynvml.nvmlDeviceGetMinorNumber(device) == 1
    assert pynvml.nvmlDeviceGetPciInfo(device).busId == "00000000:02:00.0"
    assert pynvml.nvmlDeviceGetMemoryInfo(device, version=pynvml.nvmlMemory_v2).free == GIB
    cuda = load(gpu)
    cuda.init(1)
    assert error_of(cuda.alloc, 2 * GIB) == OUT_OF_MEMORY


def test_nvml_hangs_until_released_while_cuda_goes_on(gpu, cuda):
    gpu.hang()
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(listed)
        cuda.alloc(GIB)
        finished_early = answer.done()
        gpu.unhang()
        assert finished_early is False
        assert answer.result() == {os.getpid(): GIB}


def test_some_aarch64_entry_points_sign_their_return_address():
    paciasp = struct.pack("<I", 0xD503233F)
    assert 0 < (BUILT.parent / "aarch64" / "libcuda.so.1").read_bytes().count(paciasp) < len(SIGNATURES)
