"""The real daemon on a simulated Jetson and a simulated GH200."""

import contextlib
import os

import pytest

from tests.boards import make_nodes, make_tegra, meminfo, nvmap_table, put
from tests.live.rig import wait_for
from watchdogd.base.units import GIB, MIB
from watchdogd.host.sensors.nvmap import TABLE


@pytest.fixture
def jetson(rig):
    """8 GB with zram, no PSI and no NVML. Returns its sysfs."""
    gpu = rig.simulate(available=3 * GIB, total=7620 * MIB, host_swap=3810 * MIB)
    gpu.libnvml.write_bytes(b"")  # unloadable, and still ahead of any real one
    put(gpu.proc_root, "swaps", f"Filename Type Size Used Priority\n/dev/zram0 partition {3810 << 10} 0 5\n")
    make_tegra(gpu.folder / "sys")
    return gpu.folder / "sys"


def test_without_probes_nvmap_names_the_grower_and_it_is_stopped(rig, jetson):
    server, grower = rig.worker(gpu=False), rig.worker(gpu=False)

    def publish(grown):
        put(jetson, TABLE, nvmap_table([(b"python3", server.pid, 2 << 20), (b"python3", grower.pid, grown >> 10)]))
        wait_for(lambda: rig.process(grower.pid).get("gpu_bytes") == grown, "nvmap's figure")

    put(jetson, TABLE, nvmap_table([(b"python3", server.pid, 2 << 20), (b"python3", grower.pid, 1024)]))
    host = rig.start("--loader=none")["host"]
    assert (host["memory_model"], host["reserve_bytes"]) == ("unified", 7620 * MIB // 40)
    publish(MIB)
    missing = rig.status()["missing"]
    assert "psi=1" in missing["psi"] and not {"nvml", "nvmap"} & set(missing)

    rig.gpu.take(2 * GIB, "driver")
    publish(2 * GIB)
    rig.gpu.take(GIB - 32 * MIB, "driver")
    put(jetson, TABLE, nvmap_table([(b"python3", server.pid, 2 << 20), (b"python3", grower.pid, 3 << 20)]))
    rig.incident("stopped", grower.pid)
    wait_for(lambda: not grower.alive, "the grower to end")
    assert server.alive and rig.process(server.pid)["gpu_bytes"] == 2 * GIB


def test_with_probes_nothing_is_counted_twice_and_a_missing_table_is_named(rig, jetson):
    rig.start()
    assert "debugfs" in wait_for(lambda: rig.status()["missing"].get("nvmap"))
    worker = rig.worker()
    worker.run("cuda.alloc(256 << 20), cuda.managed(64 << 20)")
    put(jetson, TABLE, nvmap_table([(b"python3", worker.pid, (256 + 64 + 100) << 10)]))
    entry = wait_for(lambda: (entry := rig.process(worker.pid))["kinds"]["other"] == 100 * MIB and entry)
    assert entry["gpu_bytes"] == 420 * MIB and "nvmap" not in rig.status()["missing"]


def test_a_dead_pid_that_the_driver_still_lists_is_not_its_next_owners_memory(rig, jetson):
    server = rig.worker(gpu=False)
    rig.start("--loader=none")

    def publish(pids, kib):
        put(jetson, TABLE, nvmap_table([(b"gone", pid, 1024) for pid in pids] + [(b"python3", server.pid, kib)]))
        wait_for(lambda: rig.process(server.pid).get("gpu_bytes") == kib << 10, "nvmap's figure")

    def innocent_with_a_listed_pid():
        newest = rig.spawn(["true"]).pid
        publish(pids := range(newest + 1, newest + 2000), newest)
        innocent = rig.spawn(["sleep", "600"])
        return innocent.pid in pids and (innocent, pids)  # unless the PIDs have just wrapped

    innocent, pids = wait_for(innocent_with_a_listed_pid)
    publish(pids, 1)
    assert not rig.process(innocent.pid)


def test_a_blocked_nvmap_does_not_block_the_daemon(rig, jetson):
    (jetson / TABLE).parent.mkdir(parents=True)
    os.mkfifo(jetson / TABLE)
    rig.start("--loader=none")

    def once_it_is_being_read():
        with contextlib.suppress(OSError):
            return os.open(jetson / TABLE, os.O_WRONLY | os.O_NONBLOCK)

    with open(wait_for(once_it_is_being_read), "wb"):
        rig.gpu.take(GIB)
        assert rig.status()["host"]["available_bytes"] == 2 * GIB


def test_gh200_is_judged_by_its_cpus_node_and_its_gpu_is_a_pool_of_its_own(rig):
    gpu = rig.simulate(available=100 * GIB, total=576 * GIB, model="discrete", device_total=96 * GIB)
    make_nodes(gpu.folder / "sys", [{"MemTotal": 480 * GIB, "MemFree": 4 * GIB}])
    host = rig.start(config="[dump]\nenabled = false")["host"]
    assert (host["memory_model"], host["total_bytes"], host["available_bytes"]) == ("discrete", 480 * GIB, 4 * GIB)
    worker = rig.worker()
    worker.run("cuda.alloc(90 << 30)")
    pin = "try:\n    result = cuda.pinned(8 << 30) and 0\nexcept Exception as error:\n    result = error.code\nresult"
    assert worker.run(pin) == 2
    node = gpu.folder / "sys/devices/system/node/node0/meminfo"
    with node.open("r+") as file:  # in place and never empty, since the daemon keeps it open and reads it at any time
        file.write(meminfo({"MemTotal": 480 * GIB, "MemFree": 40 * GIB}, "Node 0 "))
    assert worker.run(pin) == 0
