"""The kernel's ledger, with real probes on the stand-in libcuda."""

import contextlib
import os
import shutil
from pathlib import Path

import pytest

from tests.live.altered import replace
from tests.live.rig import wait_for
from watchdogd.base.units import GIB, MIB
from watchdogd.daemon import startup
from watchdogd.kernel.canary import return_probes_are_safe
from watchdogd.kernel.layout import SLOTS, Flag
from watchdogd.kernel.ledger import Ledger

MODEL = f"sys.path.insert(0, {str(Path(__file__).parent)!r}); from ledger_model import *"


def kinds(rig, worker):
    return {kind: size for kind, size in rig.process(worker.pid)["kinds"].items() if size and kind != "other"}


def test_random_calls_from_several_threads_match_the_model(rig):
    rig.start()
    for seed in range(3):
        worker = rig.worker()
        worker.run(f"{MODEL}; players = [Player(cuda, 100 * {seed} + i) for i in range(4)]")
        for _ in range(4):
            expected = worker.run("together(players, 300)")
            assert kinds(rig, worker) == expected
            assert sum(expected.values()) == worker.run("cuda.live_bytes()") > 0
        entry = rig.process(worker.pid)
        assert entry["exact"] and entry["in_flight_bytes"] == 0 and entry["calls"]["failed"] > 0


def test_a_block_counts_until_its_last_handle_mapping_and_export_are_gone(rig):
    rig.start()
    worker = rig.worker()
    worker.run("""
        SIZE, base = 2 * MIB, cuda.reserve(GIB)
        for i in range(200):  # llama.cpp releases at once, and later unmaps the whole pool
            cuda.map(base + i * SIZE, SIZE, handle := cuda.create(SIZE))
            cuda.release(handle)
    """)
    assert kinds(rig, worker) == {"vmm": 400 * MIB}
    worker.run("cuda.unmap(base, 200 * SIZE)")
    assert kinds(rig, worker) == {}

    # NCCL
    worker.run("cuda.map(base, SIZE, handle := cuda.create(SIZE)); cuda.release(cuda.retain(base + 5))")
    worker.run("cuda.unmap(base, SIZE)")
    assert kinds(rig, worker) == {"vmm": 2 * MIB}
    worker.run("cuda.release(handle)")
    assert kinds(rig, worker) == {}

    worker.run("fd = cuda.export_handle(handle := cuda.create(SIZE, shareable=True)); cuda.release(handle)")
    assert kinds(rig, worker) == {"vmm": 2 * MIB}
    worker.run("os.dup2(os.open('/dev/null', os.O_RDONLY), fd)")  # closed, and its number reused
    wait_for(lambda: kinds(rig, worker) == {})


@pytest.mark.parametrize("ending", ["Reset", "Reset_v2", "Release", "Release_v2"])
def test_ending_a_primary_context_frees_only_what_it_owns(rig, ending):
    rig.simulate(devices=2)
    rig.start()
    worker = rig.worker()
    worker.run("""
        cuda.alloc(MIB), cuda.managed(MIB), cuda.pinned(MIB), cuda.alloc_async(3 * MIB), cuda.create(4 * MIB)
        cuda.get("cuDevicePrimaryCtxRetain", 0)
        cuda.init(1), cuda.alloc(7 * MIB)
        cuda.call("cuDevicePrimaryCtxRelease", 0)  # not the last reference
    """)
    assert sum(kinds(rig, worker).values()) == 17 * MIB
    worker.run(f"cuda.call('cuDevicePrimaryCtx{ending}', 0)")
    assert kinds(rig, worker) == {"device": 7 * MIB, "pool": 3 * MIB, "vmm": 4 * MIB}


def test_a_child_has_its_own_account_and_exec_starts_a_new_one(rig):
    rig.start()
    worker = rig.worker()
    child = worker.run("""
        cuda.alloc(8 * MIB)
        thread = threading.Thread(target=cuda.alloc, args=(MIB,))
        thread.start(), thread.join()
        reader, writer = os.pipe()
        if not (child := os.fork()):
            cuda.alloc(2 * MIB), os.write(writer, b"."), time.sleep(600)
        os.read(reader, 1) and child
    """)
    assert [rig.process(pid)["gpu_bytes"] for pid in (worker.pid, child)] == [9 * MIB, 2 * MIB]
    os.kill(child, 9)
    wait_for(lambda: not rig.process(child))
    worker.start("os.execv(sys.executable, [sys.executable, *sys.argv])")
    assert worker.result() == worker.pid
    worker.run("cuda.alloc(3 * MIB)")
    assert kinds(rig, worker) == {"device": 3 * MIB}


