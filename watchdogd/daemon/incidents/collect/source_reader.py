"""Reads a job's files for sources.py. The job chose their names, so this is a process apart.

It opens them with the job's ids, and parses them as nobody.
"""

import contextlib
import mmap
import os
import stat
import sys
from collections.abc import Iterator

import msgspec

from watchdogd.base import proc, sandbox
from watchdogd.base.blanking import blanked
from watchdogd.base.masking import masked_source
from watchdogd.base.text import decode, printable
from watchdogd.base.units import MIB
from watchdogd.daemon.incidents.collect import cells
from watchdogd.daemon.incidents.collect.sources import Standpoint, root_of
from watchdogd.evidence.incidents import Line

_MAX_SOURCE_BYTES, _MAX_BYTES = 4 * MIB, 128 * MIB
_MAX_SOURCE_CHARS = 200
_LONGEST_S = 10
_MAX_STEPS = 256
_MAX_NOTEBOOKS = 32


class Files:
    """The job's tree. The unit forbids chroot and openat2, so each path is walked here."""

    def __init__(self, job: Standpoint) -> None:
        self._cwd = job.cwd
        self._root = next(_roots(job))

    def _find(self, path: str) -> tuple[int, str]:
        """The folder, and the name in it that is no link."""
        folders, left = [self._root], os.path.join("/", self._cwd, path).split("/")
        for _ in range(_MAX_STEPS):
            if (name := left.pop(0)) == "..":
                folders = folders[:-1] or folders
            elif name and stat.S_ISLNK(os.lstat(name, dir_fd=folders[-1]).st_mode):
                left[:0] = os.readlink(name, dir_fd=folders[-1]).split("/")
                folders = folders if left[0] else [self._root]
            elif not left:
                return folders[-1], name
            elif name not in ("", "."):
                folders.append(os.open(name, os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=folders[-1]))
            if not left:
                break
        raise FileNotFoundError(path)

    def content(self, path: str, suffix: str) -> mmap.mmap | None:
        """Only of a plain file that is what it should be, or a script: a job's security module may hide the rest."""
        try:
            folder, name = self._find(path)
            if stat.S_ISREG((found := os.lstat(name, dir_fd=folder)).st_mode) and found.st_size <= _MAX_BYTES:
                with open(os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder), "rb") as file:
                    data = mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE, mmap.PROT_READ)
                return data if name.endswith(suffix) or data[:2] == b"#!" else None
        except (OSError, ValueError):
            pass
        return None

    def notebooks(self, named: str) -> list[str]:
        """A kernel starts in its notebook's folder. Only Jupyter's server tells it which that is."""
        if named:
            return [named, os.path.join(self._cwd, os.path.basename(named))]
        with contextlib.suppress(OSError):
            names = os.listdir(os.open(".", os.O_RDONLY, dir_fd=self._find(".")[0]))
            return [os.path.join(self._cwd, name) for name in names if name.endswith(".ipynb")][:_MAX_NOTEBOOKS]
        return []


def _roots(job: Standpoint) -> Iterator[int]:
    """Its own, or once it has ended that of an older process. A younger one's namespace may reuse the number."""
    for pid in (job.pid, job.parent, *reversed(proc.pids())):
        with contextlib.suppress(OSError):
            if root_of(pid) == job.root:
                root = os.open(f"/proc/{proc.live_thread(pid)}/root", os.O_PATH)
                found = proc.stat(pid)
                if found and found.start <= job.start and not found.in_kernel and root_of(pid) == job.root:
                    yield root


def _open_files_as(job: Standpoint) -> None:
    if os.geteuid() == 0:
        os.setgroups(job.groups)
        os.setresgid(job.gid, job.gid, job.gid)
        os.setresuid(job.uid, job.uid, 0)


def _add_text(rows: list[bytes], lines: list[Line]) -> None:
    """Give each line its text from a file's rows, once for its owner and once for others."""
    lines = [line for line in lines if 0 < line.line <= len(rows)]
    last = max((line.line for line in lines), default=0)
    blank_rows = blanked(decode(b"\n".join(rows[:last]))).split("\n")
    for line in lines:
        text = decode(rows[line.line - 1]).strip()
        line.source = line.source or printable(masked_source(text[: 8 * _MAX_SOURCE_CHARS])[:_MAX_SOURCE_CHARS])
        line.blanked_source = printable(blank_rows[line.line - 1].strip()[:_MAX_SOURCE_CHARS])


def fill(job: Standpoint, lines: list[Line]) -> None:
    files = Files(job)
    in_cells = [line for line in lines if cells.number_of(line.file) is not None]
    named = job.notebook
    if in_cells and not named:
        named = cells.notebook_of(job.pid)
        if not proc.is_running(job.pid, job.start):  # the PID may be another user's by now
            named = ""

    _open_files_as(job)
    scripts = {path: files.content(path, ".py") for path in {line.file for line in lines if line.line}}
    notebooks = {}
    history = None
    if in_cells:
        notebooks = {path: data for path in files.notebooks(named) if (data := files.content(path, ".ipynb"))}
        history = files.content(job.history, ".sqlite")

    sandbox.drop_rights()
    for path, script in scripts.items():
        if script:
            _add_text(script[:_MAX_SOURCE_BYTES].splitlines(), [line for line in lines if line.file == path])
    found = cells.find({line.file for line in in_cells}, notebooks, history)
    for line in in_cells:
        cell = found.get(line.file, cells.Cell(""))
        line.notebook = printable(cell.notebook or named)
        line.cell = cell.position
        line.execution_count = cell.execution_count
        _add_text(cell.rows, [line])


if __name__ == "__main__":
    sandbox.cap(_LONGEST_S)
    standpoint, asked = msgspec.json.decode(sys.stdin.buffer.read(), type=tuple[Standpoint, list[Line]])
    fill(standpoint, asked)
    sys.stdout.buffer.write(msgspec.json.encode(asked))
