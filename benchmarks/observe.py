"""How much observe mode slows jobs that are over their limit, beside jobs that are within theirs."""

from collections.abc import Iterator

from benchmarks.common import Row, bench_rig

_WORKERS = 2  # of each kind, which take turns
_ROUNDS = 10
_MOST_SLOWER = 0.05
# Half a millisecond of work between two calls.
_STEPS = """
    def steps(size):
        start = time.perf_counter()
        for _ in range(2000):
            cuda.free(cuda.alloc(size))
            end = time.thread_time() + 0.0005
            while time.thread_time() < end:
                pass
        return time.perf_counter() - start
"""


def measure() -> Iterator[Row]:
    with bench_rig(model="discrete") as rig:
        rig.start("--dry-run", "--process-limit=1GiB")
        workers = {size: [rig.worker() for _ in range(_WORKERS)] for size in ("512 * MIB", "2 * GIB")}
        seconds = dict.fromkeys(workers, 0.0)
        for worker in (worker for each in workers.values() for worker in each):
            worker.run(_STEPS)
        for _ in range(_ROUNDS):
            for size, each in workers.items():
                for worker in each:
                    worker.start(f"steps({size})")
                seconds[size] += sum(worker.result() for worker in each)
        assert rig.incident("refused", action="would have been").line
    within, over = seconds.values()
    slower = over / within - 1
    yield Row("slower by", f"{slower:+.1%}", f"at most {_MOST_SLOWER:.0%}", slower <= _MOST_SLOWER)
