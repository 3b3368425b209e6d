"""The leak watch on programs that call the driver themselves. tests/real has torch's. The GPU is simulated."""

import contextlib
import json
import re
import signal
import subprocess
import sys

import psutil
import pytest

from tests.live.jobs import as_user
from tests.live.patchers import UCX
from tests.live.rig import state_of, wait_for
from tests.live.test_unnoticed import await_hold, end_hold, start_slow
from tests.live.watching import (
    LOOP,
    begin_long_watch,
    find_leak,
    find_leak_by_command,
    looping,
    watch_until,
    watchers,
)
from watchdogd.base import proc, sandbox
from watchdogd.base.errors import WatchdogError
from watchdogd.base.files import read_or_empty
from watchdogd.base.units import GIB, MIB
from watchdogd.daemon.leaks.launch import Launch
from watchdogd.daemon.leaks.messages import Means
from watchdogd.daemon.leaks.meters import ProcessMeter, open_files
from watchdogd.evidence.leaks import LONGEST_S

USER = 12345
NATIVE = r"""
    #include <cstdio>
    #include <unistd.h>
    extern "C" int cuInit(unsigned), cuCtxCreate_v2(void **, unsigned, int), cuMemAlloc_v2(void **, size_t),
        cuMemFree_v2(void *);
    namespace model { struct Cache { __attribute__((noinline)) void *grow(int); }; }
    void *model::Cache::grow(int size) { void *block; cuMemAlloc_v2(&block, size); return block; }
    int main() {
        void *context, *scratch;
        cuInit(0), cuCtxCreate_v2(&context, 0, 0), puts("ready"), fflush(stdout);
        for (model::Cache cache;; usleep(20000)) {
            cuMemAlloc_v2(&scratch, 64 << 20);
            cache.grow(1 << 20);
            cuMemFree_v2(scratch);
        }
    }
"""
# Its step keeps memory, beside larger blocks that take the heap's new pages and soon go.
HOST_LOOP = """
    import mmap, tempfile
    def shared_segment(size):
        with tempfile.TemporaryFile(dir="/dev/shm") as file:
            file.truncate(size)
            return mmap.mmap(file.fileno(), size)
    def step():
        {statement}
    def loop():
        while True:
            scratch = b"s" * MIB
            del scratch
            step()
            time.sleep(0.02)
    kept = []
    for _ in range(4): step()
"""
HOST_LEAKS = {
    "malloc": ("host", "kept.append(b'x' * (200 * KIB))"),
    "pages": ("host", "kept.append([[str(n * 1001) for n in range(50)] for _ in range(50)])"),
    "mmap": ("shared", "kept.append(shared_segment(256 * KIB))"),
}
MEMFD = "memfd = ctypes.CDLL(None).memfd_create(b'log', 0)"
# It starts at a multiple of 64 MiB, as the heaps of glibc's threads do, and as any large mapping may by chance.
ALIGNED_RING = """
    import mmap
    ring = mmap.mmap(-1, 2 * GIB, mmap.MAP_PRIVATE)
    start = ctypes.addressof(ctypes.c_char.from_buffer(ring))
    skipped = 64 * MIB - start % (64 * MIB)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(start), ctypes.c_size_t(skipped), 0) == 0
    ring.seek(skipped)
"""


def host_loop(rig, statement, set_up="pass"):
    worker = rig.worker(gpu=False)
    worker.run(set_up)
    worker.run(HOST_LOOP.format(statement=statement))
    worker.start("loop()")
    return worker


def unexplained(found):
    return {balance.memory for balance in found.books if balance.unexplained_bytes}


def test_the_line_that_keeps_its_blocks_is_named_and_a_bounded_cache_is_not(rig):
    rig.start()
    leaker, file = looping(rig)
    healthy, _ = looping(rig, leaks=False)
    found = find_leak_by_command(rig, leaker.pid)
    (line,) = [site["line"] for site in found["sites"] if site["growth_bytes_per_s"]]
    assert (line["file"], line["line"], line["function"]) == (file, 3, "remember")
    assert line["source"].startswith("kept.append(cuda.alloc(")
    assert not watchers(rig)
    assert not watch_until(rig, [healthy.pid], lambda twin: twin.driver_calls >= found["driver_calls"]).leak
    assert leaker.alive
    assert healthy.alive


