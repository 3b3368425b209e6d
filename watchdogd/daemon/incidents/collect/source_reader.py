"""Reads a job's files for sources.py. The job chose their names, so this is a process apart.

It opens them with the job's ids, and parses them as nobody.
"""

import contextlib
import json
import mmap
import os
import re
import stat
import sys

from watchdogd.base import proc, sandbox
from watchdogd.base.blanking import blanked
from watchdogd.base.masking import masked_source
from watchdogd.base.text import decode, printable
from watchdogd.daemon.incidents.collect.source_protocol import FileAccess, Place, Text, root_of

_CELL_FILE = re.compile(r".*/ipykernel_\d+/(\d{1,10})\.py")  # the number is a hash of the cell's text
# The job chooses its files, so every step has a bound.
_MAX_FILE_BYTES = 128 << 20  # a notebook with its outputs can be large, and is only mapped
_MAX_SOURCE_BYTES = 4 << 20  # of a script
_MAX_SOURCE_CHARS = 200  # of a line as it is shown
_MAX_MASKED_CHARS = 8 * _MAX_SOURCE_CHARS  # more than is shown, so that a secret is masked before it is cut
_MAX_PATH_STEPS = 256  # ends a loop of links
_MAX_NOTEBOOKS = 32
_LONGEST_S = 10


class Files:
    """The file tree as the job sees it. The unit forbids chroot and openat2, so each path is walked here."""

    def __init__(self, job: FileAccess) -> None:
        self._cwd = job.cwd
        self._root = _open_root(job)

    def content(self, path: str, suffix: str) -> mmap.mmap | None:
        """Map a plain file, if it has this suffix or is a script.

        We lack the job's SELinux or AppArmor label, so any other file could be one that the job may not read.
        """
        try:
            folder, name = self._resolve(path)
            info = os.lstat(name, dir_fd=folder)
            if not stat.S_ISREG(info.st_mode) or info.st_size > _MAX_FILE_BYTES:
                return None
            fd = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=folder)
            with open(fd, "rb") as file:
                data = mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE, mmap.PROT_READ)
            return data if name.endswith(suffix) or data[:2] == b"#!" else None
        except (OSError, ValueError):
            return None

    def notebooks(self, named: str) -> list[str]:
        """List the paths that a kernel's notebook may have. It starts in that folder, but may not know the name."""
        if named:
            return [named, os.path.join(self._cwd, os.path.basename(named))]
        try:
            folder, _ = self._resolve(".")
            names = os.listdir(os.open(".", os.O_RDONLY, dir_fd=folder))
        except OSError:
            return []
        paths = [os.path.join(self._cwd, name) for name in names if name.endswith(".ipynb")]
        return paths[:_MAX_NOTEBOOKS]

    def _resolve(self, path: str) -> tuple[int, str]:
        """Follow a path, links and all, without leaving the job's root. Return the last folder and the name in it."""
        folders = [self._root]
        names = os.path.join("/", self._cwd, path).split("/")
        for _ in range(_MAX_PATH_STEPS):
            if not names:
                break
            name = names.pop(0)
            if name == "..":
                if len(folders) > 1:
                    folders.pop()
            elif name and stat.S_ISLNK(os.lstat(name, dir_fd=folders[-1]).st_mode):
                target = os.readlink(name, dir_fd=folders[-1])
                names = target.split("/") + names
                if target.startswith("/"):
                    folders = [self._root]
            elif not names:
                return folders[-1], name
            elif name not in ("", "."):
                folders.append(os.open(name, os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=folders[-1]))
        raise FileNotFoundError(path)


def _open_root(job: FileAccess) -> int:
    """Open the job's root folder, or once the job has ended, that of an older process with the same root.

    A younger process will not do, since its namespace may have reused the number.
    """
    for pid in (job.pid, job.parent, *reversed(proc.pids())):
        with contextlib.suppress(OSError):
            if root_of(pid) != job.root:
                continue
            root = os.open(f"/proc/{proc.live_thread(pid)}/root", os.O_PATH)
            found = proc.stat(pid)
            if found and found.start <= job.start and not found.in_kernel and root_of(pid) == job.root:
                return root
    raise FileNotFoundError("no process has the job's root")


def _open_files_as(job: FileAccess) -> None:
    if os.geteuid() == 0:
        os.setgroups(job.groups)
        os.setresgid(job.gid, job.gid, job.gid)
        os.setresuid(job.uid, job.uid, 0)


def _texts_in(rows: list[bytes], path: str, places: list[Place]) -> dict[Place, Text]:
    """Take the text of each place in one file from its rows, once for its owner and once for others."""
    places = [place for place in places if place.file == path and 0 < place.line <= len(rows)]
    last = max((place.line for place in places), default=0)
    blank_rows = blanked(decode(b"\n".join(rows[:last]))).split("\n")
    texts = {}
    for place in places:
        text = decode(rows[place.line - 1]).strip()
        source = masked_source(text[:_MAX_MASKED_CHARS])[:_MAX_SOURCE_CHARS]
        blanked_source = blank_rows[place.line - 1].strip()[:_MAX_SOURCE_CHARS]
        texts[place] = Text(printable(source), printable(blanked_source))
    return texts


def read(job: FileAccess, places: list[Place]) -> list[Text]:
    """Find the text and the notebook cell of each place, as far as they can be found."""
    files = Files(job)
    cell_hashes = {place.file: int(found[1]) for place in places if (found := _CELL_FILE.fullmatch(place.file))}
    named = job.notebook
    if cell_hashes:
        # It is slow to import, and most jobs have no notebook. Later we may have no right to read it.
        from watchdogd.daemon.incidents.collect import cells

        if not named:
            named = cells.notebook_of(job.pid)
            if not proc.is_running(job.pid, job.start):  # the PID may be another user's by now
                named = ""

    _open_files_as(job)
    script_paths = {place.file for place in places if place.line}
    scripts = {path: files.content(path, ".py") for path in script_paths}
    notebooks = {}
    history = None
    if cell_hashes:
        for path in files.notebooks(named):
            if data := files.content(path, ".ipynb"):
                notebooks[path] = data
        history = files.content(job.history, ".sqlite")

    sandbox.drop_rights()
    texts: dict[Place, Text] = {}
    for path, script in scripts.items():
        if script:
            texts |= _texts_in(script[:_MAX_SOURCE_BYTES].splitlines(), path, places)
    found_cells = cells.find(cell_hashes, notebooks, history) if cell_hashes else {}
    for place in places:
        if place.file not in cell_hashes:
            continue
        cell = found_cells.get(place.file, cells.Cell(""))
        texts |= _texts_in(cell.rows, place.file, [place])
        notebook = printable(cell.notebook or named)
        text = texts.get(place, Text())
        texts[place] = text._replace(notebook=notebook, cell=cell.position, execution_count=cell.execution_count)
    return [texts.get(place, Text()) for place in places]


if __name__ == "__main__":
    sandbox.cap(_LONGEST_S)
    access, asked = json.load(sys.stdin.buffer)
    answer = read(FileAccess(*access), [Place(*place) for place in asked])
    print(json.dumps(answer), flush=True)
    os._exit(0)  # the incident waits for our end, and Python would first take its modules apart
