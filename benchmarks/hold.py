"""How long a held call waits, timed by its caller, with nothing to reclaim."""

import statistics
from collections.abc import Iterator

from benchmarks.common import Row, bench_rig
from tests.live.rig import Worker

_THREADS = (1, 32, 256)
_ROUNDS = 20
_CALLS_PER_ROUND = 50
_MOST_DEARER = 1.2
_TIMED = """
    def timed():
        time.sleep(0.002)
        start = time.perf_counter()
        assert code_of(cuda.alloc, 400 * GIB) == 2
        return (time.perf_counter() - start) * 1000

    def timed_answer():
        time.sleep(0.002)
        start = time.perf_counter()
        assert cuda.memory_info()[0] < 99 * GIB
        return (time.perf_counter() - start) * 1000

    timed()
"""


def _add_threads(worker: Worker, count: int) -> None:
    worker.run(f"[threading.Thread(target=time.sleep, args=(600,), daemon=True).start() for _ in range({count})]")


def measure() -> Iterator[Row]:
    with bench_rig() as rig:
        rig.start(config="gate.registers = false")  # or the probe would refuse these repeats by itself
        workers = {threads: rig.worker() for threads in _THREADS}
        firsts = {}
        for threads, worker in workers.items():
            _add_threads(worker, threads - 1)
            firsts[threads] = worker.run(_TIMED)
        times: dict[int, list[float]] = {threads: [] for threads in _THREADS}
        answers = []
        for _ in range(_ROUNDS):  # in turns, so that they share any drift
            for threads, worker in workers.items():
                times[threads] += worker.run(f"[timed() for _ in range({_CALLS_PER_ROUND})]")
            answers += workers[1].run(f"[timed_answer() for _ in range({_CALLS_PER_ROUND})]")
    medians = {threads: statistics.median(each) for threads, each in times.items()}
    for threads, median in medians.items():
        tail = statistics.quantiles(times[threads], n=100)[-1]
        value = f"median {median:.2f} ms, 99th percentile {tail:.2f} ms"
        value += f"; the first, with its stack, {firsts[threads]:.0f} ms"
        yield Row(f"{threads} threads", value, "median under 2 ms", median < 2)
    ratio = medians[256] / medians[1]
    yield Row("256 threads against 1", f"{ratio:.2f} times", f"at most {_MOST_DEARER}", ratio <= _MOST_DEARER)
    answer = statistics.median(answers)
    value = f"median {answer:.2f} ms, {answer / medians[1]:.2f} times a refusal"
    yield Row("A corrected cuMemGetInfo", value, "no longer than a refusal", answer <= medians[1])
