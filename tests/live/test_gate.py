"""The gate, with real probes and ptrace, over the simulated GPU on a simulated host of real size."""

import os
import shutil
import signal
import subprocess
import time

import pytest

from tests.live.altered import replace
from tests.live.rig import NO_EVIDENCE, state_of, wait_for
from watchdogd.base.units import GIB, MIB
from watchdogd.daemon.incidents.collect.collection import Collection
from watchdogd.host.sensors import details


def held(rig, worker):
    return rig.process(worker.pid)["calls"]["held"]


def test_one_huge_call_is_refused_with_its_size_and_line(rig):
    rig.start()
    worker = rig.worker()
    path = worker.start("""
        def load():
            results.append(code_of(lambda: cuda.alloc(400 * 10**9)))
        results, thread = [], threading.Thread(target=load)
        thread.start(), thread.join()
        results + [cuda.live_bytes(), code_of(cuda.alloc, GIB)]
    """)
    assert worker.result() == [2, 0, 0]
    incident = rig.incident("refused", worker.pid, "CUDA_ERROR_OUT_OF_MEMORY")
    assert (incident.line.file, incident.line.line) == (str(path), 2)
    assert incident.details["size_bytes"] == 400 * 10**9
    assert 98 * GIB < incident.details["headroom_bytes"] <= 99 * GIB
    assert sum(incident.host["breakdown"].values()) == incident.host["total_bytes"]
    assert rig.artefact(incident, "stacks.txt").read_text().startswith("Allocating thread")
    rig.logged("372.5 GiB", f"{path}:2")


def test_every_allocator_is_gated_and_a_managed_range_is_not(rig):
    rig.start(config=NO_EVIDENCE)
    worker = rig.worker()
    codes = worker.run("""
        huge, pool = 400 * GIB, cuda.create_pool()
        calls = [("cuMemAlloc_v2",), ("cuMemAllocHost_v2",), ("cuMemHostAlloc", 0)]
        for suffix in ("", "_ptsz"):
            calls += [(f"cuMemAllocAsync{suffix}", None), (f"cuMemAllocFromPoolAsync{suffix}", pool, None)]
        [code_of(cuda.get, name, huge, *rest) for name, *rest in calls] + [
            code_of(cuda.create, huge), code_of(cuda.pitched, GIB, 400), code_of(cuda.alloc, 2**64 - 1),
        ]
    """)
    assert codes == [2] * 10 == [2] * rig.status()["gate"]["refused"]
    assert worker.run("cuda.live_bytes(), code_of(cuda.managed, huge)") == [0, 0]


@pytest.mark.alone
def test_a_burst_of_chunks_is_warned_about_and_refused_at_the_reserve(rig):
    rig.simulate(available=29 * GIB)
    rig.start()
    neighbour = rig.worker()
    worker = rig.worker()
    worker.start("""
        import worker_shim; worker_shim.arm()
        while not code_of(cuda.create, 20 * MIB):
            time.sleep(0.001)
        time.sleep(600)  # the warning's stack may be read only now
    """)
    warning = rig.incident("warning", worker.pid)
    refusal = rig.incident("refused", worker.pid)
    assert GIB <= rig.status()["host"]["available_bytes"] <= 1.25 * GIB + 20 * MIB
    assert int(warning.id) < int(refusal.id)
    assert warning.host["available_bytes"] > 2 * GIB
    assert "snippet" in rig.artefact(warning, "stacks.txt").read_text()
    assert neighbour.run("code_of(cuda.alloc, 20 * MIB)") == 0 == held(rig, neighbour)


def test_a_fast_load_that_fits_is_never_held(rig):
    rig.simulate(available=110 * GIB)
    rig.start()
    worker = rig.worker()
    worker.run("for _ in range(200): cuda.alloc(512 * MIB), time.sleep(0.011)")
    assert rig.status()["host"]["available_bytes"] == 10 * GIB
    assert held(rig, worker) == 0
    rig.stop()
    assert not rig.incidents()
    assert "warning:" not in rig.log


def test_a_server_that_leaves_little_restarts_with_no_call_held(rig):
    rig.simulate(available=101 * GIB + 512 * MIB, host_swap=16 * GIB)
    load = "for _ in range(100): cuda.alloc(GIB), time.sleep(0.005)"
    (old := rig.worker()).run(load)
    rig.start()
    old.process.kill()
    wait_for(lambda: rig.status()["host"]["available_bytes"] > 100 * GIB)
    rig.caught_up()  # the simulated host gives memory back only after the pass that the death brings about
    worker = rig.worker()
    worker.run(load)
    worker.run("for _ in range(30): cuda.free(cuda.alloc(100 * MIB)), time.sleep(0.01)")
    assert held(rig, worker) == 0
    assert [incident.kind for incident in rig.incidents()] in ([], ["warning"])


