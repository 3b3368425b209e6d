"""What the demo's leaking job has in place of a neural network.

It stays inside the package so that the daemon treats it as a library, and names the job's own line instead.
"""

import time

from watchdogd.demo.cuda import Cuda

MIB = 1 << 20
_ACTIVATION_BYTES = 8 * MIB
_STEP_S = 0.1  # The time that a GPU would spend computing.


class Model:
    def __init__(self, cuda: Cuda) -> None:
        self._cuda = cuda

    def forward(self) -> int:
        activations = self._cuda.alloc(_ACTIVATION_BYTES)
        time.sleep(_STEP_S)
        return activations
