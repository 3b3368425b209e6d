"""Jobs that share a small host under the installed service, with Secure Boot's lockdown. Only the GPU is simulated."""

import math

import pytest

from tests.vm.harness.guest import Guest
from tests.vm.harness.kernels import on_kernel
from tests.vm.installed import installed_image
from tests.vm.scene import AS_WORKER, GPU_ENV, OURS, Stage

MIB = 1 << 20
SHARD_MIB = 40
HOT = "/home/worker/hot"
HOT_MIB = 48
ASK = """
from tests.cuda import Cuda
cuda = Cuda()
cuda.init()
total_kib, _, available_kib = (int(line.split()[1]) for line in open("/proc/meminfo").readlines()[:3])
print(*(size >> 20 for size in cuda.memory_info()), available_kib >> 10, total_kib >> 10)
"""


@pytest.fixture(scope="module")
def stage(tmp_path_factory):
    with Guest(on_kernel(installed_image(), "7.0"), tmp_path_factory.mktemp("guest"), lockdown="integrity") as guest:
        yield Stage(guest)


def cached_mib(guest, *paths):
    sizes = guest.run(f"fincore --bytes --noheadings --output=RES {' '.join(paths)}").stdout.split()
    return sum(map(int, sizes)) // MIB


@pytest.mark.parametrize("mapped", [False, True], ids=["read", "mapped"])
def test_a_loads_own_cache_is_released_as_memfree_runs_low_and_a_neighbours_stays(stage, mapped):
    guest = stage.guest
    with stage.scene() as scene:
        guest.run("sync; echo 1 > /proc/sys/vm/drop_caches")
        # The weights must fit, and with their cache they must not.
        count = math.ceil(0.6 * (guest.meminfo()["MemAvailable"] // MIB - HOT_MIB) / SHARD_MIB)
        shards = [f"/home/worker/shard{number}" for number in range(count)]
        guest.run(f"for file in {' '.join(shards)}; do fallocate -l {SHARD_MIB}M $file; done")
        guest.run(f"fallocate -l {HOT_MIB}M {HOT}; cat {HOT} {HOT} > /dev/null")
        loader = scene.start(f"checkpoint_load {count} {mapped:d}")
        least_free_mib = int(loader.process.expect(r"^least free (\d+)$", 300)[1])
        print(
            f"MemFree fell to {least_free_mib} MiB, and {cached_mib(guest, *shards)} MiB of the checkpoint is cached."
        )
        assert loader.outcome() == "done"
        assert "the cache of what it has read goes" in scene.journal()
        assert cached_mib(guest, shards[0]) == 0 and cached_mib(guest, HOT) == HOT_MIB
        assert not scene.incidents()
        scene.assert_unharmed()


def test_a_job_under_exec_is_told_its_limit_by_the_driver_and_by_meminfo(stage):
    (stage.guest.share / "ask.py").write_text(ASK)
    stage.guest.run("install -m 644 /mnt/share/ask.py /home/worker")
    job = f"/usr/local/bin/{OURS} exec --limit 100M -- python /home/worker/ask.py"
    assert stage.guest.run(f"PYTHONPATH=/opt/project {GPU_ENV} {AS_WORKER} {job}").stdout.split() == ["100"] * 4


@pytest.mark.parametrize("command", ["kill $GPU_PID", "true"], ids=["asked", "ended"])
def test_a_lower_job_gives_its_real_pages_to_a_higher_ones_call(stage, command):
    config = f"""
        priority = [{{user = "nobody", level = "low"}}]
        release = [{{user = "nobody", command = ["/bin/sh", "-c", "{command}"], deadline = "5s"}}]
    """
    stage.use(OURS, config)
    with stage.scene() as scene:
        mib = stage.guest.meminfo()["MemAvailable"] * 6 // 10 // MIB
        low = scene.start(f"server {mib}", "setpriv --reuid nobody --regid nogroup --clear-groups")
        assert low.outcome() == "done"
        assert scene.start(f"server {mib}").outcome() == "done"
        assert low.process.wait() == 143
        scene.assert_unharmed()
        if command == "true":
            assert scene.incident("stopped", "ended")["pid"] == low.pid
        else:
            assert not scene.incidents("stopped")
