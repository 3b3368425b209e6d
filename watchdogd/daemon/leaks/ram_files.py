"""Counts the memfds and tmpfs files that a job has open. What it writes to those is in none of its own counters."""

import contextlib
import itertools
import os
import re
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from watchdogd.base import libc, proc

MAX_DESCRIPTORS = 4096  # of a process. Any more are not counted.
_TMPFS_DEVICE = re.compile(rb"^\d+ \d+ (\d+):(\d+) .* - tmpfs ", re.MULTILINE)

FileId = tuple[int, int]  # the device and the inode


class OpenFile(NamedTuple):
    device: int
    inode: int
    bytes: int  # that it takes, which for a sparse file is less than its size


def list_open(pid: int) -> list[OpenFile]:
    """List what each of a process's descriptors leads to, without reading or opening it. Raises OSError."""
    files = []
    with os.scandir(f"/proc/{proc.live_thread(pid)}/fd") as links:
        for link in itertools.islice(links, MAX_DESCRIPTORS):
            with contextlib.suppress(OSError):  # it has been closed
                files.append(OpenFile(*libc.cached_stat(link.path)))
    return files


def ram_devices(mountinfo: bytes) -> set[int]:
    """Return the devices of the tmpfs mounts, and the one that all memfds are on."""
    devices = {os.makedev(int(major), int(minor)) for major, minor in _TMPFS_DEVICE.findall(mountinfo)}
    with open(libc.memfd_create("device"), "rb") as memfd:
        devices.add(os.fstat(memfd.fileno()).st_dev)
    return devices


class RamFiles:
    """Charges each file to one process of a job: the first that was seen with it, until that closes it."""

    def __init__(self) -> None:
        self._charged: dict[int, set[FileId]] = {}  # by PID

    def unmapped_bytes(
        self, pid: int, files: Iterable[OpenFile], devices: Collection[int], mapped: Mapping[FileId, int]
    ) -> int:
        """Add up a process's files on `devices`, less what it has `mapped` of each, which is measured already."""
        sizes = {(file.device, file.inode): file.bytes for file in files if file.device in devices}
        of_others = [charged for other, charged in self._charged.items() if other != pid]
        self._charged[pid] = set(sizes).difference(*of_others)
        return sum(max(0, sizes[file] - mapped.get(file, 0)) for file in self._charged[pid])
