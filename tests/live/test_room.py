"""What `status` says a user can allocate, against what the gate admits and `exec --need` waits for."""

import json
import os
import subprocess
import sys

import pytest

from tests.live.jobs import as_user, exec_words, run_exec
from watchdogd.base.units import GIB, MIB
from watchdogd.host.sensors import cgroups

NOBODY = 65534
LIMIT = '[[limit]]\nuser = "nobody"\nsize = "8GiB"'


def status(rig, *flags, prefix=()):
    words = [*prefix, sys.executable, "-m", "watchdogd", "status", *rig.folders, *flags]
    return rig.spawn(words, stdout=subprocess.PIPE, text=True).communicate()[0]


def room(rig, prefix=()):
    return json.loads(status(rig, "--json", prefix=prefix))["room"]


def need(rig, size, **options):
    """Run a job that needs this much now. Return its exit status and its messages."""
    code, _, messages = run_exec(rig, "true", flags=[f"--need={size}", "--need-timeout=0"], **options)
    return code, messages


@pytest.mark.parametrize(("level", "margin_mib"), [("low", 256), ("normal", 192), ("high", 0)])
def test_a_loading_job_gets_what_status_promised_of_the_host_and_no_more(rig, level, margin_mib):
    rig.simulate(available=20 * GIB)
    rig.start(config=f'[[priority]]\nuser = "{os.getuid()}"\nlevel = "{level}"')
    promised = rig.status()["room"]["bytes"]
    assert promised == 19 * GIB - margin_mib * MIB
    assert need(rig, promised)[0] == 0 and need(rig, promised + 1)[0] == 125
    worker = rig.worker()
    worker.run("cuda.alloc(GIB)")
    rig.caught_up()
    rest = promised - GIB
    assert worker.run(f"code_of(cuda.alloc, {rest} + 2 * MIB), code_of(cuda.alloc, {rest})") == [2, 0]
    assert "You can allocate 0 B now, all that the host has to give." in status(rig)


def test_a_users_limit_binds_that_user_alone(rig):
    rig.simulate(available=20 * GIB)
    rig.start(config=LIMIT)
    nobody = as_user(NOBODY)
    assert room(rig, nobody)["bytes"] == 8 * GIB  # before the user has any process
    rig.worker(prefix=nobody).run("cuda.alloc(3 * GIB)")
    said = "You can allocate 5.0 GiB now, what is left of the limit on user nobody. The host has 15.8 GiB to give."
    assert said in status(rig, prefix=nobody)
    assert room(rig, nobody)["limit"] == f"user {NOBODY}"
    assert room(rig)["limit"] is None
    assert "You can" not in status(rig, "--user=nobody")

    assert need(rig, "5G", prefix=nobody)[0] == need(rig, "15G")[0] == 0
    code, messages = need(rig, "6G", prefix=nobody)
    assert code == 125 and "the limit on user nobody has 5.0 GiB left" in messages
    assert "never be met: the most is 8.0 GiB, by the limit on user nobody" in need(rig, "9G", prefix=nobody)[1]
    second = rig.worker(prefix=nobody)
    rig.known(second.pid)
    assert second.run("code_of(cuda.alloc, 5 * GIB + 2 * MIB), code_of(cuda.alloc, 5 * GIB)") == [2, 0]


def test_the_askers_cgroup_and_outer_budget_count_and_the_process_limit_stands_apart(rig):
    cgroup = cgroups.placement(os.getpid()).cgroup
    rig.start("--process-limit=2G", config=f'[[limit]]\ncgroup = "{cgroup}"\nsize = "8GiB"')
    outside = room(rig)
    assert outside["bytes"] == 8 * GIB
    assert outside["limit"] == f"cgroup {cgroup}"
    inside = status(rig, prefix=exec_words(rig, "--limit=4G"))
    assert "4.0 GiB now, what is left of the limit on the job of PID" in inside
    assert "One process may have 2.0 GiB." in inside


def test_a_limit_that_is_only_observed_does_not_bind(rig):
    rig.simulate(available=20 * GIB)
    rig.start("--dry-run", config=LIMIT)
    assert room(rig, as_user(NOBODY))["bytes"] == 19 * GIB
    assert need(rig, "19G", prefix=as_user(NOBODY))[0] == 0
    assert "Nothing is refused in a dry run." in status(rig, prefix=as_user(NOBODY))


def test_discrete_gpus_share_one_limit(rig):
    rig.simulate(model="discrete", devices=2)
    rig.start(config=LIMIT)
    assert "You can allocate 80.0 GiB now, all that the emptiest GPU has to give." in status(rig)
    assert need(rig, "5G", prefix=as_user(NOBODY), env={"CUDA_VISIBLE_DEVICES": "1"})[0] == 0
    assert need(rig, "5G", prefix=as_user(NOBODY))[0] == 0
    _, said = need(rig, "5G", prefix=as_user(NOBODY), env={"CUDA_VISIBLE_DEVICES": "0,1"})
    assert "the most is 4.0 GiB for each of 2 GPUs, by the limit" in said
