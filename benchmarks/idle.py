"""Idle CPU and RSS of the daemon and its helpers, with 8 GPU processes."""

import time
from collections.abc import Iterator

from benchmarks.common import Row, bench_rig, cpu_s, daemon_pids, native_worker, rss_mib
from tests.live.rig import wait_for
from watchdogd.base import proc

_SECONDS = 60
_OTHERS = 5000


def _share(pids: dict[str, int]) -> float:
    time.sleep(35)  # past the start, and the first round of housekeeping
    before = sum(map(cpu_s, pids.values()))
    time.sleep(_SECONDS)
    return (sum(map(cpu_s, pids.values())) - before) / _SECONDS


def measure() -> Iterator[Row]:
    with bench_rig(total=None) as rig:
        rig.start()
        for _ in range(8):
            native_worker(rig, 1000)
        wait_for(lambda: all(rig.status()["helpers"].values()), "every helper")  # NVML's starts once a GPU is open
        pids = daemon_pids(rig)
        alone = _share(pids)
        yield Row("CPU", f"{alone:.3%} of a core", "at most 0.3 %", alone <= 0.003)
        sizes = {name: rss_mib(pid) for name, pid in pids.items()}
        yield Row(
            "RSS", ", ".join(f"{n} {s:.1f} MiB" for n, s in sizes.items()), "daemon 40 MiB", sizes["daemon"] <= 40
        )

        shared_once = (
            sum(int(proc.status_field(f"/proc/{pid}/smaps_rollup", b"Pss")[0]) for pid in pids.values()) / 1024
        )
        value = f"{sum(sizes.values()):.1f} MiB, or {shared_once:.1f} MiB as PSS"
        yield Row("RSS with every helper", value, "50 MiB", sum(sizes.values()) <= 50)

        crowd = rig.worker(gpu=False)
        crowd.run(f"[os.posix_spawnp('sleep', ['sleep', '600'], {{}}) for _ in range({_OTHERS})] and None")
        crowded = _share(pids)
        value = f"{crowded:.3%}, {crowded / alone:.2f} times"
        yield Row(f"CPU with {_OTHERS} other processes", value, "at most 1.5 times", crowded <= 1.5 * alone)
        size = rss_mib(pids["daemon"])
        yield Row("the daemon's RSS then", f"{size:.1f} MiB", "at most 40 MiB", size <= 40)