def test_arrays_and_graphs_are_counted_and_their_bytes_left_to_nvml(rig):
    rig.start()
    worker = rig.worker()
    worker.run("""
        from tests.cuda import AllocNodeParameters, ArrayShape, Properties
        cuda.get("cuArrayCreate_v2", ctypes.byref(ArrayShape(1024, 1024, 1, 4)))
        cuda.get("cuGraphAddMemAllocNode", 1, None, 0, ctypes.byref(AllocNodeParameters(Properties(1, 0, 1), size=MIB)))
    """)
    wait_for(lambda: rig.process(worker.pid)["kinds"]["other"])
    entry = rig.process(worker.pid)
    assert (entry["calls"]["arrays"], entry["calls"]["graph_nodes"]) == (1, 1)
    assert entry["gpu_bytes"] == entry["kinds"]["other"] == entry["nvml_bytes"] >= 4 * MIB


def test_a_flood_loses_nothing_and_a_full_map_says_so(rig):
    rig.start(config="probes.max_allocations = 20000")
    worker = rig.worker()
    worker.run("for _ in range(19000): cuda.alloc(512)")
    entry = rig.process(worker.pid)
    assert (entry["kinds"]["device"], entry["exact"]) == (19000 * 512, True)
    worker.run(f"for _ in range(2000 + {SLOTS}): cuda.alloc(512)")
    assert not rig.process(worker.pid)["exact"]
    assert "max_allocations" in wait_for(lambda: rig.status()["missing"].get("ledger"))

    worker.process.kill()
    successor = rig.worker()

    def has_room():
        before = rig.process(successor.pid)["kinds"]["device"]
        successor.run("for _ in range(100): cuda.alloc(512)")
        return rig.process(successor.pid)["kinds"]["device"] == before + 51200

    wait_for(has_room, "the dead process's entries to be swept")


def test_a_process_older_than_the_daemon_is_known_from_nvml_and_is_not_growing(rig):
    worker = rig.worker()
    worker.run("old = cuda.alloc(3 * GIB)")
    rig.start()
    entry = rig.process(worker.pid)
    assert (entry["gpu_bytes"], entry["growth_bytes_per_s"]) == (3 * GIB, 0)
    worker.run("cuda.alloc(GIB); cuda.free(old)")
    wait_for(lambda: rig.process(worker.pid)["gpu_bytes"] == GIB)


def test_libraries_are_found_before_and_after_the_start_and_probed_once(rig):
    def copy(name):
        (rig.folder / name).mkdir()
        return Path(shutil.copy(rig.gpu.libcuda, rig.folder / name / "libcuda.so.580.1"))

    def user_of(path):
        worker = rig.worker(gpu=False)
        worker.run(f"cuda = Cuda({str(path)!r})")
        return worker

    rig.simulate()
    deleted = copy("early")
    early = user_of(deleted)
    deleted.unlink()
    rig.start()
    path = copy("late")
    late = user_of(path)
    link = rig.folder / "libcuda.so.1"
    link.symlink_to(path)
    same = user_of(link)
    wait_for(lambda: str(path) in rig.status()["probes"]["libraries"])
    assert rig.status()["probes"]["libraries"].count(str(path)) == 1
    for worker in (early, late, same):
        wait_for(lambda w=worker: w.run("code_of(lambda: cuda.free(cuda.alloc(400 * GIB)))") == 2, "its probes")
        worker.run("cuda.alloc(5 * MIB)")
        assert kinds(rig, worker) == {"device": 5 * MIB}


@contextlib.contextmanager
def ledger_alone(rig, max_entries, attachments=1):
    """Probe the rig's libcuda with no daemon, so that nothing is swept."""
    with contextlib.ExitStack() as stack:
        ledger = Ledger(max_entries=max_entries)
        stack.callback(ledger.close)
        library = stack.enter_context(open(rig.simulate().libcuda, "rb"))
        for _ in range(attachments):
            links, _ = ledger.attach(library.fileno())
            for link in links:
                stack.callback(os.close, link)
        yield ledger


def test_one_file_probed_twice_counts_once(rig):
    with ledger_alone(rig, max_entries=64, attachments=2) as ledger:
        worker = rig.worker()
        worker.run("cuda.alloc(3 * MIB); cuda.free(cuda.alloc(MIB))")
        account = ledger.account(worker.pid)
        assert account.live_bytes == account.counted == 3 * MIB


def test_probes_that_are_taken_off_leave_no_call_open_to_hide_the_next_one(rig):
    with ledger_alone(rig, max_entries=64, attachments=0) as ledger, open(rig.gpu.libcuda, "rb") as library:
        links, _ = ledger.attach(library.fileno())
        worker = rig.worker()
        for link in links:
            os.close(link)
            worker.run("cuda.free(cuda.alloc(MIB))")
        assert ledger.latest_call(worker.pid).started_ns == 0


