"""Allocates as many MiB as each line of its input says, and prints CUDA's result, or else its MemTotal."""

import sys

from watchdogd.demo.cuda import Cuda, CudaError

cuda = Cuda()
cuda.init()
print("ready", flush=True)
for line in sys.stdin:
    if line == "meminfo\n":
        with open("/proc/meminfo") as file:
            print(file.readline(), flush=True)
        continue
    try:
        cuda.alloc(int(line) << 20)
        print("result 0", flush=True)
    except CudaError as error:
        print("result", error.code, flush=True)
