"""Finds the `ret` of libcuda's own through which a refused call leaves, and packs each probe's cookie."""

import itertools
import re
import struct
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from watchdogd.base.libc import MACHINE
from watchdogd.kernel.elf import Elf
from watchdogd.kernel.layout import Op

_RETURN, _ALIGNMENT = {"x86_64": (b"\xc3", 1), "aarch64": (struct.pack("<I", 0xD65F03C0), 4)}[MACHINE]
_SHORT_JUMP = b"\xeb"  # on x86-64, the one other instruction that can end a function with that byte
_MOST_FUNCTIONS = 4096
_PATCH_BYTES = 32  # the most that UCX or a breakpoint covers, from a function's start
_PAGE_BYTES = 1 << 12
_ATTACHMENTS = 1 << 14
_REACH_BYTES = 1 << 31
# GNU_PROPERTY_AARCH64_FEATURE_1_AND, its size and its bits. Linkers put that note in the file's first page.
_ARM_FEATURES = re.compile(rb"\0\0\0\xc0\x04\0\0\0(.)", re.DOTALL)
_BTI = 1


class Exit(NamedTuple):
    offset: int  # in the file
    guarded: bool = False  # by BTI


def find_exit(library: Elf, patched: list[int]) -> Exit | None:
    """Find a `ret` that no probe and no patch at these offsets covers."""
    in_page = {offset % _PAGE_BYTES for offset in patched}
    for offset in itertools.chain(_function_ends(library), _any_returns(library, patched[0])):
        # A second probe tells by the place in the page that the first has sent the thread here.
        if offset % _ALIGNMENT or offset % _PAGE_BYTES in in_page:
            continue
        if not any(-len(_RETURN) < offset - patch < _PATCH_BYTES for patch in patched):
            return Exit(offset, _is_guarded(library))
    return None


def _function_ends(library: Elf) -> Iterator[int]:
    """Yield each `ret` that ends an export. A signal can arrive there, and its handler must be able to unwind."""
    for function in itertools.islice(library.functions(True), _MOST_FUNCTIONS):
        offset = function.offset + function.size - len(_RETURN)
        if function.size > _PATCH_BYTES:
            before = library.read(offset - 1, 1 + len(_RETURN))
            if before.endswith(_RETURN) and not before.startswith(_SHORT_JUMP):
                yield offset


def _any_returns(library: Elf, near: int) -> Iterator[int]:
    """Yield whatever reads as a `ret`, for a library with no such export. It may lie inside an instruction."""
    start, code = library.code_around(near)
    for found in re.finditer(re.escape(_RETURN), code):
        yield start + found.start()


def _is_guarded(library: Elf) -> bool:
    features = _ARM_FEATURES.search(library.read(0, _PAGE_BYTES // 2))
    return MACHINE == "aarch64" and features is not None and bool(features[1][0] & _BTI)


def with_cookies(ops: Mapping[int, Op], exit: Exit | None, attachment: int) -> dict[int, int]:
    """Give each probe's offset its cookie, as probes/cookie.h reads it. Raises ValueError with no exit in reach."""
    cookies = {}
    for offset, op in ops.items():
        if exit is None or abs(exit.offset - offset) >= _REACH_BYTES:
            raise ValueError("it has no return instruction that the gate can use")
        cookie = op | exit.guarded << 5
        cookie |= offset % _PAGE_BYTES << 6
        cookie |= attachment % _ATTACHMENTS << 18
        cookie |= (exit.offset - offset) % (2 * _REACH_BYTES) << 32
        cookies[offset] = cookie
    return cookies
