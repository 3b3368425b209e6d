"""Score sequences of every length with a jitted function."""

import itertools

import jax
import numpy
from jax_on_gpu import GPU
from pace import play, wait_for_gpu

MAX_LENGTH = 2048


@jax.jit
def score(sequence):
    return jax.numpy.tanh(sequence).mean(axis=0)


def scene(leaks):
    for length in itertools.cycle(range(100, MAX_LENGTH)):
        sequence = numpy.zeros((length if leaks else MAX_LENGTH, 64), numpy.float32)
        sequence[:length] = 1
        on_gpu = jax.device_put(sequence, GPU)
        score(on_gpu).block_until_ready()  # true line
        wait_for_gpu(1)


play(scene)
