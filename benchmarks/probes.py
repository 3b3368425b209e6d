"""The time added to an allocate and free pair, and to setting a context, beside empty probes on the same functions."""

import contextlib
import os
import shutil
import statistics
import subprocess
from collections.abc import Callable, Iterator
from pathlib import Path

from benchmarks.common import PIPES, Row, bench_rig, native_worker
from tests.live.rig import Rig
from watchdogd.kernel import bpf, perf
from watchdogd.kernel.layout import Op
from watchdogd.kernel.loaders import uprobe_attach_type
from watchdogd.kernel.placement.points import find_points

# Rounds are short, since a virtual machine's speed changes from one moment to the next.
_CALLS_PER_ROUND = 500
_ROUNDS = 600
_ROUNDS_ON_NVIDIAS = 60  # each attaches the probes anew
_MAX_RATIO = 1.2
_NVIDIAS_LIBCUDA = Path(__file__).parents[1] / ".cache/cuda/libcuda.so.1"

Worker = subprocess.Popen[str]
Timer = Callable[[Worker], float]


def _pair_ns(worker: Worker) -> float:
    """Time one round of allocating and freeing, and return the mean for a pair."""
    print(_CALLS_PER_ROUND, file=worker.stdin)
    return float(worker.stdout.readline())


def _set_context_ns(worker: Worker) -> float:
    """Time one round of setting a context, and return the mean for a call."""
    print(-_CALLS_PER_ROUND, file=worker.stdin)
    return float(worker.stdout.readline())


@contextlib.contextmanager
def _empty_probes(library: str) -> Iterator[None]:
    """Attach a program that does nothing, at the points where ours would fire."""
    with open(library, "rb") as file:
        ops = find_points(file.fileno()).ops
    entries = [(offset, 0) for offset, op in ops.items() if op in (Op.ALLOC, Op.FREE, Op.CTX_SET)]
    returns = [(offset, 0) for offset, op in ops.items() if op in (Op.ALLOC, Op.FREE)]
    path = os.fsencode(library)
    attach_type = uprobe_attach_type()
    program = bpf.load_program("empty", bpf.KPROBE, bpf.RETURN_ZERO, attach_type)
    fds = [program]
    for points, at_return in ((entries, False), (returns, True)):
        if attach_type == bpf.ATTACH_UPROBE_MULTI:
            fds.append(bpf.attach_uprobes(program, path, points, at_return, pid=0))
        else:
            for offset, _ in points:
                event = perf.open_uprobe(path, offset, at_return, pid=0)
                fds.append(bpf.attach_perf_event(program, event))
    yield
    for fd in fds:
        os.close(fd)


def _empty_probes_on_nvidias_us() -> float:
    """Time empty probes on NVIDIA's library. With no GPU its calls fail at once, but a probe costs the same."""
    with bench_rig() as rig:
        library = shutil.copy(_NVIDIAS_LIBCUDA, rig.folder)
        worker = native_worker(rig, env={"LD_LIBRARY_PATH": str(rig.folder)})
        added_ns = []
        for _ in range(_ROUNDS_ON_NVIDIAS):
            bare_ns = _pair_ns(worker)
            with _empty_probes(library):
                added_ns.append(_pair_ns(worker) - bare_ns)
    return statistics.median(added_ns) / 1000


def _start_probed_worker(rig: Rig) -> Worker:
    """Start a daemon and a worker under it. With its own scope and proc root, it leaves the other rigs alone."""
    proc_root = rig.folder / "proc"
    proc_root.mkdir()
    (proc_root / "meminfo").symlink_to("/proc/meminfo")
    shell = rig.spawn(["sh", "-c", "read _; ./worker 0; exit"], cwd=rig.folder, **PIPES)
    native_worker(rig)  # to compile ./worker. Later, this outsider would have the probes replaced while they are timed.
    rig.start(f"--proc-root={proc_root}", only_under=shell.pid)
    print(file=shell.stdin)
    assert shell.stdout.readline() == "ready\n"
    while not _counted_calls(rig):  # a confined daemon attaches a moment after the library is mapped
        _pair_ns(shell)
    return shell


def _counted_calls(rig: Rig) -> int:
    return max((process["calls"]["calls"] for process in rig.status()["processes"]), default=0)


def _compare(name: str, timer: Timer, bare: Worker, empty: Worker, probed: Worker) -> Row:
    """Time the three workers in turns, so that they share any drift."""
    samples_ns: dict[Worker, list[float]] = {bare: [], empty: [], probed: []}
    for _ in range(_ROUNDS):
        for worker, samples in samples_ns.items():
            samples.append(timer(worker))
    median_us = {worker: statistics.median(samples) / 1000 for worker, samples in samples_ns.items()}
    ours_us = median_us[probed] - median_us[bare]
    empty_us = median_us[empty] - median_us[bare]
    ratio = ours_us / empty_us
    value = f"ours add {ours_us:.2f} us, empty ones {empty_us:.2f} us: {ratio:.2f} times"
    return Row(name, value, f"at most {_MAX_RATIO} times", ratio <= _MAX_RATIO)


def measure() -> Iterator[Row]:
    # Each rig has its own copy of the library, since probes belong to a file.
    with bench_rig(total=None) as bare_rig, bench_rig(total=None) as empty_rig, bench_rig(total=None) as probed_rig:
        probed = _start_probed_worker(probed_rig)
        bare = native_worker(bare_rig)
        empty = native_worker(empty_rig)
        calls_before = _counted_calls(probed_rig)
        with _empty_probes(str(empty_rig.gpu.libcuda)):
            pairs = _compare("allocating and freeing", _pair_ns, bare, empty, probed)
            contexts = _compare("setting a context", _set_context_ns, bare, empty, probed)
        assert _counted_calls(probed_rig) - calls_before == 2 * _CALLS_PER_ROUND * _ROUNDS
        assert len(probed_rig.status()["probes"]["libraries"]) == 1
    yield pairs
    yield contexts
    if _NVIDIAS_LIBCUDA.exists():
        yield Row("on NVIDIA's libcuda, empty probes add to a pair", f"{_empty_probes_on_nvidias_us():.2f} us")
