"""How much observe mode slows jobs that are over their limit, beside the same jobs with no daemon."""

from collections.abc import Iterator

from benchmarks.common import Row, bench_rig
from tests.live.rig import Worker

_WORKERS = 2  # of each kind, which take turns
_ROUNDS = 10
_MOST_SLOWER = 0.05
# Half a millisecond of work between two calls.
_STEPS = """
    def steps():
        start = time.perf_counter()
        for _ in range(2000):
            cuda.free(cuda.alloc(2 * GIB))
            end = time.thread_time() + 0.0005
            while time.thread_time() < end:
                pass
        return time.perf_counter() - start
"""


def _time_round(workers: list[Worker]) -> float:
    """Have the workers take their steps at the same time, and return the sum of their seconds."""
    for worker in workers:
        worker.start("steps()")
    return sum(worker.result() for worker in workers)


def measure() -> Iterator[Row]:
    # Each rig has its own GPU and its own copy of libcuda, and the daemon probes only one of them.
    with bench_rig(model="discrete") as bare_rig, bench_rig(model="discrete") as rig:
        rig.start("--dry-run", "--process-limit=1GiB", config=f"probes.skip_libcuda = ['{bare_rig.gpu.libcuda}']")
        bare = [bare_rig.worker() for _ in range(_WORKERS)]
        observed = [rig.worker() for _ in range(_WORKERS)]
        for worker in bare + observed:
            worker.run(_STEPS)
        bare_s = 0.0
        observed_s = 0.0
        for _ in range(_ROUNDS):
            bare_s += _time_round(bare)
            observed_s += _time_round(observed)
        assert rig.incident("refused", action="would have been").line
        assert not any(rig.process(worker.pid) for worker in bare)
    slower = observed_s / bare_s - 1
    yield Row("slower by", f"{slower:+.1%}", f"at most {_MOST_SLOWER:.0%}", slower <= _MOST_SLOWER)
