"""Stands in for `vllm serve`, at 1/256 of a 120 GiB host. It loads the plugins and forks an engine."""

import argparse
import ctypes
import os
import signal
from importlib.metadata import entry_points

from setproctitle import setproctitle

MIB = 1 << 20


def run_engine(fraction):
    setproctitle("VLLM::EngineCore")
    cuda, context, address = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_uint64()
    assert not (cuda.cuInit(0) or cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0))
    assert not cuda.cuCtxSetCurrent(context)
    assert not cuda.cuMemAlloc_v2(ctypes.byref(address), ctypes.c_size_t(round(fraction * 480) * MIB))
    if not (result := cuda.cuMemAlloc_v2(ctypes.byref(address), ctypes.c_size_t(64 * MIB))):
        cuda.cuMemFree_v2(address)
    print("loaded, and 64 MiB more gives", result, flush=True)
    while True:
        signal.pause()


parser = argparse.ArgumentParser()
parser.add_argument("words", nargs=2)
parser.add_argument("--gpu-memory-utilization", type=float, default=0.4)
arguments = parser.parse_args()
for plugin in entry_points(group="vllm.general_plugins"):
    plugin.load()()
if not (engine := os.fork()):
    run_engine(arguments.gpu_memory_utilization)
signal.signal(signal.SIGTERM, lambda *_: os.kill(engine, signal.SIGTERM))
os.waitpid(engine, 0)