@pytest.mark.parametrize("allocator", HOST_LEAKS)
def test_a_line_that_keeps_ordinary_memory_is_named(rig, allocator):
    memory, statement = HOST_LEAKS[allocator]
    worker = host_loop(rig, statement)
    site = watch_until(rig, [worker.pid], lambda found: found.leak and found.leak.allocator == allocator).leak
    assert (site.memory, site.bound) == (memory, "")
    assert site.line.source == statement or site.line.function == "shared_segment"


def test_the_same_lines_are_not_named_once_they_keep_nothing(rig):
    statements = [statement for _, statement in HOST_LEAKS.values()]
    statements += ["kept.clear()", "os.pwrite(memfd, bytes(200 * KIB), 0)"]
    worker = host_loop(rig, "; ".join(statements), MEMFD)
    found = watch_until(rig, [worker.pid], lambda found: found.seconds >= 2)
    assert not found.leak
    assert "shared" not in unexplained(found)


@pytest.mark.parametrize(
    ("bound", "set_up", "statement"),
    [
        ("input", "weights = open('/dev/zero', 'rb')", "kept.append(weights.read(200 * KIB))"),
        ("buffer", "import mmap; ring = mmap.mmap(-1, 2 * GIB, mmap.MAP_PRIVATE)", "ring.write(bytes(200 * KIB))"),
        ("buffer", ALIGNED_RING, "ring.write(bytes(200 * KIB))"),
    ],
    ids=["load", "buffer", "aligned buffer"],
)
def test_a_load_and_a_buffer_that_fills_are_told_from_a_leak(rig, bound, set_up, statement):
    worker = host_loop(rig, statement, set_up)
    found = watch_until(rig, [worker.pid], lambda found: found.leak and found.leak.bound == bound)
    assert found.leak.line.source == statement
    assert "this looks like a" in found.verdict()


def test_the_heaps_of_the_main_thread_and_of_others_are_told_from_a_plain_mapping(rig):
    worker = rig.worker(gpu=False)
    worker.run(ALIGNED_RING)
    in_main, *in_thread, plain = worker.run("""
        from concurrent.futures import ThreadPoolExecutor
        malloc = ctypes.CDLL(None).malloc
        malloc.restype = ctypes.c_void_p
        # They fill one heap and begin the next.
        blocks = ThreadPoolExecutor(1).submit(lambda: [malloc(4 * KIB) for _ in range(20_000)]).result()
        [malloc(4 * KIB), blocks[0], blocks[-1], start + skipped]
    """)
    with contextlib.closing(open_files(worker.pid)) as files:
        layout = ProcessMeter(worker.pid, files).layout()
    assert [layout.is_in_heap(address) for address in (in_main, *in_thread, plain)] == [True, True, True, False]


def test_growth_that_no_line_explains_is_not_called_no_leak(rig):
    # The kernel fills these pages without a fault, so no probe sees them.
    populate = "kept.append(mmap.mmap(-1, 256 * KIB, mmap.MAP_PRIVATE | mmap.MAP_POPULATE))"
    worker = host_loop(rig, f"{populate}; os.write(memfd, bytes(100 * KIB))", MEMFD)
    verdict = watch_until(rig, [worker.pid], lambda found: unexplained(found) == {"host", "shared"}).verdict()
    assert re.match(r"A watch of .* could not name a line. The job's host memory grew by .*unexplained", verdict)


@pytest.mark.optional
@pytest.mark.skipif(not UCX.exists(), reason="`make test` could not fetch UCX")
def test_no_probe_goes_into_code_that_ucx_has_rewritten(rig):
    _, statement = HOST_LEAKS["mmap"]
    worker = rig.worker(gpu=False)
    worker.run(f"ctypes.CDLL('{UCX}/libucs.so.0', ctypes.RTLD_GLOBAL)")
    worker.run(f"ctypes.CDLL('{UCX}/libucm.so.0').ucm_test_events(3 << 16)")  # of mapping and unmapping
    worker.run(
        "def code(): return [ctypes.string_at(ctypes.CDLL(None)[name], 16).hex() for name in ('mmap', 'munmap')]"
    )
    patched = worker.run("code()")
    worker.run(HOST_LOOP.format(statement=statement))
    worker.run("threading.Thread(target=loop, daemon=True).start()")
    found = watch_until(rig, [worker.pid], lambda found: found.notes)
    assert found.notes == ["Its mappings could not be probed: the code there is not its file's."]
    assert worker.run("code()") == patched


