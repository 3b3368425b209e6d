"""Finds the source lines of native code, in a file that has debugging information."""

import bisect
import itertools
import os
import time
from collections.abc import Collection

from elftools.dwarf.compileunit import CompileUnit
from elftools.dwarf.lineprogram import LineProgram
from elftools.elf.elffile import ELFFile

from watchdogd.base.text import decode, printable
from watchdogd.base.units import MIB
from watchdogd.kernel.elf import Elf

_MAX_DEBUG_BYTES = 64 * MIB  # it is all read at once
_MAX_PATH_CHARS = 512


def source_lines(fd: int, offsets: Collection[int], deadline: float) -> dict[int, tuple[str, int]]:
    """Give the file and line of as many of these offsets as can be found in time."""
    found: dict[int, tuple[str, int]] = {}
    try:
        with open(fd, "rb", closefd=False) as file:
            elf = ELFFile(file)
            debug_bytes = sum(part.data_size for part in elf.iter_sections() if part.name.startswith(".debug_"))
            if not 0 < debug_bytes <= _MAX_DEBUG_BYTES:
                return found
            by_address = {Elf(fd, MIB).address_of(offset, executable=True): offset for offset in offsets}
            dwarf = elf.get_dwarf_info(follow_links=False)
            ranges = dwarf.get_aranges()  # which Clang leaves out
            wanted = {ranges.cu_offset_at_addr(address) for address in by_address} if ranges else None
            for unit in dwarf.iter_CUs():
                if time.monotonic() > deadline or len(found) == len(offsets):
                    break
                if wanted is None or unit.cu_offset in wanted:
                    found.update(_lines_in(unit, by_address))
    except Exception:  # a damaged file can make the parser raise anything
        return found
    return found


def _lines_in(unit: CompileUnit, by_address: dict[int, int]) -> dict[int, tuple[str, int]]:
    program = unit.dwarfinfo.line_program_for_CU(unit)
    if not program:
        return {}
    addresses = sorted(by_address)
    found = {}
    rows = [entry.state for entry in program.get_entries() if entry.state]
    for row, following in itertools.pairwise(rows):
        if row.end_sequence or not row.line:
            continue
        first = bisect.bisect_left(addresses, row.address)
        end = bisect.bisect_left(addresses, following.address)
        for address in addresses[first:end]:
            found[by_address[address]] = (_path_of(unit, program, row.file), row.line)
    return found


def _path_of(unit: CompileUnit, program: LineProgram, number: int) -> str:
    files = list(program["file_entry"])
    folders = list(program["include_directory"])
    if program["version"] < 5:  # which counts both from 1
        files.insert(0, None)
        folders.insert(0, b"")
    built_in = unit.get_top_DIE().attributes.get("DW_AT_comp_dir")
    path = os.path.join(built_in.value if built_in else b"", folders[files[number].dir_index], files[number].name)
    return printable(decode(path))[:_MAX_PATH_CHARS]
