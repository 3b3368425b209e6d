"""NVML's real answers, with the probes switched off."""

import pytest

from tests.live.rig import wait_for
from watchdogd.base.units import MIB

DESCRIBE_DEVICE = """
    import uuid
    cuda.call("cuDeviceGetUuid_v2", raw := ctypes.create_string_buffer(16), 0)
    INTEGRATED = 18
    cuda.call("cuDeviceGetAttribute", ctypes.byref(integrated := ctypes.c_int()), INTEGRATED, 0)
    f"GPU-{uuid.UUID(bytes=raw.raw)}", integrated.value
"""


def nvml_status(machine):
    status = wait_for(lambda: (status := machine.status())["nvml"]["devices"] and status, "NVML to answer")
    assert status["nvml"]["available"] and status["nvml"]["driver"]
    return status


def test_the_device_and_its_memory_model_are_those_that_cuda_reports(machine):
    machine.start("--loader=none")
    status = nvml_status(machine)
    uuid, integrated = (machine.gpu.uuids[0], 0) if machine.simulated else machine.worker().run(DESCRIBE_DEVICE)
    assert uuid in [device["uuid"] for device in status["nvml"]["devices"]]
    assert status["host"]["memory_model"] == ("unified" if integrated else "discrete")
    assert sum(status["host"]["breakdown"].values()) == status["host"]["total_bytes"]


def test_nvml_alone_follows_a_process_that_is_older_than_the_daemon(machine):
    worker = machine.worker()
    worker.run("block = cuda.alloc(256 * MIB)")
    if not (before := machine.listed_bytes(worker.pid)):
        pytest.skip("NVML gives no figure under this PID, as in a container or on Jetson")
    machine.start("--loader=none")
    wait_for(lambda: machine.process(worker.pid).get("gpu_bytes") == machine.listed_bytes(worker.pid))
    worker.run("cuda.free(block)")
    wait_for(lambda: machine.process(worker.pid).get("gpu_bytes") == pytest.approx(before - 256 * MIB, abs=16 * MIB))
