"""Who held the memory, as the refused user may see it."""

import re
import sys

import pytest

from tests.live.jobs import as_user
from tests.live.rig import wait_for
from watchdogd.base.units import GIB

HIDEPID = ["unshare", "--mount", "sh", "-c", 'mount -t proc -o hidepid=invisible proc /proc && exec "$@"', "sh"]


def scene(rig, uid, prefix=()):
    """Another user's two jobs, and the refusal of one of `uid`'s."""
    rig.start(prefix=prefix)
    users = {30: 12346, 20: uid, 10: 12346}
    jobs = [rig.worker("--token=SECRET", prefix=as_user(user)) for user in users.values()]
    for job, gibibytes in zip(jobs, users, strict=True):
        job.run(f"cuda.alloc({gibibytes} * GIB)")
        rig.known(job.pid)
    assert jobs[1].run("code_of(cuda.alloc, 50 * GIB)") == 2
    wait_for(lambda: "refused: " in rig.log)
    incident = rig.incident("refused", jobs[1].pid)
    return [job.pid for job in jobs], incident, [(h["pid"], h["gpu_bytes"] // GIB) for h in incident.details["holders"]]


@pytest.mark.parametrize("uid, prefix", [(12345, []), (0, HIDEPID)], ids=["a user", "root under hidepid"])
def test_the_largest_holders_are_listed_with_no_command_line(rig, uid, prefix):
    pids, incident, holders = scene(rig, uid, prefix)
    assert holders[:3] == list(zip(pids, (30, 20, 10), strict=True)) and "SECRET" not in str(incident.details)
    held, row = (line for line in rig.cli("show").stdout.splitlines() if f"(PID {pids[0]})" in line)
    assert held.split()[0] == "held:"
    assert "12346" in row and "30.0 GiB" in row
    assert f"(PID {pids[0]})" in rig.cli("report", "-o", "-").stdout
    # As a number of its own: the chart's figures and the PIDs can have any digits.
    assert not re.search(r"(?<![\d.])(?<!PID )12346(?!\d)", rig.cli("report", "--redact", "-o", "-").stdout)


def test_under_hidepid_other_users_jobs_are_one_sum(rig):
    pids, incident, holders = scene(rig, 12345, HIDEPID)
    assert holders == [(pids[1], 20), (None, 40)]
    assert {holder["user"] for holder in incident.details["holders"]} == {"12345", None}
    assert "other users' jobs" in rig.cli("show").stdout


def test_a_row_says_when_its_figure_is_of_several_processes(rig):
    rig.start()
    wrapper = [sys.executable, "-c", "import subprocess, sys; subprocess.run(sys.argv[1:])"]
    alone = rig.worker(prefix=["sh", "-c", '"$@"; :', "sh"])
    wrapped = rig.worker(prefix=["sh", "-c", '"$@"; :', "sh", *wrapper])
    for worker in (alone, wrapped):
        worker.run("cuda.alloc(10 * GIB)")
        rig.known(worker.pid)
    wait_for(lambda: any(job["pid"] != wrapped.pid and len(job["members"]) == 2 for job in rig.status()["jobs"]))
    assert alone.run("code_of(cuda.alloc, 200 * GIB)") == 2
    labels = {h["pid"]: h["label"] for h in rig.incident("refused", alone.pid).details["holders"]}
    assert labels[alone.pid].endswith(f"(PID {alone.pid})")
    assert labels[wrapped.pid].endswith(f"(PID {wrapped.pid}) and 1 more process")
