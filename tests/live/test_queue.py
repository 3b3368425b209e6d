"""`exec --need` is a fair queue, and can pick a GPU. The GPU is simulated."""

import signal
import subprocess
import sys

from tests.live.programs import program, rule, under_exec
from tests.live.rig import wait_for
from tests.unit.test_top import screen
from watchdogd.base.units import GIB

TAKE = """
    import os, sys
    from tests.cuda import Cuda

    cuda = Cuda()
    cuda.init()
    cuda.alloc(int(sys.argv[1]) << 30)
    print(os.environ.get("CUDA_VISIBLE_DEVICES", "all"), flush=True)
    sys.stdin.read()
"""


def submit(rig, name, size_gib, *flags, env=None):
    """Start a job that takes that much once it may, says which GPUs it sees, and ends when its input does."""
    script = rig.folder / name
    if not script.exists():
        rig.write(name, TAKE)
    command = [*under_exec(rig, "--no-shim", f"--need={size_gib}G", *flags), sys.executable, script, size_gib]
    return rig.spawn(command, env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def finish(job):
    job.stdin.close()
    assert job.wait() == 0


def waiting(rig):
    return [waiter["program"] for waiter in rig.status()["waiting"]]


def test_a_small_job_overtakes_a_large_one_only_until_it_is_what_keeps_that_out(rig):
    rig.simulate(available=61 * GIB)
    rig.start()
    first = submit(rig, "small.py", 25)
    first.stdout.readline()
    large = submit(rig, "large.py", 55)
    wait_for(lambda: waiting(rig) == ["large.py"])
    second = submit(rig, "small.py", 25)
    assert second.stdout.readline()

    finish(first)
    wait_for(lambda: rig.status()["waiting"][0]["short_bytes"] < 25 * GIB)
    third = submit(rig, "small.py", 25)
    assert f"it is the turn of large.py (PID {large.pid}), which needs 55.0 GiB" in third.stderr.readline()
    assert waiting(rig) == ["large.py", "small.py"]
    shown = rig.cli("status").stdout
    assert shown.index("WAITING") < shown.index("large.py") and "55.0 GiB" in shown
    assert "Waiting for room: large.py (55.0 GiB), small.py (25.0 GiB)" in screen(rig.status())

    finish(second)
    assert large.stdout.readline() and waiting(rig) == ["small.py"]
    finish(large)
    assert third.stdout.readline() and waiting(rig) == []


def test_priority_goes_first_places_outlast_a_restart_and_a_stopped_waiter_holds_nobody_up(rig):
    config = rule("priority", "urgent.py", level="high")
    rig.start(config=config)
    holder = rig.worker()
    holder.run("block = cuda.alloc(90 * GIB)")
    jobs = []
    for name in ("early.py", "late.py", "urgent.py"):
        jobs.append(submit(rig, name, 60))
        wait_for(lambda: len(waiting(rig)) == len(jobs))
    early, late, urgent = jobs
    rig.stop()
    rig.start(config=config)
    wait_for(lambda: waiting(rig) == ["urgent.py", "early.py", "late.py"])

    early.send_signal(signal.SIGSTOP)
    holder.run("cuda.free(block)")
    assert urgent.stdout.readline()
    finish(urgent)
    assert late.stdout.readline()


def test_giving_up_is_recorded_with_who_held_the_memory(rig):
    rig.start()
    holder = program(rig, "hog.py")
    holder.run("cuda.alloc(90 * GIB)")
    rig.known(holder.pid)
    assert submit(rig, "train.py", 20, "--need-timeout=1s").wait() == 125
    story = rig.incident("gave_up").story()
    assert story.startswith("train.py (PID") and "for 20.0 GiB, and was still 11.2 GiB short" in story
    assert "90.0 GiB by root's hog.py" in story
    assert "gave up waiting" in rig.cli("summary").stdout and waiting(rig) == []


def test_on_several_gpus_it_picks_free_ones_and_divides_a_limit_only_among_those_that_were_chosen(rig):
    gpu = rig.simulate(model="discrete", devices=4)
    rig.start(config='[[limit]]\nuser = "*"\nsize = "150GiB"')
    assert rig.cli("exec", "--need=40G", "--need-timeout=0", "--", "true").returncode == 0
    never = rig.cli("exec", "--need=40G", "--gpus=4", "--", "true").stderr
    assert "the most is 37.5 GiB for each of 4 GPUs, by the limit on user root" in never
    assert "--gpus 5 can never be met" in rig.cli("exec", "--need=1G", "--gpus=5", "--", "true").stderr

    jobs = [submit(rig, "train.py", 50, "--gpus=1") for _ in range(2)]
    taken = {job.stdout.readline().strip() for job in jobs}
    assert len(taken) == 2 and taken < set(gpu.uuids)
    picked = rig.cli("exec", "--need=20G", "--gpus=2", "--", "printenv", "CUDA_VISIBLE_DEVICES").stdout
    assert set(picked.strip().split(",")) == set(gpu.uuids) - taken
