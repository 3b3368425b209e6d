"""What the probes and the shim cost a torch training loop."""

import statistics
import time

from tests.live.rig import wait_for

MOST_SLOWER = 0.01
# Rounds go on for this long, so that a slow GPU does not make the whole run late.
MEASURE_FOR_S = 30
FEWEST_ROUNDS = 2
# Wall time, since the GPU does the work. The median leaves out a machine's passing disturbances.
LOOP = """
    import statistics
    layers = [layer for _ in range(4) for layer in (torch.nn.Linear(2048, 2048), torch.nn.ReLU())]
    model, batch = torch.nn.Sequential(*layers).to("cuda"), torch.randn(2048, 2048, device="cuda")
    def step():
        model.zero_grad(), model(batch).square().mean().backward()
        for weights in model.parameters():
            weights.data.sub_(weights.grad, alpha=1e-6)
    def train():
        start = time.perf_counter()
        for _ in range(50):
            step()
        torch.cuda.synchronize()
        return time.perf_counter() - start
    def measure():
        train()
        return statistics.median(train() for _ in range(9))
"""


def slowdown(machine):
    """One process, first with neither and then with both: its memory layout alone can be worth 1 %."""
    worker = machine.torch_worker()
    worker.run(LOOP)
    plain = worker.run("measure()")

    machine.start_with_probes()
    worker.run("import worker_shim; worker_shim.arm(); kept = tensor(512 * MIB)")  # more than torch has cached
    wait_for(lambda: (entry := machine.process(worker.pid)).get("shim") and entry["kinds"]["device"], "both to see it")
    guarded = worker.run("measure()")

    worker.process.kill()
    worker.process.wait()
    machine.stop()  # the probes belong to the library, so every process pays while a daemon runs
    return guarded / plain - 1


def test_a_training_loop_is_at_most_one_percent_slower(machine, cuda_torch, probes, capsys):
    end = time.monotonic() + (0 if machine.simulated else MEASURE_FOR_S)
    rounds = []
    while len(rounds) < FEWEST_ROUNDS or time.monotonic() < end:
        rounds.append(slowdown(machine))
    slower, error = statistics.mean(rounds), statistics.stdev(rounds) / len(rounds) ** 0.5
    with capsys.disabled():
        print(f"\nThe loop is slower by {slower:+.2%} (standard error {error:.2%}).")
    if not machine.simulated:  # the stand-in's kernels do nothing, so its figure means nothing
        assert slower <= MOST_SLOWER
