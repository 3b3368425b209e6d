"""`exec --mps` with NVIDIA's own control program. It starts private daemons only."""

import shutil
from pathlib import Path

import pytest

from tests.live.jobs import Guarded, run_exec
from tests.live.mps_control import StandIn
from tests.live.rig import state_of, wait_for
from watchdogd.host.actions.mps import PIPE_VARIABLE, PROGRAM, Control

FIRST_GPU = {"CUDA_VISIBLE_DEVICES": "0", "CUDA_DEVICE_ORDER": "PCI_BUS_ID", PIPE_VARIABLE: ""}


@pytest.fixture
def start_client(machine, monkeypatch):
    stand_in = StandIn(machine.folder / "bin") if machine.simulated else None
    if stand_in:
        monkeypatch.setenv("PATH", stand_in.env["PATH"])
    if not shutil.which(PROGRAM):
        pytest.skip(f"{PROGRAM} is not on PATH")

    def start(pipe=""):
        job = Guarded(machine, "--mps", gpu=True, env=FIRST_GPU | {PIPE_VARIABLE: pipe}).started()
        control = Control(shutil.which(PROGRAM), job.run(f"os.environ[{PIPE_VARIABLE!r}]"))
        job.run("cuda.alloc(16 * MIB)")
        if stand_in:
            stand_in.connect(control.pipe_folder, job.pid)
        (server,) = control.servers()
        assert job.pid in control.clients(server), job.messages
        return job, control, server

    return start


@pytest.mark.parametrize("killed", [False, True])
def test_the_job_is_a_client_of_a_private_daemon_that_ends_with_it(start_client, killed):
    job, control, server = start_client()
    assert job.run("os.environ['CUDA_VISIBLE_DEVICES']").startswith("GPU-")
    processes = (job.pid, server, control.pid())
    if killed:
        job.process.kill()
    else:
        assert job.finish() == 0, job.messages
    wait_for(lambda: not Path(control.pipe_folder).parent.exists() and not any(map(state_of, processes)))


def test_a_killed_job_leaves_a_shared_daemon_and_its_other_client_working(machine, start_client):
    first, control, server = start_client()
    second, _, _ = start_client(control.pipe_folder)
    second.process.kill()
    wait_for(lambda: not state_of(second.pid))
    assert first.run("code_of(cuda.alloc, 16 * MIB), code_of(cuda.synchronize)") == [0, 0]
    assert control.servers() == [server]
    assert first.finish() == 0, first.messages
    status, _, messages = run_exec(
        machine, "true", flags=["--mps"], env=FIRST_GPU | {PIPE_VARIABLE: control.pipe_folder}
    )
    assert status == 125 and "no MPS daemon answers" in messages
