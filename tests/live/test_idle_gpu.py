"""NVML stays shut, with no helper, while no process has the simulated GPU open."""

import time

import psutil
import pytest

from tests.live.rig import wait_for
from watchdogd.base.units import GIB


def nvml_helpers(rig):
    return [child for child in psutil.Process(rig.daemon.pid).children() if "nvml_helper" in " ".join(child.cmdline())]


def await_no_helper(rig):
    wait_for(lambda: rig.status()["helpers"]["nvml"] is None, "the NVML helper to end")
    assert nvml_helpers(rig) == []


def stir_the_host(rig, seconds=2):
    """While the host's memory moves, the daemon wants NVML's figures twice a second."""
    for _ in range(seconds * 5):
        for change in (rig.gpu.take, rig.gpu.give):
            change(4 * GIB)
            rig.status()
            time.sleep(0.1)


@pytest.mark.parametrize("loader", ["auto", "none"])
def test_nvml_is_opened_once_at_start_and_then_only_while_a_gpu_is_open(rig, loader):
    gpu = rig.simulate(model="discrete", devices=2)
    inits = gpu.folder / "inits"
    inits.touch()
    rig.start(f"--loader={loader}")
    await_no_helper(rig)
    monitor = rig.worker(gpu=False)
    monitor.run(f"control = open({str(gpu.dev_root / 'nvidiactl')!r})")
    stir_the_host(rig)
    status = rig.status()
    assert inits.stat().st_size == 1
    assert status["host"]["memory_model"] == "discrete" and "nvml" not in status["missing"]
    assert [device["total_bytes"] for device in status["nvml"]["devices"]] == [80 * GIB, 80 * GIB]
    assert status["room"]["free_bytes"] == 80 * GIB

    worker = rig.worker()
    worker.run("cuda.alloc(30 * GIB)")
    wait_for(lambda: rig.process(worker.pid).get("nvml_bytes") == 30 * GIB, "NVML's figure")
    assert len(nvml_helpers(rig)) == 1

    worker.process.kill()
    await_no_helper(rig)
    assert [device["used_bytes"] for device in rig.status()["nvml"]["devices"]] == [0, 0]
    so_far = inits.stat().st_size
    stir_the_host(rig)
    assert inits.stat().st_size == so_far and nvml_helpers(rig) == []


def test_a_unified_gpu_that_only_nvml_can_name_is_known_before_any_job(rig):
    rig.start()
    await_no_helper(rig)
    assert rig.status()["host"]["memory_model"] == "unified"


def test_a_driver_that_comes_up_after_the_daemon_is_found_with_no_job(rig):
    gpu = rig.simulate()
    library = gpu.libnvml.read_bytes()
    gpu.libnvml.write_bytes(b"")
    assert "nvml" in rig.start("--loader=none")["missing"]
    gpu.libnvml.write_bytes(library)
    wait_for(lambda: rig.status()["host"]["memory_model"] == "unified", "NVML to be asked again")
    assert "nvml" not in rig.status()["missing"]
