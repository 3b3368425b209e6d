"""Limits on Slurm's jobs, by the real daemon. Only the text of each worker's cgroup file is made up."""

from watchdogd.base.units import GIB

IN_SLURM = """
from watchdogd.base import proc
real = proc.read
def read(path, *more):
    if path.endswith("/cgroup") and (job := real(path.replace("cgroup", "cmdline")).partition(b"--job=")[2][:1]):
        return b"0::/system.slice/slurmstepd.scope/job_%s/step_0/user/task_0" % job
    return real(path, *more)
proc.read = read
"""


def test_a_slurm_job_at_its_limit_is_refused_and_its_neighbour_is_not(rig):
    rig.start(config="limit = [{unit = 'slurmstepd.scope', size = '10G'}]", prefix=rig.patched(IN_SLURM))
    first, second, neighbour = workers = [rig.worker(f"--job={job}") for job in (1, 1, 2)]
    assert [rig.known(worker.pid)["slurm_job"] for worker in workers] == ["1", "1", "2"]
    rig.caught_up()
    codes = [worker.run("code_of(cuda.alloc, 6 * GIB)") for worker in (first, neighbour, second)]
    assert codes == [0, 0, 2]
    incident = rig.incident("refused", second.pid)
    assert (incident.details["limit"], incident.details["limit_bytes"]) == ("Slurm job 1", 10 * GIB)
    assert "Slurm job  1\n" in rig.cli("show").stdout and "Limit on Slurm job 2: 6." in rig.cli("status").stdout
