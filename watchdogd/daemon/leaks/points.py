"""Where in a process's libraries the probes of each layer go."""

import enum
import os
import re
from typing import NamedTuple

from watchdogd.base.libc import MACHINE
from watchdogd.base.units import MIB
from watchdogd.daemon.leaks.layer_rules import Layer
from watchdogd.kernel import elf
from watchdogd.kernel.layout import Op
from watchdogd.kernel.placement.points import find_points


class Signature(enum.IntEnum):
    """Tells watch.c where a function has its block's address and size."""

    TORCH_REPORT = 0
    SELF_ADDRESS_SIZE = enum.auto()
    SELF_ADDRESS = enum.auto()
    ADDRESS_SIZE = enum.auto()
    FREE = enum.auto()
    FREE_RANGE = enum.auto()
    CUPY_FREE = enum.auto()
    # These need a return probe, so they must never throw: an exception that crosses one aborts the job.
    OUT_SIZE = enum.auto()
    OUT_PINNED_SIZE = enum.auto()
    OUT_PITCH = enum.auto()
    OUT_ALIGNMENT_SIZE = enum.auto()
    SIZE = enum.auto()
    SIZE_SECOND = enum.auto()
    COUNT_SIZE = enum.auto()
    RESIZE = enum.auto()
    MAPPING = enum.auto()
    SIZE_THIRD = enum.auto()
    CUPY_MALLOC = enum.auto()


_BREAKPOINT = b"\xcc" if MACHINE == "x86_64" else bytes.fromhex("a00020d4")  # the kernel's, for a uprobe
_COMPARED_BYTES = 8  # from the probe on. A shorter jump may begin as the function's own first instruction does.


class Point(NamedTuple):
    offset: int
    signature: Signature
    is_stepped: bool  # whether the kernel single-steps the instruction there, which costs a second trap
    entry: int  # the function's offset
    code: bytes  # what the file has from there to a little past the probe

    def is_intact(self, in_memory: bytes) -> bool:
        """Tell whether a process has the file's code here, with at most another probe in the same place."""
        start = self.offset - self.entry
        probed = self.code[:start] + _BREAKPOINT + self.code[start + len(_BREAKPOINT) :]
        return in_memory in (self.code, probed)

    @property
    def needs_return_probe(self) -> bool:
        return self.signature >= Signature.OUT_SIZE


