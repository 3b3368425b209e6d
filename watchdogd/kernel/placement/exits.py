"""Finds the `ret` of libcuda's own through which a refused call leaves, and packs each probe's cookie."""

import itertools
import re
import struct
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from watchdogd.base.libc import MACHINE
from watchdogd.kernel.elf import Elf
from watchdogd.kernel.layout import Op

_RETURN = {"x86_64": b"\xc3", "aarch64": struct.pack("<I", 0xD65F03C0)}[MACHINE]
_ALIGNMENT = len(_RETURN)
_SHORT_JUMP = b"\xeb"  # on x86-64, the one other instruction that can end a function with that byte
_MAX_FUNCTIONS = 4096  # the file may be anyone's
_PATCH_BYTES = 32  # the most that UCX or a breakpoint covers, from a function's start
_PAGE_BYTES = 1 << 12

# The fields of a cookie, above the op in its lowest bits
_GUARDED_BIT = 1 << 5
_PAGE_OFFSET_SHIFT = 6
_ATTACHMENT_SHIFT = 18
_ATTACHMENTS = 1 << 14
_DISTANCE_SHIFT = 32
_DISTANCE_MASK = 0xFFFFFFFF
_REACH_BYTES = 1 << 31  # the distance to the exit is signed

# GNU_PROPERTY_AARCH64_FEATURE_1_AND, its size and its bits. Linkers put that note in the file's first page.
_ARM_FEATURES = re.compile(rb"\0\0\0\xc0\x04\0\0\0(.)", re.DOTALL)
_BTI = 1  # branch target identification


class Exit(NamedTuple):
    offset: int  # in the file
    guarded: bool = False  # by BTI


def find_exit(library: Elf, patched: list[int]) -> Exit | None:
    """Find a `ret` that no probe and no patch at these offsets covers."""
    patched_in_page = {offset % _PAGE_BYTES for offset in patched}
    for offset in itertools.chain(_function_ends(library), _any_returns(library, patched[0])):
        if offset % _ALIGNMENT:
            continue
        # A second probe on a function tells by the offset in the page that the first has sent the thread to the exit.
        if offset % _PAGE_BYTES in patched_in_page:
            continue
        is_covered = any(patch - len(_RETURN) < offset < patch + _PATCH_BYTES for patch in patched)
        if not is_covered:
            return Exit(offset, _is_guarded(library))
    return None


def _function_ends(library: Elf) -> Iterator[int]:
    """Yield each `ret` that ends an export. A signal can arrive there, and its handler must be able to unwind."""
    for function in itertools.islice(library.functions(True), _MAX_FUNCTIONS):
        if function.size <= _PATCH_BYTES:
            continue
        offset = function.offset + function.size - len(_RETURN)
        last_bytes = library.read(offset - 1, 1 + len(_RETURN))
        if last_bytes.endswith(_RETURN) and not last_bytes.startswith(_SHORT_JUMP):
            yield offset


def _any_returns(library: Elf, near: int) -> Iterator[int]:
    """Yield whatever reads as a `ret`, for a library with no such export. It may lie inside an instruction."""
    start, code = library.code_around(near)
    for found in re.finditer(re.escape(_RETURN), code):
        yield start + found.start()


def _is_guarded(library: Elf) -> bool:
    """Tell whether the library was built for aarch64's BTI."""
    features = _ARM_FEATURES.search(library.read(0, _PAGE_BYTES // 2))
    if MACHINE != "aarch64" or features is None:
        return False
    feature_bits = ord(features[1])
    return bool(feature_bits & _BTI)


def with_cookies(ops: Mapping[int, Op], exit: Exit | None, attachment: int) -> dict[int, int]:
    """Give each probe's offset its cookie, as probes/cookie.h reads it. Raises ValueError with no exit in reach."""
    cookies = {}
    for offset, op in ops.items():
        if exit is None or abs(exit.offset - offset) >= _REACH_BYTES:
            raise ValueError("it has no return instruction that the gate can use")
        cookie = int(op)
        if exit.guarded:
            cookie |= _GUARDED_BIT
        cookie |= (offset % _PAGE_BYTES) << _PAGE_OFFSET_SHIFT
        cookie |= (attachment % _ATTACHMENTS) << _ATTACHMENT_SHIFT
        cookie |= ((exit.offset - offset) & _DISTANCE_MASK) << _DISTANCE_SHIFT
        cookies[offset] = cookie
    return cookies
