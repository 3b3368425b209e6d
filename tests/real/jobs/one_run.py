"""Has a real launcher start two GPU workers, which leak when told to. Usage: one_run.py FOLDER HOW [RANK]"""

import os
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

from tests.real.jobs.launched import take_gpu

SIZE = 2


def work(folder):
    take_gpu(folder)
    while not Path(folder, f"leak{os.getpid()}").exists():
        time.sleep(0.05)
    kept = []
    for _ in range(400):
        kept.append(b"x" * (1 << 20))
        time.sleep(0.01)
    threading.Event().wait()


def train(folder, **rendezvous):
    import torch.distributed

    torch.distributed.init_process_group("gloo", **rendezvous)
    torch.distributed.all_reduce(torch.ones(1))
    work(folder)


def meet(rank, folder, url):
    train(folder, init_method=url, rank=rank, world_size=SIZE)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def mpi(folder):
    meet(int(os.environ["OMPI_COMM_WORLD_RANK"]), folder, f"file://{folder}/store")


def by_argument(folder):
    meet(int(sys.argv[3]), folder, f"file://{folder}/store")


def spawn(folder):
    import torch.multiprocessing

    torch.multiprocessing.spawn(meet, (folder, f"tcp://127.0.0.1:{free_port()}"), SIZE)


def again(folder):
    """As Lightning does it: the script is rank 0, and runs itself again for the others."""
    if "LOCAL_RANK" not in os.environ:
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free_port()), WORLD_SIZE=str(SIZE), LOCAL_RANK="0")
        subprocess.Popen([sys.executable, *sys.argv], env=os.environ | {"LOCAL_RANK": "1"})
    train(folder, rank=int(os.environ["LOCAL_RANK"]), world_size=SIZE)


def ray(folder):
    import ray

    class Trainer:
        def train(self, *arguments):
            meet(*arguments)

    ray.init(num_cpus=SIZE, include_dashboard=False, object_store_memory=80 << 20, _node_ip_address="127.0.0.1")
    url = f"tcp://127.0.0.1:{free_port()}"
    actors = [ray.remote(Trainer).remote() for _ in range(SIZE)]
    ray.wait([actor.train.remote(rank, folder, url) for rank, actor in enumerate(actors)], num_returns=SIZE)


def dask(folder):
    """Independent workers, which listen and have fetched data from each other."""
    from distributed import Client, wait

    client = Client(n_workers=SIZE, threads_per_worker=1, host="127.0.0.1", dashboard_address=None)
    workers = list(client.scheduler_info()["workers"])
    for maker, user in (workers, workers[::-1]):
        made = client.submit(os.urandom, 100, workers=[maker], pure=False)
        client.submit(len, made, workers=[user]).result()
    wait([client.submit(work, folder, workers=[worker], pure=False) for worker in workers])


def talk(folder):
    """A server and its client, which are one script, each with a process group of its own."""
    import torch.distributed

    torch.distributed.init_process_group("gloo", f"tcp://127.0.0.1:{free_port()}", rank=0, world_size=1)
    address = ("127.0.0.1", 8080)
    if sys.argv[3] == "0":
        _connection = socket.create_server(address).accept()
    else:
        while (_connection := socket.socket()).connect_ex(address):
            time.sleep(0.1)
    work(folder)


if __name__ == "__main__":
    place, how = [word for word in sys.argv[1:] if not word.startswith("--local_rank")][:2]
    globals()[how](place)
