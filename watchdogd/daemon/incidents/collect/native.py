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
from typing import NamedTuple

from watchdogd.base import proc, sandbox
from watchdogd.base.files import read_or_empty
from watchdogd.base.libc import MACHINE
from watchdogd.base.text import printable
from watchdogd.host.sensors.image import Code, Image
from watchdogd.kernel import elf

# The target chooses its stacks and files, so the work on each is bounded.
_SCAN_BYTES = 32768
_MAX_FRAMES = 32
_MAX_THREADS = 16
_MAX_FILES = 900  # under the usual limit of 1024 descriptors
_LONGEST_S = 60  # the most that gate.stack_deadline allows
_MAX_SYMBOL_BYTES = 8 << 20
_MAX_CACHED_WORDS = 1 << 14
_WORD_BYTES = 8
ADDRESS_BITS = (1 << 48) - 1  # above them aarch64 keeps a signature
# The encodings of `call`, direct and indirect, at the end of the bytes before a return address.
_X86_CALL = re.compile(
    rb"(\xe8....|\xff[\x10-\x17\xd0-\xd7]|\xff[\x14\x50-\x57].|\xff\x54..|\xff[\x15\x90-\x97]....)\Z", re.S
)
_ARM_BL_OPCODE = 0b100101  # in the top six bits
_ARM_BLR_MASK = 0xFEFFF000  # also takes in the forms that authenticate a pointer
_ARM_BLR = 0xD63F0000


class Location(NamedTuple):
    function: str  # empty if it has no name
    offset: int  # in the function, or else in the file
    path: str


def label(function: str, offset: int) -> str:
    return f"{function}+{offset:#x}" if function else f"{offset:#x}"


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
    """Finds the return addresses on a process's stacks, and names them."""

    def __init__(self, image: Image) -> None:
        self._image = image
        self._functions = functools.cache(self._read_functions)
        self._is_return_address = functools.lru_cache(_MAX_CACHED_WORDS)(self._follows_call)

    def frames(self, sp: int, known: list[int]) -> Iterator[str]:
        """Yield a line of text for each frame of the stack at `sp`."""
        stack = self._image.read(sp, _SCAN_BYTES)
        for index, address in enumerate(self.callers(stack, known)):
            if place := self.locate(address):
                yield f"  #{index} {label(place.function, place.offset)} ({place.path})"

    def callers(self, stack: bytes, known: list[int]) -> list[int]:
        """List the `known` addresses, which come from registers, and then the return addresses in the stack."""
        whole_words = stack[: len(stack) // _WORD_BYTES * _WORD_BYTES]
        words: Iterable[int] = filter(None, memoryview(whole_words).cast("Q"))
        if MACHINE == "aarch64":
            words = (word & ADDRESS_BITS for word in words)
        return [*known, *filter(self._is_return_address, words)][:_MAX_FRAMES]

    def locate(self, address: int) -> Location | None:
        code = self._mapping(address)
        if not code:
            return None
        offset = address - code.start + code.offset
        functions = self._functions(code)
        index = bisect.bisect_right(functions, offset, key=lambda function: function.offset) - 1
        if index >= 0:
            function = functions[index]
            if offset <= function.offset + function.size:
                return Location(printable(function.name), offset - function.offset, code.path)
        return Location("", offset, code.path)

    def _mapping(self, address: int) -> Code | None:
        mappings = self._image.code
        index = bisect.bisect_right(mappings, address, key=lambda code: code.start) - 1
        if index >= 0 and address < mappings[index].end:
            return mappings[index]
        return None

    def _follows_call(self, address: int) -> bool:
        if not self._mapping(address):
            return False
        before = self._image.read(address - _WORD_BYTES, _WORD_BYTES)
        if MACHINE == "x86_64":
            return _X86_CALL.search(before) is not None
        instruction = int.from_bytes(before[4:], "little")
        return instruction >> 26 == _ARM_BL_OPCODE or instruction & _ARM_BLR_MASK == _ARM_BLR

    def _read_functions(self, code: Code) -> list[elf.Function]:
        found: list[elf.Function] = []
        with contextlib.suppress(OSError, ValueError), self._image.opened(code) as fd:
            found.extend(elf.functions(fd, False, _MAX_SYMBOL_BYTES))
        return sorted(found, key=lambda function: function.offset)


class _Thread(NamedTuple):
    title: str
    tid: int
    sp: int
    known: list[int]  # the innermost addresses, from its registers


def _resting_threads(pid: int) -> list[_Thread]:
    """List the threads that are asleep or stopped. Only for those does the `syscall` file end with the sp and ip."""
    threads = []
    for tid in proc.threads(pid):
        words = read_or_empty(f"/proc/{pid}/task/{tid}/syscall").split()
        if len(words) > 2:
            *_, sp, ip = words
            threads.append(_Thread("Thread", tid, int(sp, 16), [int(ip, 16)]))
    return threads[:_MAX_THREADS]


def main(pid: int, *held: int) -> None:
    """Print the stack of the held thread, given as its id, sp and innermost addresses, or else of every thread."""
    sandbox.cap(_LONGEST_S)
    target = Scanned(OpenImage(pid))
    if held:
        tid, sp, *known = held
        threads = [_Thread("Allocating thread", tid, sp, known)]
    else:
        threads = _resting_threads(pid)
    if not threads:
        sys.exit("every thread is running")
    sandbox.drop_rights()
    for thread in threads:
        print(f"{thread.title} {thread.tid} (native frames found by scanning, most recent call first):")
        for frame in target.frames(thread.sp, thread.known):
            print(frame)
        print()


if __name__ == "__main__":
    try:
        main(*map(int, sys.argv[1:]))
    except OSError as error:
        sys.exit(f"cannot read the process: {error.strerror}")
