"""A process's memory and mapped files, read from outside. Anything in them may be damaged or made up."""

import contextlib
import os
import re
from collections.abc import Iterator
from typing import NamedTuple

from watchdogd.base import proc
from watchdogd.base.text import decode, printable

_MAPPING = re.compile(rb"^(\w+)-(\w+) ..x. (\w+) \S+ \d+ +(/.*?)(?: \(deleted\))?$", re.MULTILINE)


class Code(NamedTuple):
    start: int
    end: int
    offset: int
    path: str


class Image:
    def __init__(self, pid: int) -> None:
        self._task = proc.live_thread(pid)
        self._memory = os.open(f"/proc/{self._task}/mem", os.O_RDONLY)
        with open(f"/proc/{self._task}/maps", "rb") as maps:
            rows = _MAPPING.findall(maps.read())
        self.code = [Code(int(a, 16), int(b, 16), int(at, 16), printable(decode(path))) for a, b, at, path in rows]

    def read(self, address: int, size: int) -> bytes:
        try:
            return os.pread(self._memory, size, address)
        except (OSError, OverflowError):
            return b""

    def word(self, address: int, size: int = 8) -> int:
        return int.from_bytes(self.read(address, size), "little")

    def files(self, pattern: str) -> list[Code]:
        """One mapping of each file whose path matches."""
        return list({code.path: code for code in self.code if re.search(pattern, code.path)}.values())

    @contextlib.contextmanager
    def opened(self, code: Code) -> Iterator[int]:
        """The very file that is mapped, in whatever container, and even if it has been replaced."""
        if not os.path.isfile(path := f"/proc/{self._task}/map_files/{code.start:x}-{code.end:x}"):
            raise ValueError("it is no plain file")
        with open(path, "rb") as file:
            yield file.fileno()
