"""Turns the stacks that the probes copied into frames."""

import ctypes
import functools
import struct

from watchdogd.base.text import decode, printable
from watchdogd.daemon.incidents.collect.native import ADDRESS_BITS, Scanned
from watchdogd.daemon.leaks.python import Interpreter
from watchdogd.evidence.incidents import Line
from watchdogd.host.sensors.image import Image

_HEAD = struct.Struct("2Q")
# A Python frame is read at once, while its code object lives. A native one is an address, named only if it matters.
Frame = tuple[str, int, str] | int


class Frames:
    def __init__(self, image: Image, interpreter: Interpreter | None) -> None:
        self._interpreter, self._scanned = interpreter, Scanned(image)
        self.line = functools.cache(self._line)

    def read(self, record: bytes) -> tuple[int, tuple[Frame, ...]]:
        """The stack's id, and its frames with the innermost first."""
        (number, caller), words = _HEAD.unpack_from(record), record[_HEAD.size :]
        if caller or not self._interpreter:
            return number, tuple(self._scanned.callers(words, [caller & ADDRESS_BITS]))
        found = []
        for code, position in struct.iter_unpack("2Q", words):
            if not code:
                break
            if frame := self._interpreter.frame(code, position):
                found.append((frame.file, frame.line, frame.function))
        return number, tuple(found)

    def _line(self, frame: Frame) -> Line:
        if not isinstance(frame, int):
            return Line(*frame)
        name, offset, path = self._scanned.locate(frame) or ("", frame, "?")
        return Line(path, 0, f"{_demangled(name)}{'+' * bool(name)}{offset:#x}")


def _demangled(name: str) -> str:
    if not name.startswith("_Z"):
        return name
    demangle = getattr(ctypes.CDLL("libstdc++.so.6"), "__cxa_demangle")
    demangle.restype = ctypes.c_char_p
    return printable(decode(demangle(name.encode(), None, None, None) or name.encode()))[:256]
