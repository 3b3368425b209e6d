"""What `exec` says of its job's end."""

import signal
import sys

import psutil
import pytest

from tests.live.altered import replace
from tests.live.jobs import Guarded, as_user, run_exec
from tests.live.notices.scenes import DIE_OF_A_REFUSAL, USER, refuse
from tests.live.rig import DEADLINE_S, wait_for
from tests.live.test_guard import GROW, grow_to_the_floor, start
from watchdogd.base.units import GIB
from watchdogd.daemon.stop import stopper
from watchdogd.daemon.stop.kills import Kills
from watchdogd.protocol.control import Request, ask


def stop_whole_jobs():
    replace(stopper, "victims_of_run", lambda job, *_: job.growers(0))


@pytest.mark.parametrize("grace, number", [("5s", signal.SIGTERM), ("0s", signal.SIGKILL)])
def test_exec_explains_a_stop_of_its_whole_tree_with_notices_off(rig, grace, number):
    rig.simulate(total=2 * GIB, available=120 << 20)
    rig.start(config=f"notices.enabled = false\nstop.grace = '{grace}'", prefix=rig.altered(stop_whole_jobs))
    job = Guarded(rig, gpu=True, prefix=as_user(USER)).started()
    job.run(GROW)
    grow_to_the_floor(rig, job.pid)
    assert job.process.wait(DEADLINE_S) == -number
    (line,) = job.messages.splitlines()
    assert (
        f"ended by {number.name}" in line and "is the cause" in line and f"show {rig.incident('stopped').id} " in line
    )


def test_exec_explains_an_exit_on_a_refusal_and_no_other_jobs(rig):
    rig.start()
    status, _, messages = run_exec(rig, sys.executable, rig.write("job.py", DIE_OF_A_REFUSAL), prefix=as_user(USER))
    (line,) = (line for line in messages.splitlines() if "exited with status 3" in line)
    assert status == 3 and "asked for 400.0 GiB" in line and "show 1 " in line
    assert run_exec(rig, "sh", "-c", "exit 3") == (3, "", "gpu-watchdogd: the job exited with status 3.\n")
    assert run_exec(rig, "sh", "-c", "kill -KILL $$")[2] == "gpu-watchdogd: the job was ended by SIGKILL.\n"


def test_exec_explains_a_stop_that_the_job_answers_with_status_0(rig):
    start(rig, config="notices.enabled = false")
    job = Guarded(rig, gpu=True).started()
    job.run(f"{GROW}; signal.signal(signal.SIGTERM, lambda *_: os._exit(0)) and None")
    grow_to_the_floor(rig, job.pid)
    assert job.process.wait(DEADLINE_S) == 0
    assert "exited with status 0" in job.messages and "earlier: stopped puppet.py" in job.messages


@pytest.mark.parametrize("status", [0, 1])
def test_exec_tells_of_a_stop_that_was_called_off_only_if_the_job_fails_and_then_says_so(rig, status):
    start(rig, config="notices.enabled = false\nstop.grace = '2s'")
    job = Guarded(rig, gpu=True).started()
    warned = rig.folder / "warned"
    job.run(f"{GROW}; signal.signal(signal.SIGTERM, lambda *_: open({str(warned)!r}, 'w').close()) and None")
    grow_to_the_floor(rig, job.pid)
    wait_for(warned.exists, "SIGTERM")
    ask(rig.runtime, Request("pause"), DEADLINE_S)
    rig.logged(" stopped: ")
    job.start(f"os._exit({status})")
    assert job.process.wait(DEADLINE_S) == status
    if status:
        assert f"action: {rig.incident('stopped').action}" in job.messages and "paused" in job.messages
    else:
        assert job.messages == ""


def test_exec_says_nothing_of_a_job_that_gets_over_a_refusal_and_succeeds(rig):
    rig.start(config="notices.enabled = false")
    job = Guarded(rig, gpu=True).started()
    refuse(rig, job)
    assert (job.finish(), job.messages) == (0, "")


def test_exec_says_nothing_of_an_orphan_in_a_job_that_succeeds(rig):
    rig.start("--orphan-grace=100ms", config="reap.enabled = false")
    job = Guarded(rig).started()
    job.run("""
        if not (launcher := os.fork()):
            from tests.cuda import Cuda
            Cuda().init()
            if not os.fork():
                ctypes.CDLL(None).prctl(15, b"pt_data_worker")
            time.sleep(600)
    """)
    launcher = psutil.Process(job.run("launcher"))
    wait_for(lambda: [child for child in launcher.children() if child.name() == "pt_data_worker"])
    rig.known(launcher.pid)
    launcher.kill()
    rig.incident("orphan", action="would have been reaped")
    assert job.finish() == 0 and "orphan" not in job.messages


def see_the_keeper_end_first():
    """In the daemon, have a pass that is under way at a job's death read the job's parent before the job."""

    def examine_late(kills, process):
        keeper_pid = process.stat.ppid
        wait_for(lambda: not kills._view.tracker.find(keeper_pid), "the keeper to end")
        examine(kills, process)

    examine = replace(Kills, "examine", examine_late)


@pytest.mark.parametrize("is_late", [False, True], ids=["at once", "after the keeper's end"])
def test_exec_names_another_killer(rig, is_late):
    rig.start(prefix=rig.altered(see_the_keeper_end_first) if is_late else ())
    job = Guarded(rig, gpu=True).started()
    killer = rig.worker(gpu=False)
    job.run("cuda.alloc(GIB)")
    rig.known(job.pid)
    killer.run(f"ctypes.CDLL(None).prctl(15, b'earlyoom'), os.kill({job.pid}, signal.SIGKILL)")
    assert job.process.wait(DEADLINE_S) == -signal.SIGKILL and "was killed by earlyoom" in job.messages
