"""Which cell of a notebook a frame is in. ipykernel names a cell's file by a hash of its text, and never writes it."""

import contextlib
import itertools
import mmap
import sqlite3
import struct
import tempfile
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import msgspec

from watchdogd.base.files import read_or_empty
from watchdogd.base.text import decode

_SEED = 0xC70F6907  # ipykernel's
_FACTOR = 0x5BD1E995  # MurmurHash2's
_WORD = 0xFFFFFFFF
_MAX_NAME_BYTES = 512  # the job chooses its environment
_LATEST = "SELECT line, source_raw FROM history ORDER BY rowid DESC LIMIT 1000"


class Cell(NamedTuple):
    text: str
    execution_count: int | None = None
    notebook: str = ""
    position: int | None = None

    @property
    def rows(self) -> list[bytes]:
        """Split the text as a frame's line number counts it. IPython drops leading blank lines before it compiles."""
        return list(itertools.dropwhile(lambda row: not row.strip(), self.text.encode().splitlines()))


class _SavedCell(msgspec.Struct):
    source: str | list[str] = ""


class _Notebook(msgspec.Struct):
    cells: list[_SavedCell]


def notebook_of(pid: int) -> str:
    """Return the notebook's name that Jupyter's server gave a kernel, or an empty string."""
    for entry in read_or_empty(f"/proc/{pid}/environ").split(b"\0"):
        name, _, value = entry.partition(b"=")
        if name == b"JPY_SESSION_NAME":
            return decode(value[:_MAX_NAME_BYTES])
    return ""


def find(hashes: Mapping[str, int], notebooks: Mapping[str, mmap.mmap], history: mmap.mmap | None) -> dict[str, Cell]:
    """Find the cell behind each file name, given the hash that is in the name.

    IPython's history has cells that were never saved, and their true counts. A saved notebook has their positions.
    """
    wanted = {number: file for file, number in hashes.items()}
    found = _find_in_history(wanted, history) if history else {}
    for path, data in notebooks.items():
        with contextlib.suppress(ValueError, RecursionError):
            notebook = msgspec.json.decode(data, type=_Notebook)
            for position, saved in enumerate(notebook.cells, 1):
                text = "".join(saved.source)
                if file := wanted.pop(_murmur2(text.encode()), None):
                    cell = found.get(file, Cell(text))
                    found[file] = cell._replace(notebook=path, position=position)
    return found


def _find_in_history(wanted: Mapping[int, str], history: mmap.mmap) -> dict[str, Cell]:
    found: dict[str, Cell] = {}
    for count, text in _latest_runs(history):
        for ending in ("", "\n", "\n\n"):  # which the history strips
            if file := wanted.get(_murmur2((text + ending).encode())):
                found.setdefault(file, Cell(text, count))
        if len(found) == len(wanted):
            break
    return found


def _latest_runs(history: mmap.mmap) -> Iterator[tuple[int, str]]:
    """Yield each run's count and text, the newest first. A copy is read, so that the job's writes meet no lock."""
    with contextlib.suppress(OSError, sqlite3.Error):
        with tempfile.NamedTemporaryFile(buffering=0) as copy:
            copy.write(history)
            rows = sqlite3.connect(f"file:{copy.name}?immutable=1", uri=True).execute(_LATEST)
        for count, text in rows:
            if isinstance(count, int) and isinstance(text, str):
                yield count, text


def _murmur2(data: bytes) -> int:
    """Compute the 32-bit MurmurHash2, as ipykernel does."""
    whole_words_end = len(data) // 4 * 4
    state = _SEED ^ len(data)
    for (word,) in struct.iter_unpack("<I", data[:whole_words_end]):
        word = _multiply(word)
        word = _multiply(word ^ (word >> 24))
        state = _multiply(state) ^ word
    if tail := data[whole_words_end:]:
        state = _multiply(state ^ int.from_bytes(tail, "little"))
    state = _multiply(state ^ (state >> 13))
    return state ^ (state >> 15)


def _multiply(word: int) -> int:
    return (word * _FACTOR) & _WORD
