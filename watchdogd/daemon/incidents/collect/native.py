"""Prints a native stack, as far as one can be had with no debugger and no unwind tables.

It scans the stack for words that follow a call instruction, so a stale frame can appear. It runs as its
own process, since the target's maps and files may block, and gives up its rights before it parses them.
"""

import bisect
import contextlib
import functools
import os
import re
import sys
from collections.abc import Iterable, Iterator

from watchdogd.base import proc, sandbox
from watchdogd.base.libc import MACHINE
from watchdogd.base.text import printable
from watchdogd.host.sensors.image import Code, Image
from watchdogd.kernel import elf

_SCAN_BYTES = 32768
_MAX_FRAMES = 32
_MAX_THREADS = 16
_MAX_FILES = 900  # under the usual limit of 1024 descriptors
_LONGEST_S = 60  # the most that gate.stack_deadline allows
_MAX_SYMBOL_BYTES = 8 << 20
ADDRESS_BITS = (1 << 48) - 1  # above them aarch64 keeps a signature
_X86_CALL = re.compile(
    rb"(\xe8....|\xff[\x10-\x17\xd0-\xd7]|\xff[\x14\x50-\x57].|\xff\x54..|\xff[\x15\x90-\x97]....)\Z", re.S
)


class OpenImage(Image):
    """An image whose files are opened at once, so that it can be read after the right to open them has gone."""

    def __init__(self, pid: int) -> None:
        super().__init__(pid)
        self._files: dict[str, int] = {}
        for code in self.files("")[:_MAX_FILES]:
            with contextlib.suppress(OSError, ValueError), super().opened(code) as fd:
                self._files[code.path] = os.dup(fd)

    @contextlib.contextmanager
    def opened(self, code: Code) -> Iterator[int]:
        if code.path not in self._files:
            raise ValueError("it could not be opened")
        yield self._files[code.path]


class Scanned:
    def __init__(self, image: Image) -> None:
        self._image = image
        self._functions = functools.cache(self._read_functions)
        self._is_return = functools.lru_cache(1 << 14)(
            lambda word: bool(self._mapping(word)) and self._follows_call(word)
        )

    def frames(self, sp: int, known: list[int]) -> Iterator[str]:
        for index, address in enumerate(self.callers(self._image.read(sp, _SCAN_BYTES), known)):
            if found := self.locate(address):
                name, offset, path = found
                yield f"  #{index} {name}{'+' * bool(name)}{offset:#x} ({path})"

    def callers(self, stack: bytes, known: list[int]) -> list[int]:
        words: Iterable[int] = filter(None, memoryview(stack[: len(stack) // 8 * 8]).cast("Q"))
        if MACHINE == "aarch64":
            words = (word & ADDRESS_BITS for word in words)
        return [*known, *filter(self._is_return, words)][:_MAX_FRAMES]

    def locate(self, address: int) -> tuple[str, int, str] | None:
        """Its function if that has a name, its offset in the function or else in the file, and the file."""
        if not (code := self._mapping(address)):
            return None
        offset, functions = address - code.start + code.offset, self._functions(code)
        index = bisect.bisect_right(functions, offset, key=lambda function: function.offset) - 1
        if index >= 0 and offset <= functions[index].offset + functions[index].size:
            return printable(functions[index].name), offset - functions[index].offset, code.path
        return "", offset, code.path

    def _mapping(self, address: int) -> Code | None:
        index = bisect.bisect_right(self._image.code, address, key=lambda code: code.start) - 1
        return self._image.code[index] if index >= 0 and address < self._image.code[index].end else None

    def _follows_call(self, address: int) -> bool:
        before = self._image.read(address - 8, 8)
        if MACHINE == "x86_64":
            return _X86_CALL.search(before) is not None
        instruction = int.from_bytes(before[4:], "little")
        return instruction >> 26 == 0b100101 or instruction & 0xFEFFF000 == 0xD63F0000  # bl, blr

    def _read_functions(self, code: Code) -> list[elf.Function]:
        found: list[elf.Function] = []
        with contextlib.suppress(OSError, ValueError), self._image.opened(code) as fd:
            found.extend(elf.functions(fd, False, _MAX_SYMBOL_BYTES))
        return sorted(found, key=lambda function: function.offset)


def main(pid: int, *held: int) -> None:
    sandbox.cap(_LONGEST_S)
    target = Scanned(OpenImage(pid))
    if held:
        starts = [("Allocating thread", held[0], held[1], list(held[2:]))]
    else:
        # For a thread that is asleep or stopped, this file ends with its sp and ip.
        rows = ((tid, proc.read(f"/proc/{pid}/task/{tid}/syscall").split()) for tid in proc.threads(pid))
        starts = [("Thread", tid, int(r[-2], 16), [int(r[-1], 16)]) for tid, r in rows if len(r) > 2][:_MAX_THREADS]
    if not starts:
        sys.exit("every thread is running")
    sandbox.drop_rights()
    for title, tid, sp, known in starts:
        print(f"{title} {tid} (native frames found by scanning, most recent call first):")
        print(*target.frames(sp, known), "", sep="\n")


if __name__ == "__main__":
    try:
        main(*map(int, sys.argv[1:]))
    except OSError as error:
        sys.exit(f"cannot read the process: {error.strerror}")
