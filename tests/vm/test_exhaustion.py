"""The installed service on a real kernel that really runs out of memory. Only the GPU is simulated."""

import pytest

from tests.vm.harness.guest import Guest
from tests.vm.installed import installed_image
from tests.vm.scene import AS_WORKER, GPU, GPU_ENV, OURS, WORKLOADS, Stage, wait_for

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
        # The floor is a tenth of a second from zero here. A stop that cannot wait leaves the stack to the warning.
        if "kept falling while it was frozen" in incident["summary"]:
            wait_for(
                lambda: any(w["line"] and w["process"]["job"] == culprit.pid for w in scene.incidents("warning")),
                "the warning's line",
            )
        else:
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
        assert [incident["kind"] for incident in scene.incidents()] in ([], ["warning"])
        job.end()
        assert calls_held(stage) == before


def test_under_the_unit_a_user_finds_their_leak_and_reads_of_its_refusal_in_the_journal(stage):
    with stage.scene() as scene:
        guest = stage.guest
        job = scene.start("drip")
        assert "cuda.alloc(MIB // 16)" in guest.run(f"{AS_WORKER} /usr/local/bin/{OURS} leaks {job.pid}").stdout
        job.end()
        guest.run(f"systemd-run --unit=greedy --uid=worker -E PATH sh -c '{GPU_ENV} python {WORKLOADS} one_call'")
        journal = f"journalctl -u greedy -u {OURS} -o cat"
        wait_for(lambda: f"{OURS}:   call:   {WORKLOADS}:" in guest.run(journal).stdout, "a notice")
        assert "cuda.alloc(" in scene.incident("refused")["line"]["source"]
        scene.assert_unharmed()


def test_the_drivers_pool_is_reclaimed_before_any_refusal(stage):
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


def test_a_job_under_memory_max_is_refused_at_its_limit(stage, configure):
    configure("gate.cgroup_memory_max = true")
    with stage.scene() as scene:
        job = scene.start("burst", f"systemd-run --quiet --scope --unit=limited -p MemoryMax=128M {AS_WORKER}")
        assert job.outcome() == "error 2"
        incident = scene.incident("refused")
        assert (incident["pid"], incident["details"]["limit_bytes"]) == (job.pid, 128 * MIB)
        assert 96 * MIB <= incident["process"]["gpu_bytes"] <= 128 * MIB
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


def test_a_stall_with_memory_available_stops_the_grower(stage):
    stage.guest.run("head -c 200M /dev/zero > /home/worker/dataset && sync")
    with stage.scene() as scene:
        culprit = scene.start("thrasher")
        assert culprit.outcome(60) == "killed", stage.guest.run("cat /proc/pressure/memory").stdout
        incident = scene.incident("stopped", "ended")
        assert (incident["pid"], incident["details"]["stalled"]) == (culprit.pid, True)
        assert incident["host"]["available_bytes"] > 2 * incident["host"]["reserve_bytes"]
        assert "Reclaimed" in scene.journal()
        scene.assert_unharmed()


@pytest.mark.parametrize("library", [f"{GPU}/lib", "/opt/compat"], ids=["hosts_libcuda", "own_libcuda"])
def test_a_contained_worker_is_attributed_once_dumped_refused_and_reaped(stage, configure, library):
    configure("reap.orphan_grace = '2s'")
    guest = stage.guest
    files = WORKLOADS.rpartition("/")[0]
    guest.run(f"modprobe overlay && mkdir -p /opt/compat && cp {GPU}/lib/libcuda.so.1 /opt/compat/")
    with stage.scene() as scene:
        container = guest.start(f"LD_LIBRARY_PATH={library} bash {files}/container.sh python {files}/contained.py")
        inner_pid = container.expect(r"^worker (\d+)$")[1]
        wait_for(lambda: f"{library}/libcuda.so.1" in stage.status()["probes"]["libraries"], "the library's probes")
        pid = int(guest.run("pgrep -f '^VLLM::EngineCore'").stdout)
        facts = guest.run(f"cat /proc/{pid}/{{status,uid_map}}; stat -fc %T /proc/{pid}/root{library}").stdout
        assert f"NSpid:\t{pid}\t{inner_pid}\n" in facts and "Seccomp:\t2" in facts
        assert facts.split()[-4:] == ["0", "1000", "1", "overlayfs"]

        container.write(f"{64 * MIB}\n{400 * 10**9}\n")
        assert [container.expect(r"^result (\d+)$")[1] for _ in range(2)] == ["0", "2"]
        (entry,) = (process for process in stage.status()["processes"] if process["pid"] == pid)
        assert (entry["gpu_bytes"], entry["kinds"]["device"], entry["shim"]) == (64 * MIB, 64 * MIB, True)
        refusal = scene.incident("refused")
        assert (refusal["pid"], refusal["line"]["function"]) == (pid, "work")

        guest.run(f"/usr/local/bin/{OURS} snapshot {pid}")
        snapshot = scene.incident("snapshot")
        assert snapshot["pid"] == pid and " in work\n" in scene.artefact(snapshot, "stacks.txt")

        guest.run(f"kill -9 $(ps -o ppid= {pid})")
        assert pid in scene.incident("orphan", "ended")["details"]["ended"]
        assert container.status is None
        scene.assert_unharmed()
        container.kill(group=True)
