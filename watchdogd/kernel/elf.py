"""Reads the symbols, code and pointers of a 64-bit ELF file. The file may be anyone's, so every read is capped."""

import functools
import itertools
import mmap
import os
import re
import struct
from collections.abc import Iterator
from typing import NamedTuple

from watchdogd.base.libc import MACHINE
from watchdogd.base.text import decode

# The formats skip the fields that are not needed. Constants are those of <elf.h>.
_FILE_HEADER = struct.Struct("<6s12xH12xQQ8xH2xH2x")
_SEGMENT_HEADER = struct.Struct("<IIQQ8xQ16x")
_SECTION_HEADER = struct.Struct("<4xI16xQQI20x")
_SYMBOL = struct.Struct("<IBxHQQ")  # its name's offset, info, section, address and size
_RELOCATION = struct.Struct("<8xIIq")  # its type, symbol and addend
_POINTER = struct.Struct("<Q")

_MAGIC = b"\x7fELF"
_64_BIT_LITTLE_ENDIAN = _MAGIC + b"\x02\x01"
_MACHINES = {"x86_64": 62, "aarch64": 183}
# The relocations that store a pointer: relative to the load address, and two kinds that are relative to a symbol.
_POINTER_RELOCATIONS = {"x86_64": (8, 1, 6), "aarch64": (1027, 257, 1025)}
_PT_LOAD = 1
_PF_X = 1
_SHT_SYMTAB = 2
_SHT_RELA = 4
_SHT_DYNSYM = 11
_SHN_UNDEF = 0
_STT_FUNC = 2
_SYMBOL_TYPE_MASK = 0xF

# Caps on what a hostile file can make us read.
_MAX_SEGMENTS = 16
_MAX_NAME_BYTES = 256
_MAX_SEARCHED_BYTES = 256 << 20
_MAX_MATCHES = 64
_MAX_CODE_BYTES = 4 << 20
_MAX_OFFSET = 1 << 62  # pread() takes a signed offset


class Function(NamedTuple):
    name: str
    offset: int  # in the file
    size: int


class Symbol(NamedTuple):
    name: str
    kind: int
    address: int
    size: int


class _Segment(NamedTuple):
    kind: int
    flags: int
    offset: int
    address: int
    size: int  # in the file

    @property
    def is_executable(self) -> bool:
        return bool(self.flags & _PF_X)


class _Section(NamedTuple):
    kind: int
    offset: int
    size: int
    link: int  # for a symbol table, the index of the section that has the names


class OtherMachine(ValueError):
    """The file is for another architecture or word size, as the 32-bit libcuda that comes with a driver is."""


