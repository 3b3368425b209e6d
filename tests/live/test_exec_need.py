"""`exec --need` and the start-up lock, with no daemon unless a test starts one."""

import psutil
import pytest

from tests.boards import make_tegra, nvmap_table, put
from tests.live.jobs import Guarded, as_user, run_exec
from tests.live.rig import wait_for
from watchdogd.base.units import GIB
from watchdogd.host.sensors import nvmap
from worker_shim.gpu_lock import GpuLock

ENTER = "from worker_shim import gpu; lock = gpu.startup_lock(timeout_s={}); lock.__enter__()"


def is_free(rig, gpu=0):
    """Tell whether nobody holds that GPU's start-up lock."""
    lock = GpuLock(str(rig.runtime), [rig.gpu.uuids[gpu]])
    try:
        return lock.try_acquire()
    finally:
        lock.release()


@pytest.mark.parametrize("model", ["gb10", "discrete"])
def test_two_users_servers_do_not_count_the_same_memory(rig, model):
    rig.simulate(model=model, available=81 * GIB, device_total=80 * GIB)
    rig.runtime.mkdir(0o755)
    first = Guarded(rig, "--need=50G", gpu=True, prefix=as_user(12345)).started()
    second = Guarded(rig, "--need=50G", prefix=as_user(12346)).says("another job is loading")
    first.run("cuda.alloc(46 * GIB)")  # near enough
    second.says("has 34.0 GiB to give")
    assert first.finish() == 0
    second.started().says("50.0 GiB is available")
    assert not is_free(rig)
    second.process.kill()
    wait_for(lambda: is_free(rig))


def test_the_lock_is_per_physical_gpu_however_it_is_named(rig):
    gpu = rig.simulate(model="discrete", devices=2)
    Guarded(rig, "--need=1G", env={"CUDA_VISIBLE_DEVICES": "1"}).started()
    assert is_free(rig, 0)
    assert not is_free(rig, 1)
    flags = ["--need=50%", "--need-timeout=0"]
    status, _, messages = run_exec(rig, "true", flags=flags, env={"CUDA_VISIBLE_DEVICES": f"0,{gpu.uuids[1]}"})
    assert status == 125 and "gave up waiting for 40.0 GiB after 0 s: another job is loading" in messages
    assert run_exec(rig, "true", flags=flags, env={"CUDA_VISIBLE_DEVICES": "0"})[0] == 0


def test_on_a_jetson_nvmap_says_when_the_job_has_loaded(rig):
    gpu = rig.simulate(available=7 * GIB, total=8 * GIB)
    gpu.libnvml.write_bytes(b"")
    make_tegra(gpu.folder / "sys")
    rig.runtime.mkdir()
    job = Guarded(rig, "--need=2G").started()
    assert not is_free(rig)
    put(gpu.folder / "sys", nvmap.TABLE, nvmap_table([(b"python", job.pid, 2 << 20)]))
    wait_for(lambda: is_free(rig))


def test_the_daemons_reserve_and_margin_are_not_available(rig):
    rig.simulate(available=20 * GIB)
    rig.start("--reserve=5G")
    rig.write("config.toml", "")
    status, _, messages = run_exec(rig, "true", flags=["--need=16G", "--need-timeout=0"])
    assert status == 125 and "the host has 14.8 GiB to give" in messages


def test_what_cannot_be_met_fails_at_once(rig):
    for need, visible, cause in (
        ("1T", "0", "can never be met"),
        ("1G", "3", "names no device"),
        ("1G", "", "no visible"),
    ):
        status, _, messages = run_exec(rig, "true", flags=[f"--need={need}"], env={"CUDA_VISIBLE_DEVICES": visible})
        assert status == 125 and cause in messages.splitlines()[-1]


def test_a_job_that_stays_small_releases_the_lock_in_time_though_a_neighbour_grows(rig):
    neighbour = rig.worker()
    job = Guarded(rig, "--need=10G", "--load-timeout=1s").started()
    neighbour.run("cuda.alloc(20 * GIB)")
    job.says("has taken 0 B of its --need 10.0 GiB")
    wait_for(lambda: is_free(rig))


def test_a_worker_inside_the_job_takes_the_lock_without_waiting_for_its_own_supervisor(rig):
    job = Guarded(rig, "--need=10G", gpu=True).started()
    outsider = rig.worker(gpu=False)
    with pytest.raises(AssertionError, match="LockTimeout: another job was still loading on GPU 0 after 0 s"):
        outsider.run(ENTER.format(0))
    job.run(ENTER.format(0))
    assert job.run(f"subprocess.run([sys.executable, '-c', {ENTER.format(0)!r}]).returncode") == 1
    job.run("cuda.alloc(10 * GIB)")
    outsider.start(ENTER.format(600))
    job.run("lock.__exit__(None, None, None)")
    assert outsider.result() is None
    assert not is_free(rig)


def test_a_mig_device_is_judged_by_its_own_memory_and_locks_its_gpu(rig):
    gpu = rig.simulate(model="discrete")
    (gpu.folder / "mig").mkdir()
    job = Guarded(rig, "--need=50%", env={"CUDA_VISIBLE_DEVICES": f"MIG-{gpu.uuids[0]}/2/0"}).started()
    assert job.run("from worker_shim import gpu; gpu.device_info().total_bytes") == 40 * GIB
    assert not is_free(rig)
    status, _, messages = run_exec(rig, "true", flags=["--need=41G"])
    assert status == 125 and "the most is 40.0 GiB" in messages


def test_a_container_that_is_still_waiting_can_be_stopped(rig):
    job = Guarded(rig, "--need=110G", prefix=["unshare", "--pid", "--fork", "--mount-proc"]).says("waiting up to")
    psutil.Process(job.process.pid).children()[0].terminate()
    assert job.process.wait() == 143
