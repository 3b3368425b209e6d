"""Where CPython keeps its stacks, and what a frame that the probes copied means."""

import contextlib
import functools
from collections.abc import Iterator
from typing import NamedTuple

from watchdogd.base.text import printable
from watchdogd.base.units import MIB
from watchdogd.evidence.incidents import Line
from watchdogd.host.sensors.image import Image
from watchdogd.kernel.elf import Elf

_MOST_THREADS, _MOST_CHARACTERS = 4096, 512
_NOT_PYTHONS = ("<shim>", "__init__")  # the file names of frames that the interpreter puts in for itself


class Layout(NamedTuple):
    """Offsets in bytes, on both architectures. tests/real/test_leaks.py runs each version."""

    interpreters: int  # in the runtime. From 3.13 a release may move these two, and the offset is itself found there.
    threads: int  # in an interpreter
    thread_id: int  # in a thread state
    frame: tuple[int, ...]  # the pointers that lead from there to the newest frame
    in_frame: tuple[int, int, int]  # of the frame before, the code object, and the place in it
    in_code: tuple[int, int, int, int]  # of the first line, the file name, the line table and the instructions
    text: tuple[int, int]  # of the characters in a string, if it is ASCII and if not


LAYOUTS = {
    10: Layout(32, 8, 176, (24,), (24, 32, 96), (40, 104, 120, 0), (48, 72)),
    11: Layout(40, 16, 152, (56, 8), (48, 32, 56), (72, 112, 136, 184), (48, 72)),
    12: Layout(40, 72, 136, (56, 0), (8, 0, 56), (68, 112, 136, 192), (40, 56)),
    13: Layout(40, 72, 152, (72,), (8, 0, 56), (68, 112, 136, 200), (40, 56)),
    14: Layout(40, 72, 152, (72,), (8, 0, 56), (68, 112, 136, 208), (40, 56)),
}
NEXT_THREAD = 8


class Unsupported(Exception):
    pass


class Interpreter:
    def __init__(self, image: Image, symbols: dict[str, int]) -> None:
        self._image, self._code_type, runtime = image, symbols.get("PyCode_Type"), symbols["_PyRuntime"]
        minor = image.word(symbols["Py_Version"] + 2, 1) if "Py_Version" in symbols else 10 * ("Py_NewRef" in symbols)
        if minor not in LAYOUTS or (minor >= 13 and image.word(runtime + 16)):
            raise Unsupported("Only native frames are given: its Python is not 3.10 to 3.14, or is free-threaded.")
        self.layout = LAYOUTS[minor]
        interpreters, threads = (image.word(runtime + at) if minor >= 13 else at for at in self.layout[:2])
        self.thread_list = image.word(runtime + interpreters + 8) + threads  # of the main interpreter
        self.main_thread = image.word(self.thread_list)
        for _ in range(_MOST_THREADS):
            self.main_thread = image.word(self.main_thread + NEXT_THREAD) or self.main_thread
        self.frame = functools.cache(self._frame)

    def _frame(self, code: int, position: int) -> Line | None:
        word, (first_line, names, table, instructions) = self._image.word, self.layout.in_code
        code &= ~7  # 3.14 keeps a tag there
        if word(code + 8) != self._code_type or (file := self._text(word(code + names))) in _NOT_PYTHONS:
            return None
        entries = self._image.read(word(code + table) + 32, min(word(word(code + table) + 16), MIB))
        if instructions:
            steps, offset = _locations(entries), (position - code - instructions) % 2**32
        else:
            steps, offset = _line_steps(entries), 2 * position
        line = word(code + first_line, 4)
        for length, change in steps:
            line, offset = line + change, offset - length
            if offset < 0:
                break
        return Line(file, max(line, 1), self._text(word(code + names + 8)))

    def _text(self, address: int) -> str:
        length, state = min(self._image.word(address + 16), _MOST_CHARACTERS), self._image.word(address + 32, 1)
        width, is_ascii = state >> 2 & 7, state >> 6 & 1
        data = self._image.read(address + self.layout.text[not is_ascii], length * width)
        return printable(data.decode({2: "utf-16-le", 4: "utf-32-le"}.get(width, "latin-1"), "replace"))


def find_interpreter(image: Image) -> Interpreter | None:
    """In the program or in libpython. Raises Unsupported."""
    for code in dict.fromkeys([*image.files(r"/(lib)?python[^/]*$"), *image.code[:1]]):
        with contextlib.suppress(OSError, ValueError, StopIteration), image.opened(code) as fd:
            library = Elf(fd, 16 * MIB)
            base = code.start - library.address_of(code.offset, executable=True)
            symbols = {name: base + address for name, _, address, _ in library.symbols(True) if "Py" in name[:3]}
            if "_PyRuntime" in symbols:
                return Interpreter(image, symbols)
    return None


def _line_steps(table: bytes) -> Iterator[tuple[int, int]]:
    """3.10's table, as the bytes of code that each entry covers and its change of line."""
    for length, change in zip(table[::2], memoryview(table[1::2]).cast("b"), strict=False):
        yield length, change * (change != -128)


def _locations(table: bytes) -> Iterator[tuple[int, int]]:
    """The same from 3.11, where only an entry's first byte has its top bit set."""
    for at, head in enumerate(table):
        if head & 128:
            form, change = head >> 3 & 15, 0
            if form in (13, 14):  # a signed number follows, six bits at a time
                for shift, byte in enumerate(table[at + 1 : at + 7]):
                    change |= (byte & 63) << 6 * shift
                    if not byte & 64:
                        break
                change = -(change >> 1) if change & 1 else change >> 1
            yield 2 * (head & 7) + 2, form - 10 if 10 <= form <= 12 else change
