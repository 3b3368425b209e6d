"""A torch training loop on the CPU, with the shim armed and the daemon running, beside one with neither."""

import statistics
from collections.abc import Iterator

from benchmarks.common import Row, bench_rig

# Short turns cancel the drift of a shared CPU. Sums, unlike medians, keep a cost that comes only now and then.
_PAIRS, _TURNS = 30, 50
# The whole process's CPU time, so that the shim's thread is counted.
_LOOP = """
    import torch
    torch.set_num_threads(1)
    model = torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.ReLU(), torch.nn.Linear(256, 10))
    optimiser, batch = torch.optim.SGD(model.parameters(), lr=0.0), torch.randn(64, 256)
    def train():
        start = time.process_time()
        for _ in range(20):
            optimiser.zero_grad(), model(batch).square().mean().backward(), optimiser.step()
        return time.process_time() - start
    train()
"""
# Both cases are forks of one process, so they share its memory layout, which alone can be worth 1 %.
# So can the physical pages that a fork gets, hence many pairs.
_TWINS = """
    def twin(armed):
        ask, answer = os.pipe(), os.pipe()
        if not (child := os.fork()):
            if armed:
                import worker_shim
                worker_shim.arm(), Cuda().init()
            train()
            while os.read(ask[0], 1):
                os.write(answer[1], repr(train()).encode())
        twins.append(child)
        return lambda: (os.write(ask[1], b"."), float(os.read(answer[0], 64)))[1]
    def end_twins():
        while twins:
            os.kill(twins[-1], 9), os.waitpid(twins.pop(), 0)
    twins = []
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
"""


def measure() -> Iterator[Row]:
    ratios = []
    with bench_rig(total=None) as rig:
        rig.start()
        worker = rig.worker(gpu=False)
        worker.run(_LOOP)
        worker.run(_TWINS)
        for _ in range(_PAIRS):
            worker.run("plain, armed = twin(False), twin(True); plain(), armed()")
            turns = worker.run(f"[(plain(), armed(), armed(), plain()) for _ in range({_TURNS})]")
            assert any(process["shim"] for process in rig.status()["processes"])
            worker.run("end_twins()")
            ratios.append(sum(b + c for _, b, c, _ in turns) / sum(a + d for a, _, _, d in turns))
    slower, error = statistics.mean(ratios) - 1, statistics.stdev(ratios) / _PAIRS**0.5
    yield Row("slower by", f"{slower:+.2%} (standard error {error:.2%})", "at most 1 %", slower <= 0.01)
