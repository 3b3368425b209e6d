"""Reads a process's memory and mapped files from outside. Anything in them may be damaged or made up."""

import contextlib
import copy
import os
import re
from collections.abc import Iterator
from typing import NamedTuple

from watchdogd.base import proc
from watchdogd.base.text import decode, printable

# A line of /proc/PID/maps for an executable mapping of a file: its start, end, offset and path.
_CODE_MAPPING = re.compile(rb"^(\w+)-(\w+) ..x. (\w+) \S+ \d+ +(/.*?)(?: \(deleted\))?$", re.MULTILINE)


class Code(NamedTuple):
    """An executable mapping of a file."""

    start: int
    end: int
    offset: int  # in the file
    path: str


class Image:
    """One process's address space, with its mappings as they were when this was made."""

    def __init__(self, pid: int) -> None:
        self._task = proc.live_thread(pid)
        self._memory = os.open(f"/proc/{self._task}/mem", os.O_RDONLY)
        with open(f"/proc/{self._task}/maps", "rb") as maps:
            mappings = _CODE_MAPPING.findall(maps.read())
        self.code = [
            Code(int(start, 16), int(end, 16), int(offset, 16), printable(decode(path)))
            for start, end, offset, path in mappings
        ]

    def in_fork(self, memory_fd: int) -> "Image":
        """Return the image of a fork of this process, given the fork's open `mem` file."""
        image = copy.copy(self)
        image._memory = memory_fd
        return image

    def read(self, address: int, size: int) -> bytes:
        """Read the process's memory. Return less, or nothing, where it is not mapped."""
        try:
            return os.pread(self._memory, size, address)
        except (OSError, OverflowError):
            return b""

    def word(self, address: int, size: int = 8) -> int:
        """Read an unsigned integer. Return 0 where the memory is not mapped."""
        return int.from_bytes(self.read(address, size), "little")

    def files(self, pattern: str) -> list[Code]:
        """Return one mapping of each file whose path matches a regular expression."""
        by_path = {code.path: code for code in self.code if re.search(pattern, code.path)}
        return list(by_path.values())

    @contextlib.contextmanager
    def opened(self, code: Code) -> Iterator[int]:
        """Open the very file that is mapped, in whatever container, and even if it has since been replaced."""
        path = f"/proc/{self._task}/map_files/{code.start:x}-{code.end:x}"
        if not os.path.isfile(path):
            raise ValueError("it is no plain file")
        with open(path, "rb") as file:
            yield file.fileno()
