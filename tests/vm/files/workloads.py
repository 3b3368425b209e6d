"""The guest's jobs, run as `workloads.py NAME [NUMBER...]`. Each prints how its work ended, and then answers pings."""

import ctypes
import mmap
import os
import random
import select
import subprocess
import sys
import time

from tests.cuda import Cuda, CudaError, Properties

MIB = 1 << 20
COMPILER = """
import sys, time
print(flush=True); sys.stdin.readline(); trees = []
for _ in range(200):
    trees.append(b"x" * (1 << 20)); time.sleep(0.04)
"""


def left_share():
    with open("/proc/meminfo") as file:
        total, _, available = (int(next(file).split()[1]) for _ in range(3))
    return available / total


def meminfo_kib(name):
    with open("/proc/meminfo") as file:
        return next(int(line.split()[1]) for line in file if line.startswith(f"{name}:"))


def load_until(cuda, share):
    while (left := left_share()) > share:
        cuda.alloc(32 * MIB if left > share + 0.05 else MIB)


def database(_, mib):
    return b"x" * (mib * MIB)


def hoarder(_, mib):
    return [b"x" * MIB for _ in range(mib)]


def server(cuda, mib):
    cuda.alloc(mib * MIB)


def one_call(cuda):
    cuda.alloc(400 * 10**9)


def burst(cuda):
    while True:
        cuda.alloc(16 * MIB)


def chunks(cuda):
    address = cuda.reserve(1 << 36)
    while True:
        cuda.map(address, 2 * MIB, cuda.get("cuMemCreate", 2 * MIB, ctypes.byref(Properties(1, 0, 1, 0)), 0))
        address += 2 * MIB


def leak(cuda):
    load_until(cuda, 0.12)
    while True:
        cuda.alloc(MIB // 2)
        time.sleep(0.05)


def drip(cuda):
    while True:
        cuda.alloc(MIB // 16)
        time.sleep(0.05)


def compilers(cuda):
    """Together they want 1.6 GiB at once, so this returns only when some have been killed."""
    cuda.alloc(32 * MIB)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    children = [subprocess.Popen([sys.executable, "-S", "-c", COMPILER], **pipes) for _ in range(8)]
    for child in children:
        child.stdout.readline()
    for child in children:
        child.stdin.write(b"\n")
    for child in children:
        child.wait()


def managed(cuda):
    address = cuda.managed(1 << 36)
    while True:
        cuda.touch(address, 2 * MIB)
        address += 2 * MIB
        time.sleep(0.01)


def queued_kernel(cuda, mib, mib_per_s):
    cuda.touch(cuda.managed(1 << 36), mib * MIB, mib_per_s * MIB)


def shared_loader(_, mib, locked):
    blocks = []
    for _ in range(mib // 2):
        blocks.append(block := mmap.mmap(-1, 2 * MIB))
        block.write(bytes(2 * MIB))
        assert not locked or ctypes.CDLL(None).mlock(ctypes.byref(ctypes.c_char.from_buffer(block)), 2 * MIB) == 0
        time.sleep(0.02)
    return blocks


def staged_load(cuda, staging_mib, weights_mib):
    """Reads weights into host memory, copies them to the GPU piece by piece, and only then lets go."""
    staging = [os.urandom(4096) * 256 for _ in range(staging_mib)]
    for done in range(0, weights_mib, 16):
        cuda.alloc(16 * MIB)
        for piece in staging[done : done + 16]:
            piece[::4096]


def checkpoint_load(cuda, shards, mapped):
    """Copies each shard of a checkpoint to the GPU in pieces, and notes the least MemFree at any of those calls."""
    least_free_kib = meminfo_kib("MemFree")
    for number in range(shards):
        with open(f"/home/worker/shard{number}", "rb", buffering=0) as file:
            source = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) if mapped else file
            while piece := source.read(2 * MIB):
                least_free_kib = min(least_free_kib, meminfo_kib("MemFree"))
                cuda.alloc(len(piece))
                time.sleep(0.05)  # a Spark's disk reads its RAM's size in 20 s
    print("least free", least_free_kib >> 10, flush=True)


def steps(cuda, *mibs):
    for mib in mibs:
        cuda.alloc(mib * MIB)
        time.sleep(3)


def fast_load(cuda):
    load_until(cuda, 0.08)


def full_server(cuda):
    load_until(cuda, 0.04)
    for _ in range(100):
        cuda.free(cuda.alloc(MIB // 4))
        time.sleep(0.05)


def thrasher(cuda):
    """Leaves too little page cache for the data that it keeps reading, and goes on allocating."""
    with open("/home/worker/dataset", "rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
        load_until(cuda, 0.15)
        order, due = random.Random(9), 0
        while True:
            if not data[order.randrange(len(data))] and time.monotonic() > due:
                due = time.monotonic() + 1
                cuda.alloc(MIB // 2)


def serve():
    """Takes a few fresh pages all the time, as any live service does."""
    while True:
        if not select.select([sys.stdin], [], [], 0.25)[0]:
            with mmap.mmap(-1, MIB // 16, mmap.MAP_PRIVATE) as scratch:
                scratch.write(bytes(MIB // 16))
        elif sys.stdin.readline():
            print("alive", flush=True)
        else:
            return


def main(name, *numbers):
    cuda = None
    if name != "database":
        cuda = Cuda()
        cuda.init()
    print("pid", os.getpid(), flush=True)
    try:
        kept = globals()[name](cuda, *map(int, numbers))
        print("outcome done", flush=True)
    except CudaError as error:
        kept = print("outcome error", error.code, flush=True)
    serve()
    return kept


if __name__ == "__main__":
    main(*sys.argv[1:])
