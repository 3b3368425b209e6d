"""The shim under real torch. The GPU is simulated: see tests/shim_support/simulated_cuda.py."""

import json
import os
import pickle
import re
import signal
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.shim_support.daemon_end import ARTEFACTS, DaemonEnd
from tests.shim_support.kernel_stall import stall_gate
from tests.shim_support.worker import Worker, wait_for

MIB = 1 << 20
ALLOCATE_OR_FAIL = """
    def fits(size, device=None):
        try:
            return bool(gpu.allocate(size, device))
        except torch.OutOfMemoryError:
            return False
"""


@pytest.fixture(scope="module")
def torch_process(tmp_path_factory):
    """Importing torch takes seconds, so each test forks its worker from this process."""
    with Worker(tmp_path_factory.mktemp("torch")) as process:
        process.run("import torch; from tests.shim_support import simulated_cuda")
        process.run(ALLOCATE_OR_FAIL)
        yield process


@pytest.fixture
def daemon(tmp_path):
    with DaemonEnd(tmp_path / "run") as daemon:
        yield daemon


@pytest.fixture
def start(torch_process, tmp_path):
    """Give a function that forks a worker. `gpu` holds the arguments of simulated_cuda.install, as source."""
    with ExitStack() as stack:

        def start(gpu="", arm="worker_shim.arm()", **variables):
            variables["GPU_WATCHDOGD_RUNTIME_DIR"] = tmp_path / "run"
            worker = stack.enter_context(torch_process.forked())
            environment = {name: str(value) for name, value in variables.items()}
            worker.run(f"os.environ.update({environment})")
            worker.run(f"gpu = simulated_cuda.install({gpu}); {arm}")
            return worker

        yield start


def read_stats(folder, worker, **expected):
    """Wait for the worker's stats file to hold the expected values, and return all of it."""
    path = folder / f"mem-stats-pid{worker.pid}.json"
    wait_for(path.exists)

    def matching_stats():
        stats = json.loads(path.read_text())
        if expected.items() <= stats.items():
            return stats
        return None

    return wait_for(matching_stats)


def test_armed_before_torch_is_imported(tmp_path, daemon):
    trace = tmp_path / "new/trace"
    stats = tmp_path / "new/stats"
    variables = {"TORCH_MEM_TRACE_DIR": trace, "TORCH_MEM_STATS_DIR": stats, "TORCH_MEM_FRACTION": "0.25"}
    with Worker(tmp_path, **variables) as worker:
        assert not worker.run("worker_shim.arm(); 'torch' in sys.modules")
        peer = daemon.accept()
        worker.run("import importlib.util; importlib.util.find_spec('torch'); import torch")
        assert worker.run("type(torch.cuda.__loader__).__name__") == "SourceFileLoader"
        assert worker.run("torch.ones(3).sum().item()") == 3
        assert "has not initialised CUDA" in peer.dump().missing["snapshot.pickle"]

        worker.run("from tests.shim_support import simulated_cuda; gpu = simulated_cuda.install(devices=2)")
        peer.dump()
        assert worker.run("gpu.initialised_in") is None
        worker.run("torch.cuda.init()")
        assert json.loads(peer.dump().files["counters.json"])["devices"] == []
        assert worker.run("list(gpu.contexts)") == []
        assert worker.run("gpu.fractions") == {"0": 0.25, "1": 0.25}
        assert worker.run("gpu.recording['max_entries']") == 100_000
        assert worker.finish() == 0
        assert worker.stderr == ""
        assert not list(trace.iterdir())
        assert not list(stats.iterdir())


def test_dump_names_the_guilty_line_and_opens_in_the_visualiser(start, daemon, tmp_path):
    worker = start(TORCH_MEM_TRACE_DIR=tmp_path / "trace")
    snippet = worker.start("""
        class Leaky(torch.nn.Module):
            def forward(self):
                return gpu.allocate(31 << 20)
        weights = gpu.allocate(40 << 20)
        kept = [Leaky()() for _ in range(3)]
        gpu.free(gpu.allocate(200 << 20))
    """)
    worker.result()
    dump = daemon.accept().dump()

    summary = json.loads(dump.files["summary.json"])
    counters = json.loads(dump.files["counters.json"])
    assert summary["allocated"] == 133 * MIB
    assert summary["reserved"] == 336 * MIB
    assert counters["allocated"] == 133 * MIB
    assert counters["reserved"] == 336 * MIB
    assert [(s["bytes"], s["blocks"], s["file"], s["line"], s["source"]) for s in summary["sites"]] == [
        (93 * MIB, 3, str(snippet), 3, "return gpu.allocate(31 << 20)"),
        (40 * MIB, 1, str(snippet), 4, "weights = gpu.allocate(40 << 20)"),
    ]

    (tmp_path / "snapshot.pickle").write_bytes(dump.files["snapshot.pickle"])
    segments, trace, page = worker.run(f"""
        import pathlib, pickle
        from torch.cuda import _memory_viz as viz
        snapshot = pickle.loads(pathlib.Path({str(tmp_path)!r}, "snapshot.pickle").read_bytes())
        viz.segsum(snapshot), viz.trace(snapshot), viz.trace_plot(snapshot)
    """)
    assert "total_allocated: 133.0MiB" in segments
    assert trace.count("cudaMalloc") == 5
    assert "snapshot.pickle" in page


