"""What a job holds, under each way that a driver may count it. RSS and smaps are real, and the GPU is simulated."""

import contextlib
import time
from pathlib import Path

import pytest

from tests.live.altered import replace
from tests.live.programs import program
from tests.live.rig import state_of, wait_for
from tests.live.trees import stopped
from watchdogd.base.units import GIB, MIB
from watchdogd.daemon.gate import managed_memory
from watchdogd.daemon.view import residency
from watchdogd.protocol.control import Request, ask

OWN = pytest.approx(0, abs=48 * MIB)  # the interpreter


def holds(rig, worker, size):
    return wait_for(lambda: (entry := rig.process(worker.pid))["host_bytes"] - size == OWN and entry, f"{size} bytes")


@pytest.mark.parametrize(("accounting", "size"), [("none", 6 * GIB), ("shared", 6 * GIB), ("anonymous", 200 * MIB)])
def test_device_memory_counts_once_wherever_the_driver_adds_it(rig, accounting, size):
    rig.simulate(accounting=accounting)
    rig.start()
    worker = rig.worker()
    worker.run(f"address = cuda.alloc({size})")
    wait_for(lambda: rig.status()["host"]["driver_accounting"] == accounting)
    entry = holds(rig, worker, size)
    assert entry["anonymous_bytes"] + entry["shared_bytes"] - size * (accounting != "none") == OWN
    worker.run("own = b'x' * (100 * MIB)")
    holds(rig, worker, size + 100 * MIB)
    worker.run("cuda.free(address)")
    holds(rig, worker, 100 * MIB)


@pytest.mark.parametrize("make", ["b'x' * size", "(copy := mmap.mmap(-1, size), copy.write(b'x' * size))"])
def test_a_jobs_own_copy_of_its_weights_is_not_taken_for_the_drivers(rig, make):
    rig.start()
    worker = rig.worker()
    worker.run(f"import mmap; size = 128 * MIB; own = {make}; cuda.alloc(size)")
    assert wait_for(lambda: rig.status()["host"]["driver_accounting"]) == "none"
    holds(rig, worker, 256 * MIB)


def test_a_job_that_is_older_than_the_daemon_neither_grows_nor_shrinks_when_its_driver_is_found_out(rig):
    rig.simulate(accounting="shared")
    worker = rig.worker()
    worker.run("cuda.alloc(6 * GIB)")
    rig.start()
    assert abs(holds(rig, worker, 6 * GIB)["growth_bytes_per_s"]) < MIB


@pytest.mark.parametrize("accounting", ["none", "shared"])
@pytest.mark.parametrize("pinned_shared", [True, False])
def test_pinned_memory_is_in_one_place_and_hides_no_context(rig, pinned_shared, accounting):
    rig.simulate(pinned_shared=pinned_shared, accounting=accounting, context_overhead=300 * MIB)
    rig.start()
    worker = rig.worker()
    before = wait_for(lambda: (parts := rig.status()["host"]["breakdown"])["gpu_other"] and parts)
    worker.run("cuda.pinned(4 * GIB), cuda.alloc(GIB)")
    wait_for(lambda: rig.process(worker.pid)["nvml_bytes"] == 300 * MIB + (1 if pinned_shared else 5) * GIB)
    holds(rig, worker, 5 * GIB + 300 * MIB)

    def changes():
        parts = rig.status()["host"]["breakdown"]
        return {name: size - before[name] for name, size in parts.items() if abs(size - before[name]) > MIB}

    # The context's share is known from the first of NVML's answers that follows a reading of the process's RSS.
    wait_for(lambda: changes() == {"gpu_device": GIB, "gpu_pinned": 4 * GIB, "free": -5 * GIB}, "the breakdown")