def test_a_creeping_job_is_warned_about_and_refused_and_the_servers_live(rig):
    rig.simulate(available=93 * GIB)
    servers = [rig.worker() for _ in range(3)]
    for server in servers:
        server.run("cuda.alloc(30 * GIB)")
    rig.start()
    batch = rig.worker()
    batch.run("while not code_of(cuda.alloc, 8 * MIB): time.sleep(0.008)")
    assert 0 < rig.incident("warning", batch.pid).details["seconds_to_exhaustion"] < 600
    rig.incident("refused", batch.pid)
    assert [server.run("code_of(cuda.alloc, 32 * MIB)") for server in servers] == [0, 0, 0]
    assert {incident.pid for incident in rig.incidents()} == {batch.pid}


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_a_native_program_is_refused_with_a_native_stack(rig):
    source = rig.write(
        "native.c",
        """
        int cuMemAlloc_v2(long *, long);
        __attribute__((noinline)) int load_weights(void) { long p; return 40 + cuMemAlloc_v2(&p, 400L << 30); }
        int main(void) { return load_weights() + 1; }
        """,
    )
    rig.start()
    subprocess.run(["cc", "-O2", source, rig.gpu.libcuda, "-o", rig.folder / "native"], check=True)
    program = rig.spawn([rig.folder / "native"])
    assert program.wait() == 43
    incident = rig.incident("refused", program.pid)
    assert (incident.line.function, incident.line.file) == ("load_weights", str(rig.folder / "native"))
    assert " main+" in rig.artefact(incident, "stacks.txt").read_text()


def test_racing_threads_and_processes_cannot_each_take_the_last_gigabyte(rig):
    rig.simulate(available=11 * GIB + 512 * MIB)
    rig.start(config=NO_EVIDENCE)
    workers = [rig.worker() for _ in range(4)]
    for _ in range(3):
        for worker in workers:
            worker.start("""
                got, line = [], threading.Barrier(8)
                grab = lambda: (line.wait(), code_of(lambda: got.append(cuda.alloc(GIB))))
                threads = [threading.Thread(target=grab) for _ in range(8)]
                [thread.start() for thread in threads], [thread.join() for thread in threads]
                len(got)
            """)
        assert sum(worker.result() for worker in workers) == 10
        for worker in workers:
            worker.run("[cuda.free(address) for address in got]")


# Keeps a call in the driver after the simulated host has shown its effect, for as long as a file exists.
LINGER = r"""
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>
ssize_t pwrite(int fd, const void *data, size_t size, off_t at)
{
    ssize_t written = syscall(SYS_pwrite64, fd, data, size, at);
    while (!access(getenv("LINGER_WHILE"), F_OK))
        usleep(1000);
    return written;
}
"""


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
@pytest.mark.parametrize(
    ("take", "give_back"),
    [
        ("address = cuda.alloc(60 * GIB)", "cuda.free(address)"),
        ("handle = cuda.create(60 * GIB)", "cuda.release(handle)"),
        (
            "at, handle = cuda.reserve(60 * GIB), cuda.create(60 * GIB); "
            "cuda.map(at, 60 * GIB, handle), cuda.release(handle)",
            "cuda.unmap(at, 60 * GIB)",
        ),
        ("context = cuda.create_context(); cuda.alloc(60 * GIB)", "cuda.destroy_context(context)"),
    ],
)
@pytest.mark.parametrize(("asked", "code"), [(120, 2), (98, 0)])
def test_pages_that_come_back_during_a_slow_free_are_room_only_once(rig, take, give_back, asked, code):
    library = rig.folder / "linger.so"
    flag = rig.folder / "linger"
    subprocess.run(["cc", "-shared", "-fPIC", rig.write("linger.c", LINGER), "-o", library], check=True)
    rig.start(config=NO_EVIDENCE)
    worker = rig.worker(env={"LD_PRELOAD": str(library), "LINGER_WHILE": str(flag)})
    worker.run(take)
    flag.touch()
    worker.start(f"{give_back}; code_of(cuda.alloc, {asked} * GIB)")
    wait_for(lambda: rig.status()["host"]["available_bytes"] == 100 * GIB, "the pages to come back")
    rig.caught_up()
    flag.unlink()
    assert worker.result() == code
    assert held(rig, worker) == bool(code)


