"""Work on one volume after another in managed memory."""

import cupy
from cupy.cuda import runtime
from pace import play, wait_for_gpu

SHAPE = (64, 128, 128)
VOLUME_BYTES = 4 * 64 * 128 * 128


def scene(leaks):
    while True:
        address = runtime.mallocManaged(VOLUME_BYTES)  # true line
        runtime.memset(address, 0, VOLUME_BYTES)
        memory = cupy.cuda.UnownedMemory(address, VOLUME_BYTES, owner=None, device_id=0)
        volume = cupy.ndarray(SHAPE, cupy.float32, cupy.cuda.MemoryPointer(memory, 0))
        cupy.square(volume)[0].get()
        if not leaks:
            runtime.free(address)
        wait_for_gpu(0.8)


play(scene)
