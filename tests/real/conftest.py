import subprocess
from pathlib import Path

import pytest

from tests.gpu.machine import why_no_gpu
from tests.live.rig import Rig, why_no_probes
from tests.real import standin
from tests.real.bench import JOBS, QUICK_ENDINGS, Bench
from tests.real.environments import LLAMA_SERVER, python_of

TIMEOUT_S = 900


def pytest_addoption(parser):
    parser.addoption("--environments", type=Path, help="Where `python -m tests.real.environments` put them.")
    parser.addoption("--stand-in", action="store_true", help="Use the stand-in runtime even if there is a GPU.")


def why_the_stand_in(config):
    return "--stand-in was given" if config.getoption("stand_in") else why_no_gpu()


def what_ran(config):
    if reason := why_the_stand_in(config):
        return (
            f"Real programs on a STAND-IN CUDA runtime and a simulated GPU, where kernels compute nothing ({reason})."
        )
    return "Real programs on this machine's GPU."


def pytest_report_header(config):
    return what_ran(config)


def pytest_terminal_summary(terminalreporter, config):
    terminalreporter.write_line(what_ran(config))


def pytest_itemcollected(item):
    item.add_marker(pytest.mark.timeout(TIMEOUT_S))


@pytest.fixture(scope="session")
def cache(request):
    return request.config.getoption("environments") or pytest.exit("Run these tests with `make test-real`.", 2)


@pytest.fixture(scope="session")
def standins(request, cache, tmp_path_factory):
    if not why_the_stand_in(request.config):
        return None
    folder = tmp_path_factory.mktemp("standin")
    standin.build(next(cache.glob("torch/lib/python3*/site-packages/nvidia/cu13/include")), folder)
    for headers in cache.glob("cuda12/targets/*/include"):
        standin.build_runtime(headers, folder, 12)
    return folder


@pytest.fixture(scope="session")
def llama_model(cache, tmp_path_factory):
    """A GGUF file, alone in its folder."""
    if not (cache / LLAMA_SERVER).exists():
        pytest.skip("llama.cpp is installed only where there is micromamba")
    path = tmp_path_factory.mktemp("models") / "zeroes.gguf"
    subprocess.run([python_of(cache, "torch"), JOBS / "make_gguf.py", path], check=True)
    return path


@pytest.fixture
def rig():
    """A place for a daemon and for programs that run on the CPU. Its config serves commands that have no daemon."""
    with Rig() as rig:
        rig.write("config.toml", QUICK_ENDINGS)
        yield rig
    assert "internal error" not in rig.final_log, rig.final_log


@pytest.fixture
def bench(cache, standins):
    if reason := why_no_probes():
        pytest.fail(reason)
    with Bench(cache, standins) as bench:
        yield bench
    assert "internal error" not in bench.final_log, bench.final_log
