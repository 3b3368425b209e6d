"""Protection goes on while the host itself misbehaves."""

import pytest

from tests.vm.harness import host
from tests.vm.harness.guest import Guest
from tests.vm.installed import installed_image
from tests.vm.scene import GPU, OURS, Stage, wait_for

STATE = f"/var/lib/{OURS}"


@pytest.fixture(scope="module")
def stage(tmp_path_factory):
    with Guest(installed_image(), tmp_path_factory.mktemp("guest"), swap_mib=32) as guest:
        yield Stage(guest)


def assert_protected(scene):
    """Both ways: a refusal at the gate, and a stop at the floor."""
    assert scene.start("one_call").outcome() == "error 2"
    assert scene.start("managed").outcome() == "killed"


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (f"cat /dev/zero > {STATE}/filler || true", "No space left"),
        ("echo test > /sys/fs/ext4/vdb/trigger_fs_error", "Read-only file system"),
        (f"fsfreeze -f {STATE}", "did not answer in time"),
    ],
    ids=["full", "read_only", "hung"],
)
def test_a_bad_disk_costs_only_the_evidence(stage, fault, cause):
    guest = stage.guest
    host.run("mkfs.ext4", "-qF", "-m0", "-e", "remount-ro", guest.share / "small.img", "8M")
    try:
        stage.use("none")
        guest.run(f"swapoff -a && cat /mnt/share/small.img > /dev/vdb && sync && mount -t ext4 /dev/vdb {STATE}")
        stage.use(OURS)
        with stage.scene() as scene:
            guest.run(fault)
            assert_protected(scene)
            wait_for(lambda: scene.journal().count(cause) >= 2, "the alerts")
            assert "evidence: none was stored" in scene.journal()
            scene.assert_unharmed()
    finally:
        guest.run(f"fsfreeze -u {STATE}; systemctl stop {OURS}; umount {STATE}", check=False)
        stage.use(OURS)


def test_a_stalled_journal_only_delays_the_alerts(stage):
    with stage.scene() as scene:
        journald = stage.guest.run("systemctl show -P MainPID systemd-journald").stdout.strip()
        stage.guest.run(f"kill -STOP {journald}")
        stage.guest.run("timeout 5 sh -c 'yes | logger' || true")  # until its queue is full
        stage.guest.run(
            """python -c 'import socket
s = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
while True: s.sendto(b"MESSAGE=x", "/run/systemd/journal/socket")' 2>&1 | grep BlockingIOError"""
        )
        assert_protected(scene)
        stage.guest.run(f"kill -CONT {journald}")
        wait_for(lambda: "CUDA_ERROR_OUT_OF_MEMORY" in scene.journal(), "the alert")
        scene.assert_unharmed()


def test_a_clock_jump_changes_no_decision_and_no_order(stage):
    with stage.scene() as scene:
        stage.guest.run("date -s '+400 days'")
        assert scene.start("one_call").outcome() == "error 2"
        stage.guest.run("date -s '-800 days'")
        assert scene.start("managed").outcome() == "killed"
        stopped = scene.incident("stopped", "ended")
        assert scene.incident("refused")["time"] > stopped["time"]
        assert f"Incident {stopped['id']}: stopped" in stage.guest.run(f"/usr/local/bin/{OURS} show").stdout
        stage.guest.run("date -s '+400 days'")
        scene.assert_unharmed()


def test_the_driver_can_be_reloaded_and_upgraded_under_the_daemon(stage):
    guest, pid = stage.guest, stage.status()["pid"]
    for bystander in stage.bystanders.values():
        bystander.end()
    wait_for(lambda: stage.status()["helpers"]["nvml"] is None, "NVML to let go")
    guest.run(f"rmmod gpusim && cd {GPU}/lib && cp libcuda.so.1 new && mv new libcuda.so.1 && insmod /opt/gpusim.ko")
    with stage.scene() as scene:
        assert_protected(scene)
        status = stage.status()
        assert status["pid"] == pid and status["nvml"]["available"] and len(status["probes"]["libraries"]) == 2
        scene.assert_unharmed()
