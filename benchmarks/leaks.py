"""A DistilGPT2 training step under a leak watch, torch's own history and memray. It needs `make test-real`'s cache."""

import json
import os
import statistics
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from benchmarks.common import Row
from tests.gpu.machine import why_no_gpu
from tests.real import standin
from tests.real.bench import Bench, Job
from tests.real.environments import memray_folder
from watchdogd.base.units import GIB

_TURNS = 3
_WATCH_S = 30
_PLAIN_S = 3
_TARGET = 0.05
_TOOLS = {"history": "torch's history", "memray": "memray"}
_WATCHED = {"nothing": "a healthy job", "tensors": "a job that leaks tensors", "bytes": "one that leaks from malloc"}


class _Watched(NamedTuple):
    step_s: float
    kernel_share: float  # the job's time in the kernel, where the probes run, over its own
    is_right: bool


def _step_s(job: Job, tool: str = "none") -> float:
    return job.ask(f"{_PLAIN_S} {tool} nothing")["step_s"]


def _kernel_share(first: dict[str, float], last: dict[str, float]) -> float:
    return (last["kernel_s"] - first["kernel_s"]) / (last["user_s"] - first["user_s"])


def _watched(bench: Bench, job: Job, pid: int, leak: str) -> _Watched:
    """Time the steps from the start of a watch to its end."""
    command = [sys.executable, "-m", "watchdogd", "leaks", *bench.folders, pid, f"--for={_WATCH_S}s", "--json"]
    answer = bench.folder / "watch.json"
    before = job.ask(f"{_PLAIN_S} none {leak}")
    start = job.ask(f"{_PLAIN_S} none {leak}")
    with answer.open("w") as output:
        watch = bench.spawn(command, stdout=output)
    seconds = []
    while watch.poll() is None:
        seconds.append(job.ask(f"1 none {leak}"))
    sites = json.loads(answer.read_text())["sites"]
    is_named = any(site["growth_bytes_per_s"] and site["line"]["function"] == "<lambda>" for site in sites)
    return _Watched(
        step_s=statistics.harmonic_mean(second["step_s"] for second in seconds),
        kernel_share=_kernel_share(start, seconds[-1]) - _kernel_share(before, start),
        is_right=is_named == (leak != "nothing"),
    )


def measure() -> Iterator[Row]:
    cache = Path(os.environ.get("REAL_CACHE") or Path.home() / ".cache/gpu-watchdogd")
    slowdowns = defaultdict(list)
    watches: dict[str, list[_Watched]] = defaultdict(list)
    with tempfile.TemporaryDirectory() as folder:
        if standins := why_no_gpu() and Path(folder):
            standin.build(next(cache.glob("torch/lib/python3*/site-packages/nvidia/cu13/include")), standins)
        with Bench(cache, standins) as bench:
            bench.start_with_room(16 * GIB, config="warn.watch = 0")
            job = bench.job("timed.py", PYTHONPATH=memray_folder(cache))
            pid = job.said()["pid"]
            plain_s = _step_s(job)
            for _ in range(_TURNS):
                for name in (*_WATCHED, *_TOOLS):
                    if name in _TOOLS:
                        step_s = _step_s(job, name)
                    else:
                        watches[name].append(_watched(bench, job, pid, name))
                        step_s = watches[name][-1].step_s
                    before_s = plain_s
                    plain_s = _step_s(job)
                    slowdowns[name].append(step_s / statistics.mean([before_s, plain_s]) - 1)

    yield Row("a step, on " + ("the stand-in runtime" if standins else "the GPU"), f"{plain_s * 1000:.1f} ms of CPU")
    for leak, job_name in _WATCHED.items():
        slower = statistics.median(slowdowns[leak])
        yield Row(f"a watch slows {job_name} by", f"{slower:+.1%}", "at most 5 %", slower <= _TARGET)
        # Unlike a step's time, this hardly varies with the machine's other work.
        in_kernel = statistics.median(watch.kernel_share for watch in watches[leak])
        yield Row("  and adds time in the kernel of", f"{in_kernel:+.1%}")
    right = [watch.is_right for turns in watches.values() for watch in turns]
    yield Row("watches that were right", f"{sum(right)} of {len(right)}", "all", all(right))
    for tool, tool_name in _TOOLS.items():
        yield Row(f"{tool_name} slows it by", f"{statistics.median(slowdowns[tool]):+.1%}")
