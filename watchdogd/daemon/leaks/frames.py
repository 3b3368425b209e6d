"""Turn the stacks that the probes copied into frames."""

import ctypes
import functools
import struct

from watchdogd.base.text import decode, printable
from watchdogd.daemon.incidents.collect.native import ADDRESS_BITS, Scanned, label
from watchdogd.daemon.leaks.python import Interpreter
from watchdogd.evidence.incidents import Line
from watchdogd.host.sensors.image import Image

_HEAD = struct.Struct("2Q")  # the stack's id, and the caller's address if the stack is native
_PYTHON_FRAME = struct.Struct("2Q")  # the code object, and the position in it
_MAX_NAME_CHARS = 256  # a template's name can be far longer
# A Python frame is read at once, while its code object lives. A native one is an address, named only if it matters.
Frame = tuple[str, int, str] | int


class Frames:
    def __init__(self, image: Image, interpreter: Interpreter | None) -> None:
        self._interpreter = interpreter
        self._scanned = Scanned(image)
        self.line = functools.cache(self._line)

    def read(self, record: bytes) -> tuple[int, tuple[Frame, ...]]:
        """Return a record's stack id, and its frames with the innermost first."""
        stack_id, caller = _HEAD.unpack_from(record)
        body = record[_HEAD.size :]
        if caller or not self._interpreter:
            return stack_id, tuple(self._scanned.callers(body, [caller & ADDRESS_BITS]))
        frames = []
        for code, position in _PYTHON_FRAME.iter_unpack(body):
            if not code:
                break
            if line := self._interpreter.frame(code, position):
                frames.append((line.file, line.line, line.function))
        return stack_id, tuple(frames)

    def _line(self, frame: Frame) -> Line:
        if not isinstance(frame, int):
            return Line(*frame)
        place = self._scanned.locate(frame)
        if not place:
            return Line("?", 0, label("", frame))
        return Line(place.path, 0, label(_demangled(place.function), place.offset))


def _demangled(name: str) -> str:
    if not name.startswith("_Z"):
        return name
    demangle = ctypes.CDLL("libstdc++.so.6")["__cxa_demangle"]
    demangle.restype = ctypes.c_char_p
    readable = demangle(name.encode(), None, None, None) or name.encode()
    return printable(decode(readable))[:_MAX_NAME_CHARS]
