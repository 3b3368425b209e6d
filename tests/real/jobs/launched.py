"""Has a real launcher start workers that hold the simulated GPU and wait. Usage: launched.py FOLDER HOW [PROGRAM]"""

import json
import os
import socket
import subprocess
import sys
import threading
import urllib.request
from pathlib import Path

TAKE_GPU = """
int cuInit(int), cuDevicePrimaryCtxRetain(void **, int), cuCtxSetCurrent(void *), cuMemAlloc_v2(void **, long);
__attribute__((constructor)) static void take(void) {
    void *context, *address;
    cuInit(0), cuDevicePrimaryCtxRetain(&context, 0), cuCtxSetCurrent(context), cuMemAlloc_v2(&address, 8 << 20);
}
"""


def take_gpu(folder):
    from tests.cuda import Cuda
    from tests.live.tree_member import announce

    cuda = Cuda()
    cuda.init()
    cuda.alloc(8 << 20)
    announce(f"holder{os.getpid()}", folder)


def hold(folder):
    take_gpu(folder)
    threading.Event().wait()


def rank(folder):
    import torch.distributed

    torch.distributed.init_process_group("gloo")
    torch.distributed.barrier()
    hold(folder)


def spawn(folder):
    import torch.multiprocessing

    torch.multiprocessing.spawn(wedged_rank, (folder,), nprocs=2)


def wedged_rank(number, folder):
    """Spins in C, as in a collective, so that Python never handles the SIGINT that its parent's death sends."""
    import ctypes

    import torch.distributed

    torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=number, world_size=2)
    torch.distributed.barrier()
    libc = ctypes.CDLL(None)
    lock = ctypes.byref(ctypes.c_int())
    libc.pthread_spin_init(lock, 0)
    libc.pthread_spin_lock(lock)
    threading.Thread(target=take_gpu, args=(folder,)).start()
    libc.pthread_spin_lock(lock)


def forkserver(folder):
    import multiprocessing

    multiprocessing.Process(target=hold, args=(folder,)).start()


def executor(folder):
    import multiprocessing
    from concurrent.futures import ProcessPoolExecutor

    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pool.submit(take_gpu, folder).result()
        threading.Event().wait()


def loky(folder):
    import joblib

    joblib.Parallel(2)(joblib.delayed(hold)(folder) for _ in range(2))


def dask(folder):
    from distributed import Client

    client = Client(n_workers=1, threads_per_worker=1, host="127.0.0.1", dashboard_address=None)
    client.submit(take_gpu, folder).result()
    threading.Event().wait()


def ray(folder):
    import ray

    ray.init(num_cpus=1, include_dashboard=False, object_store_memory=80 << 20, _node_ip_address="127.0.0.1")
    ray.get(ray.remote(hold).remote(folder))


def kernel(folder):
    from jupyter_client.manager import start_new_kernel

    _manager, client = start_new_kernel()
    client.execute(f"from tests.real.jobs.launched import take_gpu; take_gpu({folder!r})")
    threading.Event().wait()


def editor(folder):
    """As VS Code does it: the kernel stays in its session, and is not told whose child it is."""
    from jupyter_client import BlockingKernelClient, write_connection_file

    path, _ = write_connection_file(f"{folder}/kernel.json", key=b"key")
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    _kernel = subprocess.Popen([sys.executable, "-m", "ipykernel_launcher", f"--f={path}"], **streams)
    client = BlockingKernelClient(connection_file=path)
    client.load_connection_file()
    client.start_channels()
    client.execute(f"from tests.real.jobs.launched import take_gpu; take_gpu({folder!r})")
    threading.Event().wait()


def jupyter(folder):
    """Becomes the server, while a fork plays a browser that opens a notebook, runs a cell and is closed."""
    if os.fork():
        options = ["--allow-root", "--ip=127.0.0.1", "--port=8888", "--IdentityProvider.token=token"]
        os.execvpe("jupyter-server", ["jupyter-server", *options], os.environ | {"JUPYTER_RUNTIME_DIR": folder})
    from jupyter_client import BlockingKernelClient

    wait_for_port(8888)
    with urllib.request.urlopen("http://127.0.0.1:8888/api/kernels?token=token", b"{}") as answer:
        client = BlockingKernelClient(connection_file=f"{folder}/kernel-{json.load(answer)['id']}.json")
    client.load_connection_file()
    client.start_channels()
    client.execute(f"from tests.real.jobs.launched import take_gpu; take_gpu({folder!r})", reply=True)
    os._exit(0)


def wait_for_port(port):
    while True:
        with socket.socket() as probe:
            if not probe.connect_ex(("127.0.0.1", port)):
                return
        threading.Event().wait(0.1)


def llama(folder):
    """This build has no CUDA, so a library allocates for it. With no model, it starts as a router."""
    lib = f"{os.environ['GPU_WATCHDOGD_SIM_DIR']}/lib/libcuda.so.1"
    build = ["gcc", "-w", "-shared", "-fPIC", "-o", f"{folder}/take.so", "-xc", "-", "-xnone", lib]
    subprocess.run(build, input=TAKE_GPU, text=True, check=True)
    env = os.environ | {"LD_PRELOAD": f"{folder}/take.so"}
    server = subprocess.Popen([sys.argv[3], "--host", "127.0.0.1", "--port", "8080", "--offline"], env=env)
    wait_for_port(8080)
    Path(folder, f"holder{server.pid}.pid").touch()
    server.wait()


if __name__ == "__main__":
    place, how = [word for word in sys.argv[1:] if not word.startswith("--local_rank")][:2]
    globals()[how](place)
