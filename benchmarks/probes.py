"""The time added to an allocate and free pair, and to setting a context, beside empty probes on the same functions."""

import contextlib
import os
import shutil
import statistics
import struct
import subprocess
from collections.abc import Iterator
from pathlib import Path

from benchmarks.common import PIPES, Row, bench_rig, native_worker
from watchdogd.kernel import bpf, perf
from watchdogd.kernel.layout import Op
from watchdogd.kernel.loaders import uprobe_attach_type
from watchdogd.kernel.placement.points import find_points

_PAIRS = 5000
_ROUNDS = 60
_MOST_DEARER = 1.2
_NVIDIAS = Path(__file__).parents[1] / ".cache/cuda/libcuda.so.1"


def _pair_ns(worker: "subprocess.Popen[str]", count: int = _PAIRS) -> float:
    print(count, file=worker.stdin)
    return float(worker.stdout.readline())


@contextlib.contextmanager
def _empty_probes(library: str) -> Iterator[None]:
    with open(library, "rb") as file:
        ops = find_points(file.fileno()).ops
    multi, path = uprobe_attach_type(), os.fsencode(library)
    fds = [program := bpf.load_program("empty", bpf.KPROBE, struct.pack("QQ", 0xB7, 0x95), multi)]
    for returns, wanted in ((False, (Op.ALLOC, Op.FREE, Op.CTX_SET)), (True, (Op.ALLOC, Op.FREE))):
        points = [(at, 0) for at, op in ops.items() if op in wanted]
        if multi:
            fds.append(bpf.attach_uprobes(program, path, points, returns, 0))
        else:
            fds += [bpf.attach_perf_event(program, perf.open_uprobe(path, at, returns, 0)) for at, _ in points]
    yield
    for fd in fds:
        os.close(fd)


def _empty_probes_on_nvidias_us() -> float:
    """With no GPU its calls fail at once, which changes nothing in what a probe costs."""
    with bench_rig() as rig:
        library = shutil.copy(_NVIDIAS, rig.folder)
        worker = native_worker(rig, env={"LD_LIBRARY_PATH": str(rig.folder)})
        added = []
        for _ in range(_ROUNDS):
            bare = _pair_ns(worker)
            with _empty_probes(library):
                added.append(_pair_ns(worker) - bare)
    return statistics.median(added) / 1000


def measure() -> Iterator[Row]:
    # Three copies of the library, so that the three cases can take turns and share any drift.
    with contextlib.ExitStack() as stack:
        bare, empty, probed = (stack.enter_context(bench_rig(total=None)) for _ in range(3))
        (proc_root := probed.folder / "proc").mkdir()
        (proc_root / "meminfo").symlink_to("/proc/meminfo")
        # With its own scope and proc root, the daemon leaves the other two copies alone.
        scope = probed.spawn(["sh", "-c", "read _; ./worker 0; exit"], cwd=probed.folder, **PIPES)
        probed.start(f"--proc-root={proc_root}", only_under=scope.pid)
        workers = [native_worker(rig) for rig in (bare, empty, probed)][:2]
        print(file=scope.stdin)
        assert scope.stdout.readline() == "ready\n"
        workers.append(scope)
        stack.enter_context(_empty_probes(str(empty.gpu.libcuda)))

        def counted() -> int:
            return max((process["calls"]["calls"] for process in probed.status()["processes"]), default=0)

        while not counted():  # a confined daemon attaches a moment after the library is mapped
            _pair_ns(scope)
        before = counted()
        rounds = [[_pair_ns(worker) for worker in workers] for _ in range(_ROUNDS)]
        context_rounds = [[_pair_ns(worker, -_PAIRS) for worker in workers] for _ in range(_ROUNDS)]
        assert counted() - before == 2 * _PAIRS * _ROUNDS
        assert len(probed.status()["probes"]["libraries"]) == 1
    for name, times in (("allocating and freeing", rounds), ("setting a context", context_rounds)):
        none, baseline, ours = (statistics.median(column) / 1000 for column in zip(*times, strict=True))
        ratio = (ours - none) / (baseline - none)
        value = f"ours add {ours - none:.2f} us, empty ones {baseline - none:.2f} us: {ratio:.2f} times"
        yield Row(name, value, f"at most {_MOST_DEARER} times", ratio <= _MOST_DEARER)
    if _NVIDIAS.exists():
        yield Row("on NVIDIA's libcuda, empty probes add to a pair", f"{_empty_probes_on_nvidias_us():.2f} us")
