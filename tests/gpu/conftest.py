import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.gpu.machine import Machine, why_no_gpu, why_no_uprobes
from tests.real import standin

CUDA_HOME = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))
SIMULATED = "The GPU is simulated: this says nothing about hardware."


def pytest_addoption(parser):
    parser.addoption("--simulated", action="store_true", help="Rehearse on the simulated GPU.")
    parser.addoption("--python", default=sys.executable, help="The interpreter that has torch, JAX and CuPy.")


def pytest_report_header(config):
    return SIMULATED if config.getoption("simulated") else None


def pytest_terminal_summary(terminalreporter, config):
    if Machine.gates:
        terminalreporter.write_line(f"The gate that ran: {'; '.join(sorted(Machine.gates))}.")
    else:
        terminalreporter.write_line(f"No gate ran: {why_no_uprobes() or 'no test started the probes'}.")
    if config.getoption("simulated"):
        terminalreporter.write_line(SIMULATED)


@pytest.fixture(scope="session")
def toolkits(request):
    """The folders in which CUDA's `lib` and `include` may be: those of NVIDIA's wheels, and then the toolkit's."""
    command = [request.config.getoption("python"), "-c", "import sys; print(*sys.path[1:], sep='\\n')"]
    searched = subprocess.check_output(command, text=True).splitlines()
    return [*(folder for entry in searched for folder in Path(entry).glob("nvidia/*")), CUDA_HOME]


@pytest.fixture(scope="session")
def standin_runtime(request, toolkits, tmp_path_factory):
    """For a rehearsal, build the stand-in CUDA runtime against the headers of a torch for CUDA 13."""
    headers = [folder / "include" for folder in toolkits if folder.name == "cu13"]
    if not request.config.getoption("simulated") or not headers:
        return None
    folder = tmp_path_factory.mktemp("standin")
    standin.build(headers[0], folder)
    return folder


@pytest.fixture
def machine(request, standin_runtime):
    simulated = request.config.getoption("simulated")
    if not simulated and (reason := why_no_gpu()):
        pytest.skip(reason)
    with Machine(simulated, request.config.getoption("python"), standin_runtime) as machine:
        yield machine
    assert "internal error" not in machine.final_log, machine.final_log


@pytest.fixture
def cuda_torch(machine):
    machine.require("torch", "import torch; torch.ones(1, device='cuda')")


@pytest.fixture
def probes():
    if reason := why_no_uprobes():
        pytest.skip(reason)


@pytest.fixture
def real_gpu(machine):
    if machine.simulated:
        pytest.skip("the simulated GPU cannot run this")
