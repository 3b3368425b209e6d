"""Let JAX find the stand-in's GPU, and take memory as it needs it."""

import os

import jax

# JAX looks for the GPU in /dev, and asks NVIDIA's own cuBLAS for a version that it gives only over a real driver.
jax._src.hardware_utils.has_visible_nvidia_gpu = lambda: True
os.environ["JAX_SKIP_CUDA_CONSTRAINTS_CHECK"] = "1"
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
(GPU,) = jax.devices("cuda")
