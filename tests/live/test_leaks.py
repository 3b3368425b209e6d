"""The leak watch on programs that call the driver themselves. tests/real has torch's. The GPU is simulated."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from tests.live.jobs import as_user
from tests.live.rig import state_of, wait_for
from tests.live.test_unnoticed import await_hold, end_hold, start_slow
from watchdogd.base.errors import WatchdogError
from watchdogd.base.files import read_or_empty
from watchdogd.base.sandbox import NOBODY
from watchdogd.base.units import MIB
from watchdogd.daemon.leaks.launch import Launch

LOOP = """
    import collections
    def remember(kept=collections.deque()):
        kept.append(cuda.alloc({size}))  # <b>kept</b>
        if len(kept) > {most}: cuda.free(kept.popleft())
    def loop():
        while not done:
            scratch = cuda.alloc(64 * MIB)
            remember()
            cuda.free(scratch)
            time.sleep(0.02)
    done = False
"""
NATIVE = r"""
    #include <cstdio>
    #include <unistd.h>
    extern "C" int cuInit(unsigned), cuCtxCreate_v2(void **, unsigned, int), cuMemAlloc_v2(void **, size_t),
        cuMemFree_v2(void *);
    namespace model { struct Cache { __attribute__((noinline)) void *grow(int); }; }
    void *model::Cache::grow(int size) { void *block; cuMemAlloc_v2(&block, size); return block; }
    int main(int count, char **) {
        void *context, *scratch;
        cuInit(0), cuCtxCreate_v2(&context, 0, 0), puts("ready"), fflush(stdout);
        for (model::Cache cache;; usleep(20000)) {
            cuMemAlloc_v2(&scratch, 64 << 20);
            void *block = cache.grow(1 << 20);
            if (count > 1) cuMemFree_v2(block);
            cuMemFree_v2(scratch);
        }
    }
"""


# Each keeps memory at its second line if `leaks`, beside larger blocks that take the heap's new pages and soon go.
HOST_LOOP = """
    def step():
        {statement}
        if not {leaks}: kept.clear()
    def loop():
        while True:
            scratch = b"s" * (8 * MIB)
            del scratch
            step()
            time.sleep(0.02)
    kept = []
"""
HOST_LEAKS = {
    "malloc": ("host", "kept.append(b'x' * (200 * KIB))"),
    "pages": ("host", "kept.append([[str(n * 1001) for n in range(50)] for _ in range(50)])"),
    "mmap": ("shared", "kept.append(shared_segment(256 * KIB))"),
}
SHARED_SEGMENT = """
    import mmap, tempfile
    def shared_segment(size):
        with tempfile.TemporaryFile(dir="/dev/shm") as file:
            file.truncate(size)
            return mmap.mmap(file.fileno(), size)
"""


def looping(rig, leaks=True, size=MIB, in_thread=False, **options):
    """Start a worker in its loop. Return it, and the file that has the loop."""
    worker = rig.worker(**options)
    file = worker.start(LOOP.format(size=size, most=10**9 if leaks else 4))
    worker.result()
    worker.start("threading.Thread(target=loop, daemon=True).start()" if in_thread else "loop()")
    return worker, str(file)


def watch(rig, pid):
    return json.loads(rig.cli("leaks", pid, "--for=2s", "--json", check=True).stdout)


def leaking(found):
    return [site["line"] for site in found["sites"] if site["growth_bytes_per_s"]]


def watchers(rig):
    children = psutil.Process(rig.daemon.pid).children()
    return [
        child for child in children if b"watchdogd.daemon.leaks.watch" in read_or_empty(f"/proc/{child.pid}/cmdline")
    ]


def probes_of(process):
    with contextlib.suppress(FileNotFoundError):  # it opens and closes files as it starts
        return [path for path in Path(f"/proc/{process.pid}/fd").iterdir() if "link" in os.readlink(path)]


def begin_long_watch(rig, worker, *flags):
    """Start a watch. Return the command, and the daemon's child once it has attached."""
    command = [sys.executable, "-m", "watchdogd", "leaks", *rig.folders, worker.pid, *flags]
    client = rig.spawn(command, stdout=subprocess.PIPE, text=True)
    (watcher,) = wait_for(lambda: watchers(rig), "the watch")
    wait_for(lambda: probes_of(watcher), "its probes")
    time.sleep(0.2)
    return client, watcher


@pytest.mark.parametrize("in_thread", [False, True], ids=["main", "thread"])
def test_the_line_that_keeps_its_blocks_is_named_and_a_bounded_cache_is_not(rig, in_thread):
    rig.start()
    leaker, file = looping(rig, leaks=True, in_thread=in_thread)
    healthy, _ = looping(rig, leaks=False, in_thread=in_thread)
    (line,) = leaking(watch(rig, leaker.pid))
    assert (line["file"], line["line"], line["function"]) == (file, 3, "remember")
    assert line["source"].startswith("kept.append(cuda.alloc(")
    found = watch(rig, healthy.pid)
    assert leaking(found) == []
    assert found["driver_calls"]
    assert leaker.alive
    assert healthy.alive
    assert not watchers(rig)