def test_the_pages_of_a_closed_export_are_room_only_once(rig):
    rig.start(config=NO_EVIDENCE)
    worker = rig.worker()
    worker.run("handle = cuda.create(60 * GIB, shareable=True); fd = cuda.export_handle(handle); cuda.release(handle)")
    worker.run("os.close(fd), cuda.synchronize()")
    rig.caught_up()

    def swept():
        status = rig.status()
        assert status["gate"]["headroom_bytes"] <= 99 * GIB
        return not status["processes"][0]["kinds"]["vmm"]

    wait_for(swept, "the ledger to learn of it")
    assert worker.run("code_of(cuda.alloc, 120 * GIB), code_of(cuda.alloc, 98 * GIB)") == [2, 0]


def test_the_pages_of_a_context_older_than_the_probes_are_room_only_once(rig):
    worker = rig.worker()
    worker.run("old = cuda.create_context()")
    rig.start(config=NO_EVIDENCE)
    worker.run("cuda.alloc(60 * GIB); new = cuda.create_context(); cuda.destroy_context(old)")
    rig.caught_up()
    assert worker.run("cuda.destroy_context(new), code_of(cuda.alloc, 120 * GIB)") == [None, 2]
    assert worker.run("cuda.create_context(); code_of(cuda.alloc, 98 * GIB)") == 0


def test_a_call_held_on_a_stale_figure_is_admitted(rig):
    rig.gpu = rig.simulate()
    rig.gpu.take(90 * GIB)
    rig.start()
    worker = rig.worker()
    rig.known(worker.pid)
    rig.daemon.send_signal(signal.SIGSTOP)
    rig.gpu.give(90 * GIB)
    worker.start("code_of(cuda.alloc, 50 * GIB)")
    wait_for(lambda: state_of(worker.pid) == "t")
    rig.daemon.send_signal(signal.SIGCONT)
    assert worker.result() == 0
    assert (held(rig, worker), rig.process(worker.pid)["gpu_bytes"], rig.incidents()) == (1, 50 * GIB, [])


@pytest.mark.parametrize("threshold", [0, 2**64 - 1])
def test_an_async_call_is_refused_only_if_its_pool_cannot_serve_it(rig, threshold):
    rig.start(config=NO_EVIDENCE)
    worker = rig.worker()
    worker.run(
        f"cuda.call('cuMemPoolSetAttribute', cuda.default_pool(), 4, ctypes.byref(ctypes.c_uint64({threshold})))"
    )
    worker.run("cuda.free_async(cuda.alloc_async(90 * GIB))")
    assert rig.status()["host"]["available_bytes"] == 10 * GIB
    rig.caught_up()
    worker.run("cuda.free_async(cuda.alloc_async(95 * GIB))")
    assert held(rig, worker) == (not threshold)  # a pool that keeps its memory is not held
    rig.caught_up()
    assert worker.run("code_of(cuda.alloc, 50 * GIB)") == 2
    worker.run("cuda.call('cuMemPoolDestroy', cuda.create_pool()), cuda.free_async(cuda.alloc_async(50 * GIB))")
    worker.run("cuda.trim(cuda.default_pool())" if threshold else "cuda.synchronize()")
    assert worker.run("code_of(cuda.alloc, 90 * GIB), code_of(cuda.alloc_async, 90 * GIB)") == [0, 2]


def test_a_process_older_than_the_daemon_is_held_to_its_limit_and_no_further(rig):
    worker = rig.worker()
    worker.run("old = cuda.alloc(7 * GIB)")
    rig.start("--process-limit=8G", config=NO_EVIDENCE)
    assert worker.run("code_of(cuda.alloc, 7 * GIB)") == 2
    assert worker.run("cuda.free(old); code_of(cuda.alloc, 7 * GIB)") == 0
    # A reference that it takes and drops now is not the primary context's last.
    worker.run("cuda.init(), cuda.call('cuDevicePrimaryCtxRelease', 0)")
    assert rig.process(worker.pid)["kinds"]["device"] == 7 * GIB


@pytest.mark.parametrize("wrapper", [["runuser", "-u", "root", "--"], ["unshare", "--fork", "--pid"]])
def test_a_wrapper_that_copies_its_childs_stops_runs_on(rig, wrapper):
    rig.start()
    worker = rig.worker(prefix=["env", f"PATH={os.environ['PATH']}:/usr/sbin:/sbin", *wrapper])
    assert worker.run("[code_of(cuda.alloc, 400 * GIB) for _ in range(50)]") == [2] * 50
    worker.process.stdin.close()
    assert worker.process.wait(30) == 0


