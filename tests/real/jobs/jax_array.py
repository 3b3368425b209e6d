"""Put an array on the GPU with JAX, which first takes its pool."""

import json
import os
import sys

import jax
import numpy

if "GPU_WATCHDOGD_SIM_DIR" in os.environ:
    # JAX looks for the GPU in /dev, and asks NVIDIA's own cuBLAS for a version that it gives only over a real driver.
    jax._src.hardware_utils.has_visible_nvidia_gpu = lambda: True
    os.environ["JAX_SKIP_CUDA_CONSTRAINTS_CHECK"] = "1"

(gpu,) = jax.devices("cuda")
array = jax.device_put(numpy.ones(1 << 20), gpu).block_until_ready()
print(json.dumps({"pid": os.getpid(), "pool": gpu.memory_stats()["pool_bytes"]}), flush=True)
sys.stdin.readline()
