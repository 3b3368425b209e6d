"""cudaMalloc arrives at the probes exactly once, however cudart is linked, and a refusal comes back through it."""

import shutil
import subprocess
from pathlib import Path

import pytest

from tests.gpu.conftest import CUDA_HOME
from tests.live.rig import wait_for
from watchdogd.base.units import GIB, MIB

NVCC = shutil.which(CUDA_HOME / "bin/nvcc") or shutil.which("nvcc")
SOURCE = Path(__file__).with_name("cudart_client.cu")
MEMORY_ALLOCATION = 2  # cudaErrorMemoryAllocation
CLIENT = """
    cudart = ctypes.CDLL({path!r})
    def take(name, size):
        block = ctypes.c_void_p(0xBAD)
        return getattr(cudart, name)(ctypes.byref(block), ctypes.c_size_t(size)), block.value
    def give(name, address):
        return getattr(cudart, name)(ctypes.c_void_p(address))
"""

pytestmark = pytest.mark.usefixtures("probes")


@pytest.fixture
def cudart(machine, toolkits):
    folders = [machine.gpu.libcuda.parent] if machine.simulated else [f for t in toolkits for f in t.glob("lib*")]
    libraries = [library for folder in folders for library in folder.glob("libcudart.so.*")]
    if not libraries:
        pytest.skip("there is no libcudart in PYTHON's packages or in CUDA_HOME")
    return str(libraries[0])


@pytest.mark.parametrize(
    ("take", "give", "kind"), [("cudaMalloc", "cudaFree", "device"), ("cudaMallocHost", "cudaFreeHost", "pinned")]
)
def test_a_call_is_counted_once_and_a_refusal_leaves_the_runtime_working(machine, cudart, take, give, kind):
    machine.start_with_probes()
    worker = machine.worker(gpu=False)
    worker.run(CLIENT.format(path=cudart))
    machine.await_probes(worker, f"take({take!r}, 2 * MIB)")
    machine.leave_room(worker, 256 * MIB)
    before = machine.counted_bytes(worker.pid, kind)

    assert worker.run(f"take({take!r}, GIB)")[0] == MEMORY_ALLOCATION
    assert worker.run("cudart.cudaGetLastError(), cudart.cudaDeviceSynchronize()") == [MEMORY_ALLOCATION, 0]
    assert machine.incident("refused", worker.pid).details["size_bytes"] == GIB

    code, address = worker.run(f"take({take!r}, 64 * MIB)")
    assert (code, machine.counted_bytes(worker.pid, kind)) == (0, before + 64 * MIB)
    assert (worker.run(f"give({give!r}, {address})"), machine.counted_bytes(worker.pid, kind)) == (0, before)


@pytest.mark.skipif(not NVCC, reason="needs nvcc")
@pytest.mark.parametrize("linkage", ["shared", "static"])
def test_a_compiled_programs_cuda_malloc_is_counted_exactly_once(machine, linkage):
    program = machine.folder / "client"
    # nvcc records no path to its own cudart, and its library folder may be unknown to the loader.
    folder = CUDA_HOME / "lib64"
    subprocess.run([NVCC, f"--cudart={linkage}", f"-Xlinker=-rpath,{folder}", SOURCE, "-o", program], check=True)
    libraries = subprocess.check_output(["ldd", program], text=True)
    assert ("libcudart" in libraries) == (linkage == "shared") and "not found" not in libraries
    if machine.simulated and (linkage == "static" or not machine.preload):
        pytest.skip("compiled only: NVIDIA's cudart cannot run on the stand-in libcuda")
    machine.start_with_probes()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    client = machine.spawn([program], machine.preload, **pipes)

    def after(size):
        print(size, file=client.stdin)
        assert client.stdout.readline() == "0\n"
        return machine.counted_bytes(client.pid)

    counted = wait_for(lambda: after(4096), "the probes to fire")  # the first call also makes the context
    assert after(64 * MIB) == counted + 64 * MIB
    assert after(0) == counted
