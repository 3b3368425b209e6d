"""Finds the large files that a process reads, and releases their page cache. A file system can block these calls."""

import contextlib
import fcntl
import os
import re
import stat
from collections.abc import Iterator
from typing import NamedTuple

from watchdogd.base import libc, proc
from watchdogd.base.files import read_or_empty
from watchdogd.base.units import GIB
from watchdogd.host.actions.signals import open_pidfd

_MOST_LINKS = 4096  # of one process's descriptors, and of its mappings
_PAGE_OUT_BYTES = GIB  # one call takes under 2 GiB, and holds the process's mmap lock
_F_GET_SEALS = 1034
_MAPPING_AND_ANONYMOUS = re.compile(rb"^([0-9a-f]+)-.*?^Anonymous: +(\d+)", re.MULTILINE | re.DOTALL)


class File(NamedTuple):
    """A file, by the path that its reader sees and by what it is."""

    path: str
    device: int
    inode: int


def large_files(pid: int, least_bytes: int) -> set[File]:
    """List the files of at least that size that a process has open only for reading, or has mapped as data."""
    links = [f"/proc/{pid}/map_files/{start:x}-{end:x}" for start, end in _data_mappings(pid, least_bytes)]
    with contextlib.suppress(OSError):
        for fd in os.listdir(f"/proc/{pid}/fd")[:_MOST_LINKS]:
            link = f"/proc/{pid}/fd/{fd}"
            with contextlib.suppress(OSError):
                access = os.lstat(link).st_mode & (stat.S_IRUSR | stat.S_IWUSR)  # the descriptor's own
                if access == stat.S_IRUSR:
                    links.append(link)
    return {file for link in links if (file := _file_behind(link, least_bytes))}


def release(reader: proc.Stat, files: set[File], least_bytes: int) -> None:
    """Drop the clean pages of those files, except the ones that another process maps.

    The reader's own mappings of them are paged out too, unless they are smaller than `least_bytes`.
    """
    with contextlib.ExitStack() as cleanup:
        opened = {}
        for file in files:
            with contextlib.suppress(OSError):
                opened[file] = cleanup.enter_context(_open_on_disk(reader.pid, file))
        pidfd = open_pidfd(reader)
        if pidfd is None:
            return
        cleanup.callback(os.close, pidfd)
        # The kernel keeps a page that is mapped, so the reader's own mappings come first.
        mappings = _data_mappings(reader.pid, least_bytes)
        modified = _modified_mappings(reader.pid) if mappings else set()  # that walks all of its page tables
        for start, end in mappings:
            if (
                start not in modified
                and _file_behind(f"/proc/{reader.pid}/map_files/{start:x}-{end:x}", least_bytes) in opened
            ):
                _page_out(pidfd, start, end)
        for fd in opened.values():
            os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED)


def _page_out(pidfd: int, start: int, end: int) -> None:
    with contextlib.suppress(OSError):  # it may be locked, or unmapped by now
        for address in range(start, end, _PAGE_OUT_BYTES):
            libc.page_out(pidfd, address, min(_PAGE_OUT_BYTES, end - address))


def _data_mappings(pid: int, least_bytes: int) -> list[tuple[int, int]]:
    """List the start and end of each large mapping of a file that is neither a library nor shared for writing."""
    mappings = [line.split(None, 5) for line in read_or_empty(f"/proc/{pid}/maps").splitlines()]
    libraries = {(device, inode) for _, access, _, device, inode, *_ in mappings if b"x" in access}
    ranges = []
    for span, access, _, device, inode, *_ in mappings:
        if inode == b"0" or access == b"rw-s" or (device, inode) in libraries:
            continue
        start, end = (int(address, 16) for address in span.split(b"-"))
        if end - start >= least_bytes:
            ranges.append((start, end))
    return ranges[:_MOST_LINKS]


def _modified_mappings(pid: int) -> set[int]:
    """Return the start of each mapping that has pages of the process's own, which could only go to swap."""
    found = _MAPPING_AND_ANONYMOUS.findall(read_or_empty(f"/proc/{pid}/smaps"))
    return {int(start, 16) for start, anonymous_kib in found if int(anonymous_kib)}


def _file_behind(link: str, least_bytes: int) -> File | None:
    try:
        info = os.stat(link)
        path = os.readlink(link)
    except OSError:
        return None
    if not stat.S_ISREG(info.st_mode) or info.st_size < least_bytes:
        return None
    return File(path, info.st_dev, info.st_ino)


@contextlib.contextmanager
def _open_on_disk(pid: int, file: File) -> Iterator[int]:
    """Open a file that a process has read. Raise OSError if its path now leads elsewhere, or it lives in RAM."""
    # Only look at first, since the path is the job's to change, and merely opening a device can have effects.
    handle = os.open(f"/proc/{pid}/root{file.path}", os.O_PATH)
    try:
        info = os.fstat(handle)
        if not stat.S_ISREG(info.st_mode) or (info.st_dev, info.st_ino) != (file.device, file.inode):
            raise FileNotFoundError(file.path)
        fd = os.open(f"/proc/self/fd/{handle}", os.O_RDONLY | os.O_NONBLOCK)
    finally:
        os.close(handle)
    try:
        if _is_in_ram(fd):
            raise FileNotFoundError(file.path)
        yield fd
    finally:
        os.close(fd)


def _is_in_ram(fd: int) -> bool:
    """Tell whether a file is on a tmpfs, whose files alone have seals. Its pages could only go to swap."""
    try:
        fcntl.fcntl(fd, _F_GET_SEALS)
    except OSError:
        return False
    return True
