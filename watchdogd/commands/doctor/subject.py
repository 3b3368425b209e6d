"""The worker of the self-test and of the proof. It makes the CUDA calls that each line names, and prints the result."""

import glob
import os
import sys

from watchdogd.base import libc
from watchdogd.demo.cuda import Cuda, CudaError

NOBODY = 65534
NO_LIBRARY = -1
_PR_SET_DUMPABLE = 4
# A Jetson, and some distributions, open these to one group only.
_DEVICE_FILES = ("/dev/nvidia*", "/dev/nvmap", "/dev/nvhost-*", "/dev/nvgpu/*/*", "/dev/dri/renderD*")


def _become_nobody() -> None:
    groups = {os.stat(path).st_gid for pattern in _DEVICE_FILES for path in glob.glob(pattern)}
    os.setgroups(list(groups - {0}))
    os.setgid(NOBODY)
    os.setuid(NOBODY)
    # As after an exec. Otherwise its files in /proc stay root's, and libcuda cannot name its threads.
    libc.prctl(_PR_SET_DUMPABLE, 1)


class _Calls:
    def __init__(self, cuda: Cuda) -> None:
        self._cuda = cuda
        self._blocks: list[tuple[str, int, int]] = []  # kind, address and size

    def make(self, order: str, size: int) -> None:
        """Allocate a kind of memory, or act on the newest block, or start the driver or a context."""
        cuda = self._cuda
        if order == "start":
            cuda.call("cuInit", 0)
        elif order == "context":
            cuda.init()
        elif order == "write":
            _, address, size = self._blocks[-1]
            cuda.fill(address, size)
        elif order == "free":
            kind, address, _ = self._blocks.pop()
            free = cuda.free_pinned if kind == "pinned" else cuda.free
            free(address)
        else:
            allocate = {"device": cuda.alloc, "pinned": cuda.pinned, "managed": cuda.managed}[order]
            self._blocks.append((order, allocate(size), size))


def main() -> None:
    try:
        calls = _Calls(Cuda())
    except (OSError, AttributeError):
        print(NO_LIBRARY, flush=True)
        return
    if "--unprivileged" in sys.argv:
        _become_nobody()
    print(0, flush=True)
    for line in sys.stdin:
        order, size = line.split()
        try:
            calls.make(order, int(size))
            print(0, flush=True)
        except CudaError as error:
            print(error.code, flush=True)


if __name__ == "__main__":
    main()
