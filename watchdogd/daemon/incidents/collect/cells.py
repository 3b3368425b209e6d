"""Which cell of a notebook a frame is in. ipykernel names a cell's file by a hash of its text, and never writes it."""

import contextlib
import itertools
import mmap
import re
import sqlite3
import struct
import tempfile
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

import msgspec

from watchdogd.base.text import decode

_FILE = re.compile(r".*/ipykernel_\d+/(\d{1,10})\.py")
_SEED, _FACTOR, _WORD = 0xC70F6907, 0x5BD1E995, 0xFFFFFFFF
_LATEST = "SELECT line, source_raw FROM history ORDER BY rowid DESC LIMIT 1000"


class Cell(NamedTuple):
    text: str
    execution_count: int | None = None
    notebook: str = ""
    position: int | None = None

    @property
    def rows(self) -> list[bytes]:
        """IPython drops a cell's leading blank lines before it compiles it."""
        return list(itertools.dropwhile(lambda row: not row.strip(), self.text.encode().splitlines()))


class _SavedCell(msgspec.Struct):
    source: str | list[str] = ""


class _Notebook(msgspec.Struct):
    cells: list[_SavedCell]


def number_of(file: str) -> int | None:
    return int(found[1]) if (found := _FILE.fullmatch(file)) else None


def notebook_of(pid: int) -> str:
    with contextlib.suppress(OSError), open(f"/proc/{pid}/environ", "rb") as file:
        return decode((b"\0" + file.read()).partition(b"\0JPY_SESSION_NAME=")[2].partition(b"\0")[0][:512])
    return ""


def find(files: Collection[str], notebooks: Mapping[str, mmap.mmap], history: mmap.mmap | None) -> dict[str, Cell]:
    """The history has cells that were never saved, and their true counts. A saved notebook has their places."""
    wanted = {number_of(file): file for file in files}
    found: dict[str, Cell] = {}
    for count, text in _ran(history) if history else ():
        for ending in ("", "\n", "\n\n"):  # which the history strips
            if file := wanted.get(_murmur2((text + ending).encode())):
                found.setdefault(file, Cell(text, count))
        if len(found) == len(wanted):
            break
    for path, data in notebooks.items():
        with contextlib.suppress(ValueError, RecursionError):
            for position, saved in enumerate(msgspec.json.decode(data, type=_Notebook).cells, 1):
                if file := wanted.pop(_murmur2((text := "".join(saved.source)).encode()), None):
                    found[file] = found.get(file, Cell(text))._replace(notebook=path, position=position)
    return found


def _ran(history: mmap.mmap) -> Iterator[tuple[int, str]]:
    """From a copy, so that the kernel's own writes meet no lock."""
    with contextlib.suppress(OSError, sqlite3.Error):
        with tempfile.NamedTemporaryFile(buffering=0) as copy:
            copy.write(history)
            rows = sqlite3.connect(f"file:{copy.name}?immutable=1", uri=True).execute(_LATEST)
        yield from ((count, text) for count, text in rows if isinstance(count, int) and isinstance(text, str))


def _murmur2(data: bytes) -> int:
    whole, state = len(data) & ~3, _SEED ^ len(data)
    for (word,) in struct.iter_unpack("<I", data[:whole]):
        word = word * _FACTOR & _WORD
        state = (state * _FACTOR ^ (word ^ word >> 24) * _FACTOR) & _WORD
    if tail := data[whole:]:
        state = (state ^ int.from_bytes(tail, "little")) * _FACTOR & _WORD
    state = (state ^ state >> 13) * _FACTOR & _WORD
    return state ^ state >> 15
