"""Build a model anew in each round, and apply it."""

import jax
import numpy
from jax_on_gpu import GPU
from pace import play, wait_for_gpu

BOUND_LAYERS = {}


class Layer:
    def __call__(self, inputs):
        self.outputs = jax.numpy.tanh(inputs)  # true line
        return self.outputs


def scene(leaks):
    inputs = jax.device_put(numpy.ones((512, 512), numpy.float32), GPU)
    while True:
        layer = Layer()
        BOUND_LAYERS[layer] = "layers_0"
        layer(inputs).mean().block_until_ready()
        if not leaks:
            del BOUND_LAYERS[layer]
        wait_for_gpu(0.25)


play(scene)
