"""A program under NVIDIA's debugger, sanitizer or profiler is refused like any other, and runs on."""

import shutil
import subprocess

import pytest

from tests.gpu.conftest import CUDA_HOME
from watchdogd.base.units import GIB, MIB

LIMIT = 2 * GIB
TOOLS = {
    "cuda-gdb": ["--batch", "-ex", "run", "--args"],
    "compute-sanitizer": [],
    "ncu": ["--clock-control", "none"],
}
# A confined daemon probes each process a moment after it loads libcuda, and its first answer shows when.
PROGRAM = f"""
    import time
    from tests.cuda import Cuda
    from tests.live.puppet import code_of
    cuda = Cuda()
    cuda.init()
    while cuda.memory_info()[1] > {LIMIT}:
        time.sleep(0.05)
    refused = code_of(cuda.alloc, {LIMIT + MIB})
    print("codes:", refused, code_of(cuda.fill, cuda.alloc({64 * MIB}), {64 * MIB}), flush=True)
"""

pytestmark = pytest.mark.usefixtures("probes", "real_gpu")


@pytest.mark.parametrize("tool", TOOLS)
def test_a_call_past_a_limit_is_refused_and_one_that_fits_is_not(machine, tool):
    program = shutil.which(CUDA_HOME / "bin" / tool) or shutil.which(tool)
    if not program:
        pytest.skip(f"needs {tool}")
    machine.start_with_probes(f"--process-limit={LIMIT}")
    command = [program, *TOOLS[tool], machine.python, machine.write("program.py", PROGRAM)]
    job = machine.spawn(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    output, _ = job.communicate(timeout=60)
    assert "codes: 2 0" in output, output
    assert machine.incident("refused").details["size_bytes"] == LIMIT + MIB
