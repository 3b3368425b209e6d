"""Where CPython keeps its stacks, and what a frame that the probes copied means."""

import contextlib
import copy
import functools
from collections.abc import Iterator
from typing import NamedTuple

from watchdogd.base.text import printable
from watchdogd.base.units import MIB
from watchdogd.evidence.incidents import Line
from watchdogd.host.sensors.image import Image
from watchdogd.kernel.elf import Elf

# The job's memory may hold anything, so every walk and read is bounded.
_MAX_THREADS = 4096
_MAX_CHARACTERS = 512
_MAX_LINE_TABLE_BYTES = MIB
_MAX_SYMBOL_BYTES = 16 * MIB
_NOT_PYTHONS = ("<shim>", "__init__")  # the file names of frames that the interpreter puts in for itself


class Frame(NamedTuple):
    """A frame of a stack. A native one has no line."""

    file: str
    line: int
    function: str
    owner: str = ""  # a method's class, from Python 3.11

    def as_line(self) -> Line:
        return Line(self.file, self.line, self.function)


class Offsets(NamedTuple):
    """Offsets in bytes, on both architectures. tests/real/test_leaks.py runs each version."""

    interpreters: int  # in the runtime. From 3.13 a release may move these two, and the offset is itself found there.
    threads: int  # in an interpreter
    thread_id: int  # in a thread state
    frame: tuple[int, ...]  # the pointers that lead from there to the newest frame
    in_frame: tuple[int, int, int]  # of the frame before, the code object, and the place in it
    in_code: tuple[int, int, int, int]  # of the first line, the file name, the line table and the instructions
    text: tuple[int, int]  # of the characters in a string, if it is ASCII and if not


LAYOUTS = {
    10: Offsets(32, 8, 176, (24,), (24, 32, 96), (40, 104, 120, 0), (48, 72)),
    11: Offsets(40, 16, 152, (56, 8), (48, 32, 56), (72, 112, 136, 184), (48, 72)),
    12: Offsets(40, 72, 136, (56, 0), (8, 0, 56), (68, 112, 136, 192), (40, 56)),
    13: Offsets(40, 72, 152, (72,), (8, 0, 56), (68, 112, 136, 200), (40, 56)),
    14: Offsets(40, 72, 152, (72,), (8, 0, 56), (68, 112, 136, 208), (40, 56)),
}
# Offsets that are the same in all of those versions.
NEXT_THREAD = 8  # in a thread state
_MAIN_INTERPRETER = 8  # from the runtime's `interpreters`
_FREE_THREADED = 16  # in the runtime, from 3.13
_OBJECT_TYPE = 8
_OBJECT_LENGTH = 16  # of bytes and of a string
_BYTES_DATA = 32
_STRING_STATE = 32
_FUNCTION_NAME = 8  # from a code object's file name
_QUALIFIED_NAME = 16  # likewise, from 3.11
_TAG_BITS = 0b111  # 3.14 keeps a tag in a frame's pointer to its code
_ENCODINGS = {2: "utf-16-le", 4: "utf-32-le"}  # by a string's bytes per character

# The line tables, from CPython's Objects/lnotab_notes.txt and InternalDocs/code_objects.md.
_CODE_UNIT_BYTES = 2
_NO_LINE = -128  # in 3.10
_ENTRY_START = 0x80
_ONE_LINE_FORMS = (10, 11, 12)  # which move by 0, 1 and 2 lines
_VARINT_FORMS = (13, 14)  # which give the move as a signed number
_VARINT_GOES_ON = 0x40
_VARINT_BITS = 6
_MAX_VARINT_BYTES = 6


class Unsupported(Exception):
    """The process runs a Python whose stacks cannot be read."""


