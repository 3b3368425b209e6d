"""What the probes and the shim cost a torch training loop."""

import statistics

from tests.live.rig import wait_for

MOST_SLOWER = 0.01
# Wall time, since the GPU does the work. The median leaves out a machine's passing disturbances.
LOOP = """
    import statistics
    layers = [layer for _ in range(4) for layer in (torch.nn.Linear({width}, {width}), torch.nn.ReLU())]
    model, batch = torch.nn.Sequential(*layers).to({device!r}), torch.randn({width}, {width}, device={device!r})
    def step():  # by hand, since torch.optim imports bindings that the rehearsal lacks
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
        return statistics.median(train() for _ in range({repeats}))
"""


def slowdown(machine):
    """One process, first with neither and then with both: its memory layout alone can be worth 1 %."""
    worker = machine.torch_worker()
    shape = {"device": "cpu", "width": 32, "repeats": 3} if machine.simulated else {}
    worker.run(LOOP.format_map({"device": "cuda", "width": 2048, "repeats": 9} | shape))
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
    rounds = [slowdown(machine) for _ in range(2 if machine.simulated else 8)]
    slower, error = statistics.mean(rounds), statistics.stdev(rounds) / len(rounds) ** 0.5
    with capsys.disabled():
        print(f"\nThe loop is slower by {slower:+.2%} (standard error {error:.2%}).")
    if not machine.simulated:  # a rehearsal's loop runs on the CPU, and its figure means nothing
        assert slower <= MOST_SLOWER
