"""Limits on Slurm's jobs, by the real daemon. Only the text of each worker's cgroup file is made up."""

import re

from tests.live.altered import replace
from watchdogd.base.files import read_or_empty
from watchdogd.base.units import GIB
from watchdogd.host.sensors import cgroups

CUDA_SUCCESS = 0
CUDA_ERROR_OUT_OF_MEMORY = 2


def place_workers_in_slurm_jobs():
    """Make a process with --job=N in its command line seem to run in that Slurm job."""

    def read(path):
        if str(path).endswith("/cgroup"):
            command_line = read_or_empty(path.replace("cgroup", "cmdline"))
            if job := re.search(rb"--job=(\d)", command_line):
                return b"0::/system.slice/slurmstepd.scope/job_%s/step_0/user/task_0" % job[1]
        return read_or_empty(path)

    replace(cgroups, "read_or_empty", read)


def test_a_slurm_job_at_its_limit_is_refused_and_its_neighbour_is_not(rig):
    config = "limit = [{unit = 'slurmstepd.scope', size = '10G'}]"
    rig.start(config=config, prefix=rig.altered(place_workers_in_slurm_jobs))
    first = rig.worker("--job=1")
    second = rig.worker("--job=1")
    neighbour = rig.worker("--job=2")
    assert [rig.known(worker.pid)["slurm_job"] for worker in (first, second, neighbour)] == ["1", "1", "2"]
    rig.caught_up()

    allocate = "code_of(cuda.alloc, 6 * GIB)"
    assert first.run(allocate) == CUDA_SUCCESS
    assert neighbour.run(allocate) == CUDA_SUCCESS
    assert second.run(allocate) == CUDA_ERROR_OUT_OF_MEMORY

    incident = rig.incident("refused", second.pid)
    assert incident.details["limit"] == "Slurm job 1"
    assert incident.details["limit_bytes"] == 10 * GIB
    assert "Slurm job  1\n" in rig.cli("show").stdout
    assert "Limit on Slurm job 2: 6." in rig.cli("status").stdout
