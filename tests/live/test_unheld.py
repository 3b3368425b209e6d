"""A refusal that memory with no owner has caused. The files in tmpfs are real, and the host's sizes simulated."""

import pytest

from watchdogd.base.units import GIB, MIB
from watchdogd.host.sensors import tmpfs


@pytest.fixture
def shm(rig):
    """The simulated host's /dev/shm."""
    root = rig.simulate(total=8 * GIB, available=7 * GIB).proc_root
    (folder := root / "1/root/dev/shm").mkdir(parents=True)
    folder.chmod(0o1777)
    (root / "1/mounts").write_text("tmpfs /dev/shm tmpfs rw 0 0\n/dev/vda / ext4 rw 0 0\n")
    (folder / "cache\x1b[2J").mkdir()
    for name, mib in (("cache\x1b[2J/a", 20), ("cache\x1b[2J/b", 20), ("weights", 30), ("lock", 1)):
        (folder / name).write_bytes(bytes(mib * MIB))
    return folder


@pytest.mark.parametrize(("kind", "words"), [("tmpfs", "tmpfs and shared memory"), ("huge_pages", "huge pages")])
def test_the_refusal_names_it_and_its_largest_items(rig, shm, kind, words):
    rig.gpu.take(5 * GIB, kind)
    rig.start()
    worker, absurd = rig.worker(), rig.worker()
    assert worker.run("code_of(cuda.alloc, 4 * GIB)") == absurd.run("code_of(cuda.alloc, 400 * GIB)") == 2
    incident = rig.incident("refused", worker.pid)
    assert f"RAM that no GPU job holds: 5.0 GiB in {words}. The largest there: /dev/shm/cache" in incident.summary
    assert incident.summary.isprintable() and incident.summary.endswith("(40.0 MiB), /dev/shm/weights (30.0 MiB).")
    assert incident.details["unheld"] == {kind: 5 * GIB}
    assert "no GPU job holds" not in rig.incident("refused", absurd.pid).summary


def test_a_shortage_that_no_job_explains_names_it(rig, shm):
    rig.start()
    rig.gpu.take(7 * GIB - 50 * MIB, "tmpfs")
    assert "/dev/shm/weights" in rig.logged("explains it. RAM that no GPU job holds: 7.0 GiB in tmpfs")


def test_the_names_in_a_private_mount_stay_private(rig, shm):
    shm.chmod(0o700)
    assert tmpfs.largest(rig.gpu.proc_root, 3) == [("/dev/shm", pytest.approx(71 * MIB, abs=MIB))]


@pytest.mark.parametrize("kind", ["driver", "anonymous"])
def test_a_drivers_ram_is_named_only_if_there_is_more_than_a_healthy_host_has(rig, shm, kind):
    rig.gpu.take(5 * GIB, kind)
    rig.start()
    worker = rig.worker()
    assert worker.run("code_of(cuda.alloc, 2 * GIB)") == 2
    incident = rig.incident("refused", worker.pid)
    if kind == "driver":
        assert "of RAM that is counted for no process" in incident.summary
        assert incident.details["unheld"] == {"unexplained": pytest.approx(5 * GIB, rel=0.1)}
    else:
        assert "unheld" not in incident.details


@pytest.mark.parametrize("kind", ["tmpfs", "anonymous"])
def test_a_warning_names_it_too(rig, shm, kind):
    rig.gpu.take(5 * GIB, kind)
    rig.start()
    worker = rig.worker()
    worker.run("while not code_of(cuda.alloc, 32 * MIB): time.sleep(0.04)")
    assert ("5.0 GiB in tmpfs" in rig.incident("warning", worker.pid).summary) == (kind == "tmpfs")
