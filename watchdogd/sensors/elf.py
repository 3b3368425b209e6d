"""Function symbols of a 64-bit ELF file. The file may be anyone's, so every read is capped."""

import os
import struct
from collections.abc import Iterator
from typing import NamedTuple

from watchdogd.kernel.libc import MACHINE
from watchdogd.text import decode

_MACHINE = {"x86_64": 62, "aarch64": 183}[MACHINE]
_SYMTAB, _DYNSYM, _LOAD, _FUNCTION = 2, 11, 1, 2


class Function(NamedTuple):
    name: str
    offset: int  # in the file
    size: int


def functions(fd: int, exported_only: bool, max_table_bytes: int) -> Iterator[Function]:
    """Raises ValueError for anything but a whole ELF file of this machine's kind."""

    def read(offset: int, size: int) -> bytes:
        if size > max_table_bytes or offset >> 62 or len(data := os.pread(fd, size, offset)) != size:
            raise ValueError("it is cut short, or a table in it is too large")
        return data

    magic, machine, segments_at, sections_at, segment_count, section_count = struct.unpack(
        "<6s12xH12xQQ8xH2xH2x", read(0, 64)
    )
    if magic != b"\x7fELF\x02\x01" or machine != _MACHINE:
        raise ValueError(f"it is not an ELF library for {MACHINE}")
    headers = struct.iter_unpack("<I4xQQ8xQ16x", read(segments_at, segment_count * 56))
    segments = [header[1:] for header in headers if header[0] == _LOAD][:16]
    sections = list(struct.iter_unpack("<4xI16xQQI20x", read(sections_at, section_count * 64)))
    for wanted in (_DYNSYM,) if exported_only else (_DYNSYM, _SYMTAB):
        table = next((section for section in sections if section[0] == wanted), None)
        if not table or table[3] >= len(sections):
            continue
        names = read(*sections[table[3]][1:3])
        for name, info, section, address, size in struct.iter_unpack("<IBxHQQ", read(table[1], table[2] // 24 * 24)):
            if section and info & 15 == _FUNCTION:
                for offset, start, length in segments:
                    if start <= address < start + length:
                        text = names[name : name + 256].partition(b"\0")[0]
                        yield Function(decode(text), address - start + offset, size)