class Elf:
    """An open ELF file. Raises ValueError for anything but a whole file for that machine."""

    def __init__(self, fd: int, max_table_bytes: int, machine: str = MACHINE) -> None:
        self._fd = fd
        self._max_table_bytes = max_table_bytes
        self.machine = machine
        header = self.read(0, _FILE_HEADER.size)
        magic, machine_id, segments_at, sections_at, segment_count, section_count = _FILE_HEADER.unpack(header)
        if not magic.startswith(_MAGIC):
            raise ValueError(f"it is not an ELF library for {machine}")
        if magic != _64_BIT_LITTLE_ENDIAN or machine_id != _MACHINES[machine]:
            raise OtherMachine(f"it is not an ELF library for {machine}")

        table = self.read(segments_at, segment_count * _SEGMENT_HEADER.size)
        segments = [_Segment(*fields) for fields in _SEGMENT_HEADER.iter_unpack(table)]
        loaded = [segment for segment in segments if segment.kind == _PT_LOAD]
        self._segments = loaded[:_MAX_SEGMENTS]
        table = self.read(sections_at, section_count * _SECTION_HEADER.size)
        self._sections = [_Section(*fields) for fields in _SECTION_HEADER.iter_unpack(table)]

    def read(self, offset: int, size: int) -> bytes:
        """Read exactly `size` bytes, or raise ValueError."""
        if size <= self._max_table_bytes and 0 <= offset < _MAX_OFFSET:
            data = os.pread(self._fd, size, offset)
            if len(data) == size:
                return data
        raise ValueError("it is cut short, or a table in it is too large")

    def functions(self, exported_only: bool) -> Iterator[Function]:
        for symbol in self.symbols(exported_only):
            if symbol.kind != _STT_FUNC:
                continue
            offset = self._offset_of(symbol.address)
            if offset is not None:
                yield Function(symbol.name, offset, symbol.size)

    def find_functions(self, name: bytes) -> list[int]:
        """Give the offsets of the functions whose names match a regular expression: the exported ones, or else any.

        The tables are searched in place, since those of a large library take over 100 MiB.
        """
        with mmap.mmap(self._fd, 0, prot=mmap.PROT_READ) as file:
            return self._find_in(file, _SHT_DYNSYM, name) or self._find_in(file, _SHT_SYMTAB, name)

    def _find_in(self, file: mmap.mmap, section_kind: int, name: bytes) -> list[int]:
        table = self._find_section(section_kind)
        if table is None or table.link >= len(self._sections):
            return []
        strings = self._sections[table.link]
        for section in (table, strings):
            if section.size > _MAX_SEARCHED_BYTES or section.offset + section.size > len(file):
                raise ValueError("it is cut short, or a table in it is too large")

        def search(pattern: bytes, section: _Section) -> list[int]:
            matches = re.compile(pattern).finditer(file, section.offset, section.offset + section.size)
            return [match.start() - section.offset for match in itertools.islice(matches, _MAX_MATCHES)]

        offsets = []
        for name_at in search(name + b"\0", strings):
            # A row begins with its name's place, and with a byte whose low bits say that it is a function.
            for row_at in search(re.escape(struct.pack("<I", name_at)) + rb"[\x02\x12\x22]", table):
                if row_at % _SYMBOL.size == 0:
                    _, _, index, address, _ = _SYMBOL.unpack(self.read(table.offset + row_at, _SYMBOL.size))
                    offset = self.code_offset(address)
                    if index != _SHN_UNDEF and offset is not None:
                        offsets.append(offset)
        return offsets

    def symbols(self, exported_only: bool) -> Iterator[Symbol]:
        """Yield the symbols that the file defines."""
        yield from self._symbols_in(_SHT_DYNSYM)
        if not exported_only:
            yield from self._symbols_in(_SHT_SYMTAB)

    def _symbols_in(self, section_kind: int) -> Iterator[Symbol]:
        table = self._find_section(section_kind)
        if table is None or table.link >= len(self._sections):
            return
        strings = self._sections[table.link]
        names = self.read(strings.offset, strings.size)
        for name_at, info, section, address, size in _SYMBOL.iter_unpack(self._read_rows(table, _SYMBOL)):
            if section != _SHN_UNDEF:
                name, _, _ = names[name_at : name_at + _MAX_NAME_BYTES].partition(b"\0")
                yield Symbol(decode(name), info & _SYMBOL_TYPE_MASK, address, size)

    def address_of(self, offset: int, executable: bool = False) -> int:
        """Convert an offset in the file to an address. It may lie just before a segment, as a mapping's start does."""
        segments = self._loaded_segments(executable)
        segment = next(segment for segment in segments if offset < segment.offset + segment.size)
        return segment.address + offset - segment.offset

    def code_around(self, offset: int) -> tuple[int, bytes]:
        """Return the offset and the first bytes of the segment that holds `offset`. The linker puts its stubs there."""
        segment = next(segment for segment in self._segments if 0 <= offset - segment.offset < segment.size)
        return segment.offset, self.read(segment.offset, min(segment.size, _MAX_CODE_BYTES))

    def code_offset(self, address: int) -> int | None:
        """Convert an address to an offset in the file, if there is code at it."""
        return self._offset_of(address, executable=True)

    def code_at(self, address: int, size: int) -> bytes:
        """Read up to `size` bytes of code. There are none outside the executable segments."""
        offset = self.code_offset(address)
        if offset is None or offset >= _MAX_OFFSET:
            return b""
        return os.pread(self._fd, size, offset)

    def pointer_at(self, address: int) -> int:
        """Return where the pointer at `address` points once the file is loaded. Raises ValueError if not into it."""
        offset = self._offset_of(address)
        if offset is None or address >= _MAX_OFFSET:
            raise ValueError("a pointer is set only at run time")
        position = self._relocated_addresses.find(_POINTER.pack(address))
        if position >= 0 and position % _POINTER.size == 0:
            row = position // _POINTER.size
            kind, symbol, addend = _RELOCATION.unpack_from(self._relocations, row * _RELOCATION.size)
            if kind not in _POINTER_RELOCATIONS[self.machine]:
                raise ValueError("a pointer is set only at run time")
            return self._symbol_address(symbol) + int(addend)
        # A packed relocation (RELR) keeps its addend in the pointer itself.
        (pointer,) = _POINTER.unpack(self.read(offset, _POINTER.size))
        if not pointer:
            raise ValueError("a pointer is set only at run time")
        return int(pointer)

    def _symbol_address(self, index: int) -> int:
        if index == 0:  # the relocation is relative to the load address
            return 0
        table = self._find_section(_SHT_DYNSYM)
        if table is not None:
            row = self.read(table.offset + index * _SYMBOL.size, _SYMBOL.size)
            _, _, section, address, _ = _SYMBOL.unpack(row)
            if section != _SHN_UNDEF:
                return int(address)
        raise ValueError("a pointer leads to another library")

    @functools.cached_property
    def _relocations(self) -> bytes:
        table = self._find_section(_SHT_RELA)
        if table is None:
            return b""
        return self._read_rows(table, _RELOCATION)

    @functools.cached_property
    def _relocated_addresses(self) -> bytes:
        """Copy the first column of the relocations, which is quick to search."""
        words = memoryview(self._relocations).cast("Q")
        words_per_row = _RELOCATION.size // _POINTER.size
        return words[::words_per_row].tobytes()

    def _read_rows(self, table: _Section, row: struct.Struct) -> bytes:
        """Read a table, without any partial row at its end."""
        return self.read(table.offset, table.size - table.size % row.size)

    def _find_section(self, kind: int) -> _Section | None:
        for section in self._sections:
            if section.kind == kind:
                return section
        return None

    def _loaded_segments(self, executable_only: bool) -> list[_Segment]:
        if executable_only:
            return [segment for segment in self._segments if segment.is_executable]
        return self._segments

    def _offset_of(self, address: int, executable: bool = False) -> int | None:
        for segment in self._loaded_segments(executable):
            if 0 <= address - segment.address < segment.size:
                return segment.offset + address - segment.address
        return None


def functions(fd: int, exported_only: bool, max_table_bytes: int) -> Iterator[Function]:
    """Yield the functions of an open file for this machine."""
    yield from Elf(fd, max_table_bytes).functions(exported_only)