@pytest.mark.parametrize("allocator", HOST_LEAKS)
def test_a_line_that_keeps_ordinary_memory_is_named_and_its_cured_twin_is_not(rig, allocator):
    memory, statement = HOST_LEAKS[allocator]
    rig.start()
    sites = {}
    for leaks in (True, False):
        worker = rig.worker(gpu=False)
        worker.run(SHARED_SEGMENT)
        worker.run(HOST_LOOP.format(statement=statement, leaks=leaks))
        worker.start("loop()")
        if leaks:
            found = json.loads(rig.cli("leaks", worker.pid, "--json", check=True).stdout)
        else:
            found = watch(rig, worker.pid)
        sites[leaks] = [site for site in found["sites"] if site["growth_bytes_per_s"]]
        worker.process.kill()
    first = sites[True][0]
    assert (first["memory"], first["allocator"]) == (memory, allocator)
    assert first["line"]["source"] == statement or first["line"]["function"] == "shared_segment"
    assert sites[False] == []


@pytest.mark.parametrize("is_new", [False, True], ids=["running", "forked during the watch"])
def test_a_worker_that_copies_its_parents_pages_is_found_from_the_parents_pid(rig, is_new):
    rig.start()
    parent = rig.worker()
    parent.run("""
        items = [str(number) * 40 for number in range(400_000)]
        def read_all():
            for start in range(0, len(items), 100):
                batch = items[start : start + 100]
                time.sleep(0.02)
        def fork():
            if not (child := os.fork()):
                read_all()
                os._exit(0)
            return child
    """)
    if not is_new:
        child = parent.run("fork()")
    client, _ = begin_long_watch(rig, parent, "--json")
    if is_new:
        child = parent.run("fork()")
    site = json.load(client.stdout)["sites"][0]
    assert (site["pid"], site["line"]["line"], site["memory"]) == (child, 4, "host")
    assert site["growth_bytes_per_s"]


def test_a_watch_outlasts_the_worker_whose_pid_it_was_given(rig):
    rig.start()
    parent, _ = looping(rig, in_thread=True)
    parent.result()
    worker = psutil.Process(parent.run("import subprocess; subprocess.Popen(['sleep', '600']).pid"))
    client, _ = begin_long_watch(rig, worker)
    worker.kill()
    assert f"keeps GPU memory, in PID {parent.pid}" in client.stdout.read()


def test_the_process_that_reads_the_job_has_no_rights_and_takes_its_probes_with_it(rig):
    rig.start()
    _, watcher = begin_long_watch(rig, rig.worker(), "--for=120s")
    wait_for(lambda: watcher.uids().effective == NOBODY, "it to give up root")
    (switch,) = watcher.children()
    watcher.kill()
    wait_for(lambda: not state_of(switch.pid), "its fork to end")


def test_growth_that_no_line_explains_is_not_called_no_leak(rig):
    rig.start()
    worker, _ = looping(rig, leaks=False, in_thread=True)
    worker.result()
    # The kernel fills these pages without a fault, so no probe sees them.
    worker.start("""
        import mmap
        kept = []
        while True:
            kept.append(mmap.mmap(-1, 256 * KIB, mmap.MAP_PRIVATE | mmap.MAP_POPULATE))
            time.sleep(0.02)
    """)
    printed = rig.cli("leaks", worker.pid, "--for=2s", check=True).stdout
    assert re.match(r"A watch of 2 s could not name a line. The job's host memory grew by .*unexplained", printed)


@pytest.mark.parametrize("leaks", [True, False], ids=["appended", "overwritten"])
def test_what_is_written_to_an_open_memfd_is_in_the_books(rig, leaks):
    rig.start()
    worker = rig.worker(gpu=False)
    worker.run("import ctypes; memfd = ctypes.CDLL(None).memfd_create(b'log', 0); os.write(memfd, bytes(200 * KIB))")
    worker.start(f"""
        while True:
            if not {leaks}: os.lseek(memfd, 0, os.SEEK_SET)
            os.write(memfd, bytes(200 * KIB))
            time.sleep(0.02)
    """)
    unexplained = [books["memory"] for books in watch(rig, worker.pid)["books"] if books["unexplained_bytes"]]
    assert ("shared" in unexplained) == leaks


def test_ctrl_c_gives_the_result_so_far(rig):
    rig.start()
    client, _ = begin_long_watch(rig, rig.worker(), "--for=120s", "--json")
    client.send_signal(signal.SIGINT)
    assert json.load(client.stdout)["seconds"] < 120
    assert client.wait() == 0


def test_a_watch_ends_with_its_command(rig):
    rig.start()
    client, watcher = begin_long_watch(rig, rig.worker(), "--for=120s")
    client.kill()
    client.wait()
    wait_for(lambda: not watcher.is_running(), "the watch to end")


