"""A DistilGPT2 training step under a leak watch, torch's own history and memray. It needs `make test-real`'s cache."""

import json
import os
import statistics
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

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
_WATCHED = {"nothing": "a healthy job", "tensors": "a job that leaks tensors", "bytes": "one that leaks from malloc"}


def _step_s(job: Job, seconds: float = _PLAIN_S, tool: str = "none", leak: str = "nothing") -> float:
    return job.ask(f"{seconds} {tool} {leak}")["step_s"]


def _watched_step_s(bench: Bench, job: Job, pid: int, leak: str, right: list[bool]) -> float:
    """Time the steps from the start of a watch to its end, and note whether it was right."""
    command = [sys.executable, "-m", "watchdogd", "leaks", *bench.folders, pid, f"--for={_WATCH_S}s", "--json"]
    answer = bench.folder / "watch.json"
    with answer.open("w") as output:
        watch = bench.spawn(command, stdout=output)
    steps_s = []
    while watch.poll() is None:
        steps_s.append(_step_s(job, 1, leak=leak))
    found = json.loads(answer.read_text())
    is_named = any(site["growth_bytes_per_s"] and site["line"]["function"] == "<lambda>" for site in found["sites"])
    right.append(is_named == (leak != "nothing"))
    return statistics.harmonic_mean(steps_s)


def measure() -> Iterator[Row]:
    cache = Path(os.environ.get("REAL_CACHE") or Path.home() / ".cache/gpu-watchdogd")
    slowdowns = defaultdict(list)
    right: list[bool] = []
    with tempfile.TemporaryDirectory() as folder:
        if standins := why_no_gpu() and Path(folder):
            standin.build(next(cache.glob("torch/lib/python3*/site-packages/nvidia/cu13/include")), standins)
        with Bench(cache, standins) as bench:
            bench.start_with_room(16 * GIB, config="warn.watch = 0")
            job = bench.job("timed.py", PYTHONPATH=memray_folder(cache))
            pid = job.said()["pid"]
            trials: dict[str, Callable[[], float]] = {
                leak: partial(_watched_step_s, bench, job, pid, leak, right) for leak in _WATCHED
            }
            trials |= {tool: partial(_step_s, job, tool=tool) for tool in ("history", "memray")}
            plain_s = _step_s(job)
            for _ in range(_TURNS):
                for name, trial in trials.items():
                    step_s = trial()
                    before_s = plain_s
                    plain_s = _step_s(job)
                    slowdowns[name].append(step_s / statistics.mean([before_s, plain_s]) - 1)

    yield Row("a step, on " + ("the stand-in runtime" if standins else "the GPU"), f"{plain_s * 1000:.1f} ms of CPU")
    for leak, job_name in _WATCHED.items():
        slower = statistics.median(slowdowns[leak])
        yield Row(f"a watch slows {job_name} by", f"{slower:+.1%}", "at most 5 %", slower <= _TARGET)
    yield Row("watches that were right", f"{sum(right)} of {len(right)}", "all", all(right))
    yield Row("torch's history slows it by", f"{statistics.median(slowdowns['history']):+.1%}")
    yield Row("memray slows it by", f"{statistics.median(slowdowns['memray']):+.1%}")
