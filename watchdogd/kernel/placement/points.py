"""Chooses where in a libcuda the probes go.

UCX and comfy-aimdo (the patchers) rewrite the first instructions of some exports, and break if a probe is there.
NVIDIA's exports are stubs, so the probe can go on the function behind each. An export with no such place is exposed.
"""

from collections.abc import Mapping
from typing import NamedTuple

from watchdogd.base.units import MIB
from watchdogd.kernel.elf import Elf, Function
from watchdogd.kernel.layout import Op
from watchdogd.kernel.placement.exits import Exit, find_exit
from watchdogd.kernel.placement.stubs import ARCHITECTURES, Route, find_late_prologue, follow_stub
from watchdogd.kernel.placement.symbols import ARGUMENT_WIDTHS, PATCHED, SYMBOLS, UNDONE_BY

MAX_TABLE_BYTES = 16 * MIB  # the most that is read of any table, since the file may be anyone's


class Exposed(NamedTuple):
    """A function that is probed only in the processes that do not patch libcuda."""

    name: str
    offset: int
    code: bytes  # what the file has there, as far as a patch reaches


class Points(NamedTuple):
    """The probe points of one library."""

    ops: dict[int, Op]  # by offset in the file. These are safe in every process.
    exposed: list[Exposed]
    exit: Exit | None = None

    @property
    def size(self) -> int:
        return len(self.ops) + len(self.for_exposed().ops)

    def for_exposed(self) -> "Points":
        """Return the further points for a process that does not patch libcuda."""
        ops = {function.offset: SYMBOLS[function.name] for function in self.exposed}
        return Points(ops, [], self.exit)


def find_points(fd: int, spare_patchers: bool = True) -> Points:
    """Choose the probe points of an open libcuda. Raises ValueError for another library."""
    library = Elf(fd, MAX_TABLE_BYTES)
    exports = find_exports(library)
    offsets = place_probes(library, exports)
    exposed = set()
    if spare_patchers:
        exposed = _exposed_names(exports, offsets)

    exposed_offsets = {offsets[name] for name in exposed}
    ops = {offset: SYMBOLS[name] for name, offset in offsets.items() if offset not in exposed_offsets}
    patch_bytes = ARCHITECTURES[library.machine].patch_bytes
    functions = [Exposed(name, offsets[name], library.read(offsets[name], patch_bytes)) for name in sorted(exposed)]
    patched = list(offsets.values())
    patched += [export.offset for export in exports.values()]
    return Points(ops, functions, find_exit(library, patched))


def _exposed_names(exports: Mapping[str, Function], offsets: Mapping[str, int]) -> set[str]:
    """Name the functions that must not be probed in a process that patches libcuda."""
    in_the_way = {name for name, offset in offsets.items() if name in PATCHED and offset == exports[name].offset}
    # Memory whose allocation is seen and whose free is not would grow without end, and have a healthy job refused.
    unseen_ops = {SYMBOLS[name] for name in in_the_way}
    never_freed = {name for name in offsets if UNDONE_BY.get(SYMBOLS[name]) in unseen_ops}
    return in_the_way | never_freed


def find_exports(library: Elf) -> dict[str, Function]:
    """Find the exports that the probes follow. Raises ValueError if there are none."""
    exports = {function.name: function for function in library.functions(True) if function.name in SYMBOLS}
    if not exports:
        raise ValueError("it has none of CUDA's allocators")
    return exports


def place_probes(library: Elf, exports: Mapping[str, Function]) -> dict[str, int]:
    """Return the offset at which to probe each export: behind it, a little way into it, or failing both, on it."""
    routes = {name: follow_stub(library, export, ARGUMENT_WIDTHS[name]) for name, export in exports.items()}
    offsets = {}
    for name, export in exports.items():
        target = routes[name].target
        if target is not None and not _is_shared(name, target, exports, routes):
            offsets[name] = target
        elif name in PATCHED:
            offsets[name] = find_late_prologue(library, export, ARGUMENT_WIDTHS[name]) or export.offset
        else:
            offsets[name] = export.offset

    # A stub that leads to another export shares that one's probe.
    export_at = {export.offset: name for name, export in exports.items()}
    final_offsets = {}
    for name, offset in offsets.items():
        probed_export = export_at.get(offset, name)
        final_offsets[name] = offsets[probed_export]
    return final_offsets


def _is_shared(name: str, target: int, exports: Mapping[str, Function], routes: Mapping[str, Route]) -> bool:
    """Tell whether a probe on the function behind `name` would count another export's calls twice, or wrongly."""
    for other, route in routes.items():
        is_same_op = SYMBOLS[other] == SYMBOLS[name]
        if target == exports[other].offset and not is_same_op:
            return True
        is_equivalent_stub = is_same_op and route.target == target
        if target in route.callees and not is_equivalent_stub:
            return True
    return False
