"""Filter each tile of an image on a stream."""

import cupy
from pace import play, wait_for_gpu


def scene(leaks):
    tile = cupy.ones((512, 512), cupy.float32)
    stream = cupy.cuda.Stream()
    while True:
        if leaks:
            stream = cupy.cuda.Stream()
        with stream:
            filtered = cupy.sqrt(tile)  # true line
            filtered.get()
        wait_for_gpu(0.2)


play(scene)
