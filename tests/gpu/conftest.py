import os

import pytest

from tests.gpu.machine import Machine, why_no_gpu, why_no_torch
from tests.live.rig import why_no_probes


def pytest_addoption(parser):
    parser.addoption("--simulated", action="store_true", help="Rehearse on the simulated GPU.")


def pytest_report_header(config):
    return "The GPU is simulated: this says nothing about hardware." if config.getoption("simulated") else None


def skip_for(reason):
    if reason:
        pytest.skip(reason)


@pytest.fixture
def machine(request):
    simulated = request.config.getoption("simulated")
    skip_for(not simulated and why_no_gpu())
    with Machine(simulated) as machine:
        yield machine
    assert "internal error" not in machine.final_log, machine.final_log


@pytest.fixture
def cuda_torch(machine):
    skip_for(why_no_torch("cpu" if machine.simulated else "cuda"))


@pytest.fixture
def probes(machine):
    skip_for(not os.path.exists("/sys/bus/event_source/devices/uprobe") and "this kernel has no uprobes")
    skip_for(why_no_probes())