def test_a_thread_with_a_small_stack_is_not_taken_for_its_neighbour(rig):
    worker = rig.worker()
    worker.run(LOOP.format(size=MIB, most=10**9))
    worker.run("""
        threading.stack_size(256 * KIB)
        (first := threading.Thread(target=(leave := threading.Event()).wait)).start()
        threading.Thread(target=loop, daemon=True).start()
        leave.set(), first.join(), time.sleep(0.1)
        threading.Thread(target=time.sleep, args=[600], daemon=True).start()  # the newest, on the stack above
    """)
    assert [line["function"] for line in leaking(watch(rig, worker.pid))] == ["remember"]


def test_a_native_programs_frames_are_demangled(rig):
    rig.start()
    program = rig.folder / "native"
    subprocess.run(["c++", "-O1", rig.write("native.cc", NATIVE), rig.gpu.libcuda, "-o", program], check=True)
    leaker = rig.spawn([program], stdout=subprocess.PIPE)
    healthy = rig.spawn([program, "free"], stdout=subprocess.PIPE)
    assert leaker.stdout.readline() == healthy.stdout.readline() == b"ready\n"
    assert leaking(watch(rig, leaker.pid))[0]["function"].startswith("model::Cache::grow(int)+0x")
    assert leaking(watch(rig, healthy.pid)) == []


def test_a_native_program_with_debugging_information_gets_its_source_line(rig):
    rig.start()
    program = rig.folder / "native"
    source = rig.write("native.cc", NATIVE)
    subprocess.run(["c++", "-O1", "-g", source, rig.gpu.libcuda, "-o", program], check=True)
    leaker = rig.spawn([program], stdout=subprocess.PIPE)
    assert leaker.stdout.readline() == b"ready\n"
    (line,) = leaking(watch(rig, leaker.pid))
    assert (line["file"], line["line"]) == (str(source), 6)


def test_a_watch_is_stored_for_show_and_for_a_flame_graph(rig):
    rig.start()
    worker, file = looping(rig)
    printed = rig.cli("leaks", worker.pid, "--for=2s", check=True).stdout
    assert f"{file}:3 in remember" in printed
    assert f"called from {file}:8 in loop" in printed
    (incident,) = rig.incidents()
    assert printed in rig.cli("show", incident.id, check=True).stdout
    pages = []
    for flags in ((), ("--redact",)):
        page = rig.folder / f"report{len(flags)}.html"
        rig.cli("report", incident.id, "--output", page, *flags, check=True)
        pages.append(page.read_text())
    assert all('class="leaking"' in page and "<b>" not in page for page in pages)
    assert ["remember" in page or file in page for page in pages] == [True, False]


def test_root_needs_no_daemon(rig):
    rig.simulate()
    worker, file = looping(rig)
    found = watch(rig, worker.pid)
    assert (leaking(found)[0]["file"], found["incident"]) == (file, None)


def test_a_user_may_watch_only_their_own(rig):
    rig.start()
    own = looping(rig, prefix=as_user(12345))[0]
    other = looping(rig)[0]
    command = [*as_user(12345), sys.executable, "-m", "watchdogd", "leaks", *rig.folders, "--for=2s"]
    allowed = subprocess.run([*command, str(own.pid)], capture_output=True, text=True)
    refused = subprocess.run([*command, str(other.pid)], capture_output=True, text=True)
    assert "in remember" in allowed.stdout, allowed.stderr
    assert refused.returncode == 1
    assert "another user's" in refused.stderr


def test_a_process_that_has_changed_hands_since_the_request_is_not_looked_into(rig):
    pid = rig.worker(prefix=as_user(23456), gpu=False).pid
    launch = Launch(pid, 1, False, owner=12345)
    with contextlib.closing(launch), pytest.raises(WatchdogError, match="another user's"):
        launch.run([pid])


@pytest.mark.parametrize(
    ("words", "status", "cause"),
    [
        (["--for=0.1s"], 2, "at least 1s"),
        (["--for=1h"], 2, "limit of 120s"),
        ([], 1, "there is no process"),
    ],
)
def test_a_watch_that_cannot_be_made_says_why(rig, words, status, cause):
    rig.start()
    ended = rig.spawn(["true"])
    ended.wait()
    result = rig.cli("leaks", ended.pid, *words)
    assert (result.returncode, result.stdout) == (status, "")
    assert cause in result.stderr
    assert not rig.incidents()


@pytest.mark.parametrize("who", ["watcher", "job"])
def test_either_side_may_die_during_a_watch(rig, who):
    rig.start()
    worker, _ = looping(rig, in_thread=True)
    worker.result()
    client, watcher = begin_long_watch(rig, worker, "--for=120s")
    (watcher if who == "watcher" else worker.process).kill()
    if who == "job":
        assert "The process ended meanwhile." in client.stdout.read()
        assert client.wait() == 0
    else:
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
