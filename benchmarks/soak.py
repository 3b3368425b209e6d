"""The daemon's RSS and descriptors over 30 minutes of process churn, with refusals, snapshots and clients."""

import os
import statistics
import time
from collections.abc import Iterator

from benchmarks.common import Row, bench_rig, daemon_pids, native_worker, rss_mib
from watchdogd.protocol.control import Request, ask

_MINUTES = 30


def measure() -> Iterator[Row]:
    with bench_rig() as rig:
        rig.start()
        for _ in range(8):
            native_worker(rig, 1000)
        churner = rig.worker(gpu=False)
        churner.run("""
            import worker_shim
            def churn():
                subprocess.run("true; /bin/true; sleep 0.1", shell=True)
                if not (child := os.fork()):
                    cuda = Cuda()
                    cuda.init(), [cuda.alloc(MIB) for _ in range(200)], worker_shim.arm()
                    if child_count % 10 == 0:
                        code_of(cuda.alloc, 400 * GIB)
                    time.sleep(0.2)
                    os._exit(0)
                os.waitpid(child, 0)
        """)
        pids, samples, started, count = daemon_pids(rig), [], time.monotonic(), 0
        while (minutes := (time.monotonic() - started) / 60) < _MINUTES:
            count += 1
            churner.run(f"child_count = {count}; churn()")
            rig.status()
            if count % 30 == 0:
                ask(rig.runtime, Request("snapshot", churner.pid))
            descriptors = len(os.listdir(f"/proc/{rig.daemon.pid}/fd"))
            samples.append((minutes, rss_mib(rig.daemon.pid), descriptors))
        helpers = ", ".join(f"{name} {rss_mib(pid):.1f} MiB" for name, pid in pids.items() if name != "daemon")

    def median(column: int, start: float, end: float) -> float:
        return statistics.median(sample[column] for sample in samples if start <= sample[0] < end)

    early, late, peak = median(1, 5, 10), median(1, _MINUTES - 5, _MINUTES), max(sample[1] for sample in samples)
    yield Row("GPU processes that came and went", str(count))
    yield Row("peak RSS", f"{peak:.1f} MiB", "at most 40 MiB", peak <= 40)
    yield Row("RSS", f"{early:.1f} MiB in minutes 5 to 10, {late:.1f} MiB in the last 5", "flat", late - early < 1)
    yield Row("descriptors", f"{median(2, 5, 10):.0f}, then {median(2, _MINUTES - 5, _MINUTES):.0f}")
    yield Row("helpers' RSS at the end", helpers)
