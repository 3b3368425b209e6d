"""A DistilGPT2 training step under a leak watch, torch's own history and memray. It needs `make test-real`'s cache."""

import json
import os
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from benchmarks.common import Row
from tests.gpu.machine import why_no_gpu
from tests.real import standin
from tests.real.bench import Bench
from tests.real.environments import memray_folder
from watchdogd.base.units import GIB

_WATCH_S = 30
_PLAIN_S = 6
_TARGET = 0.05
_TOOLS = {"history": "torch's history", "memray": "memray"}
_WATCHED = {"nothing": "a healthy job", "tensors": "a job that leaks tensors", "bytes": "one that leaks from malloc"}


class _Pair:
    """A job and its twin, which take turns on one CPU. A machine's speed varies by more than a watch costs."""

    def __init__(self, bench: Bench, cache: Path) -> None:
        cpus = os.sched_getaffinity(0)
        os.sched_setaffinity(0, {max(cpus)})
        self._job = bench.job("timed.py", PYTHONPATH=memray_folder(cache))
        self._twin = bench.job("timed.py")
        os.sched_setaffinity(0, cpus)
        self.pid = self._job.said()["pid"]
        self._twin.said()

    def train(self, seconds: float, leak: str, tool: str = "none") -> Counter[str]:
        """Run both, with the tool in the job alone, and count the steps and the CPU time of each."""
        self._twin.process.stdin.write(f"{seconds} none {leak}\n".encode())
        job = self._job.ask(f"{seconds} {tool} {leak}")
        twin = self._twin.said()
        return Counter(steps=job["steps"], cpu_s=job["cpu_s"], twin_steps=twin["steps"], twin_cpu_s=twin["cpu_s"])


def _slowdown(run: Counter[str], plain: Counter[str]) -> float:
    def against_twin(totals: Counter[str]) -> float:
        return (totals["cpu_s"] / totals["steps"]) / (totals["twin_cpu_s"] / totals["twin_steps"])

    return against_twin(run) / against_twin(plain) - 1


def _watched(bench: Bench, pair: _Pair, leak: str) -> tuple[Counter[str], bool]:
    """Time the steps from the start of a watch to its end, and tell whether it was right."""
    command = [sys.executable, "-m", "watchdogd", "leaks", *bench.folders, pair.pid, f"--for={_WATCH_S}s", "--json"]
    answer = bench.folder / "watch.json"
    with answer.open("w") as output:
        watch = bench.spawn(command, stdout=output)
    run: Counter[str] = Counter()
    while watch.poll() is None:
        run += pair.train(1, leak)
    sites = json.loads(answer.read_text())["sites"]
    is_named = any(site["growth_bytes_per_s"] and site["line"]["function"] == "<lambda>" for site in sites)
    return run, is_named == (leak != "nothing")


def _rows(bench: Bench, pair: _Pair) -> Iterator[Row]:
    right = 0
    for leak, job_name in _WATCHED.items():
        before = pair.train(_PLAIN_S, leak)
        run, is_right = _watched(bench, pair, leak)
        after = pair.train(_PLAIN_S, leak)
        right += is_right
        slower = _slowdown(run, before + after)
        yield Row(f"a watch slows {job_name} by", f"{slower:+.1%}", "at most 5 %", slower <= _TARGET)
        yield Row("  the unwatched runs before and after differ by", f"{_slowdown(after, before):+.1%}")
    yield Row("watches that were right", f"{right} of {len(_WATCHED)}", "all", right == len(_WATCHED))

    plain = pair.train(_PLAIN_S, "nothing")
    runtime = "the GPU" if bench.on_gpu else "the stand-in runtime"
    yield Row(f"a step, on {runtime}", f"{plain['cpu_s'] / plain['steps'] * 1000:.1f} ms of CPU")
    # A watch allows for a busy host only down to a share of 30 %, so with less the figures above are too high.
    yield Row("the job's share of a CPU", f"{plain['cpu_s'] / _PLAIN_S:.0%}")
    for tool, tool_name in _TOOLS.items():
        yield Row(f"{tool_name} slows it by", f"{_slowdown(pair.train(_PLAIN_S, 'nothing', tool), plain):+.1%}")


def measure() -> Iterator[Row]:
    cache = Path(os.environ.get("REAL_CACHE") or Path.home() / ".cache/gpu-watchdogd")
    with tempfile.TemporaryDirectory() as folder:
        if standins := why_no_gpu() and Path(folder):
            standin.build(next(cache.glob("torch/lib/python3*/site-packages/nvidia/cu13/include")), standins)
        with Bench(cache, standins) as bench:
            bench.start_with_room(16 * GIB, config="warn.watch = 0")
            yield from _rows(bench, _Pair(bench, cache))