class Interpreter:
    """The CPython in a process."""

    def __init__(self, image: Image, symbols: dict[str, int]) -> None:
        """Raises Unsupported."""
        self._image = image
        self._code_type = symbols.get("PyCode_Type")
        runtime = symbols["_PyRuntime"]
        minor = _minor_version(image, symbols)
        has_debug_offsets = minor >= 13
        if minor not in LAYOUTS or (has_debug_offsets and image.word(runtime + _FREE_THREADED)):
            raise Unsupported("Only native frames are given: its Python is not 3.10 to 3.14, or is free-threaded.")
        self.layout = LAYOUTS[minor]
        self._has_qualified_names = minor >= 11
        interpreters = self.layout.interpreters
        threads = self.layout.threads
        if has_debug_offsets:
            interpreters = image.word(runtime + interpreters)
            threads = image.word(runtime + threads)
        self.thread_list = image.word(runtime + interpreters + _MAIN_INTERPRETER) + threads
        self.main_thread = self._oldest_thread()
        self.frame = functools.cache(self._frame)

    def in_fork(self, image: Image) -> "Interpreter":
        """Return the same interpreter in a fork."""
        interpreter = copy.copy(self)
        interpreter._image = image
        interpreter.frame = functools.cache(interpreter._frame)
        return interpreter

    def _oldest_thread(self) -> int:
        thread = self._image.word(self.thread_list)
        for _ in range(_MAX_THREADS):
            older = self._image.word(thread + NEXT_THREAD)
            if not older:
                break
            thread = older
        return thread

    def _frame(self, code: int, position: int) -> Frame | None:
        """Read the line at a position in a code object. Return None if that is no code of the program's."""
        word = self._image.word
        _, file_name, _, _ = self.layout.in_code
        code &= ~_TAG_BITS
        if word(code + _OBJECT_TYPE) != self._code_type:
            return None
        file = self._text(word(code + file_name))
        if file in _NOT_PYTHONS:
            return None
        function = self._text(word(code + file_name + _FUNCTION_NAME))
        owner = ""
        if self._has_qualified_names:
            scopes = self._text(word(code + file_name + _QUALIFIED_NAME)).split(".")[:-1]
            if scopes and scopes[-1].isidentifier():
                owner = scopes[-1]
        return Frame(file, self._line_number(code, position), function, owner)

    def _line_number(self, code: int, position: int) -> int:
        word = self._image.word
        first_line, _, line_table, instructions = self.layout.in_code
        table_object = word(code + line_table)
        table_bytes = min(word(table_object + _OBJECT_LENGTH), _MAX_LINE_TABLE_BYTES)
        table = self._image.read(table_object + _BYTES_DATA, table_bytes)
        if instructions:  # from 3.11 the position is an address within the code object
            steps = _line_steps(table)
            offset = (position - code - instructions) % 2**32
        else:
            steps = _line_steps_of_3_10(table)
            offset = _CODE_UNIT_BYTES * position
        line = word(code + first_line, 4)
        for length, change in steps:
            line += change
            offset -= length
            if offset < 0:
                break
        return max(line, 1)

    def _text(self, address: int) -> str:
        """Read a string object."""
        length = min(self._image.word(address + _OBJECT_LENGTH), _MAX_CHARACTERS)
        state = self._image.word(address + _STRING_STATE, 1)  # bits 2 to 4 are `kind`, and bit 6 is `ascii`
        width = (state >> 2) & 0b111
        is_ascii = (state >> 6) & 1
        ascii_data, other_data = self.layout.text
        start = address + (ascii_data if is_ascii else other_data)
        data = self._image.read(start, length * width)
        return printable(data.decode(_ENCODINGS.get(width, "latin-1"), "replace"))


def find_interpreter(image: Image) -> Interpreter | None:
    """Look for CPython in libpython and in the program. Raises Unsupported."""
    candidates = [*image.files(r"/(lib)?python[^/]*$"), *image.code[:1]]
    for code in dict.fromkeys(candidates):
        with contextlib.suppress(OSError, ValueError, StopIteration), image.opened(code) as fd:
            library = Elf(fd, _MAX_SYMBOL_BYTES)
            base = code.start - library.address_of(code.offset, executable=True)
            symbols = {}
            for name, _, address, _ in library.symbols(True):
                if name.startswith(("Py", "_Py")):
                    symbols[name] = base + address
            if "_PyRuntime" in symbols:
                return Interpreter(image, symbols)
    return None


def _minor_version(image: Image, symbols: dict[str, int]) -> int:
    """Return the x of Python 3.x, or 0 before 3.10."""
    if "Py_Version" in symbols:  # new in 3.11
        return image.word(symbols["Py_Version"] + 2, 1)
    if "Py_NewRef" in symbols:  # new in 3.10
        return 10
    return 0


def _line_steps_of_3_10(table: bytes) -> Iterator[tuple[int, int]]:
    """Yield the bytes of code that each entry of a line table covers, and its change of line."""
    lengths = table[::2]
    changes = memoryview(table[1::2]).cast("b")
    for length, change in zip(lengths, changes, strict=False):
        yield length, 0 if change == _NO_LINE else change


def _line_steps(table: bytes) -> Iterator[tuple[int, int]]:
    """Yield the bytes of code that each entry of a line table covers, and its change of line, from 3.11 on."""
    for index, head in enumerate(table):
        if not head & _ENTRY_START:
            continue
        form = (head >> 3) & 0b1111
        code_units = (head & 0b111) + 1
        change = 0  # the other forms stay on the same line
        if form in _ONE_LINE_FORMS:
            change = _ONE_LINE_FORMS.index(form)
        elif form in _VARINT_FORMS:
            change = _signed_varint(table[index + 1 : index + 1 + _MAX_VARINT_BYTES])
        yield code_units * _CODE_UNIT_BYTES, change


def _signed_varint(data: bytes) -> int:
    """Decode a number that comes with its lowest bits first, and its sign in the lowest of all."""
    value = 0
    for index, byte in enumerate(data):
        value |= (byte % _VARINT_GOES_ON) << (_VARINT_BITS * index)
        if not byte & _VARINT_GOES_ON:
            break
    magnitude = value >> 1
    return -magnitude if value & 1 else magnitude
