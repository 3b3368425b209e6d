"""Stands in for `vllm serve`, at 1/256 of a 120 GiB host. It loads the plugins, and forks a self-sizing engine."""

import argparse
import ctypes
import os
import signal
from importlib.metadata import entry_points

from setproctitle import setproctitle

MIB = 1 << 20
LARGEST_BYTES = 192 * MIB
SPARE_BYTES = 32 * MIB


def run_engine():
    setproctitle("VLLM::EngineCore")
    cuda, context, address = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_uint64()
    assert not (cuda.cuInit(0) or cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0))
    assert not cuda.cuCtxSetCurrent(context)
    free = ctypes.c_size_t()
    assert not cuda.cuMemGetInfo_v2(ctypes.byref(free), None)
    size = min(free.value - SPARE_BYTES, LARGEST_BYTES)
    assert not cuda.cuMemAlloc_v2(ctypes.byref(address), ctypes.c_size_t(size))
    if not (result := cuda.cuMemAlloc_v2(ctypes.byref(address), ctypes.c_size_t(64 * MIB))):
        cuda.cuMemFree_v2(address)
    print("loaded, and 64 MiB more gives", result, flush=True)
    while True:
        signal.pause()


parser = argparse.ArgumentParser()
parser.add_argument("words", nargs=2)
parser.parse_args()
for plugin in entry_points(group="vllm.general_plugins"):
    plugin.load()()
if not (engine := os.fork()):
    run_engine()
signal.signal(signal.SIGTERM, lambda *_: os.kill(engine, signal.SIGTERM))
os.waitpid(engine, 0)
