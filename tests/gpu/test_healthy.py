"""Ordinary work is left alone under the default settings, and its memory is neither missed nor counted twice."""

import pytest

from tests.live.rig import wait_for
from watchdogd.base.units import MIB

MODEL = """
    layers = [torch.nn.Conv2d(3, 32, 3), torch.nn.ReLU(), torch.nn.Flatten(), torch.nn.Linear(32 * 30 * 30, 10)]
    model = torch.nn.Sequential(*layers).cuda()
    optimizer = torch.optim.Adam(model.parameters())
    images = torch.randn(4096, 3, 32, 32)
    def train(model, batches):
        for batch in batches:
            optimizer.zero_grad()
            loss = model(batch.cuda(non_blocking=True)).square().mean()
            loss.backward()
            optimizer.step()
        return loss.isfinite().item()
"""
# One job goes through them all, since each start of torch takes seconds.
WORK = {
    "cuDNN's search": """
        torch.backends.cudnn.benchmark = True
        train(model, images.split(256))
    """,
    "forked loaders and pinned batches": """
        loader = torch.utils.data.DataLoader(images, 256, num_workers=4, pin_memory=True)
        all(train(model, loader) for _ in range(5))
    """,
    "compiled into graphs": "train(torch.compile(model, mode='reduce-overhead'), images.split(256))",
    "NCCL": """
        torch.distributed.init_process_group("nccl", store=torch.distributed.HashStore(), rank=0, world_size=1)
        train(torch.nn.parallel.DistributedDataParallel(model), images.split(256))
    """,
}
LEND = """
    import pickle, torch.multiprocessing.reductions
    lent = tensor(512 * MIB)
    pickle.dumps(torch.multiprocessing.reductions.reduce_tensor(lent)).hex()
"""
BORROW = """
    import pickle
    rebuild, arguments = pickle.loads(bytes.fromhex({!r}))
    borrowed = rebuild(*arguments)
    borrowed[-1].item()
"""

pytestmark = pytest.mark.usefixtures("probes", "real_gpu", "cuda_torch")


def assert_is_no_more_than_nvml_has(machine, pid):
    """NVML fills in what the ledger lacks, so this finds only what the ledger has too much of."""
    listed = machine.listed_bytes(pid)
    if not listed:
        return

    def on_the_gpu():
        entry = machine.process(pid)
        return entry["gpu_bytes"] - entry["kinds"]["pinned"]

    wait_for(lambda: on_the_gpu() == pytest.approx(listed, abs=8 * MIB), "status to match NVML")


def test_training_raises_no_alert(machine):
    machine.start_with_probes()
    worker = machine.torch_worker(shim=True)
    worker.run(MODEL)
    for name, work in WORK.items():
        assert worker.run(work), name
        assert machine.counted_bytes(worker.pid, "device") >= worker.run("torch.cuda.memory_reserved()"), name
        assert_is_no_more_than_nvml_has(machine, worker.pid)
    assert machine.process(worker.pid)["exact"]
    machine.stop()  # which files whatever was still in doubt
    assert not machine.incidents() and " blind: " not in machine.log


def test_a_tensor_that_two_processes_share_is_counted_for_its_maker(machine):
    machine.start_with_probes()
    if machine.status()["host"]["memory_model"] == "unified":
        pytest.skip("CUDA has no IPC for device memory there")
    maker = machine.torch_worker()
    borrower = machine.torch_worker()
    machine.await_probes(borrower, "kept = tensor(2 * MIB); torch.cuda.empty_cache()")
    assert borrower.run(BORROW.format(maker.run(LEND))) == 1
    assert machine.counted_bytes(maker.pid) == pytest.approx(512 * MIB, abs=32 * MIB)
    assert machine.counted_bytes(borrower.pid) < 32 * MIB
    assert_is_no_more_than_nvml_has(machine, borrower.pid)
