"""A torch training loop on the CPU, with the shim armed and the daemon running, beside one with neither."""

import statistics
from collections.abc import Iterator

from benchmarks.common import Row, bench_rig

_ROUNDS = 150
# The whole process's CPU time, so that the shim's thread is counted.
_LOOP = """
    import torch
    torch.set_num_threads(1)
    model = torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.ReLU(), torch.nn.Linear(256, 10))
    optimiser, batch = torch.optim.SGD(model.parameters(), lr=0.0), torch.randn(64, 256)
    def train():
        start = time.process_time()
        for _ in range(200):
            optimiser.zero_grad(), model(batch).square().mean().backward(), optimiser.step()
        return time.process_time() - start
    train()
"""
# Both cases are forks of one process, so they share its memory layout, which alone can be worth 1 %.
_TWINS = """
    def twin(armed):
        ask, answer = os.pipe(), os.pipe()
        if not os.fork():
            if armed:
                import worker_shim
                worker_shim.arm(), Cuda().init()
            while os.read(ask[0], 1):
                os.write(answer[1], repr(train()).encode())
        return lambda: (os.write(ask[1], b"."), float(os.read(answer[0], 64)))[1]
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    plain, armed = twin(False), twin(True)
"""


def measure() -> Iterator[Row]:
    with bench_rig(total=None) as rig:
        rig.start()
        worker = rig.worker(gpu=False)
        worker.run(_LOOP)
        worker.run(_TWINS)
        rounds = [worker.run("plain(), armed(), armed(), plain()") for _ in range(_ROUNDS)]
        assert any(process["shim"] for process in rig.status()["processes"])
    ratios = [(b + c) / (a + d) for a, b, c, d in rounds]
    slower, error = statistics.median(ratios) - 1, statistics.stdev(ratios) / len(ratios) ** 0.5
    yield Row("slower by", f"{slower:+.2%} (standard error {error:.2%})", "at most 1 %", slower <= 0.01)
