"""Real swap, cgroups and reclaim under the installed service. The module plays the driver, and ZFS's ARC."""

import re

import pytest

from tests.vm.harness.guest import Guest
from tests.vm.harness.kernels import on_kernel
from tests.vm.installed import installed_image
from tests.vm.scene import AS_WORKER, DATABASE_MIB, OURS, Stage, wait_for
from watchdogd.commands.install import places

MIB = 1 << 20
PAGES_PER_MIB = 256


@pytest.fixture(scope="module", params=[None, "7.0"], ids=["own_kernel", "7.0"])
def stage(request, tmp_path_factory):
    image = on_kernel(installed_image(), request.param) if request.param else installed_image()
    with Guest(image, tmp_path_factory.mktemp("guest"), swap_mib=1024) as guest:
        yield Stage(guest)


def available_mib(scene):
    return scene.guest.meminfo()["MemAvailable"] // MIB


def available_range_mib(scene):
    """Return MemAvailable as it would be with the per-CPU free lists at their usual length, and with them empty.

    Freed pages fill those lists first, and their usual length is a twentieth of this small guest.
    """
    zoneinfo = scene.guest.run("cat /proc/zoneinfo").stdout
    lists = re.findall(r"count: +(\d+)\s+high: +(\d+)\s+batch: +\d+(?:\s+high_min: +(\d+))?", zoneinfo)
    listed_mib = sum(int(count) for count, _, _ in lists) // PAGES_PER_MIB
    usual_mib = sum(int(high_min or high) for _, high, high_min in lists) // PAGES_PER_MIB
    most_mib = available_mib(scene) + listed_mib
    return most_mib - usual_mib, most_mib


def outcome(scene, workload, prefix=AS_WORKER):
    job = scene.start(workload, prefix)
    try:
        return job.outcome(300)
    finally:
        job.end()


def entry(stage, job):
    return next(process for process in stage.status()["processes"] if process["pid"] == job.pid)


@pytest.mark.parametrize("locked", [True, False], ids=["locked", "swappable"])
def test_free_swap_is_room_only_for_pages_that_can_go_there(stage, locked):
    with stage.scene(swap=True) as scene:
        too_much_mib = available_mib(scene) + DATABASE_MIB + 200  # the database can go to swap
        result = outcome(scene, f"shared_loader {too_much_mib} {locked:d}", prefix="")  # root may lock
        assert result == ("killed" if locked else "done")
        if locked:
            host = scene.incident("stopped", "ended")["host"]
            assert host["available_bytes"] > 0 and host["swap_free_bytes"] > 600 * MIB
        assert len(scene.incidents("stopped")) == locked
        scene.assert_unharmed()


def test_a_load_that_swap_can_save_finishes_and_one_that_it_cannot_is_refused(stage):
    with stage.scene(swap=True) as scene:
        mib = available_mib(scene) * 2 // 3
        assert outcome(scene, "server 950") == "error 2" and "Made" not in scene.journal()
        assert outcome(scene, f"staged_load {mib} {mib}") == "done"
        assert "of room by swap" in scene.journal()
        assert (len(scene.incidents("refused")), scene.incidents("stopped")) == (1, [])
        scene.assert_unharmed()


def test_the_same_load_is_refused_with_no_swap_or_with_zram_alone(stage):
    with stage.scene() as scene:
        mib = available_mib(scene) * 2 // 3
        assert outcome(scene, f"staged_load {mib} {mib}") == "error 2"
        if stage.guest.run("modprobe zram", check=False).status == 0:  # the disk has modules for its own kernel only
            stage.guest.run("echo 1G > /sys/block/zram0/disksize && mkswap /dev/zram0 && swapon /dev/zram0")
            assert outcome(scene, f"staged_load {mib} {mib}") == "error 2"
        assert "Made" not in scene.journal()
        scene.assert_unharmed()


@pytest.mark.parametrize(("accounting", "name"), [(0, "none"), (1, "shared"), (2, "anonymous")])
def test_a_container_gets_all_of_its_limit_whatever_the_driver_charges(stage, accounting, name):
    stage.use(OURS, "gate.cgroup_memory_max = true")
    limited = f"systemd-run --quiet --scope -p MemoryMax=256M {AS_WORKER}"
    try:
        with stage.scene() as scene:
            stage.guest.run(f"echo {accounting} > /sys/module/gpusim/parameters/accounting")
            job = scene.start("steps 192 32", limited)
            assert job.outcome() == "done"
            wait_for(lambda: 224 * MIB < entry(stage, job)["host_bytes"] < 256 * MIB, "its bytes to count once")
            shown = entry(stage, job)
            assert (shown["anonymous_bytes"] + shown["shared_bytes"] > 224 * MIB) == (name != "none")
            job.end()
            assert outcome(scene, "steps 192 80", limited) == "error 2"
            assert scene.incident("refused")["details"]["limit_bytes"] == 256 * MIB
            scene.assert_unharmed()
    finally:
        stage.guest.run("echo 0 > /sys/module/gpusim/parameters/accounting")
        stage.use(OURS, "")


@pytest.fixture
def slow_stacks(stage):
    spy = f"{places.CURRENT}/bin/py-spy"
    stage.guest.run(f"mv {spy} {spy}.real && printf '#!/bin/sh\\nexec sleep 60\\n' > {spy} && chmod +x {spy}")
    yield
    stage.guest.run(f"mv {spy}.real {spy}")


@pytest.mark.usefixtures("slow_stacks")
def test_a_gpu_kernel_that_fills_on_through_the_freeze_is_killed_at_once_and_one_that_fits_is_not(stage):
    with stage.scene() as scene:
        healthy = scene.start("queued_kernel 64 16")
        culprit = scene.start("queued_kernel 4096 16")
        incident = scene.incident("stopped", "ended")
        assert incident["pid"] == culprit.pid and "kept falling while it was frozen" in incident["summary"]
        assert entry(stage, healthy)["gpu_bytes"] == pytest.approx(64 * MIB, abs=4 * MIB)
        assert healthy.answers() and len(scene.incidents("stopped")) == 1
        scene.assert_unharmed()


def test_a_refusal_names_the_file_in_tmpfs_that_caused_it(stage):
    with stage.scene() as scene:
        load = f"server {available_mib(scene) - 150}"
        stage.guest.run("head -c 250M /dev/zero > /dev/shm/leftover")
        assert outcome(scene, load) == "error 2"
        assert "The largest there: /dev/shm/leftover (250.0 MiB)" in scene.incident("refused")["summary"]
        stage.guest.run("rm /dev/shm/leftover")
        assert outcome(scene, load) == "done"


def test_a_shrinkable_cache_is_room_down_to_its_minimum(stage):
    guest = stage.guest
    for job in stage.bystanders.values():
        job.end()
    guest.run("rmmod gpusim && insmod /opt/gpusim.ko arc_mib=250 arc_min_mib=50")
    stage.use(OURS)
    with stage.scene() as scene:
        least, most = available_range_mib(scene)
        arc = stage.status()["host"]["arc_bytes"] // MIB
        assert arc > 150
        assert outcome(scene, f"server {most + arc + 50}") == "error 2" and "ARC" not in scene.journal()
        assert outcome(scene, f"server {least + arc - 70}") == "done"
        assert "of room by ZFS's ARC" in scene.journal()
        scene.assert_unharmed()
