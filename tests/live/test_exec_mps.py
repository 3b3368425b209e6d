"""`exec --mps`, against the stand-in control program."""

import os
import signal
from pathlib import Path

import pytest

from tests.live.jobs import Guarded, run_exec
from tests.live.mps_control import StandIn
from tests.live.rig import state_of, wait_for
from watchdogd.base import proc
from watchdogd.base.files import read_or_empty
from watchdogd.host.actions.mps import LOG_VARIABLE, PIPE_VARIABLE, Control

CUDA_VARIABLES = "{name: value for name, value in os.environ.items() if name.startswith('CUDA_')}"


@pytest.fixture
def mps(rig):
    rig.simulate(model="discrete", devices=2)
    stand_in = StandIn(rig.folder / "bin")
    stand_in.env |= {"TMPDIR": str(rig.folder), "CUDA_VISIBLE_DEVICES": "1", PIPE_VARIABLE: ""}
    return stand_in


def private_folders(rig):
    return list(rig.folder.glob("gpu-watchdogd-mps-*"))


@pytest.mark.parametrize("ending", ["exit", "sigkill"])
def test_a_private_daemon_serves_one_gpu_and_goes_with_the_job(rig, mps, ending):
    job = Guarded(rig, "--mps", env=mps.env).started()
    env = job.run(CUDA_VARIABLES)
    (folder,) = private_folders(rig)
    folders = {PIPE_VARIABLE: f"{folder}/pipe", LOG_VARIABLE: f"{folder}/log"}
    assert env == mps.record[0]["env"] == {"CUDA_VISIBLE_DEVICES": rig.gpu.uuids[1], **folders}
    assert "libcuda" not in Path(f"/proc/{job.process.pid}/maps").read_text()
    daemon = Control("", env[PIPE_VARIABLE]).pid()
    assert not proc.signal_mask(f"/proc/{daemon}/status", b"SigBlk")
    if ending == "exit":
        assert job.finish() == 0 and not folder.exists()
    else:
        mps.connect(env[PIPE_VARIABLE], job.pid)
        os.killpg(job.process.pid, signal.SIGKILL)
        wait_for(lambda: not folder.exists())
    assert mps.requests[-1] == "quit"
    wait_for(lambda: not state_of(daemon), "the MPS daemon's exit")


def test_an_operators_daemon_is_checked_used_and_left_running(rig, mps):
    env = mps.env | {PIPE_VARIABLE: str(rig.folder / "operator")}
    status, _, messages = run_exec(rig, "true", flags=["--mps"], env=env)
    assert status == 125 and f"no MPS daemon answers in {rig.folder}/operator" in messages
    operator = Control(str(mps.program), env[PIPE_VARIABLE])
    operator.start()
    job = Guarded(rig, "--mps", env=env).started()
    assert job.run(CUDA_VARIABLES) == {"CUDA_VISIBLE_DEVICES": rig.gpu.uuids[1], PIPE_VARIABLE: env[PIPE_VARIABLE]}
    mps.connect(env[PIPE_VARIABLE], job.pid)
    job.process.kill()
    wait_for(lambda: not state_of(job.pid))
    assert [entry["client_was_alive"] for entry in mps.record if "client_was_alive" in entry] == [True]
    assert operator.servers() and mps.requests.count("-d") == 1 and not private_folders(rig)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"CUDA_VISIBLE_DEVICES": "0,1"}, "exactly one GPU, and 2 are visible"),
        ({"CUDA_VISIBLE_DEVICES": "MIG-0a1b"}, "cannot use the MIG device MIG-0a1b"),
        ({"CUDA_VISIBLE_DEVICES": "7"}, "CUDA_VISIBLE_DEVICES: 7 names no device"),
        ({"PATH": "/nowhere"}, "nvidia-cuda-mps-control is not on PATH"),
    ],
)
def test_an_unusable_setup_gets_one_line(rig, mps, change, cause):
    status, output, messages = run_exec(rig, "/bin/echo", "ran", flags=["--mps"], env=mps.env | change)
    assert (status, output, messages.count("\n")) == (125, "", 1) and cause in messages
    assert not mps.record and not private_folders(rig)


@pytest.mark.parametrize(
    ("verb", "behaviour"), [("start", "fail"), ("start", "fail late"), ("get_server_list", "hang")]
)
def test_a_failed_start_leaves_nothing(rig, mps, verb, behaviour):
    mps.set(verb, behaviour)
    if behaviour == "hang":
        # The clean-up asks again, and need not wait a second time.
        job = Guarded(rig, "--mps", env=mps.env).says("get_server_list did not answer in 3 s")
        mps.set(verb, None)
    else:
        job = Guarded(rig, "--mps", env=mps.env).says("cannot start a private MPS daemon")
    assert job.process.wait() == 125 and job.process.stdout.read() == b""
    assert not private_folders(rig)
    for pid in filter(state_of, proc.pids()):
        assert bytes(mps.program) not in read_or_empty(f"/proc/{pid}/cmdline")


def test_a_failed_quit_keeps_the_files_and_the_jobs_status(rig, mps):
    mps.set("quit", "fail")
    status, _, messages = run_exec(rig, "sh", "-c", "exit 3", flags=["--mps"], env=mps.env)
    (folder,) = private_folders(rig)
    assert status == 3 and f"Its files stay in {folder}" in messages
    mps.set("quit", None)
    suggested_command = messages.split("`")[-2]
    assert rig.spawn(["sh", "-c", suggested_command]).wait() == 0
    assert mps.requests[-1] == "quit"
