"""The allocators that a watch follows. One often takes its memory from another, so they lie in layers."""

import enum

from watchdogd.base.units import KIB
from watchdogd.evidence.leaks import Memory

SAMPLE_BYTES = 32 * KIB  # as in watch.c. A smaller block that is sampled stands for this much.
PAGE_STRIDE_BYTES = 128 * KIB


class Layer(enum.IntEnum):
    """An allocator, by its number in watch.c."""

    TENSORS = 0
    POOLS = enum.auto()  # JAX's and CuPy's
    DRIVER = enum.auto()
    CPU_TENSORS = enum.auto()
    ARRAYS = enum.auto()
    MALLOC = enum.auto()
    MAPPINGS = enum.auto()
    PAGES = enum.auto()


# Each kind of memory has levels, from the top, and the layers in one level take no memory from each other.
# A pool asks the layer below for more when any line finds it empty,
# so a lower layer may name an innocent line. It is heard only about growth that those above it do not explain.
LEVELS: dict[Memory, list[tuple[Layer, ...]]] = {
    "gpu": [(Layer.TENSORS, Layer.POOLS), (Layer.DRIVER,)],
    "host": [(Layer.CPU_TENSORS, Layer.ARRAYS), (Layer.MALLOC,), (Layer.PAGES,)],
    "shared": [(Layer.MAPPINGS,)],
}
ALLOCATORS = {
    Layer.TENSORS: "torch",
    Layer.POOLS: "pool",
    Layer.DRIVER: "cuda",
    Layer.CPU_TENSORS: "torch",
    Layer.ARRAYS: "numpy",
    Layer.MALLOC: "malloc",
    Layer.MAPPINGS: "mmap",
    Layer.PAGES: "pages",
}
ALWAYS_ON = (Layer.DRIVER, Layer.PAGES)  # their probes cost little beside the calls and faults themselves
ON_DEMAND = (Layer.MALLOC, Layer.MAPPINGS)  # in libc, and so probed only for growth that nothing else explains
SAMPLED = (Layer.TENSORS, Layer.CPU_TENSORS, Layer.ARRAYS, Layer.MALLOC)
RANGES = (Layer.DRIVER, Layer.MAPPINGS)  # in which one call can unmap several blocks
