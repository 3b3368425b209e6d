"""The demo's jobs. They are copied out of the package and run as a user's own script would be."""

import ctypes
import os
import subprocess
import sys
import time

import worker_shim
from watchdogd.demo.cuda import Cuda, CudaError
from watchdogd.demo.model import MIB, Model

PR_SET_NAME = 15
ENGINE_TITLE = "VLLM::EngineCore"
LEAKY_STEPS = 100  # The demo kills the job long before it has done these.
LINGER_S = 120  # A demo that was killed must not leave its jobs behind for long.


def greedy(cuda: Cuda) -> None:
    try:
        cuda.alloc(400 * 10**9)  # one tensor of 400 GB
        print("the call succeeded", flush=True)
    except CudaError as error:
        print(error, flush=True)


def leaky(cuda: Cuda) -> None:
    worker_shim.arm()
    model = Model(cuda)
    history: list[int] = []
    print("started", flush=True)
    try:
        while len(history) < LEAKY_STEPS:
            history.append(model.forward())  # keeps every step's activations
    except CudaError:
        pass


def server(cuda: Cuda) -> None:
    cuda.alloc(32 * MIB)
    print("started", flush=True)


def engine(cuda: Cuda) -> None:
    ctypes.CDLL(None).prctl(PR_SET_NAME, ENGINE_TITLE.encode())
    cuda.alloc(64 * MIB)
    print(os.getpid(), flush=True)


def launcher() -> None:
    """Start an engine with a title of its own, as `vllm serve` does."""
    script = f"import sys; sys.path[:] = {sys.path!r}; import jobs; jobs.main('engine')"
    env = os.environ | {"PYTHONHOME": sys.base_prefix}  # With a title for a name, Python cannot find its library.
    subprocess.run([ENGINE_TITLE, "-c", script], executable=sys.executable, env=env)


GPU_JOBS = {"greedy": greedy, "leaky": leaky, "server": server, "engine": engine}


def main(name: str) -> None:
    if name == "vllm":
        launcher()
        return
    cuda = Cuda()
    cuda.init()
    job = GPU_JOBS[name]
    job(cuda)
    time.sleep(LINGER_S)


if __name__ == "__main__":
    main(sys.argv[1])