# The files in which each layer's functions may be.
FILES = {
    Layer.TENSORS: r"/libc10\.so$",
    Layer.POOLS: r"/xla_cuda_plugin\.so$|/cupy/cuda/memory\.[^/]+\.so$",
    Layer.DRIVER: r"/libcuda\.so[.\d]*$",
    Layer.CPU_TENSORS: r"/libc10\.so$",
    Layer.ARRAYS: r"/(lib)?python[^/]*$",
    Layer.MALLOC: r"/lib(c|jemalloc|mimalloc|tcmalloc\w*)(-[.\d]+)?\.so[.\d]*$",
    Layer.MAPPINGS: r"/libc(-[.\d]+)?\.so[.\d]*$",
}
# By patterns for their symbols. torch and NumPy tell a profiler of each block, whether or not one runs.
_FUNCTIONS = {
    Layer.TENSORS: {rb"_ZN3c1027reportMemoryUsageToProfilerE\w+": Signature.TORCH_REPORT},
    Layer.POOLS: {
        rb"_ZN3tsl12BFCAllocator11AllocateRawEmm\w*": Signature.SIZE_THIRD,
        rb"_ZN3tsl12BFCAllocator13DeallocateRawEPv": Signature.SELF_ADDRESS,
        rb"_ZL47__pyx_f_4cupy_4cuda_6memory_10MemoryPool_malloc\w+": Signature.CUPY_MALLOC,
        rb"_ZL47__pyx_f_4cupy_4cuda_6memory_12PooledMemory_free\w+(\.constprop\.\d+)?": Signature.CUPY_FREE,
    },
    Layer.CPU_TENSORS: {
        b"_ZN3c1025ProfiledCPUMemoryReporter3NewEPvm": Signature.SELF_ADDRESS_SIZE,
        b"_ZN3c1025ProfiledCPUMemoryReporter6DeleteEPv": Signature.SELF_ADDRESS,
    },
    Layer.ARRAYS: {
        b"PyTraceMalloc_Track": Signature.SELF_ADDRESS_SIZE,
        b"PyTraceMalloc_Untrack": Signature.SELF_ADDRESS,
    },
    Layer.MALLOC: {
        b"malloc": Signature.SIZE,
        b"calloc": Signature.COUNT_SIZE,
        b"realloc": Signature.RESIZE,
        b"memalign": Signature.SIZE_SECOND,
        b"aligned_alloc": Signature.SIZE_SECOND,
        b"posix_memalign": Signature.OUT_ALIGNMENT_SIZE,
        b"free": Signature.FREE,
    },
    Layer.MAPPINGS: {b"mmap": Signature.MAPPING, b"munmap": Signature.FREE_RANGE},
}
_DRIVER_CALLS = {
    Op.ALLOC: Signature.OUT_SIZE,
    Op.ALLOC_MANAGED: Signature.OUT_SIZE,
    Op.ALLOC_PINNED: Signature.OUT_PINNED_SIZE,
    Op.ALLOC_POOL: Signature.OUT_SIZE,
    Op.ALLOC_PITCH: Signature.OUT_PITCH,
    Op.MAP: Signature.ADDRESS_SIZE,
    Op.FREE: Signature.FREE,
    Op.UNMAP: Signature.FREE_RANGE,
}
# On x86-64 the kernel emulates a `push` or a jump. This matches what may come before one, and leaves the arguments
# and the stack alone.
_BEFORE_AN_EMULATED_INSTRUCTION = re.compile(
    rb"""(
        \xf3\x0f\x1e\xfa  # endbr64
      | \x48?\x8b(\x05.{4}|\x40.|\x80.{4})  # a load into %rax
      | \x41\x89\xca  # mov %ecx, %r10d
      | \x48?[\x80\x83]\x3d.{5}  # a comparison of a variable with a constant
      | \x48?\x85[\xc0-\xff] | \x41\xf7\xc1.{4}  # a test of a register
    )*?(?=\x41?[\x50-\x57]|[\x70-\x7f\xe9\xeb]|\x0f[\x80-\x8f])""",
    re.DOTALL | re.VERBOSE,
)
_PROLOGUE_BYTES = 32
_MAX_TABLE_BYTES = MIB


def points_in(fd: int, layer: Layer) -> list[Point]:
    """List a layer's probe points in an open library. Raises OSError and ValueError."""
    if layer is Layer.DRIVER:
        ops = find_points(fd).ops.items()
        # The ledger's probes are there too, and have paid for any single step.
        return [_point(fd, offset, 0, _DRIVER_CALLS[op], False) for offset, op in ops if op in _DRIVER_CALLS]
    library = elf.Elf(fd, _MAX_TABLE_BYTES)
    signatures = {}
    for name, signature in _FUNCTIONS[layer].items():
        signatures.update(dict.fromkeys(library.find_functions(name), signature))
    return [_cheapest_point(fd, entry, signature) for entry, signature in signatures.items()]


def _cheapest_point(fd: int, entry: int, signature: Signature) -> Point:
    found = _BEFORE_AN_EMULATED_INSTRUCTION.match(os.pread(fd, _PROLOGUE_BYTES, entry))
    if found and MACHINE == "x86_64":
        return _point(fd, entry, found.end(), signature, is_stepped=False)
    return _point(fd, entry, 0, signature, is_stepped=True)


def _point(fd: int, entry: int, distance: int, signature: Signature, is_stepped: bool) -> Point:
    code = os.pread(fd, distance + _COMPARED_BYTES, entry)
    return Point(entry + distance, signature, is_stepped, entry, code)