def test_without_recording_the_pickle_is_still_written(start, daemon):
    worker = start()
    worker.run("gpu.allocate(8 << 20)")
    peer = daemon.accept()
    dump = peer.dump()
    summary = json.loads(dump.files["summary.json"])
    assert summary["sites"] == []
    assert summary["unattributed_bytes"] == 8 * MIB
    assert len(pickle.loads(dump.files["snapshot.pickle"])["segments"]) == 1
    assert worker.run("[gpu.recording, gpu.fractions]") == [None, {}]
    assert list(peer.dump(full=False).missing) == ARTEFACTS[1:]


def test_plain_kill_without_a_daemon_writes_everything_to_the_trace_folder(start, tmp_path):
    worker = start(TORCH_MEM_TRACE_DIR=tmp_path / "trace")
    worker.run("gpu.allocate(8 << 20)")
    os.kill(worker.pid, signal.SIGUSR1)
    worker.wait_for_stderr("dump complete")
    folder = Path(re.search(r"dumping to (.*)", worker.stderr)[1])
    assert folder.parent == tmp_path / "trace"
    assert sorted(os.listdir(folder)) == sorted(ARTEFACTS)
    assert json.loads((folder / "summary.json").read_text())["sites"][0]["bytes"] == 8 * MIB


def test_counters_reach_the_daemon_summed_over_devices(start, daemon):
    start("devices=3", arm="gpu.allocate(3 << 20, 1); gpu.allocate(8 << 20, 2); worker_shim.arm()")
    assert daemon.accept().expect("stats") == {"type": "stats", "allocated": 11 * MIB, "reserved": 12 * MIB}


def test_stacks_are_flushed_before_waiting_for_the_allocator(start, daemon, tmp_path):
    worker = start(arm="gpu.allocate(1); worker_shim.arm()")
    peer = daemon.accept()
    assert peer.expect("stats")
    rescue = peer.welcome()
    with stall_gate(tmp_path) as fifo:
        worker.start(f"gpu.stall_in_allocator({fifo!r})")
        worker.wait_for_stderr("stalled")
        assert "in stall_in_allocator" in peer.dump(until="stacks.txt").stacks
        peer.tgkill(rescue)
        wait_for(lambda: "in stall_in_allocator" in peer.rescued_stacks())


def test_child_of_an_armed_launcher_is_capped_and_sampled(start, tmp_path):
    folders = {"TORCH_MEM_STATS_DIR": tmp_path, "TORCH_MEM_TRACE_DIR": tmp_path}
    worker = start(TORCH_MEM_FRACTION=0.5, TORCH_MEM_STATS_INTERVAL=0.02, **folders)
    with worker.forked():
        assert worker.run("[fits(600 << 20), fits(500 << 20)]") == [False, True]
        assert read_stats(tmp_path, worker, allocated=500 * MIB)["pid"] == worker.pid
        assert (tmp_path / f"mem-snapshot-pid{worker.pid}.pickle").exists()
    assert worker.run("gpu.initialised_in") is None


def test_child_of_a_process_that_uses_cuda_leaves_torch_alone(start, daemon):
    worker = start(arm="gpu.allocate(1); worker_shim.arm()")
    daemon.accept()
    with worker.forked():
        assert "has not initialised CUDA" in daemon.accept().dump().missing["summary.json"]


@pytest.mark.parametrize("allocator", ["", "version='2.8.0'", "backend='cudaMallocAsync'"])
@pytest.mark.parametrize("device", [None, "cuda:2"])
def test_cap_holds_from_the_first_allocation_on_the_workers_device(start, allocator, device):
    worker = start(f"devices=4, {allocator}", arm=f"worker_shim.arm({device!r})", TORCH_MEM_FRACTION="0.5")
    assert worker.run("torch.cuda.set_device(2); [fits(600 << 20), fits(500 << 20)]") == [False, True]
    assert worker.run("[list(gpu.contexts), torch.cuda.current_device()]") == [[2], 2]
    assert worker.stderr == ""


