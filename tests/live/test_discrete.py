"""A server with eight discrete GPUs, all simulated."""

import json

import pytest

from tests.live.rig import wait_for
from watchdogd.base.units import GIB
from watchdogd.daemon.api.metrics import Exposition

LEAK = """
    def train():
        try:
            while cuda.alloc(GIB // 4):
                time.sleep(0.12)
        except CudaError as error:
            failure = error.code, time.time()
        while not os.path.exists("{stack_is_read}"):
            time.sleep(0.02)
        return failure
    train()
"""


@pytest.fixture
def server(rig):
    rig.simulate(model="discrete", devices=8)
    rig.start()
    return lambda gpu: rig.worker(prefix=["sh", "-c", '"$@"; :', "-"], env={"CUDA_VISIBLE_DEVICES": str(gpu)})


def test_a_leak_is_warned_of_before_the_error_and_an_engine_that_fills_its_gpu_is_not(rig, server):
    engine = server(0)
    leaker = server(3)
    engine.run("for _ in range(24): cuda.alloc(3 * GIB); time.sleep(0.1)")
    leaker.run("cuda.alloc(68 * GIB)")
    stack_is_read = rig.folder / "stack is read"
    snippet = leaker.start(LEAK.format(stack_is_read=stack_is_read))
    warning, failure = (rig.incident(kind, leaker.pid) for kind in ("warning", "failed"))
    stack_is_read.touch()
    code, failed_at = leaker.result()
    assert code == 2
    assert "on GPU 3" in warning.summary
    assert warning.details["gpu"] == 3
    assert warning.time < failed_at
    assert (warning.line.file, warning.line.function) == (str(snippet), "train")
    assert "asked for 256.0 MiB, and the driver had no memory for it on GPU 3" in failure.summary
    assert sorted(incident.kind for incident in rig.incidents()) == ["failed", "warning"]
    assert engine.alive
    assert leaker.alive
    assert rig.status()["gate"]["refused"] == 0


def test_a_failure_that_a_retry_overcomes_is_no_incident_and_a_loop_of_them_is_one(rig, server):
    recovers = server(1)
    loops = server(2)
    retry = "cache = cuda.alloc(60 * GIB); first = code_of(cuda.alloc, 30 * GIB); cuda.free(cache)"
    retry += "; cuda.free(cuda.alloc(30 * GIB))"
    assert recovers.run(f"for _ in range(5): {retry}\nfirst") == 2
    loops.run("for _ in range(500): code_of(cuda.alloc, 90 * GIB); time.sleep(0.001)")
    wait_for(lambda: rig.incident("failed", loops.pid).count > 1)
    rig.stop()  # which files whatever still awaits a retry
    assert [incident.pid for incident in rig.incidents()] == [loops.pid]


def test_status_history_and_metrics_say_which_gpu_a_process_is_on(rig, server):
    worker = server(5)
    worker.run("cuda.alloc(10 * GIB)")
    wait_for(lambda: rig.process(worker.pid)["gpus"] == [{"index": 5, "bytes": 10 * GIB}])
    (row,) = (line.split() for line in rig.cli("status").stdout.splitlines() if line.split()[:1] == [str(worker.pid)])
    assert row[4:7] == ["10.0", "GiB", "5"]
    metrics = Exposition(lambda uid: uid).render(rig.status(), 0).decode()
    assert f',gpu="5"}} {10 * GIB}' in metrics
    assert f'device_used_bytes{{gpu="5"}} {10 * GIB}' in metrics
    rig.stop()
    last = json.loads(rig.cli("history", "--json").stdout)[-1]
    assert (last["processes"][0]["gpus"], last["gpus"][5]["used_bytes"]) == ([5], 10 * GIB)
    assert "10.0 GiB on GPU 5" in rig.cli("history").stdout
    assert ",5,puppet.py," in rig.cli("history", "--csv").stdout


def test_a_failure_lists_the_holders_of_its_own_gpu(rig, server):
    elsewhere = server(0)
    neighbour = server(3)
    elsewhere.run("cuda.alloc(70 * GIB)")
    neighbour.run("cuda.alloc(60 * GIB)")
    wait_for(lambda: rig.process(neighbour.pid).get("gpus") == [{"index": 3, "bytes": 60 * GIB}])
    newcomer = server(3)
    assert newcomer.run("[code_of(cuda.alloc, 30 * GIB) for _ in range(2)]") == [2, 2]
    failure = rig.incident("failed", newcomer.pid)
    assert (failure.details["gpu"], failure.count) == (3, 1)
    assert [(each["pid"], each["gpu_bytes"]) for each in failure.details["holders"]] == [(neighbour.pid, 60 * GIB)]
    assert "unheld" not in failure.details


def test_a_failure_names_the_memory_that_a_dead_process_left(rig, server):
    leaver = server(3)
    job = server(3)
    leaver.start("cuda.alloc(60 * GIB); os._exit(0) if os.fork() else signal.pause()")
    leaver.process.wait()
    job.run("cuda.alloc(GIB)")
    wait_for(lambda: rig.status()["nvml"]["devices"][3]["used_bytes"] == 61 * GIB)
    assert job.run("code_of(cuda.alloc, 30 * GIB)") == 2
    failure = rig.incident("failed", job.pid)
    assert "60.0 GiB of GPU 3 is in use by no process" in failure.summary
    assert f"lists PID {leaver.pid}, dead" in failure.summary
    assert failure.details["unheld"] == {"gpu": 60 * GIB}
