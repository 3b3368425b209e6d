"""worker_shim.gpu in real processes, with real pynvml over the simulated GPU."""

import os
import subprocess
import sys

import pytest

from tests.live.rig import Rig, state_of, wait_for
from watchdogd.base.units import GIB
from worker_shim import gpu
from worker_shim.gpu_lock import GpuLock

# NVML's descriptor, which a shutdown closes, and CUDA's library.
TRACES = """
    links = [os.path.realpath(f"/proc/self/fd/{fd}") for fd in os.listdir("/proc/self/fd")]
    any("nvidiactl" in link for link in links), "libcuda" in open("/proc/self/maps").read()
"""
CONTEND = """
    import os, sys, time
    from worker_shim.gpu_lock import GpuLock
    for _ in range(300):
        lock = GpuLock(sys.argv[1], sys.argv[2:])
        while not lock.try_acquire():
            os.sched_yield()
        os.mkdir(f"{sys.argv[1]}/inside")
        os.sched_yield()
        os.rmdir(f"{sys.argv[1]}/inside")
        lock.release()
"""


@pytest.fixture
def rig():
    """Give a rig even where probes cannot be loaded, since these tests need none."""
    with Rig() as rig:
        yield rig


def api_worker(rig, **options):
    worker = rig.worker(**options)
    worker.run("from worker_shim import gpu")
    return worker


def test_logical_gpus_map_to_physical_ones(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert gpu.visible_devices() is None
    assert gpu.physical_device(3) == 3
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2, GPU-ab12,MIG-cd34")
    assert [gpu.physical_device(n) for n in range(3)] == gpu.visible_devices() == [2, "GPU-ab12", "MIG-cd34"]


@pytest.mark.parametrize(
    ("visible_devices", "device", "cause"),
    [
        ("2,0", 2, "no logical GPU 2: CUDA_VISIBLE_DEVICES='2,0' names 2"),
        ("", 0, "names 0"),
        ("0", -1, "-1 is negative"),
        ("0,x", 0, "'x' is not an index"),
        ("1,1", 0, "twice"),
    ],
)
def test_a_logical_gpu_that_cannot_be_mapped_is_an_error(monkeypatch, visible_devices, device, cause):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible_devices)
    with pytest.raises(gpu.BadDevice, match=cause):
        gpu.physical_device(device)


def test_bytes_budget_and_load_follow_the_mapped_device(rig):
    simulated = rig.simulate(model="discrete", devices=2)
    worker = api_worker(rig, gpu=False, env={"CUDA_VISIBLE_DEVICES": "1,0"})
    info = ["NVIDIA Simulated Discrete GPU", 80 * GIB, False, simulated.uuids[1], "nvml"]
    assert worker.run("gpu.device_info(), gpu.process_bytes(), gpu.budget_left(0.5)") == [info, 0, 40 * GIB]
    assert worker.run(TRACES) == [False, False]
    worker.run("del os.environ['CUDA_VISIBLE_DEVICES']; cuda = Cuda(); cuda.init(1); cuda.alloc(30 * GIB)")
    worker.run("os.environ['CUDA_VISIBLE_DEVICES'] = '1,0'")
    figures = "gpu.load_bytes(0, gpu.process_bytes()), gpu.process_bytes(1), gpu.budget_left(0.5)"
    assert worker.run(figures) == [30 * GIB, 0, 10 * GIB]
    with pytest.raises(
        AssertionError, match=r"BudgetSpent: this process has 30.00 GiB .* 20.00 GiB .* 0.25 of 80.00 GiB"
    ):
        worker.run("gpu.budget_left(0.25)")
    with pytest.raises(AssertionError, match=r"BadDevice: 5 names no device here \(this host has GPU 0, GPU 1\)"):
        worker.run("os.environ['CUDA_VISIBLE_DEVICES'] = '5'; gpu.device_info()")


def test_bad_figures_are_named():
    assert gpu.load_bytes(None, 1) is gpu.load_bytes(1, None) is None
    with pytest.raises(gpu.NegativeLoad, match=r"from 2\.00 GiB .* to 1\.00 GiB"):
        gpu.load_bytes(2 * GIB, GIB)
    with pytest.raises(ValueError, match="at most 1, not 90"):
        gpu.budget_left(90)


def test_on_unified_memory_the_total_is_the_hosts_ram(rig):
    worker = api_worker(rig)
    worker.run("cuda.alloc(GIB)")
    with open("/proc/meminfo") as file:
        ram = int(file.readline().split()[1]) * 1024
    assert worker.run("gpu.device_info()[:3], gpu.budget_left(1)") == [["NVIDIA GB10", ram, True], ram - GIB]


def test_without_nvml_torch_is_asked_in_a_child_and_without_both_all_is_unknown(rig):
    # This torch is simulated: it has one device, and notes who asked.
    source = """
        import os, types
        def get_device_properties(index):
            print("noise", end="")
            return [types.SimpleNamespace(name=f"asked by {os.getppid()}", total_memory=5, is_integrated=0)][index]
        cuda = types.SimpleNamespace(get_device_properties=get_device_properties)
    """
    rig.write("torch.py", source)
    worker = api_worker(rig, gpu=False, cwd=rig.folder)
    worker.run("sys.path.insert(0, '.'); sys.modules['pynvml'] = None")
    assert worker.run("gpu.device_info()") == [f"asked by {worker.pid}", 5, False, None, "torch"]
    assert worker.run("gpu.device_info(1)") == [None, None, None, None, "unknown"]
    assert worker.run("gpu.process_bytes(), gpu.budget_left(0.5), 'torch' in sys.modules") == [None, None, False]


def test_the_lock_nests_and_is_released_by_an_exception_or_a_death_despite_forks(rig):
    worker = api_worker(rig, gpu=False)
    other = GpuLock(str(rig.runtime), rig.gpu.uuids)
    with pytest.raises(AssertionError, match="ZeroDivisionError"):
        worker.run("with gpu.startup_lock(), gpu.startup_lock(timeout_s=0): 1 / 0")
    assert other.try_acquire()
    other.release()
    child = worker.run("lock = gpu.startup_lock(); lock.__enter__(); os.fork() or signal.pause()")
    assert not other.try_acquire()
    worker.process.kill()
    wait_for(other.try_acquire)
    other.release()
    assert state_of(child)


def test_contenders_with_overlapping_or_unknown_gpus_never_hold_it_together(rig):
    script = rig.write("contend.py", CONTEND)
    sets = (["GPU-a"], ["GPU-A", "GPU-b"], [], ["GPU-a"])
    contenders = [rig.spawn([sys.executable, script, rig.folder, *uuids]) for uuids in sets]
    assert [contender.wait() for contender in contenders] == [0] * 4


@pytest.mark.optional
def test_a_container_shares_the_lock_through_a_read_only_mount(rig):
    unshare = ["unshare", "--map-root-user", "--mount", "--pid", "--fork", "--kill-child"]
    if subprocess.run([*unshare, "true"]).returncode:
        pytest.skip("namespaces are not allowed here")
    rig.runtime.mkdir()
    inside = rig.folder / "inside"
    inside.mkdir()
    prefix = [*unshare, "sh", "-c", f'mount --bind -o ro {rig.runtime} {inside} && exec "$@"', "sh"]
    worker = api_worker(rig, gpu=False, prefix=prefix, env={"GPU_WATCHDOGD_RUNTIME_DIR": str(inside)})
    worker.run("lock = gpu.startup_lock(); lock.__enter__()")
    assert not GpuLock(os.fspath(rig.runtime), rig.gpu.uuids).try_acquire()