def test_older_torch_is_capped_soon_after_using_a_device_it_never_selected(start):
    worker = start("devices=4, version='2.8.0'", TORCH_MEM_FRACTION="0.5")
    worker.run("gpu.allocate(1, 3)")
    assert wait_for(lambda: worker.run("gpu.fractions")) == {"3": 0.5}
    assert worker.run("list(gpu.contexts)") == [3]


def test_arming_again_can_name_the_device(start):
    worker = start("devices=4", arm="torch.cuda.init(); worker_shim.arm(0)", TORCH_MEM_FRACTION="1")
    assert worker.run("worker_shim.arm(torch.device('cuda', 3)); gpu.fractions") == {"0": 1.0, "3": 1.0}
    worker.run("worker_shim.arm(9)")
    assert "there is no device 9" in worker.stderr


def test_every_oom_is_logged_and_the_first_writes_a_snapshot(start, tmp_path):
    worker = start(TORCH_MEM_TRACE_DIR=tmp_path / "trace", TORCH_MEM_TRACE_ENTRIES=7)
    assert worker.run("[fits(24 << 20), fits(2 << 30), fits(8 << 20), fits(3 << 30)]") == [True, False] * 2
    assert "requested 2048.0 MiB (2147483648 bytes), free 1000.0 MiB" in worker.stderr
    assert "requested 3072.0 MiB (3221225472 bytes), free 992.0 MiB" in worker.stderr
    assert worker.stderr.count(" in fits\n") == 2
    snapshot = pickle.loads((tmp_path / f"trace/mem-snapshot-pid{worker.pid}.pickle").read_bytes())
    assert len(snapshot["segments"]) == 1
    assert worker.run("[gpu.recording['max_entries'], gpu.recording['stacks']]") == [7, "python"]


def test_an_unwritable_snapshot_does_not_replace_the_oom_error(start, tmp_path):
    worker = start(TORCH_MEM_TRACE_DIR=tmp_path / "trace")
    (tmp_path / f"trace/mem-snapshot-pid{worker.pid}.pickle").mkdir()
    assert worker.run("fits(2 << 30)") is False
    assert "reporting an out-of-memory error failed" in worker.stderr
    assert not list(tmp_path.glob("trace/.*"))


def test_async_backend_costs_only_the_snapshot(start, daemon, tmp_path):
    worker = start("backend='cudaMallocAsync'", TORCH_MEM_TRACE_DIR=tmp_path / "trace")
    assert worker.run("fits(8 << 20)")
    dump = daemon.accept().dump()
    assert list(dump.files) == ARTEFACTS[:2]
    assert "cudaMallocAsync" in dump.missing["snapshot.pickle"]
    assert "TORCH_MEM_TRACE_DIR: recording allocations failed" in worker.stderr


def test_stats_file_follows_the_workers_own_device(start, tmp_path):
    worker = start("devices=4", TORCH_MEM_STATS_DIR=tmp_path / "a/b", TORCH_MEM_STATS_INTERVAL="0.02")
    worker.run("block = gpu.allocate(9 << 20, 3)")
    first = read_stats(tmp_path / "a/b", worker, allocated=9 * MIB)
    worker.run("gpu.free(block)")
    second = read_stats(tmp_path / "a/b", worker, allocated=0)
    assert second.pop("ts") > first["ts"]
    assert second == {
        "pid": worker.pid,
        "allocated": 0,
        "reserved": 10 * MIB,
        "max_reserved": 10 * MIB,
        "device_free": 1014 * MIB,
        "device_total": 1024 * MIB,
    }
    assert worker.run("list(gpu.contexts)") == [3]


def test_torchs_error_carries_the_daemons_note_only_after_a_refusal(start, daemon):
    worker = start()
    peer = daemon.accept()
    worker.run("""
        def message():
            try:
                gpu.allocate(1 << 50)
            except torch.OutOfMemoryError as error:
                return str(error)
    """)
    assert worker.run("message()") == "simulated CUDA out of memory"
    peer.send({"type": "refused", "note": "the note"})
    assert worker.run("message()") == "simulated CUDA out of memory\nthe note"
    wait_for(lambda: "the note" not in worker.run("message()"))
