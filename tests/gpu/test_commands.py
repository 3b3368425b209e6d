"""`exec` and `reap`, and a failure that is the driver's own."""

import os

import pytest

from tests.live.jobs import Guarded, run_exec
from tests.live.rig import wait_for
from watchdogd.base.units import GIB, MIB


def test_a_limit_on_a_job_is_its_total_and_is_enforced(machine):
    machine.start_with_probes()
    job = Guarded(machine, "--limit=2G", gpu=True).started()
    wait_for(lambda: job.run("cuda.memory_info()[1]") == 2 * GIB, "the job to be told its limit")
    assert job.run("code_of(cuda.alloc, 2 * GIB + MIB), code_of(cuda.alloc, 64 * MIB)") == [2, 0]
    assert job.finish() == 0, job.messages


def test_a_job_starts_if_the_gpu_has_what_it_needs_and_is_turned_away_if_it_never_can(machine):
    machine.start("--loader=none")
    status, output, messages = run_exec(machine, "printenv", "CUDA_VISIBLE_DEVICES", flags=["--need=1G", "--gpus=1"])
    assert status == 0 and output.startswith("GPU-"), messages
    status, _, messages = run_exec(machine, "true", flags=["--need=100T"])
    assert status == 125, messages


def test_reap_ends_a_job_and_finds_the_gpu_clean(machine):
    worker = machine.worker(start_new_session=True)
    worker.run("cuda.alloc(256 * MIB)")
    flags = ["--all", f"--only-under={os.getpid()}", f"--proc-root={machine.gpu.proc_root}"]
    assert str(worker.pid) in machine.cli("reap", *flags, "--dry-run").stdout and worker.alive
    result = machine.cli("reap", *flags)
    assert result.returncode == 0 and not worker.alive, result.stdout + result.stderr
    assert not machine.listed_bytes(worker.pid)


def test_a_call_that_a_discrete_gpu_has_no_room_for_is_the_drivers_failure(machine):
    machine.start_with_probes()
    if machine.status()["host"]["memory_model"] == "unified":
        pytest.skip("the driver would try to take it from the host")
    worker = machine.worker()
    machine.await_probes(worker, "cuda.alloc(4 * KIB)")
    size = 2 * worker.run("cuda.memory_info()[1]")
    assert worker.run(f"code_of(cuda.alloc, {size})") == 2
    assert machine.incident("failed", worker.pid).details["size_bytes"] == size
    assert machine.counted_bytes(worker.pid) < MIB
