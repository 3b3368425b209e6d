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
    # These need a return probe, so they must never throw: an exception that crosses one aborts the job.
    OUT_SIZE = enum.auto()
    OUT_PINNED_SIZE = enum.auto()
    OUT_PITCH = enum.auto()
    OUT_ALIGNMENT_SIZE = enum.auto()
    SIZE = enum.auto()
    SIZE_SECOND = enum.auto()
    COUNT_SIZE = enum.auto()
    RESIZE = enum.auto()
    MAP_FILE = enum.auto()


class Point(NamedTuple):
    offset: int
    signature: Signature
    is_stepped: bool  # whether the kernel single-steps the instruction there, which costs a second trap

    @property
    def needs_return_probe(self) -> bool:
        return self.signature >= Signature.OUT_SIZE


# The files in which each layer's functions may be.
FILES = {
    Layer.TENSORS: r"/libc10\.so$",
    Layer.DRIVER: r"/libcuda\.so[.\d]*$",
    Layer.CPU_TENSORS: r"/libc10\.so$",
    Layer.ARRAYS: r"/(lib)?python[^/]*$",
    Layer.MALLOC: r"/lib(c|jemalloc|mimalloc|tcmalloc\w*)(-[.\d]+)?\.so[.\d]*$",
    Layer.MAPPINGS: r"/libc(-[.\d]+)?\.so[.\d]*$",
}
# torch and NumPy tell a profiler of each block that comes or goes, whether or not one runs.
_FUNCTIONS = {
    Layer.TENSORS: {
        "_ZN3c1027reportMemoryUsageToProfilerEPvlmmNS_6DeviceE": Signature.TORCH_REPORT,
        "_ZN3c1027reportMemoryUsageToProfilerEPvlllNS_6DeviceE": Signature.TORCH_REPORT,
    },
    Layer.CPU_TENSORS: {
        "_ZN3c1025ProfiledCPUMemoryReporter3NewEPvm": Signature.SELF_ADDRESS_SIZE,
        "_ZN3c1025ProfiledCPUMemoryReporter6DeleteEPv": Signature.SELF_ADDRESS,
    },
    Layer.ARRAYS: {"PyTraceMalloc_Track": Signature.SELF_ADDRESS_SIZE, "PyTraceMalloc_Untrack": Signature.SELF_ADDRESS},
    Layer.MALLOC: {
        "malloc": Signature.SIZE,
        "calloc": Signature.COUNT_SIZE,
        "realloc": Signature.RESIZE,
        "memalign": Signature.SIZE_SECOND,
        "aligned_alloc": Signature.SIZE_SECOND,
        "posix_memalign": Signature.OUT_ALIGNMENT_SIZE,
        "free": Signature.FREE,
    },
    Layer.MAPPINGS: {"mmap": Signature.MAP_FILE, "munmap": Signature.FREE_RANGE},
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
_MAX_SYMBOL_BYTES = 16 * MIB


def points_in(fd: int, layer: Layer) -> list[Point]:
    """List a layer's probe points in an open library. Raises OSError and ValueError."""
    if layer is Layer.DRIVER:
        ops = find_points(fd).ops.items()
        # The ledger's probes are there too, and have paid for any single step.
        return [Point(offset, _DRIVER_CALLS[op], False) for offset, op in ops if op in _DRIVER_CALLS]
    wanted = _FUNCTIONS[layer]
    functions = elf.functions(fd, True, _MAX_SYMBOL_BYTES)
    signatures = {function.offset: wanted[function.name] for function in functions if function.name in wanted}
    return [_cheapest_point(fd, entry, signature) for entry, signature in signatures.items()]


def _cheapest_point(fd: int, entry: int, signature: Signature) -> Point:
    found = _BEFORE_AN_EMULATED_INSTRUCTION.match(os.pread(fd, _PROLOGUE_BYTES, entry))
    if found and MACHINE == "x86_64":
        return Point(entry + found.end(), signature, is_stepped=False)
    return Point(entry, signature, is_stepped=True)
