"""Finds the largest things that are kept in RAM by name, and so outlive whoever made them.

Those are the files in tmpfs and hugetlbfs mounts, and System V segments.
"""

import contextlib
import heapq
import itertools
import os
import re
import stat
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from watchdogd.base.files import read_or_empty

_MOUNT_POINT = re.compile(rb"^\S+ (\S+) (?:tmpfs|hugetlbfs) ", re.MULTILINE)
_OCTAL_ESCAPE = re.compile(rb"\\([0-7]{3})")  # as /proc/PID/mounts writes a space in a path
_MAX_FILES_PER_MOUNT = 20_000  # bounds the walk, since any user can make millions
_BLOCK_BYTES = 512  # the unit of st_blocks


def largest(proc_root: Path, count: int) -> list[tuple[str, int]]:
    """List the names and sizes of the `count` largest. This blocks.

    The mounts are those of PID 1, since the service has a /tmp of its own.
    """
    entries = [*_files(proc_root), *_segments(proc_root)]
    return heapq.nlargest(count, entries, key=lambda entry: entry[1])


def _files(proc_root: Path) -> Iterator[tuple[str, int]]:
    """Yield the name and the total size of each entry at the top of each mount."""
    seen_devices = set()
    for mount_point in _mount_points(proc_root):
        folder = f"{proc_root}/1/root{mount_point}"
        try:
            mount = os.stat(folder)
        except OSError:
            continue
        if mount.st_dev in seen_devices:  # it is mounted twice
            continue
        seen_devices.add(mount.st_dev)
        # Any user may be shown these names, so a mount that not all can list is named only as a whole.
        is_public = mount.st_mode & stat.S_IROTH
        sizes: Counter[str] = Counter()
        for top_entry, size in itertools.islice(_walk(folder, mount.st_dev), _MAX_FILES_PER_MOUNT):
            name = f"{mount_point}/{top_entry}" if is_public else mount_point
            sizes[name] += size
        yield from sizes.items()


def _mount_points(proc_root: Path) -> Iterator[str]:
    for escaped in _MOUNT_POINT.findall(read_or_empty(proc_root / "1/mounts")):
        yield os.fsdecode(_OCTAL_ESCAPE.sub(_unescape, escaped))


def _unescape(escape: re.Match[bytes]) -> bytes:
    return bytes([int(escape[1], 8)])


def _walk(mount: str, device: int) -> Iterator[tuple[str, int]]:
    """Yield, for each file on this device, the entry at the top of the mount that holds it, and the file's size."""
    folders = [(mount, "")]
    for folder, folder_top in folders:  # the list grows as it is walked
        with contextlib.suppress(OSError), os.scandir(folder) as entries:
            for entry in entries:
                try:
                    info = entry.stat(follow_symlinks=False)
                except OSError:
                    continue
                if info.st_dev != device:
                    continue
                top_entry = folder_top or entry.name
                if stat.S_ISDIR(info.st_mode):
                    folders.append((entry.path, top_entry))
                yield top_entry, info.st_blocks * _BLOCK_BYTES


def _segments(proc_root: Path) -> Iterator[tuple[str, int]]:
    header, *lines = read_or_empty(proc_root / "sysvipc/shm").decode().split("\n")
    for line in lines:
        if line.strip():
            segment = dict(zip(header.split(), line.split(), strict=True))
            yield f"System V segment {segment['shmid']}", int(segment["rss"])
