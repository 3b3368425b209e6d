"""Ten times the usual load, beside the usual load."""

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator

from benchmarks.common import Row, bench_rig, cpu_s, native_worker, rss_mib
from tests.unit.test_recorder import record_calm
from watchdogd.base.units import MIB

_PASSES = 50


def _timed_ms(action: object, count: int) -> float:
    times = []
    for _ in range(count):
        start = time.perf_counter()
        action()
        times.append((time.perf_counter() - start) * 1000)
    return statistics.median(times)


def _daemon_under(processes: int) -> dict[str, float]:
    with bench_rig() as rig:
        rig.start()
        for _ in range(processes):
            native_worker(rig, 1000)
        time.sleep(5)
        own = [process for process in rig.status()["processes"] if process["name"] == "worker"]
        assert sum(process["kinds"]["device"] for process in own) == processes * 1000 * 4096
        before = cpu_s(rig.daemon.pid)
        time.sleep(20)
        return {
            "idle CPU (ms a second)": (cpu_s(rig.daemon.pid) - before) / 20 * 1000,
            "RSS (MiB)": rss_mib(rig.daemon.pid),
            "the daemon's answer to status (ms)": _timed_ms(rig.status, _PASSES),
            "`status --json`, start to exit (ms)": _timed_ms(lambda: rig.cli("status", "--json", check=True), 9),
            "`status`, start to exit (ms)": _timed_ms(lambda: rig.cli("status", check=True), 9),
        }


def _history_of(days: float) -> dict[str, float]:
    with bench_rig() as rig:
        record_calm(rig.state, 100 * MIB, days * 86400, processes=8)
        command = [sys.executable, "-m", "watchdogd", "history", *rig.folders, "--since=1971-01-01", "--csv"]
        start = time.perf_counter()
        _, status, usage = os.wait4(rig.spawn(command, stdout=subprocess.DEVNULL).pid, 0)
        assert status == 0
        return {"`history` of it all (s)": time.perf_counter() - start, "its peak RSS (MiB)": usage.ru_maxrss / 1024}


def measure() -> Iterator[Row]:
    usual, tenfold = (_daemon_under(10 * factor) | _history_of(0.7 * factor) for factor in (1, 10))
    for name, value in tenfold.items():
        ratio = value / usual[name]
        limited = "status" in name
        target = "at most 10 times" + ", and 200 ms" * limited
        yield Row(name, f"{usual[name]:.1f}, then {value:.1f}", target, ratio <= 10 and (value <= 200 or not limited))
