"""Measures a process's host memory. The files are opened at once, since a watch soon gives up the right to."""

import bisect
import contextlib
import mmap
import os
import re
import sys
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from watchdogd.base import proc
from watchdogd.base.files import read_whole
from watchdogd.base.units import KIB, MIB
from watchdogd.daemon.leaks.ram_files import FileId, ram_devices

_MAPPING = re.compile(rb"^(\w+)-(\w+) .w.(.) \S+ \S+ \d+ *(.*)$", re.MULTILINE)  # a writable one
_SHARED_FILE = re.compile(rb"^(\w+)-(\w+) ...s \S+ (\w+):(\w+) (\d+)", re.MULTILINE)
_SHARED_MEMORY = (b"/dev/shm/", b"/SYSV")
_PRIVATE = re.compile(rb"^(?:Private_Dirty|SwapPss): +(\d+) kB", re.MULTILINE)
_DATA = re.compile(rb"^VmData:\s+(\d+) kB", re.MULTILINE)
_HEAP_ALIGNMENT = 64 * MIB  # of the heaps that glibc's malloc makes for threads
_HEAP_HEADER_SIZES = range(32, 129, 16)  # it has had 32 and 48 bytes, and may grow
_POINTER_BYTES = 8
_PAGEMAP_ENTRY_BYTES = 8


class Mappings(NamedTuple):
    """What a process has mapped."""

    shared_bytes: int  # its segments of shared memory, which take RAM even if only another process has touched them
    heap_edges: list[int]  # where each of malloc's heaps starts and ends, in order
    file_bytes: Mapping[FileId, int]  # how much of each file is in shared mappings

    def is_in_heap(self, address: int) -> bool:
        return bisect.bisect_right(self.heap_edges, address) % 2 == 1


class Files(NamedTuple):
    """Descriptors of a process's files in /proc, each under the file's name."""

    status: int
    schedstat: int
    maps: int
    mountinfo: int
    smaps_rollup: int
    pagemap: int
    mem: int

    def close(self) -> None:
        for fd in self:
            os.close(fd)


def open_files(pid: int) -> Files:
    """Raises OSError."""
    task = proc.live_thread(pid)
    with contextlib.ExitStack() as undo:
        fds = []
        for name in Files._fields:
            # The status of the whole process still answers after one of its threads has ended.
            fds.append(os.open(f"/proc/{pid if name == 'status' else task}/{name}", os.O_RDONLY))
            undo.callback(os.close, fds[-1])
        undo.pop_all()
    return Files(*fds)


class ProcessMeter:
    """Reads one process. Once that has ended, everything reads as nothing."""

    def __init__(self, pid: int, files: Files) -> None:
        self._pid = pid
        self._files = files
        self.ram_devices = ram_devices(_read(files.mountinfo))

    def usage(self) -> proc.Usage | None:
        return proc.parse_usage(_read(self._files.status), self._pid)

    def cpu_times(self) -> tuple[int, int]:
        """Read how long the main thread has run, and how long it has waited for a CPU, in nanoseconds."""
        ran, waited, _ = _read(self._files.schedstat).split() or (0, 0, 0)
        return int(ran), int(waited)

    def mapped_bytes(self) -> int:
        """Read the size of the address space that it alone can write to, whether or not it has yet."""
        return sum(map(int, _DATA.findall(_read(self._files.status)))) * KIB

    def private_bytes(self) -> int:
        """Read the memory that is this process's alone. A fork's RSS stays the same as it copies its parent's pages."""
        return sum(map(int, _PRIVATE.findall(_read(self._files.smaps_rollup)))) * KIB

    def layout(self) -> Mappings:
        maps = _read(self._files.maps)
        shared_bytes = 0
        heap_edges = []
        for start_text, end_text, sharing, name in _MAPPING.findall(maps):
            start = int(start_text, 16)
            end = int(end_text, 16)
            if sharing == b"s" and name.startswith(_SHARED_MEMORY):
                shared_bytes += end - start
            elif name == b"[heap]" or (not name and self._is_thread_heap(start)):
                heap_edges += [start, end]
        file_bytes: Counter[FileId] = Counter()
        for start_text, end_text, major, minor, inode in _SHARED_FILE.findall(maps):
            device = os.makedev(int(major, 16), int(minor, 16))
            file_bytes[device, int(inode)] += int(end_text, 16) - int(start_text, 16)
        return Mappings(shared_bytes, heap_edges, file_bytes)

    def _is_thread_heap(self, start: int) -> bool:
        """Tell whether a mapping is one of the heaps of glibc's threads. Any other may have their alignment by chance.

        Each such heap begins with the address of its arena, which lies just after the header of the arena's first heap.
        """
        if start % _HEAP_ALIGNMENT:
            return False
        try:
            arena = int.from_bytes(os.pread(self._files.mem, _POINTER_BYTES, start), sys.byteorder)
        except OSError:  # it has been unmapped
            return False
        return arena > _HEAP_ALIGNMENT and arena % _HEAP_ALIGNMENT in _HEAP_HEADER_SIZES

    def page_flags(self, address: int, size: int) -> memoryview:
        """Read the pagemap entries of a range. There are none for a process that has ended."""
        entries = b""
        with contextlib.suppress(OSError, OverflowError):
            count = size // mmap.PAGESIZE
            first = address // mmap.PAGESIZE
            entries = os.pread(self._files.pagemap, count * _PAGEMAP_ENTRY_BYTES, first * _PAGEMAP_ENTRY_BYTES)
        return memoryview(entries).cast("Q")


def _read(fd: int) -> bytes:
    try:
        return read_whole(fd)
    except OSError:  # the process has ended
        return b""
