"""What the owner sees: in torch's error, in a log, and in a cell of a real Jupyter kernel."""

import json

import pytest

from tests.live.rig import Rig, state_of, wait_for
from tests.live.test_guard import AVAILABLE, GROW, TOTAL, grow_to_the_floor
from tests.real.bench import line_of
from watchdogd.base.units import GIB

# Paced, so that IPython has stored the cell in its history by the time of the refusal.
LEAK = "while not time.sleep(0.1):\n    kept.append(torch.ones(1 << 26, device='cuda'))"


@pytest.fixture
def notebook(bench, monkeypatch):
    def start(shim=False, first_cell="import time, torch; kept = [torch.ones(1, device='cuda')]"):
        monkeypatch.delenv("PYTEST_CURRENT_TEST")  # with which ipykernel leaves its stderr alone
        front_end = bench.job("notebook.py", shim=shim)
        front_end.pid = front_end.said()["pid"]
        front_end.start = lambda cell: front_end.process.stdin.write(json.dumps(cell).encode() + b"\n")
        front_end.run = lambda cell: front_end.ask(json.dumps(cell))
        assert not front_end.run(first_cell)["error"]
        return front_end

    return start


@pytest.mark.parametrize("allocator, shim", [("native", False), ("native", True), ("cudaMallocAsync", True)])
def test_a_refused_script_leaves_the_limit_and_its_line_in_its_log(bench, allocator, shim):
    bench.start_with_room(32 * GIB, "--process-limit=1G")
    job = bench.job("tensors.py", "hold", 2048, allocator=allocator, shim=shim)
    assert job.finish() == 1
    command, place = (
        f"gpu-watchdogd show {bench.refusal(None).id} ",
        "{}:{}".format(*line_of("tensors.py", "ones(count")),
    )
    wait_for(lambda: command in job.errors)
    assert "of its 1.0 GiB limit" in job.errors and place in job.errors
    if shim:
        error, _, ending = job.errors.partition("torch.OutOfMemoryError")[2].partition("the job exited with status 1")
        assert "gpu-watchdogd: refused " in error and place in error and command in ending


@pytest.mark.parametrize("shim", [False, True])
def test_a_script_that_catches_its_refusal_and_succeeds_is_told_nothing(bench, shim):
    bench.start_with_room(32 * GIB, "--process-limit=1G")
    job = bench.job("tensors.py", "survive", 2048, shim=shim)
    assert job.finish() == 0
    wait_for(lambda: bench.incident("refused").details.get("backed_off"), "the record of its back-off")
    assert "gpu-watchdogd" not in job.errors


def test_a_script_whose_retry_succeeds_is_told_nothing(bench):
    bench.start_with_room(32 * GIB, "--process-limit=3G")
    job = bench.job("tensors.py", "refill", 2048, shim=True)
    assert (job.said()["retries"], job.finish()) == (2, 0) and "gpu-watchdogd" not in job.errors


@pytest.mark.parametrize("shim", [False, True])
def test_a_refusal_shows_in_its_cell_and_in_no_other(bench, notebook, shim):
    bench.start_with_room(32 * GIB, "--process-limit=2G")
    kernel = notebook(shim)
    assert kernel.run("kept.append(torch.ones(1 << 26, device='cuda'))")["shown"] == ""
    cell = kernel.run(LEAK)
    command = f"gpu-watchdogd show {bench.refusal(kernel.pid).id} "
    assert cell["error"] == "OutOfMemoryError" and "of its 2.0 GiB limit" in cell["shown"]
    assert "next:   gpu-watchdogd " in cell["shown"]
    if not shim:  # whose dump is stored only after the error
        assert command in cell["shown"]
    assert ("of its 2.0 GiB limit" in cell["message"]) == shim
    assert "In[3], line 2" in cell["shown"] and '`kept.append(torch.ones(1 << 26, device="***"))`' in cell["shown"]
    assert kernel.run("kept.clear(); time.sleep(0.5)") == {"error": None, "message": None, "shown": ""}


def test_a_warning_shows_in_the_cell_that_is_running(bench, notebook):
    if bench.on_gpu:
        pytest.skip("it would fill the GPU")
    bench.start_with_room(4 * GIB)
    kernel, over = notebook(), bench.folder / "over"
    grow = "for _ in range(50):\n    kept.append(torch.empty(1 << 24, device='cuda')); time.sleep(0.05)"
    wait = f"import os\nwhile not os.path.exists('{over}'):\n    time.sleep(0.05)"
    kernel.start(f"{grow}\n{wait}")
    wait_for(lambda: "next:   gpu-watchdogd " in kernel.errors, "the kernel's own copy")
    over.touch()
    cell = kernel.said()
    assert not cell["error"] and "gpu-watchdogd: memory warning for " in cell["shown"]


def test_a_stop_shows_in_the_cell_before_the_kernel_ends(bench, notebook):
    if bench.on_gpu:
        pytest.skip("it would exhaust the host")
    bench.simulate(AVAILABLE, TOTAL)
    Rig.start(bench, config="warn.enabled = false")
    kernel = notebook(first_cell=f"from tests.cuda import Cuda; Cuda().init(); import time; {GROW}")
    kernel.start("while True:\n    time.sleep(0.01)")
    grow_to_the_floor(bench, kernel.pid)
    shown = kernel.said()["shown"]
    incident = bench.incident("stopped", kernel.pid, "came back")
    assert (
        "gpu-watchdogd: stopped " in shown
        and "The host is down to" in shown
        and f"gpu-watchdogd show {incident.id} " in shown
    )
    assert state_of(kernel.pid) is None
