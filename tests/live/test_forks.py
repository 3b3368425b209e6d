"""Pages that a job's processes share count once. The pages and forks are real, and the GPU and the host simulated."""

import json
import signal
from pathlib import Path

import pytest

from tests.live.rig import wait_for
from watchdogd.base import proc
from watchdogd.base.units import MIB
from watchdogd.daemon.view.non_gpu_scan import inherited_sizes

DATA_BYTES = 100 * MIB
WORKERS = 4
# Each interpreter has a few pages of its own.
SLACK_BYTES = 30 * MIB
POOL = f"""
    import mmap
    private = bytearray(b"x") * {DATA_BYTES}
    shared = mmap.mmap(-1, {DATA_BYTES})
    shared.write(private)
    cuda.alloc(MIB)

    def fork(work):
        reader, writer = os.pipe()
        if not (pid := os.fork()):
            time.sleep(0.3)
            work()
            os.write(writer, b".")
            signal.pause()
        os.read(reader, 1)
        return pid

    def read_all():
        shared.find(b"y", 0)

    def copy_all():
        ctypes.memset((ctypes.c_char * len(private)).from_buffer(private), 0, len(private))

    def take_more():
        global kept
        kept = b"x" * {DATA_BYTES}
"""


@pytest.fixture
def parent(rig):
    rig.start()
    worker = rig.worker(prefix=["sh", "-c", '"$@"; :', "sh"])
    rig.known(worker.pid)
    worker.run(POOL)
    wait_for_size(rig, worker, 1, 2 * DATA_BYTES)
    return worker


def job_of(rig, parent):
    return next((job for job in rig.status()["jobs"] if job["pid"] == parent.pid), {"members": []})


def wait_for_size(rig, parent, members, size):
    def has_size():
        job = job_of(rig, parent)
        return len(job["members"]) == members and size <= job["host_bytes"] < size + SLACK_BYTES

    wait_for(has_size, f"a job of {size // MIB} MiB")


def test_forks_that_copy_nothing_never_add_to_the_job(rig, parent):
    for _ in range(WORKERS):
        parent.run("fork(read_all)")
        assert job_of(rig, parent)["host_bytes"] < 2 * DATA_BYTES + 2 * SLACK_BYTES
    wait_for_size(rig, parent, 1 + WORKERS, 2 * DATA_BYTES)


def test_shared_pages_that_a_fork_first_reads_after_it_was_measured_do_not_add_to_the_job(rig, parent):
    parent.run("""
        go_reader, go = os.pipe()
        done, done_writer = os.pipe()
        def read_when_told():
            os.read(go_reader, 1)
            read_all()
            os.write(done_writer, b".")
        fork(lambda: (copy_all(), threading.Thread(target=read_when_told).start()))
    """)
    wait_for_size(rig, parent, 2, 3 * DATA_BYTES)  # only a reading of the shares shows the copy
    parent.run("os.write(go, b'.'); len(os.read(done, 1))")
    assert job_of(rig, parent)["host_bytes"] < 3 * DATA_BYTES + 2 * SLACK_BYTES


def test_a_shared_mapping_of_a_forks_own_is_added(rig, parent):
    parent.run("kept = []; fork(lambda: (kept.append(mmap.mmap(-1, len(private))), kept[0].write(private)))")
    wait_for_size(rig, parent, 2, 3 * DATA_BYTES)


@pytest.mark.parametrize("work", ["copy_all", "take_more"])
def test_what_a_fork_copies_or_takes_is_added(rig, parent, work):
    parent.run(f"fork({work}), fork({work})")
    wait_for_size(rig, parent, 3, 4 * DATA_BYTES)


def test_the_parent_is_charged_for_what_it_shares_so_the_size_is_right_as_soon_as_a_fork_ends(rig, parent):
    parent.run("children = [fork(read_all), fork(read_all), fork(copy_all)]")
    wait_for_size(rig, parent, 4, 3 * DATA_BYTES)  # only a reading of the shares shows the copy
    parent.run("for child in children: os.kill(child, 9); os.wait()")
    job = wait_for(lambda: len((found := job_of(rig, parent))["members"]) == 1 and found)
    assert 2 * DATA_BYTES <= job["host_bytes"] < 2 * DATA_BYTES + SLACK_BYTES


def test_forks_that_outlive_their_parent_count_its_pages_once_between_them(rig, parent):
    children = parent.run("[fork(read_all) for _ in range(3)]")
    wait_for_size(rig, parent, 4, 2 * DATA_BYTES)
    parent.start("os._exit(0)")

    def size_of_forks():
        members = (member for job in rig.status()["jobs"] for member in job["members"])
        return sum(member["host_bytes"] for member in members if member["pid"] in children)

    wait_for(lambda: 2 * DATA_BYTES <= size_of_forks() < 2 * DATA_BYTES + SLACK_BYTES, "their shares")


@pytest.mark.parametrize("is_seen", [True, False], ids=["seen at its start", "found late"])
@pytest.mark.parametrize(("work", "taken_bytes"), [("read_all", 0), ("take_more", DATA_BYTES)])
def test_only_new_pages_are_growth(rig, parent, work, taken_bytes, is_seen):
    def grown_bytes():
        """Read the job's growth from the record that the daemon writes as it stops."""
        rig.stop()
        last = json.loads(rig.cli("history", "--json").stdout)[-1]
        return next(job["grown_bytes"] for job in last["jobs"] if job["pid"] == parent.pid)

    let_go = parent.run("go, let_go = os.pipe(); let_go")
    if is_seen:
        parent.start(f"fork(lambda: (os.read(go, 1), {work}()))")
        wait_for_size(rig, parent, 2, 2 * DATA_BYTES)
        Path(f"/proc/{parent.pid}/fd/{let_go}").write_bytes(b".")
        parent.result()
    else:
        rig.daemon.send_signal(signal.SIGSTOP)
        parent.run(f"fork({work})")
        rig.daemon.send_signal(signal.SIGCONT)
    wait_for_size(rig, parent, 2, 2 * DATA_BYTES + taken_bytes)
    assert grown_bytes() == pytest.approx(2 * DATA_BYTES + taken_bytes, abs=SLACK_BYTES)


def test_the_search_for_a_culprit_discounts_only_what_a_new_fork_inherited(rig):
    parent = rig.worker(gpu=False)
    old_fork = parent.run("os.fork() or signal.pause()")
    since_ticks = proc.stat(old_fork).start + 1
    wait_for(lambda: proc.ticks_now() > since_ticks)
    new_fork = parent.run("os.fork() or signal.pause()")
    program = parent.run("subprocess.Popen(['sleep', '600']).pid")
    sizes = dict.fromkeys((parent.pid, old_fork, new_fork, program), DATA_BYTES)
    assert inherited_sizes(sizes, since_ticks) == {new_fork: DATA_BYTES}
