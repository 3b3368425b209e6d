"""A DistilGPT2 training step under a leak watch, and under torch's own history. It needs `make test-real`'s cache."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.common import Row
from tests.gpu.machine import why_no_gpu
from tests.real import standin
from tests.real.bench import Bench
from watchdogd.base.units import GIB

_TURNS = 15


def measure() -> Iterator[Row]:
    cache = Path(os.environ.get("REAL_CACHE") or Path.home() / ".cache/gpu-watchdogd")
    with tempfile.TemporaryDirectory() as folder:
        if standins := why_no_gpu() and Path(folder):
            standin.build(next(cache.glob("torch/lib/python3*/site-packages/nvidia/cu13/include")), standins)
        with Bench(cache, standins) as bench:
            bench.start_with_room(16 * GIB)
            pid, watched, recorded, added_s = (job := bench.job("timed.py")).said()["pid"], [], [], []
            tensors = job.ask("plain")["tensors"]
            for _ in range(_TURNS):
                before = job.ask("plain")["step_s"]
                watch = bench.spawn(
                    [sys.executable, "-m", "watchdogd", "leaks", *bench.folders, pid, "--for=3s"],
                    stdout=subprocess.DEVNULL,
                )
                time.sleep(1.5)
                during = job.ask("plain")["step_s"]
                assert watch.wait() == 0
                plain = (before + job.ask("plain")["step_s"]) / 2
                added_s.append(during - plain)
                watched.append(during / plain - 1)
                recorded.append(job.ask("history")["step_s"] / plain - 1)
    yield Row(
        "a step, on " + ("the stand-in runtime" if standins else "the GPU"),
        f"{plain * 1000:.1f} ms and {tensors:.0f} tensors",
    )
    yield Row("a watch adds for each tensor", f"{statistics.median(added_s) / tensors * 1e6:.1f} us")
    slower = statistics.median(watched)
    yield Row("slower while watched by", f"{slower:+.1%}", "at most 10 %", slower <= 0.1)
    yield Row("slower with torch's history by", f"{statistics.median(recorded):+.1%}")
