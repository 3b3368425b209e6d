"""The installed service on a real kernel that really runs out of memory. Only the GPU is simulated."""

import pytest

from tests.vm.harness.guest import Guest
from tests.vm.installed import installed_image
from tests.vm.scene import AS_WORKER, OURS, WORKLOADS, Stage

MIB = 1 << 20


@pytest.fixture(scope="module")
def stage(tmp_path_factory):
    with Guest(installed_image(), tmp_path_factory.mktemp("guest"), swap_mib=128) as guest:
        yield Stage(guest)


@pytest.fixture
def configure(stage):
    yield lambda config: stage.use(OURS, config)
    stage.use(OURS, "")


def calls_held(stage):
    return stage.status()["gate"]["held"]


@pytest.mark.parametrize("workload", ["one_call", "burst", "chunks", "leak"])
def test_growth_through_the_gate_is_refused_and_everyone_lives(stage, workload):
    with stage.scene() as scene:
        culprit = scene.start(workload)
        assert culprit.outcome() == "error 2"
        incident = scene.incident("refused")
        assert incident["pid"] == culprit.pid
        assert (incident["line"]["file"], incident["line"]["function"]) == (WORKLOADS, workload)
        scene.assert_unharmed()
        assert culprit.answers()
        assert scene.incidents("stopped") == []


@pytest.mark.parametrize("swap", [False, True], ids=["no_swap", "swap"])
@pytest.mark.parametrize("workload", ["compilers", "managed"])
def test_growth_past_the_gate_stops_that_job_alone(stage, workload, swap):
    with stage.scene(swap) as scene:
        culprit = scene.start(workload)
        assert culprit.outcome() == ("done" if workload == "compilers" else "killed")
        incident = scene.incident("stopped", "ended")
        assert incident["process"]["job"] == culprit.pid
        stacks = f"stacks-{culprit.pid}.txt" if workload == "compilers" else "stacks.txt"
        assert f" in {workload}\n" in scene.artefact(incident, stacks)
        scene.assert_unharmed()
        assert culprit.answers() == (workload == "compilers")
        assert len(scene.incidents("stopped")) == 1


@pytest.mark.parametrize("workload", ["fast_load", "full_server"])
def test_a_job_that_fits_is_left_alone(stage, workload):
    with stage.scene() as scene:
        before = calls_held(stage)
        job = scene.start(workload)
        assert job.outcome() == "done"
        scene.assert_unharmed()
        assert job.answers()
        job.end()
        assert calls_held(stage) == before
        assert [incident["kind"] for incident in scene.incidents()] in ([], ["warning"])


def test_m10_the_drivers_pool_is_reclaimed_before_any_refusal(stage):
    pools = "/sys/module/gpusim/parameters/pools"
    stage.guest.run(f"echo 1 > {pools}")
    try:
        stage.use(OURS)
        with stage.scene() as scene:
            size_mib = stage.guest.meminfo()["MemAvailable"] * 2 // 3 // MIB
            first = scene.start(f"server {size_mib}")
            assert first.outcome() == "done"
            first.end()
            assert stage.status()["host"]["breakdown"]["driver_pool"] == pytest.approx(size_mib * MIB, rel=0.15)
            assert scene.start(f"server {size_mib}").outcome() == "done"
            assert "from the driver's pools" in scene.journal()
            assert scene.incidents("refused") == scene.incidents("stopped") == []
            scene.assert_unharmed()
    finally:
        stage.guest.run(f"echo 0 > {pools}; echo 2 > /proc/sys/vm/drop_caches")
        stage.use(OURS)


def test_m11_a_job_under_memory_max_is_refused_at_its_limit(stage, configure):
    configure("gate.cgroup_memory_max = true")
    with stage.scene() as scene:
        job = scene.start("burst", f"systemd-run --quiet --scope --unit=limited -p MemoryMax=128M {AS_WORKER}")
        assert job.outcome() == "error 2"
        incident = scene.incident("refused")
        assert (incident["pid"], incident["details"]["limit_bytes"]) == (job.pid, 128 * MIB)
        assert 96 * MIB <= incident["process"]["gpu_bytes"] < 128 * MIB
        scene.assert_unharmed()
        assert job.answers()


@pytest.mark.parametrize("rule", ["units = ['dear.scope']", "cgroups = ['/system.slice/dear.scope']"])
def test_a_protected_unit_is_named_and_spared(stage, configure, rule):
    # The floor is raised, so that the job can pass it and still leave the host alive.
    configure(f"protect.{rule}\nmemory.reserve = '60%'\nstop.any_job = true")
    with stage.scene() as scene:
        size_mib = (stage.guest.meminfo()["MemAvailable"] - 200 * MIB) // MIB
        job = scene.start(f"hoarder {size_mib}", f"systemd-run --quiet --scope --unit=dear {AS_WORKER}")
        assert job.outcome() == "done"
        assert scene.incident("warning", "it is protected")["process"]["unit"] == "dear.scope"
        assert job.answers()
        scene.assert_unharmed()


def test_m9_a_stall_with_memory_available_stops_the_grower(stage):
    stage.guest.run("head -c 300M /dev/zero > /home/worker/dataset && sync")
    with stage.scene() as scene:
        culprit = scene.start("thrasher 300")
        assert culprit.outcome() == "killed"
        incident = scene.incident("stopped", "ended")
        assert (incident["pid"], incident["details"]["stalled"]) == (culprit.pid, True)
        assert incident["host"]["available_bytes"] > 2 * incident["host"]["reserve_bytes"]
        assert "Reclaimed" in scene.journal()
        scene.assert_unharmed()
