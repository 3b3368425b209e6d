"""The leak watch on torch."""

import json

# A step keeps 1 MiB, and the loop ends by itself at 1 GiB.
LOOP = """
    import collections
    def loop():
        for _ in range(1024):
            scratch = tensor(16 * MIB)
            kept.append(torch.ones(MIB, dtype=torch.uint8, device="cuda"))
            time.sleep(0.02)
    kept = collections.deque(maxlen={most})
"""
LEAKING_LINE = 5


def leaking_lines(machine, most):
    """Watch a loop that keeps its last `most` tensors. Gives the lines that leak, and the loop's file."""
    worker = machine.torch_worker()
    file = worker.start(LOOP.format(most=most))
    worker.result()
    worker.start("loop()")
    machine.known(worker.pid)
    sites = json.loads(machine.cli("leaks", worker.pid, "--for=3s", "--json", check=True).stdout)["sites"]
    assert sites, "the watch saw no allocation"
    return [(site["line"]["file"], site["line"]["line"]) for site in sites if site["growth_bytes_per_s"]], str(file)


def test_the_line_that_keeps_its_tensors_is_named_and_a_bounded_cache_is_not(machine, probes, cuda_torch):
    machine.start_with_probes()
    lines, file = leaking_lines(machine, most=None)
    assert lines == [(file, LEAKING_LINE)]
    assert leaking_lines(machine, most=4)[0] == []
