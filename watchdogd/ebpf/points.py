"""Where in a libcuda the probes go: behind the exports, whose first instructions other software rewrites."""

from typing import NamedTuple

from watchdogd.ebpf.exits import Exit, find_exit
from watchdogd.ebpf.stubs import SLOT_READERS, STUB_BYTES
from watchdogd.ebpf.symbols import PATCHED_BY_UCX, SYMBOLS, UNDONE_BY
from watchdogd.kernel.layout import Op
from watchdogd.kernel.libc import MACHINE
from watchdogd.sensors.elf import Elf
from watchdogd.units import MIB

_MAX_TABLE_BYTES = 16 * MIB


class Points(NamedTuple):
    ops: dict[int, Op]  # by offset in the file
    unprobed: list[str]
    exit: Exit | None = None


def find_points(fd: int, spare_ucx: bool = True) -> Points:
    """An export that is no stub is probed itself, unless UCX patches it. Raises ValueError for another library."""
    library = Elf(fd, _MAX_TABLE_BYTES)
    exports = {function.name: function for function in library.functions(True) if function.name in SYMBOLS}
    if not exports:
        raise ValueError("it has none of CUDA's allocators")
    offsets = {}
    for name, (_, offset, size) in exports.items():
        slot = SLOT_READERS[MACHINE](library.read(offset, min(size, STUB_BYTES)), library.address_of(offset))
        if behind := slot and library.code_pointed_to(slot):
            offsets[name] = behind
        elif not (spare_ucx and name in PATCHED_BY_UCX):
            offsets[name] = offset
    # What is counted in but never out would grow without end, and have a healthy job refused.
    unseen = {SYMBOLS[name] for name in exports.keys() - offsets.keys()}
    offsets = {name: offset for name, offset in offsets.items() if UNDONE_BY.get(SYMBOLS[name]) not in unseen}
    ops = {offset: SYMBOLS[name] for name, offset in offsets.items()}
    patched = [*ops, *(function.offset for function in exports.values())]
    return Points(ops, sorted(exports.keys() - offsets.keys()), find_exit(library, patched))


def describe_unprobed(path: str, names: list[str]) -> tuple[str, str]:
    """The problem and its remedy."""
    return (
        f"The gate and the ledger miss {', '.join(names)} in {path}: "
        "in this release of the driver, probes there could crash a job that uses UCX.",
        "If no job here uses UCX, NIXL or Open MPI, switch off probes.spare_ucx and restart.",
    )