def test_destroying_the_first_context_frees_only_its_memory_and_a_failed_attempt_frees_none(rig):
    with ledger_alone(rig, max_entries=64) as ledger:
        worker = rig.worker(gpu=False)
        worker.run(f"""
            cuda = Cuda({str(rig.gpu.libcuda)!r})
            cuda.call("cuInit", 0)
            first = cuda.create_context()
            cuda.alloc(MIB)
            second = cuda.create_context()
            cuda.alloc(2 * MIB)
            cuda.fail_next(999)
        """)
        assert worker.run("code_of(cuda.destroy_context, first)") == 999
        assert ledger.account(worker.pid).device == 3 * MIB
        worker.run("cuda.destroy_context(first)")
        assert ledger.account(worker.pid).device == 2 * MIB
        worker.run("cuda.destroy_context(second); cuda.create_context(); cuda.alloc(4 * MIB)")
        account = ledger.account(worker.pid)
        assert account.device == account.counted == 4 * MIB
        assert account.contexts == 1


def test_threads_that_free_each_others_allocations_are_counted_exactly_when_slots_collide(rig):
    with ledger_alone(rig, max_entries=8 * SLOTS) as ledger:
        workers = [rig.worker(), rig.worker()]  # they use the same addresses
        for worker in workers:
            worker.start(f"{MODEL}; swap_allocations(cuda, live_count={SLOTS}, swaps=3000)")
        for worker in workers:
            live_bytes = worker.result()
            account = ledger.account(worker.pid)
            assert account.device == account.counted == live_bytes > 0
            assert account.unknown_frees == account.lost == 0


def test_the_slots_of_a_forgotten_process_are_reused_and_those_of_a_live_one_are_not(rig):
    def slots_of(worker):
        owner = ledger.account(worker.pid).id.to_bytes(8, "little")
        return sum(slot[8:16] == owner for _, slot in ledger.maps["slots"].items())

    flood = f"for _ in range({SLOTS}): cuda.alloc(512)"
    with ledger_alone(rig, max_entries=8 * SLOTS) as ledger:
        first = rig.worker()
        first.run(flood)
        first_slots = slots_of(first)
        second = rig.worker()
        second.run(flood)
        assert slots_of(first) == first_slots > SLOTS / 2 > slots_of(second)

        first.process.kill()
        first.process.wait()
        ledger.forget(first.pid, ledger.account(first.pid).id)
        second.run(flood)
        assert slots_of(second) > SLOTS / 2


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_a_library_that_lacks_symbols_is_probed_for_those_it_has(rig):
    source = rig.write("small.c", "int cuMemAllocHost_v2(long *out, long size) { *out = size; return 0; }")
    path = rig.folder / "small.so"
    assert rig.spawn(["cc", "-shared", "-fPIC", source, "-o", path]).wait() == 0
    rig.start(f"--libcuda={path}")
    worker = rig.worker(gpu=False)
    worker.run(f"ctypes.CDLL({str(path)!r}).cuMemAllocHost_v2(ctypes.byref(ctypes.c_long()), 4096)")
    assert kinds(rig, worker) == {"pinned": 4096}


def test_the_canary_tells_a_kernel_that_kills_from_one_that_does_not(rig):
    ledger = Ledger(max_entries=64)
    try:
        assert return_probes_are_safe(ledger.programs, denied_call=999)
        # Denying the probed function's own system call kills the child just as a bad kernel would.
        assert return_probes_are_safe(ledger.programs, denied_call=110) == (os.uname().machine != "x86_64")
        assert not ledger.shared.flags & Flag.NO_RETURNS
    finally:
        ledger.close()


def make_return_probes_unsafe():
    replace(startup, "return_probes_are_safe", lambda programs, detach: False)


def test_without_return_probes_nvml_gives_the_sizes_and_the_gate_still_refuses(rig):
    status = rig.start(prefix=rig.altered(make_return_probes_unsafe))
    assert "6.12.14" in status["missing"]["returns"]
    worker = rig.worker()
    assert worker.run("[code_of(cuda.alloc, size * GIB) for size in (60, 60, 10, 400)]") == [0, 2, 0, 2]
    wait_for(lambda: rig.process(worker.pid)["gpu_bytes"] == 70 * GIB)
    assert kinds(rig, worker) == {}


@pytest.mark.alone
def test_real_pages_that_no_rss_shows_are_explained(rig):
    rig.simulate(total=None, backing="ram", context_overhead=16 * MIB)
    rig.start("--memory-model=unified")
    worker = rig.worker()
    worker.run("cuda.alloc(128 * MIB), cuda.pinned(32 * MIB)")
    wait_for(lambda: rig.known(worker.pid)["kinds"]["other"] == 16 * MIB)
    entry = rig.known(worker.pid)
    assert entry["gpu_bytes"] == 176 * MIB and entry["anonymous_bytes"] < 64 * MIB
    assert (entry["user"], entry["job"]) == ("root", worker.pid)
    host = rig.status()["host"]
    assert sum(host["breakdown"].values()) == host["total_bytes"]
    assert host["breakdown"]["gpu_device"] >= 128 * MIB