def test_a_kernel_whose_return_probes_crash_confined_jobs_gives_them_to_no_job(rig):
    worker, _ = looping(rig)
    launch = Launch(worker.pid, 0.1, False, Means(rig.loader, has_return_probes=False))
    with contextlib.closing(launch):
        found = launch.run([worker.pid])
    assert found.driver_calls == 0
    assert "could crash the job" in found.verdict()


def test_a_watch_that_is_called_off_as_it_starts_probes_nothing(rig):
    pid = rig.worker().pid
    launch = Launch(pid, LONGEST_S, False, Means(rig.loader))
    launch.finish()
    launch.update({pid: None})
    with contextlib.closing(launch):
        found = launch.run([pid])
    assert (found.pids, found.verdict()) == ([], "A watch of 0 s was too short to tell.")


@pytest.mark.parametrize("is_new", [False, True], ids=["running", "forked during the watch"])
def test_a_worker_that_copies_its_parents_pages_is_found_from_the_parents_pid(rig, is_new):
    parent = rig.worker(gpu=False)
    parent.run("""
        items = [b"%1000d" % number for number in range(100_000)]
        def read_all():
            for start in range(0, len(items), 32):
                batch = items[start : start + 32]
                time.sleep(0.02)
        def fork():
            if not (child := os.fork()):
                read_all()
                os._exit(0)
            return child
    """)
    pids = [parent.pid] if is_new else [parent.pid, parent.run("fork()")]

    def has_leak(found):
        if len(pids) == 1:
            pids.append(parent.run("fork()"))
        return found.leak

    site = watch_until(rig, pids, has_leak).leak
    assert (site.pid, site.line.line, site.memory, site.bound) == (pids[1], 4, "host", "")


def test_a_thread_with_a_small_stack_is_not_taken_for_its_neighbour(rig):
    worker = rig.worker()
    worker.run(LOOP.format(size=MIB, most=10**9))
    worker.run("""
        threading.stack_size(256 * KIB)
        (first := threading.Thread(target=(leave := threading.Event()).wait)).start()
        threading.Thread(target=loop, daemon=True).start()
        leave.set(), first.join()
        while os.path.exists(f"/proc/self/task/{first.native_id}"): time.sleep(0.01)
        threading.Thread(target=time.sleep, args=[600], daemon=True).start()  # the newest, on the stack above
    """)
    assert find_leak(rig, worker.pid).leak.line.function == "remember"


def test_a_native_programs_frames_are_demangled_and_have_its_source_lines(rig):
    program = rig.folder / "native"
    source = rig.write("native.cc", NATIVE)
    subprocess.run(["c++", "-O1", "-g", source, rig.simulate().libcuda, "-o", program], check=True)
    leaker = rig.spawn([program], stdout=subprocess.PIPE)
    assert leaker.stdout.readline() == b"ready\n"
    line = find_leak(rig, leaker.pid).leak.line
    assert line.function.startswith("model::Cache::grow(int)+0x")
    assert (line.file, line.line) == (str(source), 6)


def test_a_watch_outlasts_the_worker_that_it_was_given_and_is_stored_for_show_and_for_a_flame_graph(rig):
    rig.start()
    parent, file = looping(rig, in_thread=True)
    worker = psutil.Process(parent.run("subprocess.Popen(['sleep', '600']).pid"))
    client, _ = begin_long_watch(rig, worker)
    worker.kill()
    printed = client.stdout.read()
    assert f"{file}:3 in remember" in printed
    assert f"keeps GPU memory, in PID {parent.pid}" in printed
    assert f"called from {file}:8 in loop" in printed
    rig.incident("snapshot", once=lambda incident: incident.has_leak)
    (incident,) = rig.incidents()
    assert printed in rig.cli("show", incident.id, check=True).stdout
    pages = [rig.cli("report", incident.id, "--output=-", *flags, check=True).stdout for flags in ((), ["--redact"])]
    assert all('class="leaking"' in page and "<b>" not in page for page in pages)
    assert ["remember" in page or file in page for page in pages] == [True, False]


def test_root_needs_no_daemon(rig):
    worker, file = looping(rig)
    found = find_leak_by_command(rig, worker.pid)
    assert (found["sites"][0]["line"]["file"], found["incident"]) == (file, None)


