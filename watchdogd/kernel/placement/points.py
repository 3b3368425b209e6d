"""Where in a libcuda the probes go: clear of the exports' first instructions, which other software rewrites."""

from collections.abc import Mapping
from typing import NamedTuple

from watchdogd.base.units import MIB
from watchdogd.kernel.elf import Elf, Function
from watchdogd.kernel.layout import Op
from watchdogd.kernel.placement.exits import Exit, find_exit
from watchdogd.kernel.placement.stubs import ARCHITECTURES, find_late_prologue, follow_stub
from watchdogd.kernel.placement.symbols import ARGUMENT_WIDTHS, PATCHED, SYMBOLS, UNDONE_BY

MAX_TABLE_BYTES = 16 * MIB


class Exposed(NamedTuple):
    """A function that is probed only in the processes that do not patch libcuda."""

    name: str
    offset: int
    code: bytes  # what the file has there, as far as a patch reaches


class Points(NamedTuple):
    ops: dict[int, Op]  # by offset in the file. These are safe in every process.
    exposed: list[Exposed]
    exit: Exit | None = None

    @property
    def size(self) -> int:
        return len(self.ops) + len(self.for_exposed().ops)

    def for_exposed(self) -> "Points":
        return Points({function.offset: SYMBOLS[function.name] for function in self.exposed}, [], self.exit)


def find_points(fd: int, spare_patchers: bool = True) -> Points:
    """Choose the probe points of an open libcuda. Raises ValueError for another library."""
    library = Elf(fd, MAX_TABLE_BYTES)
    exports = find_exports(library)
    offsets = place_probes(library, exports)
    exposed = set()
    if spare_patchers:
        exposed = {name for name in PATCHED & offsets.keys() if offsets[name] == exports[name].offset}
    # What is counted in but never out would grow without end, and have a healthy job refused.
    unseen = {SYMBOLS[name] for name in exposed}
    exposed |= {name for name in offsets if UNDONE_BY.get(SYMBOLS[name]) in unseen}

    exposed_offsets = {offsets[name] for name in exposed}
    ops = {offset: SYMBOLS[name] for name, offset in offsets.items() if offset not in exposed_offsets}
    patch_bytes = ARCHITECTURES[library.machine].patch_bytes
    functions = [Exposed(name, offsets[name], library.read(offsets[name], patch_bytes)) for name in sorted(exposed)]
    patched = [*offsets.values(), *(function.offset for function in exports.values())]
    return Points(ops, functions, find_exit(library, patched))


def find_exports(library: Elf) -> dict[str, Function]:
    exports = {function.name: function for function in library.functions(True) if function.name in SYMBOLS}
    if not exports:
        raise ValueError("it has none of CUDA's allocators")
    return exports


def place_probes(library: Elf, exports: Mapping[str, Function]) -> dict[str, int]:
    """Return the offset at which to probe each export: behind it, a little way into it, or failing both, on it."""
    routes = {name: follow_stub(library, export, ARGUMENT_WIDTHS[name]) for name, export in exports.items()}
    names_by_offset = {export.offset: name for name, export in exports.items()}

    def is_shared(name: str, target: int) -> bool:
        """A probe there would count another export's calls a second time, or as the wrong kind."""
        for other, route in routes.items():
            is_alike = SYMBOLS[other] == SYMBOLS[name]
            if target == exports[other].offset and not is_alike:
                return True
            if target in route.callees and not (is_alike and route.target == target):
                return True
        return False

    offsets = {}
    for name, export in exports.items():
        target = routes[name].target
        if target is not None and not is_shared(name, target):
            offsets[name] = target
        elif name in PATCHED and (prologue := find_late_prologue(library, export, ARGUMENT_WIDTHS[name])):
            offsets[name] = prologue
        else:
            offsets[name] = export.offset
    # A stub for another export shares that one's probe.
    return {name: offsets[names_by_offset.get(offset, name)] for name, offset in offsets.items()}