def test_with_no_ptrace_a_held_call_that_fits_still_runs(rig):
    parameters = rig.simulate().proc_root / "driver/nvidia/params"
    parameters.parent.mkdir(parents=True)
    parameters.write_text("EnableSystemMemoryPools: 529\n")
    rig.start(prefix=["setpriv", "--bounding-set=-sys_ptrace"])
    rig.gpu.take(99 * GIB, "driver")
    rig.caught_up()
    worker = rig.worker()
    rig.known(worker.pid)
    worker.run("for _ in range(500): cuda.free(cuda.alloc(2 * MIB))")
    assert held(rig, worker) >= 500


def test_a_driver_pool_may_serve_a_call_that_seems_not_to_fit(rig):
    parameters = rig.simulate().proc_root / "driver/nvidia/params"
    parameters.parent.mkdir(parents=True)
    parameters.write_text("EnableSystemMemoryPools: 529\n")
    rig.start(config=NO_EVIDENCE)
    rig.gpu.take(64 * GIB, "driver")
    assert rig.status()["host"]["breakdown"]["driver_pool"] == 64 * GIB
    worker = rig.worker()
    assert worker.run("code_of(cuda.alloc, 110 * GIB), code_of(cuda.alloc, 60 * GIB)") == [2, 0]


def read_details_only_after(flag_path):
    def inspect_late(pid):
        while not os.path.exists(flag_path):
            time.sleep(0.01)
        return inspect(pid)

    inspect = replace(details, "inspect", inspect_late)


def test_a_refusal_says_who_it_was_although_that_is_read_only_after_it(rig):
    rig.start(prefix=rig.altered(read_details_only_after, str(rig.folder / "go")))
    worker = rig.worker("--marker")
    assert worker.run("code_of(cuda.alloc, 400 * GIB)") == 2
    assert ", user root)" in rig.logged("refused:")
    (rig.folder / "go").touch()
    assert "--marker" in wait_for(lambda: rig.incident("refused", worker.pid).process["command"], "its command")
    assert rig.incident("refused", worker.pid).process["user"] == "root"


def test_repeats_are_counted_in_one_incident(rig):
    rig.start()
    worker = rig.worker()
    assert worker.run("{code_of(cuda.alloc, 400 * GIB) for _ in range(300)} == {2}")
    wait_for(lambda: [incident.count for incident in rig.incidents()] == [300])
    rig.logged("refused:")
    rig.stop()
    assert rig.log.count("refused:") == 1


@pytest.mark.parametrize("model", ["gb10", "discrete"])
def test_the_process_limit_holds_on_either_memory_model(rig, model):
    rig.simulate(model=model)
    rig.start("--process-limit=8G", config=NO_EVIDENCE)
    first = rig.worker()
    second = rig.worker()
    for worker in (first, second):
        assert worker.run("a = cuda.alloc(7 * GIB); [code_of(cuda.alloc, n) for n in (GIB + 1, GIB, 1)]") == [2, 0, 2]
    assert first.run("cuda.free(a); code_of(cuda.alloc, 7 * GIB)") == 0
    assert rig.incident("refused", first.pid).details["limit_bytes"] == 8 * GIB


def test_a_users_limit_is_shared_by_that_users_processes_alone(rig):
    older = rig.worker()
    older.run("cuda.alloc(2 * GIB)")
    rig.start(config=NO_EVIDENCE + '[[limit]]\nuser = "root"\nsize = "8 GiB"')
    first = rig.worker()
    second = rig.worker()
    other = rig.worker(gpu=False)
    assert first.run("code_of(cuda.alloc, 4 * GIB)") == 0
    assert second.run("code_of(cuda.alloc, 3 * GIB), code_of(cuda.alloc, 2 * GIB)") == [2, 0]
    assert other.run("cuda = Cuda(); os.setuid(65534); code_of(cuda.alloc, 20 * GIB)") == 0
    first.process.kill()
    wait_for(lambda: not rig.process(first.pid))
    assert second.run("code_of(cuda.alloc, 4 * GIB)") == 0
    assert rig.incident("refused", second.pid).details["limit"] == "user 0"


