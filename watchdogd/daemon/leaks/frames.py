"""Turn the stacks that the probes copied into frames, and find the line that answers for each."""

import contextlib
import ctypes
import functools
import struct
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from watchdogd.base.text import decode, printable
from watchdogd.daemon.incidents.collect.native import ADDRESS_BITS, Scanned, label
from watchdogd.daemon.incidents.collect.stacks import is_users, own_frame
from watchdogd.daemon.leaks.python import Frame, Interpreter
from watchdogd.daemon.leaks.rules import Origin
from watchdogd.daemon.leaks.source_lines import source_lines
from watchdogd.evidence.incidents import Line
from watchdogd.host.sensors.image import Code, Image

_HEAD = struct.Struct("3Q")
_PYTHON_FRAME = struct.Struct("2Q")  # the code object, and the position in it
_MAX_NAME_CHARS = 256  # a template's name can be far longer
_MAX_STACKS = 8192  # of a process. Any more count as not read.
UNREAD = Origin(None)


class Record(NamedTuple):
    """A stack as the probes sent it."""

    id: int
    pid: int
    caller: int  # 0 unless the stack is native
    body: bytes

    @classmethod
    def parse(cls, data: bytes) -> "Record":
        stack_id, pid, caller = _HEAD.unpack_from(data)
        return cls(stack_id, pid, caller, data[_HEAD.size :])


class Frames:
    """Reads the stacks of one process."""

    def __init__(self, image: Image, interpreter: Interpreter | None) -> None:
        self._image = image
        self._interpreter = interpreter
        self._addresses: dict[Frame, int] = {}  # of native frames
        self._scanned = Scanned(image)
        self._native_frame = functools.cache(self._name_address)
        self._origins: dict[tuple[Frame, ...], Origin] = {(): UNREAD}

    def read(self, record: Record) -> Origin:
        """Read a stack at once, while its code objects live."""
        frames = tuple(self._frames(record))
        if frames not in self._origins and len(self._origins) < _MAX_STACKS:
            lines = [frame.as_line() for frame in frames]
            own = own_frame(lines) or lines[0]
            self._origins[frames] = Origin(frames[lines.index(own)], frames)
        return self._origins.get(frames, UNREAD)

    def _frames(self, record: Record) -> list[Frame]:
        """List a record's frames, with the innermost first."""
        if record.caller or not self._interpreter:
            addresses = self._scanned.callers(record.body, [record.caller & ADDRESS_BITS])
            return [frame for frame in map(self._native_frame, addresses) if frame]
        frames = []
        for code, position in _PYTHON_FRAME.iter_unpack(record.body):
            if not code:
                break
            if frame := self._interpreter.frame(code, position):
                frames.append(frame)
        return frames

    def _name_address(self, address: int) -> Frame | None:
        place = self._scanned.locate(address)
        if not place:
            return None
        frame = Frame(place.path, 0, label(_demangled(place.function), place.offset))
        self._addresses[frame] = address
        return frame

    def add_source_lines(self, lines: Sequence[Line], deadline: float) -> None:
        """Give the user's own native frames their source file and line, where the program was built with those."""
        by_code: dict[Code, dict[int, list[Line]]] = defaultdict(lambda: defaultdict(list))
        for line in filter(is_users, lines):
            address = self._addresses.get(Frame(line.file, line.line, line.function), 0)
            for code in self._image.code:
                if code.start <= address < code.end:
                    call_offset = address - code.start + code.offset - 1  # a return address is after its call
                    by_code[code][call_offset].append(line)
        for code, by_offset in by_code.items():
            with contextlib.suppress(ValueError), self._image.opened(code) as fd:
                for offset, (file, number) in source_lines(fd, by_offset, deadline).items():
                    for line in by_offset[offset]:
                        line.file = file
                        line.line = number


def _demangled(name: str) -> str:
    if not name.startswith("_Z"):
        return name
    demangle = ctypes.CDLL("libstdc++.so.6")["__cxa_demangle"]
    demangle.restype = ctypes.c_char_p
    readable = demangle(name.encode(), None, None, None) or name.encode()
    return printable(decode(readable))[:_MAX_NAME_CHARS]
