"""What the demo's leaking job has in place of a neural network."""

import time

from watchdogd.demo.cuda import Cuda

MIB = 1 << 20


class Model:
    def __init__(self, cuda: Cuda) -> None:
        self._cuda = cuda

    def forward(self) -> int:
        activations = self._cuda.alloc(8 * MIB)
        time.sleep(0.1)  # the GPU's turn
        return activations
