"""The program that makes the CUDA calls of the self-test and of the proof.

It first prints whether libcuda loaded. Then it reads lines of `OPERATION SIZE`, and prints CUDA's result for each.
"""

import glob
import os
import sys
from typing import NamedTuple

from watchdogd.base import libc
from watchdogd.demo.cuda import Cuda, CudaError

SUCCESS = 0
NO_LIBRARY = -1
_NOBODY = 65534
_PR_SET_DUMPABLE = 4
# A Jetson, and some distributions, open these to one group only.
_DEVICE_FILES = ("/dev/nvidia*", "/dev/nvmap", "/dev/nvhost-*", "/dev/nvgpu/*/*", "/dev/dri/renderD*")


def _become_nobody() -> None:
    """Give up root, and keep only the groups that open the GPU's device files."""
    groups = set()
    for pattern in _DEVICE_FILES:
        for path in glob.glob(pattern):
            groups.add(os.stat(path).st_gid)
    groups.discard(0)
    os.setgroups(list(groups))
    os.setgid(_NOBODY)
    os.setuid(_NOBODY)
    # As after an exec. Otherwise our files in /proc stay root's, and libcuda cannot name its threads.
    libc.prctl(_PR_SET_DUMPABLE, 1)


class _Block(NamedTuple):
    kind: str
    address: int
    size: int


def _perform(cuda: Cuda, blocks: list[_Block], operation: str, size: int) -> None:
    """Start the driver or a context, write or free the newest block, or allocate a block of the kind named."""
    if operation == "start":
        cuda.call("cuInit", 0)
    elif operation == "context":
        cuda.init()
    elif operation == "write":
        block = blocks[-1]
        cuda.fill(block.address, block.size)
    elif operation == "free":
        block = blocks.pop()
        if block.kind == "pinned":
            cuda.free_pinned(block.address)
        else:
            cuda.free(block.address)
    else:
        allocators = {"device": cuda.alloc, "pinned": cuda.pinned, "managed": cuda.managed}
        address = allocators[operation](size)
        blocks.append(_Block(operation, address, size))


def main() -> None:
    try:
        cuda = Cuda()
    except (OSError, AttributeError):  # no libcuda, or one that lacks a function
        print(NO_LIBRARY, flush=True)
        return
    if "--unprivileged" in sys.argv:
        _become_nobody()
    print(SUCCESS, flush=True)

    blocks: list[_Block] = []
    for line in sys.stdin:
        operation, size = line.split()
        try:
            _perform(cuda, blocks, operation, int(size))
            print(SUCCESS, flush=True)
        except CudaError as error:
            print(error.code, flush=True)


if __name__ == "__main__":
    main()
