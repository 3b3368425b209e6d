"""Function symbols, code and pointers of a 64-bit ELF file. The file may be anyone's, so every read is capped."""

import functools
import os
import struct
from collections.abc import Iterator
from typing import NamedTuple

from watchdogd.base.libc import MACHINE
from watchdogd.base.text import decode

_MACHINES = {"x86_64": 62, "aarch64": 183}
# The relocations that store a pointer: relative to the load address, and two kinds that are relative to a symbol.
_POINTER_RELOCATIONS = {"x86_64": (8, 1, 6), "aarch64": (1027, 257, 1025)}
_MAGIC = b"\x7fELF"
_64_BIT_LITTLE_ENDIAN = _MAGIC + b"\x02\x01"
_RELOCATION = struct.Struct("<8xIIq")  # its type, symbol and addend
_SYMBOL = struct.Struct("<IBxHQQ")
_SYMTAB, _RELA, _DYNSYM, _LOAD, _FUNCTION, _EXECUTABLE = 2, 4, 11, 1, 2, 1
_CODE_BYTES = 4 << 20


class Function(NamedTuple):
    name: str
    offset: int  # in the file
    size: int


class _Segment(NamedTuple):
    flags: int
    offset: int
    address: int
    size: int


class OtherMachine(ValueError):
    """The file is for another architecture or word size, as the 32-bit libcuda that comes with a driver is."""


class Elf:
    """Raises ValueError for anything but a whole ELF file for that machine."""

    def __init__(self, fd: int, max_table_bytes: int, machine: str = MACHINE) -> None:
        self._fd = fd
        self._max_bytes = max_table_bytes
        self.machine = machine
        magic, machine_id, segments_at, sections_at, segment_count, section_count = struct.unpack(
            "<6s12xH12xQQ8xH2xH2x", self.read(0, 64)
        )
        if not magic.startswith(_MAGIC):
            raise ValueError(f"it is not an ELF library for {machine}")
        if magic != _64_BIT_LITTLE_ENDIAN or machine_id != _MACHINES[machine]:
            raise OtherMachine(f"it is not an ELF library for {machine}")
        headers = struct.iter_unpack("<IIQQ8xQ16x", self.read(segments_at, segment_count * 56))
        self._segments = [_Segment(*header[1:]) for header in headers if header[0] == _LOAD][:16]
        self._sections = list(struct.iter_unpack("<4xI16xQQI20x", self.read(sections_at, section_count * 64)))

    def read(self, offset: int, size: int) -> bytes:
        if size > self._max_bytes or offset >> 62 or len(data := os.pread(self._fd, size, offset)) != size:
            raise ValueError("it is cut short, or a table in it is too large")
        return data

    def functions(self, exported_only: bool) -> Iterator[Function]:
        for name, kind, address, size in self.symbols(exported_only):
            if kind == _FUNCTION and (offset := self._offset_of(address)) is not None:
                yield Function(name, offset, size)

    def symbols(self, exported_only: bool) -> Iterator[tuple[str, int, int, int]]:
        """The name, type, address and size of each that the file defines."""
        for wanted in (_DYNSYM,) if exported_only else (_DYNSYM, _SYMTAB):
            table = self._section(wanted)
            if not table or table[3] >= len(self._sections):
                continue
            names = self.read(*self._sections[table[3]][1:3])
            rows = _SYMBOL.iter_unpack(self.read(table[1], table[2] // _SYMBOL.size * _SYMBOL.size))
            for name, info, section, address, size in rows:
                if section:
                    yield decode(names[name : name + 256].partition(b"\0")[0]), info & 15, address, size

    def address_of(self, offset: int, executable: bool = False) -> int:
        """A mapping of code starts at a page, which may be before its segment does."""
        fits = (s for s in self._segments if offset < s.offset + s.size and s.flags & _EXECUTABLE >= executable)
        return next(s.address + offset - s.offset for s in fits)

    def code_around(self, offset: int) -> tuple[int, bytes]:
        """The start of the segment that holds it, where the linker puts its stubs, and the first bytes from there."""
        segment = next(s for s in self._segments if 0 <= offset - s.offset < s.size)
        return segment.offset, self.read(segment.offset, min(segment.size, _CODE_BYTES))

    def code_offset(self, address: int) -> int | None:
        return self._offset_of(address, _EXECUTABLE)

    def code_at(self, address: int, size: int) -> bytes:
        """Read up to `size` bytes of code. There are none outside the executable segments."""
        offset = self.code_offset(address)
        if offset is None or offset >> 62:
            return b""
        return os.pread(self._fd, size, offset)

    def pointer_at(self, address: int) -> int:
        """Return where the pointer at `address` points once the file is loaded. Raises ValueError if not into it."""
        offset = self._offset_of(address)
        if offset is None or address >> 62:
            raise ValueError("a pointer is set only at run time")
        row, misalignment = divmod(self._relocated_addresses.find(struct.pack("<Q", address)), 8)
        if not misalignment:
            kind, symbol, addend = _RELOCATION.unpack_from(self._relocations, row * _RELOCATION.size)
            if kind not in _POINTER_RELOCATIONS[self.machine]:
                raise ValueError("a pointer is set only at run time")
            return self._symbol_address(symbol) + int(addend)
        # A packed relocation (RELR) keeps its addend in the pointer itself.
        if pointer := int.from_bytes(self.read(offset, 8), "little"):
            return pointer
        raise ValueError("a pointer is set only at run time")

    def _symbol_address(self, index: int) -> int:
        if not index:
            return 0
        if table := self._section(_DYNSYM):
            _, _, section, address, _ = _SYMBOL.unpack(self.read(table[1] + index * _SYMBOL.size, _SYMBOL.size))
            if section:
                return int(address)
        raise ValueError("a pointer leads to another library")

    @functools.cached_property
    def _relocations(self) -> bytes:
        table = self._section(_RELA)
        if not table:
            return b""
        return self.read(table[1], table[2] // _RELOCATION.size * _RELOCATION.size)

    @functools.cached_property
    def _relocated_addresses(self) -> bytes:
        """The table's first column, which is quick to search."""
        return memoryview(self._relocations).cast("Q")[::3].tobytes()

    def _section(self, kind: int) -> tuple[int, ...] | None:
        return next((section for section in self._sections if section[0] == kind), None)

    def _offset_of(self, address: int, flags: int = 0) -> int | None:
        within = (s for s in self._segments if s.flags & flags == flags and 0 <= address - s.address < s.size)
        return next((s.offset + address - s.address for s in within), None)


def functions(fd: int, exported_only: bool, max_table_bytes: int) -> Iterator[Function]:
    yield from Elf(fd, max_table_bytes).functions(exported_only)