def test_a_user_may_watch_only_their_own_running_process(rig):
    rig.start()
    own = rig.worker(prefix=as_user(USER))
    command = [*as_user(USER), sys.executable, "-m", "watchdogd", "leaks", *rig.folders, "--for=1s", "--json"]
    allowed = subprocess.run([*command, str(own.pid)], capture_output=True, text=True)
    refused = subprocess.run([*command, str(rig.worker().pid)], capture_output=True, text=True)
    assert allowed.returncode == 0, allowed.stderr
    found = json.loads(allowed.stdout)
    assert (found["pids"], found["notes"]) == ([own.pid], [])
    assert refused.returncode == 1
    assert "another user's" in refused.stderr

    own.process.kill()
    own.process.wait()
    too_late = subprocess.run([*command, str(own.pid)], capture_output=True, text=True)
    assert (too_late.returncode, too_late.stdout) == (1, "")
    assert "there is no process" in too_late.stderr
    assert len(rig.incidents()) == 1


def test_a_process_that_has_changed_hands_since_the_request_is_not_looked_into(rig):
    pid = rig.worker(prefix=as_user(23456), gpu=False).pid
    launch = Launch(pid, 1, False, Means(rig.loader), owner=USER)
    with contextlib.closing(launch), pytest.raises(WatchdogError, match="another user's"):
        launch.run([pid])


def test_a_watch_ends_with_its_command_and_gives_the_result_so_far_at_ctrl_c_a_shortage_or_the_jobs_end(rig):
    rig.start(config="stop.enabled = false\nwarn.enabled = false")
    worker = rig.worker()

    def result_after(end):
        client, _ = begin_long_watch(rig, worker, "--for=120s", "--json")
        end(client)
        found = json.load(client.stdout)
        assert client.wait() == 0
        assert found["seconds"] < 120
        return found

    client, watcher = begin_long_watch(rig, worker, "--for=120s")
    client.kill()
    client.wait()
    wait_for(lambda: not watcher.is_running(), "the watch to end")

    result_after(lambda client: client.send_signal(signal.SIGINT))

    host = rig.status()["host"]
    taken_bytes = host["available_bytes"] - host["floor_bytes"] - 64 * MIB
    result_after(lambda _: rig.gpu.take(taken_bytes))
    rig.gpu.give(taken_bytes)
    rig.caught_up()

    assert "The process ended meanwhile." in result_after(lambda _: worker.process.kill())["notes"]


def test_a_watch_has_few_rights_is_the_first_to_be_killed_and_takes_its_probes_with_it(rig):
    def field(process, name):
        return set(proc.status_field(f"/proc/{process.pid}/status", name))

    rig.start()
    worker, _ = looping(rig, in_thread=True)
    client, watcher = begin_long_watch(rig, worker, "--for=120s")
    (switch,) = watcher.children()
    assert field(watcher, b"Uid") == field(switch, b"Uid") == {b"%d" % sandbox.NOBODY}
    assert field(watcher, b"CapPrm") == {b"%016x" % sandbox.CAP_BPF}
    assert field(switch, b"Seccomp") == {b"2"}
    assert re.search(rb"Max data size +%d " % GIB, read_or_empty(f"/proc/{watcher.pid}/limits"))
    assert read_or_empty(f"/proc/{watcher.pid}/oom_score_adj") == b"1000\n"
    watcher.kill()
    wait_for(lambda: not state_of(switch.pid), "its fork to end")
    assert client.wait() == 1
    assert worker.run("code_of(cuda.alloc, MIB)") == 0


@pytest.mark.parametrize("let_run", [False, True], ids=["refused", "let run"])
def test_a_call_that_is_held_during_a_watch_gets_its_verdict_and_is_counted_right(rig, let_run):
    tracer = start_slow(rig, "gate.process_limit = '64M'")["helpers"]["tracer"]
    worker = rig.worker()
    begin_long_watch(rig, worker, "--for=120s")
    worker.start("code_of(cuda.alloc, 128 * MIB)")
    await_hold(rig)
    if let_run:
        psutil.Process(tracer).kill()
    else:
        end_hold(rig)
    assert worker.result() == (0 if let_run else 2)
    end_hold(rig)
    counted = {"gpu_bytes": 128 * MIB if let_run else 0, "in_flight_bytes": 0}
    wait_for(lambda: counted.items() <= rig.process(worker.pid).items(), "the count")
