"""A JAX loop within the pool that JAX takes at its start. Each line of input is `leaks` or `healthy`."""

import json
import os
import select
import sys
import time
from collections import deque

import jax
import numpy

if "GPU_WATCHDOGD_SIM_DIR" in os.environ:  # as in jax_array.py
    jax._src.hardware_utils.has_visible_nvidia_gpu = lambda: True
    os.environ["JAX_SKIP_CUDA_CONSTRAINTS_CHECK"] = "1"

(gpu,) = jax.devices("cuda")
batch = numpy.ones(1 << 18, numpy.float32)
while request := os.read(0, 100):
    kept = deque(maxlen=None if request.strip() == b"leaks" else 4)
    print(json.dumps({"pid": os.getpid()}), flush=True)
    while not select.select([sys.stdin], [], [], 0)[0]:
        jax.device_put(numpy.ones(1 << 20, numpy.float32), gpu).block_until_ready()
        kept.append(jax.device_put(batch, gpu))  # kept
        time.sleep(0.02)
