"""What a refusal's notice says, and how settings, repeats and a short host bear on it."""

import os
import signal
import sys
import tty
from subprocess import PIPE

import pytest

from tests.live.jobs import as_user, run_exec
from tests.live.notices.scenes import DIE_OF_A_REFUSAL, USER, couriers, end, patient, read_notice, refuse, settled
from tests.live.rig import DEADLINE_S, wait_for
from tests.live.test_guard import TOTAL
from watchdogd.base.units import GIB, MIB


@pytest.mark.parametrize(
    "pair, at_once", [("pipe", False), ("socket", False), ("terminal", True), ("journal", True)], indirect=["pair"]
)
def test_a_refusal_gives_its_limit_its_line_and_a_command_that_works(rig, pair, at_once):
    rig.start("--process-limit=1GiB", prefix=patient(rig, STORED_WITHIN_S=DEADLINE_S))
    worker = rig.worker(prefix=as_user(USER), stderr=pair[1])
    incident = refuse(rig, worker, 2)
    if not at_once:
        end(worker, 3)
    notice = read_notice(pair[0])
    assert "asked for 2.0 GiB" in notice and "1.0 GiB limit" in notice and str(incident.line) in notice
    assert "`call(*arguments)`" in notice
    assert all(line.startswith("gpu-watchdogd: ") for line in notice.strip().splitlines())
    shown = rig.spawn(
        [*as_user(USER), sys.executable, "-m", "watchdogd", *notice.split("next:")[1].split()[1:]], stdout=PIPE
    )
    assert f"Incident {incident.id}: refused".encode() in shown.communicate()[0]
    assert os.get_blocking(pair[1])


def test_a_job_that_recovers_is_told_nothing(rig, log):
    rig.start("--process-limit=3GiB")
    worker = rig.worker(stderr=log)
    worker.run("cache = cuda.alloc(2 * GIB)")
    assert worker.run("code_of(cuda.alloc, 2 * GIB), cuda.free(cache), code_of(cuda.alloc, 2 * GIB)") == [2, None, 0]
    wait_for(lambda: rig.status()["gate"]["recovered"] and not couriers(rig))
    assert log.text() == ""


@pytest.mark.parametrize("setting", ["dry_run = true", "notices.enabled = false"])
def test_a_dry_run_and_the_setting_leave_the_job_alone(rig, log, setting):
    rig.start("--process-limit=1GiB", config=setting)
    rig.worker(stderr=log).run("[code_of(cuda.alloc, 2 * GIB) for _ in range(2)]")
    settled(rig)
    assert log.text() == ""


def test_output_that_a_kernel_captures_from_a_child_that_succeeds_is_the_childs_own(rig):
    rig.start()
    kernel = rig.worker("-m", "ipykernel_launcher", gpu=False)
    job = rig.write("job.py", DIE_OF_A_REFUSAL.replace("os._exit(3)", "__import__('time').sleep(3), os._exit(0)"))
    run = f"subprocess.run([sys.executable, '{job}'], stdout=subprocess.PIPE, stderr=subprocess.STDOUT)"
    assert kernel.run(f"{run}.stdout.decode()") == ""
    assert rig.incident("refused")


@pytest.mark.parametrize("status", [0, 3])
def test_a_commands_own_log_goes_by_its_status_when_the_notice_comes_after_the_scripts_end(rig, status):
    rig.start(prefix=patient(rig))
    ending = f"os.mkdir('refused'); os.read(0, 1); os._exit({status})"
    job = rig.write("job.py", DIE_OF_A_REFUSAL.replace("os._exit(3)", ending))
    script = rig.spawn(["dash", "-c", f"{sys.executable} {job} >out 2>&1; sleep 1"], cwd=rig.folder, stdin=PIPE)
    wait_for((rig.folder / "refused").exists, "the refusal")
    rig.daemon.send_signal(signal.SIGSTOP)
    script.communicate()
    rig.daemon.send_signal(signal.SIGCONT)
    settled(rig)
    assert (": refused " in (rig.folder / "out").read_text()) == bool(status)


@pytest.mark.parametrize("pair", ["terminal"], indirect=True)
def test_an_incident_that_could_not_be_stored_is_not_named(rig, pair):
    rig.start()
    (rig.state / "incidents").write_text("in the way, as a full disk is")
    rig.worker(stderr=pair[1]).run("[code_of(cuda.alloc, 400 * GIB) for _ in range(2)]")
    messages = run_exec(rig, sys.executable, rig.write("job.py", DIE_OF_A_REFUSAL))[2]
    for text in (read_notice(pair[0]), messages):
        assert "asked for 400.0 GiB" in text and "not stored" in text and "gpu-watchdogd show" not in text


@pytest.mark.parametrize("pair", ["terminal"], indirect=True)
def test_a_job_that_is_refused_again_and_again_is_told_three_times(rig, pair):
    rig.start()
    worker = rig.worker(stderr=pair[1])
    for gibibytes in (400, 400, 401, 402, 403, 404):
        refuse(rig, worker, gibibytes)
    wait_for(lambda: len(rig.incidents()) == 5)
    settled(rig, 5)
    assert os.read(pair[0], 65536).count(b": refused ") == 3


@pytest.mark.parametrize("pair", ["terminal"], indirect=True)
@pytest.mark.parametrize("available, count", [(36 * MIB, 0), (48 * MIB, 1), (GIB, 3)])
def test_couriers_leave_the_last_of_the_memory_alone(rig, pair, available, count):
    rig.simulate(total=TOTAL, available=GIB)
    rig.start(config="warn.enabled = false")
    workers = [rig.worker(stderr=pair[1]) for _ in range(3)]
    rig.gpu.take(rig.status()["host"]["available_bytes"] - available)
    tty.setraw(pair[1])
    for worker in workers:
        refuse(rig, worker)
        for courier in couriers(rig):
            courier.suspend()
    assert len(couriers(rig)) == count
