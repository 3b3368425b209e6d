"""What each framework makes of a refusal, and that it works afterwards. A limit does the refusing."""

import pytest

from watchdogd.base.units import GIB, MIB

ERROR_OF = """
    def error_of(work):
        try:
            work()
        except Exception as error:
            return {"types": [kind.__name__ for kind in type(error).__mro__], "text": str(error)}
"""
CAPTURE = """
    def capture(size):
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            result = tensor(size)
        result.zero_()
        graph.replay()
        return result[-1].item() == ONE
"""
# By default JAX takes three quarters of the GPU as it starts.
MODEST_JAX = "import os; os.environ['XLA_PYTHON_CLIENT_PREALLOCATE'] = 'false'; import jax; jax.devices('gpu')"

pytestmark = pytest.mark.usefixtures("probes")


def error_of(worker, expression):
    worker.run(ERROR_OF)
    error = worker.run(f"error_of(lambda: {expression})")
    assert error, f"{expression} was not refused"
    print(error)
    return error


@pytest.fixture
def torch_worker(machine, cuda_torch):
    machine.start_with_probes()
    worker = machine.torch_worker()
    worker.run("kept = []")
    machine.await_probes(worker, "kept.append(tensor(2 * MIB))")
    return worker


def test_under_a_limit_torch_is_told_the_limit_and_can_have_what_it_is_told_is_free(machine, cuda_torch):
    machine.start_with_probes(config='gate.process_limit = "2G"')  # a flag would outrank the later limit
    worker = machine.torch_worker()
    machine.await_probes(worker, "kept = tensor(2 * MIB); torch.cuda.empty_cache()")
    machine.leave_room(worker, 256 * MIB)
    free, total = worker.run("torch.cuda.mem_get_info()")
    assert free == pytest.approx(256 * MIB, abs=8 * MIB) and total <= 2 * GIB
    assert worker.run("torch.cuda.get_device_properties(0).total_memory") <= 2 * GIB
    assert worker.run(f"tensor({free} - 8 * MIB).numel()")


def test_refused_pinned_memory_is_torchs_general_cuda_error(machine, torch_worker):
    worker = torch_worker
    machine.leave_room(worker, 256 * MIB)
    error = error_of(worker, "torch.empty(GIB, dtype=torch.uint8, pin_memory=True)")
    assert "RuntimeError" in error["types"] and "OutOfMemoryError" not in error["types"]
    assert "CUDA error: out of memory" in error["text"]
    assert machine.incident("refused", worker.pid).details["allocation"] == "pinned"
    worker.run("pinned = torch.ones(64 * MIB, dtype=torch.uint8, pin_memory=True)")
    assert machine.counted_bytes(worker.pid, "pinned") == pytest.approx(64 * MIB, abs=MIB)
    assert worker.run("pinned.cuda()[-1].item() == ONE")


def test_cublas_starts_after_its_first_start_was_refused(machine, torch_worker):
    worker = torch_worker
    worker.run("identity = torch.eye(256, device='cuda'); product = torch.zeros_like(identity); settle()")
    machine.set_limit(MIB)  # less than it holds already
    # Its handle and torch's workspace for it both take memory, and either may come first.
    error = error_of(worker, "torch.mm(identity, identity, out=product)")
    assert "OutOfMemoryError" in error["types"] or "CUBLAS_STATUS_ALLOC_FAILED" in error["text"]
    machine.incident("refused", worker.pid)
    machine.set_limit(None)
    assert worker.run("torch.mm(identity, identity, out=product)[-1, -1].item() == ONE")


def test_a_refusal_during_graph_capture_leaves_the_next_capture_working(machine, torch_worker):
    worker = torch_worker
    worker.run(CAPTURE)
    machine.leave_room(worker, 512 * MIB)
    assert "OutOfMemoryError" in error_of(worker, "capture(GIB)")["types"]
    assert machine.incident("refused", worker.pid).details["size_bytes"] == GIB
    assert worker.run("capture(64 * MIB)")


def test_jax_reports_resource_exhausted_and_carries_on(machine):
    machine.require("JAX", MODEST_JAX)
    machine.start_with_probes()
    worker = machine.framework_worker()
    worker.run(MODEST_JAX)
    worker.run("kept = []; ones = lambda size: jax.numpy.ones(size, 'uint8').block_until_ready()")
    machine.await_probes(worker, "kept.append(ones(2 * MIB))")
    machine.leave_room(worker, 512 * MIB)
    assert "RESOURCE_EXHAUSTED" in error_of(worker, "ones(GIB)")["text"]  # after retrying for 10 s
    machine.incident("refused", worker.pid)
    assert worker.run("int(ones(64 * MIB)[-1])") == 1
    assert machine.counted_bytes(worker.pid) >= 64 * MIB


def test_cupy_raises_out_of_memory_and_carries_on(machine):
    machine.require("CuPy", "import cupy; cupy.zeros(1)")
    machine.start_with_probes()
    worker = machine.framework_worker()
    worker.run("import cupy; kept = []")
    machine.await_probes(worker, "kept.append(cupy.zeros(2 * MIB, 'uint8'))")
    machine.leave_room(worker, 512 * MIB)
    before = machine.counted_bytes(worker.pid, "device")
    assert "OutOfMemoryError" in error_of(worker, "cupy.zeros(GIB, 'uint8')")["types"]
    assert machine.incident("refused", worker.pid).details["size_bytes"] == GIB
    worker.run("block = cupy.zeros(64 * MIB, 'uint8'); block.data.memset(1, block.size)")
    assert worker.run("int(block[-1:].get()[0]) == ONE")
    assert machine.counted_bytes(worker.pid, "device") == before + 64 * MIB