def touched(rig, *workers):
    return [rig.process(worker.pid)["gpu_bytes"] // (64 * MIB) / 16 for worker in workers]


def test_each_job_holds_the_managed_pages_that_it_has_touched(rig):
    rig.simulate(managed_mapped=True)
    rig.start()
    workers = [rig.worker(prefix=["sh", "-c", '"$@"; :', "-"]) for _ in range(2)]
    for worker in workers:
        worker.run("address = cuda.managed(100 * GIB)")
    assert touched(rig, *workers) == [0, 0]
    for worker, gib in zip(workers, (2, 5), strict=True):
        worker.start(f"cuda.touch(address, {gib} * GIB + 32 * MIB)")
    for worker in workers:
        worker.result()
    wait_for(lambda: touched(rig, *workers) == [2, 5])
    assert rig.process(workers[0].pid)["kinds"]["managed"] == 100 * GIB
    assert "managed 100.0 GiB (2.0 GiB touched)" in rig.cli("status").stdout
    workers[1].run("cuda.free(address)")
    wait_for(lambda: touched(rig, *workers) == [2, 0])


def read_smaps_at_once():
    replace(residency, "rest_s", lambda *_: 0)


def stall_between_a_processs_counters_and_the_hosts(flag):
    """Have the daemon stand still there while the flag exists, as it does when a busy host takes its CPU away."""

    def stall_and_update(*arguments):
        if Path(flag).exists():
            Path(flag).write_text("stalled")
            wait_for(lambda: not Path(flag).exists())
        update(*arguments)

    update = replace(residency.Residency, "update", stall_and_update)
    read_smaps_at_once()


def test_pages_touched_between_two_readings_of_one_pass_are_not_lost(rig):
    flag = rig.folder / "stall"
    rig.simulate(managed_mapped=True)
    rig.start(prefix=rig.altered(stall_between_a_processs_counters_and_the_hosts, str(flag)))
    worker = rig.worker()
    worker.run("address = cuda.managed(100 * GIB); cuda.touch(address, GIB + 32 * MIB)")
    wait_for(lambda: rig.process(worker.pid).get("managed_measured_bytes", 0) > GIB)
    for gib in (2, 3, 4):
        flag.touch()
        wait_for(flag.read_text, "the daemon to stall")
        worker.run(f"cuda.touch(address, {gib} * GIB + 32 * MIB)")
        flag.unlink()
        time.sleep(0.5)  # `status` would read the counters again
        wait_for(lambda gib=gib: touched(rig, worker) == [gib], f"{gib} GiB")


@contextlib.contextmanager
def between_two_passes(rig):
    rig.caught_up()
    with stopped(rig.daemon):
        yield


def test_a_range_that_is_freed_and_filled_again_to_the_same_size_counts_again(rig):
    rig.simulate(managed_mapped=True)
    rig.start(prefix=rig.altered(read_smaps_at_once))
    worker = rig.worker()
    for _ in range(3):
        with between_two_passes(rig):
            worker.run("address = cuda.managed(2 * GIB); cuda.touch(address, GIB + 32 * MIB)")
        wait_for(lambda: rig.process(worker.pid).get("managed_measured_bytes", 0) > GIB, "the pages to count")
        rig.caught_up()
        worker.run("cuda.free(address)")
        wait_for(lambda: touched(rig, worker) == [0], "the pages to go")


def test_a_job_is_stopped_for_pages_that_it_touches_and_not_for_a_file_in_the_place_of_a_freed_range(rig):
    rig.simulate(managed_mapped=True)
    rig.start(config="gate.process_limit = '600MiB'\nwarn.enabled = false", prefix=rig.altered(read_smaps_at_once))
    job, neighbour = [rig.worker(prefix=["sh", "-c", '"$@"; :', "-"]) for _ in range(2)]
    neighbour.run("address = cuda.managed(GIB)")
    with between_two_passes(rig):  # so that the figure comes from smaps
        job.run("address = cuda.managed(GIB); cuda.touch(address, 400 * MIB)")
    wait_for(lambda: rig.process(job.pid).get("managed_measured_bytes", 0) > 350 * MIB)
    job.run("cuda.free(address)")
    wait_for(lambda: touched(rig, job) == [0])
    weights = rig.folder / "weights"
    weights.write_bytes(bytes(16 * MIB))
    job.run(f"""
        import mmap
        cuda.alloc(400 * MIB)
        with open("{weights}", "rb") as file:
            maps = [mmap.mmap(file.fileno(), 0, mmap.MAP_SHARED | mmap.MAP_POPULATE, mmap.PROT_READ) for _ in range(25)]
    """)
    with between_two_passes(rig):
        job.run("address = cuda.managed(GIB)")
        neighbour.run("cuda.touch(address, 480 * MIB)")
    wait_for(lambda: touched(rig, job, neighbour) == [6 / 16, 7 / 16], "smaps to tell whose pages they are")
    rig.caught_up()
    assert job.run("1") and not rig.incidents()
    job.start("cuda.touch(address, 400 * MIB)")
    rig.incident("stopped", job.pid, "ended")


def test_where_touched_pages_do_not_show_the_only_job_with_a_range_has_them(rig):
    rig.start()
    worker, neighbour = rig.worker(), rig.worker()
    worker.run("address = cuda.managed(100 * GIB)")
    rig.caught_up()
    worker.run("cuda.touch(address, 2 * GIB)")
    wait_for(lambda: touched(rig, worker, neighbour) == [2, 0])
    assert rig.process(worker.pid)["managed_measured_bytes"] < MIB


def test_a_limit_covers_touched_pages_and_a_job_that_touches_on_past_it_is_stopped(rig):
    rig.simulate(managed_mapped=True)
    rig.start(config="gate.process_limit = '4GiB'")
    job, healthy = workers = [rig.worker(prefix=["sh", "-c", '"$@"; :', "-"]) for _ in range(2)]
    for worker in workers:
        worker.run("address = cuda.managed(100 * GIB); cuda.touch(address, 3 * GIB + 32 * MIB)")
    wait_for(lambda: touched(rig, *workers) == [3, 3])
    rig.caught_up()
    assert job.run("code_of(cuda.alloc, 2 * GIB), code_of(cuda.alloc, 512 * MIB)") == [2, 0]
    snippet = job.start(
        "for step in range(24, 200): cuda.touch(address + step * 128 * MIB, 128 * MIB); time.sleep(0.1)"
    )
    incident = rig.incident("stopped", job.pid, "ended")
    assert (
        "past its 4.0 GiB limit" in incident.summary
        and str(snippet) in rig.artefact(incident, "stacks.txt").read_text()
    )
    assert state_of(job.pid) is None
    assert healthy.run("code_of(cuda.alloc, 512 * MIB)") == 0 and rig.incidents(pid=healthy.pid) == []


@pytest.mark.parametrize("pool", ["cuda.create_pool(None)", "cuda.located_pool(None)"])
def test_a_host_pool_is_ram_even_beside_a_discrete_gpu(rig, pool):
    rig.simulate(model="discrete", available=8 * GIB)
    rig.start()
    worker = rig.worker()
    worker.run(f"host, device = {pool}, cuda.located_pool(0); address = cuda.alloc_async(GIB, host)")
    assert worker.run("[code_of(cuda.alloc_async, 20 * GIB, pool) for pool in (host, device)]") == [2, 0]
    worker.run("cuda.call('cuDevicePrimaryCtxReset', 0)")  # pools outlive it
    assert [rig.process(worker.pid)["kinds"][kind] // GIB for kind in ("pinned", "pool")] == [1, 20]
    worker.run("cuda.free_async(address)")
    assert rig.process(worker.pid)["kinds"]["pinned"] == 0


@pytest.mark.parametrize("pool", ["create_pool(managed=True)", "located_pool(0, managed=True, call='cuMemGetMemPool')"])
def test_a_managed_pool_is_never_refused(rig, pool):
    rig.start()
    worker = rig.worker()
    calls = f"[code_of(cuda.alloc_async, 400 * GIB, pool) for pool in (cuda.{pool}, cuda.create_pool())]"
    assert worker.run(calls) == [0, 2]
    entry = rig.process(worker.pid)
    assert (entry["kinds"]["managed"], entry["kinds"]["pool"], entry["gpu_bytes"] < MIB) == (400 * GIB, 0, True)


def test_only_locations_on_the_host_are_ram_beside_a_discrete_gpu(rig):
    rig.simulate(model="discrete", available=8 * GIB)
    rig.start()
    results = rig.worker().run("""
        from tests.cuda import Properties
        [code_of(cuda.get, "cuMemCreate", 20 * GIB, ctypes.byref(Properties(1, 0, at, 0)), 0) for at in (1, 2, 3, 4, 6)]
    """)
    assert results == [0, 2, 2, 2, 0]


def test_where_touched_pages_show_nothing_is_guessed(rig):
    rig.simulate(managed_mapped=True)
    rig.start()
    worker = rig.worker()
    worker.run("cuda.touch(cuda.managed(20 * GIB), 2 * GIB + 32 * MIB)")
    wait_for(lambda: rig.process(worker.pid)["managed_measured_bytes"] > 2 * GIB)
    rig.gpu.take(10 * GIB, "driver")
    wait_for(lambda: rig.status()["host"]["breakdown"]["unexplained"] > 10 * GIB and touched(rig, worker) == [2])


def test_a_job_that_touched_past_its_limit_in_a_pause_is_stopped_only_if_it_touches_on_afterwards(rig):
    rig.simulate(managed_mapped=True)
    rig.start(config="gate.process_limit = '1GiB'\nwarn.enabled = false")
    ask(rig.runtime, Request("pause"))
    runaway, steady = workers = [rig.worker(prefix=["sh", "-c", '"$@"; :', "-"]) for _ in range(2)]
    touch = "for step in range({}, {}): cuda.touch(address + step * 128 * MIB, 128 * MIB); time.sleep(0.1)"
    for worker in workers:
        worker.run("address = cuda.managed(100 * GIB)")
    rig.caught_up()
    for worker in workers:
        worker.start(touch.format(0, 16))
    for worker in workers:
        worker.result()
        assert rig.incident("stopped", worker.pid, "paused").dry_run
    wait_for(lambda: touched(rig, *workers) == [2, 2])
    ask(rig.runtime, Request("resume"))
    runaway.start(touch.format(16, 200))
    rig.incident("stopped", runaway.pid, "ended on")
    assert steady.run("1")


def test_a_driver_from_before_510_lists_its_processes(rig):
    gpu = rig.simulate(context_overhead=300 * MIB)
    without_new_calls = gpu.libnvml.read_bytes().replace(b"RunningProcesses_v3", b"RunningProcesses_v9")
    gpu.libnvml.unlink()
    gpu.libnvml.write_bytes(without_new_calls)
    rig.start()
    worker = rig.worker()
    worker.run("cuda.alloc(GIB)")
    wait_for(lambda: rig.known(worker.pid)["kinds"]["other"] == 300 * MIB, "the context")


def test_of_two_jobs_under_one_limit_only_the_one_that_took_it_over_is_stopped(rig):
    rig.simulate(managed_mapped=True)
    # Both jobs grow towards the limit, so either may rightly be warned about.
    rig.start(config="limit = [{user = '*', size = '4GiB'}]\nwarn.enabled = false")
    runaway, neighbour = workers = [rig.worker(prefix=["sh", "-c", '"$@"; :', "-"]) for _ in range(2)]
    for worker in workers:
        worker.run("address = cuda.managed(100 * GIB); cuda.touch(address, 128 * MIB)")
    rig.caught_up()
    touch = "for step in range(1, 60): cuda.touch(address + step * {0}, {0}); time.sleep(0.1)"
    runaway.start(touch.format(256 * MIB))
    neighbour.run(touch.format(16 * MIB))
    rig.incident("stopped", runaway.pid, "ended")
    assert neighbour.run("1") and rig.incidents(pid=neighbour.pid) == []


def one_fills_a_limit_and_the_other_passes_it(rig, config="", **start_options):
    rig.simulate(managed_mapped=True)
    rig.start(config="limit = [{user = '*', size = '4GiB'}]\nwarn.enabled = false\n" + config, **start_options)
    filler, other = workers = [rig.worker(prefix=["sh", "-c", '"$@"; :', "-"]) for _ in range(2)]
    for worker in workers:
        worker.run("address = cuda.managed(100 * GIB); cuda.touch(address, 128 * MIB)")
        wait_for(lambda worker=worker: rig.process(worker.pid).get("managed_measured_bytes", 0) > 100 * MIB)
    filler.run("cuda.touch(address + GIB, 3584 * MIB)")
    wait_for(lambda: rig.process(filler.pid)["managed_measured_bytes"] > 3700 * MIB)
    rig.caught_up()
    other.start("cuda.touch(address + GIB, 512 * MIB)")
    return filler, other


def test_a_neighbour_that_passes_a_limit_between_two_steps_of_a_runaway_is_spared(rig):
    prefix = rig.with_figures(managed_memory, LATELY_S=600)  # so that the next step is never late
    runaway, neighbour = one_fills_a_limit_and_the_other_passes_it(rig, prefix=prefix)
    neighbour.result()
    wait_for(lambda: rig.process(neighbour.pid)["managed_measured_bytes"] > 600 * MIB)
    rig.caught_up()
    runaway.start("cuda.touch(address + 5 * GIB, GIB)")
    rig.incident("stopped", runaway.pid, "ended")
    assert neighbour.run("1") and rig.incidents(pid=neighbour.pid) == []


def test_a_runaway_cannot_hide_behind_a_job_that_has_just_loaded(rig):
    prefix = rig.with_figures(managed_memory, LATELY_S=600)  # so that the load never grows old
    loader, runaway = one_fills_a_limit_and_the_other_passes_it(rig, prefix=prefix)
    runaway.result()
    wait_for(lambda: rig.process(runaway.pid)["managed_measured_bytes"] > 600 * MIB)
    rig.caught_up()
    loader.run("cuda.touch(address + 5 * GIB, 128 * MIB)")
    wait_for(lambda: rig.process(loader.pid)["managed_measured_bytes"] > 3800 * MIB)
    runaway.start("cuda.touch(address + 5 * GIB, GIB)")
    rig.incident("stopped", runaway.pid, "ended")
    assert loader.run("1") and rig.incidents(pid=loader.pid) == []


def test_a_job_that_passes_a_limit_is_stopped_once_the_one_that_filled_it_has_rested(rig):
    filler, other = one_fills_a_limit_and_the_other_passes_it(rig)
    rig.incident("stopped", other.pid, "ended")
    assert filler.run("1") and rig.incidents(pid=filler.pid) == []


def wait_long_for_a_runaway_and_read_smaps_at_once():
    replace(managed_memory, "LATELY_S", 600)
    read_smaps_at_once()


def test_no_second_job_is_stopped_for_the_memory_of_one_that_is_being_ended(rig):
    prefix = rig.altered(wait_long_for_a_runaway_and_read_smaps_at_once)
    runaway, neighbour = one_fills_a_limit_and_the_other_passes_it(rig, "stop.grace = '5m'", prefix=prefix)
    neighbour.result()
    runaway.run("signal.signal(signal.SIGTERM, signal.SIG_IGN)")
    runaway.run("cuda.touch(address + 5 * GIB, GIB)")
    rig.incident("stopped", runaway.pid)
    neighbour.run("cuda.touch(address + 5 * GIB, 2 * GIB)")
    wait_for(lambda: rig.process(neighbour.pid)["managed_measured_bytes"] > 2600 * MIB)
    time.sleep(2)  # smaps would have confirmed it by then
    assert neighbour.run("1") and rig.incidents(pid=neighbour.pid) == []

    # It now passes the limit by itself, in a small step. That the victim has touched more is no reason to wait.
    runaway.run("cuda.touch(address + 10 * GIB, 2 * GIB)")
    neighbour.run("cuda.touch(address + 10 * GIB, GIB)")
    wait_for(lambda: rig.process(neighbour.pid)["managed_measured_bytes"] > 3600 * MIB)
    neighbour.start("cuda.touch(address + 20 * GIB, 768 * MIB)")
    rig.incident("stopped", neighbour.pid)


def test_a_job_that_passes_its_own_limit_is_stopped_while_another_is_being_ended_for_their_shared_one(rig):
    rig.simulate(managed_mapped=True)
    limits = "limit = [{user = '*', size = '4GiB'}, {name = 'small.py', size = '1GiB'}]\n"
    rig.start(config=limits + "warn.enabled = false\nstop.grace = '5m'")
    runaway = program(rig, "runaway.py")
    small = program(rig, "small.py")
    for job in (runaway, small):
        job.run("address = cuda.managed(100 * GIB); cuda.touch(address, 128 * MIB)")
        wait_for(lambda job=job: rig.process(job.pid).get("managed_measured_bytes"))
    runaway.run("signal.signal(signal.SIGTERM, signal.SIG_IGN)")
    runaway.run("cuda.touch(address + GIB, 5 * GIB)")
    rig.incident("stopped", runaway.pid)
    assert rig.incidents(pid=small.pid) == []

    small.start("cuda.touch(address + GIB, 2 * GIB)")
    rig.incident("stopped", small.pid)
    assert runaway.alive


def test_memory_that_an_async_free_leaves_in_its_pool_counts_once_where_the_driver_adds_it_to_rss(rig):
    rig.simulate(accounting="shared")
    rig.start()
    worker = rig.worker()
    worker.run("""
        cuda.call("cuMemPoolSetAttribute", cuda.default_pool(), 4, ctypes.byref(ctypes.c_uint64(1 << 50)))
        address = cuda.alloc_async(2 * GIB)
    """)
    holds(rig, worker, 2 * GIB)
    rig.gpu.hang()
    worker.run("cuda.free_async(address)")
    assert rig.process(worker.pid)["host_bytes"] - 2 * GIB == OWN
