"""Plain torch, one way of using memory for each argument. Sizes are in MiB."""

import sys

import torch
from talk import pause, say


def mebibytes(count):
    return torch.ones(count << 20, dtype=torch.uint8, device="cuda")


def hold(size):
    kept = mebibytes(size)
    pause(size=kept.nbytes)


def device(_):
    say(total=torch.cuda.mem_get_info()[1])


def imports(size):
    """Says which modules were imported while it waited."""
    kept, before = mebibytes(size), set(sys.modules)
    pause(size=kept.nbytes)
    say(imported=sorted(set(sys.modules) - before), on_demand=torch._inductor.__name__)


def backward(size):
    """The forward pass takes nothing, and the gradient takes `size`."""
    weights = torch.ones(size << 18, device="cuda", requires_grad=True)
    loss = weights[0] * 2
    loss.backward()
    say()


def refill(size):
    """Each phase fits, but only once torch has given back the cache of the one before."""
    for _ in range(3):
        with torch.cuda.stream(torch.cuda.Stream()):  # a stream's cache serves no other stream
            mebibytes(size)
    say(retries=torch.cuda.memory_stats()["num_alloc_retries"])


def cache(size):
    """Keep 64 MiB in a tensor and `size` in torch's cache, as a notebook does after a large cell."""
    kept = mebibytes(64)
    mebibytes(size)
    while pause(size=kept.nbytes):
        pass


def capture(size):
    """Wait in the middle of a graph's capture with `size` in torch's cache, and again once it has ended."""
    kept = mebibytes(64)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(torch.cuda.Stream()):
        mebibytes(size)
        graph.capture_begin()  # torch.cuda.graph() would empty the cache first
        kept += 1
        pause(capturing=torch.cuda.is_current_stream_capturing())
        say()
        graph.capture_end()
    while pause(capturing=False):
        pass


def survive(size):
    try:
        mebibytes(size)
    except torch.OutOfMemoryError:
        pause(error=True)
    hold(64)


globals()[sys.argv[1]](int(sys.argv[2]))