def test_priorities_decide_who_is_refused_first(rig):
    rig.simulate(available=10 * GIB)
    rules = '[[priority]]\nname = "lowly"\nlevel = "low"\n[[priority]]\nname = "grand"\nlevel = "high"'
    rig.start(config=NO_EVIDENCE + rules)
    left = []
    for name in (b"lowly", b"plain", b"grand"):
        worker = rig.worker()
        worker.run(f"ctypes.CDLL(None).prctl(15, {name!r})")
        assert rig.known(worker.pid)["name"] == name.decode()
        worker.run("cuda.alloc(8 * GIB)")
        rig.caught_up()
        worker.run("while not code_of(cuda.alloc, 16 * MIB): pass")
        left.append((rig.status()["host"]["available_bytes"] - GIB) // MIB)
        worker.process.kill()
        wait_for(lambda: rig.status()["host"]["available_bytes"] == 10 * GIB)
    assert left == [256, 192, 0]


def test_a_dry_run_reports_and_refuses_nothing(rig):
    rig.start("--dry-run", "--process-limit=8G")
    worker = rig.worker()
    rig.known(worker.pid)
    assert worker.run("code_of(cuda.alloc, 9 * GIB)") == 0
    incident = rig.incident("refused", worker.pid, "dry run")
    assert incident.dry_run
    assert incident.details["headroom_bytes"] == 8 * GIB
    assert held(rig, worker) == 0  # its wait for the stack is not counted as a hold


def test_pause_opens_the_gate_until_resume(rig):
    rig.start("--process-limit=8G")
    worker = rig.worker()
    attempt = "code_of(lambda: cuda.free(cuda.alloc(9 * GIB)))"
    assert rig.cli("pause").returncode == 0
    assert worker.run(attempt) == 0
    assert rig.status()["paused"]
    rig.incident("refused", worker.pid, "paused")
    assert rig.cli("resume").returncode == 0
    assert worker.run(attempt) == 2
    rig.incident("refused", worker.pid, "CUDA_ERROR_OUT_OF_MEMORY")
    assert rig.cli("pause", "200ms").returncode == 0
    wait_for(lambda: not rig.status()["paused"])


def test_only_descendants_are_held_reparented_ones_included(rig):
    root = rig.worker()
    outsider = rig.worker()
    rig.start("--process-limit=1G", only_under=root.pid)
    attempt = "code_of(cuda.alloc, 2 * GIB)"
    assert outsider.run(attempt) == root.run(attempt) == 0 == rig.status()["gate"]["held"]
    outsider.process.kill()
    code = root.run("""
        reader, writer = os.pipe()
        if not (child := os.fork()):
            parent = os.getpid()
            if not os.fork():
                while os.getppid() == parent:
                    time.sleep(0.01)
                cuda.init()
                while not (code := code_of(lambda: cuda.free(cuda.alloc(2 * GIB)))):
                    pass  # each is probed a moment after its fork
                os.write(writer, bytes([code]))
            os._exit(0)
        os.read(reader, 1)[0]
    """)
    assert code == 2


def test_a_sibling_stuck_in_the_kernel_is_not_waited_for(rig):
    rig.start()
    worker = rig.worker()
    os.mkfifo(fifo := rig.folder / "fifo")
    # The parent of a vfork sleeps in the kernel, deaf to every stop, until the child has opened the FIFO.
    worker.run(f"""
        libc, actions = ctypes.CDLL(None), ctypes.create_string_buffer(256)
        libc.posix_spawn_file_actions_init(actions)
        libc.posix_spawn_file_actions_addopen(actions, 0, {bytes(fifo)!r}, os.O_RDONLY, 0)
        argv = (ctypes.c_char_p * 2)(b"true")
        stuck = threading.Thread(target=libc.posix_spawn, args=(None, b"/bin/true", actions, None, argv, None))
        stuck.start()
    """)
    tid = worker.run("stuck.native_id")
    wait_for(lambda: state_of(tid) == "D")
    assert worker.run("[code_of(cuda.alloc, 400 * GIB) for _ in range(3)]") == [2, 2, 2]
    fifo.open("w").close()
    assert worker.run("stuck.join(), code_of(cuda.alloc, 400 * GIB)") == [None, 2]


def break_gathering():
    def gather(*arguments):
        raise RuntimeError("a fault that the test wants")

    replace(Collection, "gather", gather)


def test_a_fault_in_reading_the_stack_does_not_let_the_call_through(rig):
    rig.start(config="gate.process_limit = '1GiB'", prefix=rig.altered(break_gathering))
    worker = rig.worker()
    assert worker.run("code_of(cuda.alloc, 2 * GIB), code_of(cuda.alloc, MIB)") == [2, 0]
    rig.incident("refused", worker.pid, "was refused")
    rig.stop()
    (rig.folder / "daemon.log").unlink()  # the fault was wanted
