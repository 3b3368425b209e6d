"""cudaMalloc arrives at libcuda's probes exactly once, however cudart is linked."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

from watchdogd.units import MIB

CUDA_HOME = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))
NVCC = shutil.which(CUDA_HOME / "bin/nvcc") or shutil.which("nvcc")
SOURCE = Path(__file__).with_name("cudart_client.cu")


@pytest.mark.skipif(not NVCC, reason="needs nvcc")
@pytest.mark.parametrize("linkage", ["shared", "static"])
def test_cuda_malloc_is_counted_exactly_once(machine, probes, linkage):
    program = machine.folder / "client"
    # nvcc records no path to its own cudart, and its library folder may be unknown to the loader.
    folder = CUDA_HOME / "lib64"
    subprocess.run([NVCC, f"--cudart={linkage}", f"-Xlinker=-rpath,{folder}", SOURCE, "-o", program], check=True)
    libraries = subprocess.check_output(["ldd", program], text=True)
    assert ("libcudart" in libraries) == (linkage == "shared") and "not found" not in libraries
    if machine.simulated:
        pytest.skip("compiled only: cudart cannot run on the stand-in libcuda")
    machine.start_with_probes()
    client = machine.spawn([program], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1)

    def after(size):
        print(size, file=client.stdin)
        assert client.stdout.readline() == "cudaSuccess\n"
        return sum(size for kind, size in machine.process(client.pid)["kinds"].items() if kind != "other")

    counted = after(2 * MIB)  # the first call also makes the context
    assert after(64 * MIB) == counted + 64 * MIB
    assert after(0) == counted
