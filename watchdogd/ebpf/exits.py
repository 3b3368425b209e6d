"""Finds the instructions of libcuda's own through which a probe sends a thread out of a function."""

import itertools
import re
from collections.abc import Iterator, Mapping

from watchdogd.kernel.layout import Op
from watchdogd.kernel.libc import MACHINE
from watchdogd.sensors.elf import Elf

Exit = tuple[int, ...]
_REACH, _NEARBY, _PAGE = 1 << 26, 1 << 19, 1 << 12
# `ret`, and `jmp *%rax` or `br x17`. On x86-64 they may lie inside another instruction, since no probe is put on them.
_EXITS, _ALIGNMENT = {"x86_64": (("c3", "ffe0"), 1), "aarch64": (("c0035fd6", "20021fd6"), 4)}[MACHINE]
_PATCH_BYTES = 32  # the most that UCX or a breakpoint covers, from a function's start


def find_exit(library: Elf, patched: list[int]) -> tuple[int, ...]:
    (start, code), in_page = library.code_around(patched[0]), {at % _PAGE for at in patched}

    def usable(instruction: str, first: int, last: int) -> Iterator[int]:
        for found in re.compile(re.escape(bytes.fromhex(instruction))).finditer(code, first - start, last - start):
            at = start + found.start()
            if not (at % _ALIGNMENT or at % _PAGE in in_page or any(-4 < at - p < _PATCH_BYTES for p in patched)):
                yield at

    for jump in itertools.islice(usable(_EXITS[1], start, start + len(code)), 8):
        for back in usable(_EXITS[0], jump - _NEARBY, jump + _NEARBY):
            return back, jump
    return ()


def steering_cookies(ops: Mapping[int, Op], exits: Exit) -> list[tuple[int, int]]:
    """Each probe's offset, with its op, its place in its page and the way to the exits."""
    if len(exits) < 2 or any(abs(exits[1] - at) >= _REACH for at in ops):
        raise ValueError("it lacks two instructions that the gate needs. Switch off gate.registers")
    back, jump = exits
    way_back = (back - jump) % (2 * _NEARBY) << 44
    return [(at, op | at % _PAGE << 5 | (jump - at) % (2 * _REACH) << 17 | way_back) for at, op in ops.items()]
