"""The largest things that are kept in RAM by name, and so outlive whoever made them."""

import contextlib
import heapq
import itertools
import os
import re
import stat
from collections.abc import Iterator
from pathlib import Path

_MOUNT = re.compile(rb"(?m)^\S+ (\S+) (?:tmpfs|hugetlbfs) ")
_MOST_FILES = 20_000  # in one mount


def largest(proc_root: Path, count: int) -> list[tuple[str, int]]:
    """Names and sizes, as PID 1 sees them: the service has a /tmp of its own. Blocks."""
    return heapq.nlargest(count, [*_files(proc_root), *_segments(proc_root)], key=lambda item: item[1])


def _files(proc_root: Path) -> Iterator[tuple[str, int]]:
    seen = set()
    for escaped in _MOUNT.findall(_read(proc_root / "1/mounts")):
        name = os.fsdecode(re.sub(rb"\\([0-7]{3})", lambda code: bytes([int(code[1], 8)]), escaped))
        with contextlib.suppress(OSError):
            mount = os.stat(folder := f"{proc_root}/1/root{name}")
            if mount.st_dev not in seen:
                seen.add(mount.st_dev)
                sizes: dict[str, int] = {}
                for top, size in itertools.islice(_walk(folder, mount.st_dev), _MOST_FILES):
                    # Only names that anyone could list, since any user may be shown them.
                    shown = f"{name}/{top}" if mount.st_mode & stat.S_IROTH else name
                    sizes[shown] = sizes.get(shown, 0) + size
                yield from sizes.items()


def _walk(mount: str, device: int) -> Iterator[tuple[str, int]]:
    """Each file's size, with the entry at the top of the mount that holds it."""
    folders = [(mount, "")]
    for folder, top in folders:
        with contextlib.suppress(OSError), os.scandir(folder) as entries:
            for entry in entries:
                with contextlib.suppress(OSError):
                    if (found := entry.stat(follow_symlinks=False)).st_dev == device:
                        folders += [(entry.path, top or entry.name)] * stat.S_ISDIR(found.st_mode)
                        yield top or entry.name, found.st_blocks * 512


def _segments(proc_root: Path) -> Iterator[tuple[str, int]]:
    header, *rows = (line.split() for line in _read(proc_root / "sysvipc/shm").decode().split("\n"))
    for row in (dict(zip(header, row, strict=True)) for row in rows if row):
        yield f"System V segment {row['shmid']}", int(row["rss"])


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError:
        return b""
