"""Opens perf events: single uprobes, tracepoints, page faults, and a feed of new executable mappings."""

import contextlib
import ctypes
import mmap
import os
import re
import struct
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from watchdogd.base.libc import syscall
from watchdogd.kernel.bpf import address
from watchdogd.kernel.ordering import Ordering

# From <linux/perf_event.h>
_TYPE_SOFTWARE = 1
_TYPE_TRACEPOINT = 2
_SOFTWARE_MINOR_FAULTS = 5
_SOFTWARE_DUMMY = 9
_FD_CLOEXEC = 8
_INHERIT_BY_THREADS = 1 << 1 | 1 << 35  # `inherit` and `inherit_thread`
_REPORT_MMAP = 1 << 8
_WAKE_BY_BYTES = 1 << 14  # `watermark`
_RECORD_MMAP = 1
_RECORD_LOST = 2
_RECORD_FORK = 7
_ATTRIBUTES = struct.Struct("IIQQ16xQI4xQQ40x")  # type, size, config, period, flags, wakeup, config1, config2
_RECORD_START = struct.Struct("I2xHII")  # its type, its size, a PID, and in a fork the parent's PID
_WAKE_AT_ONCE = 1
_ANY_PROCESS = -1
_ANY_CPU = -1
_NO_GROUP = -1

# From <linux/mount.h>
_MOUNT_CLOEXEC = 1
_FSCONFIG_CMD_CREATE = 6


def _open(
    kind: int, config: int, pid: int, cpu: int, flags: int = 0, path: int = 0, offset: int = 0, period: int = 0
) -> int:
    attributes = _ATTRIBUTES.pack(kind, _ATTRIBUTES.size, config, period, flags, _WAKE_AT_ONCE, path, offset)
    return syscall("perf_event_open", attributes, pid, cpu, _NO_GROUP, _FD_CLOEXEC)


def open_uprobe(path: bytes, offset: int, returns: bool, pid: int) -> int:
    """Open a uprobe on a function's entry or return, in one process, or in all if `pid` is 0."""
    kind = int(Path("/sys/bus/event_source/devices/uprobe/type").read_text())
    config = 1 if returns else 0
    if pid:
        return _open(kind, config, pid, _ANY_CPU, path=address(path), offset=offset)
    # An event for every process must name a CPU, but its BPF program runs on all of them.
    return _open(kind, config, _ANY_PROCESS, cpu=0, path=address(path), offset=offset)


def open_page_faults(tid: int) -> int:
    """Open an event for each minor page fault of a thread, and of the threads that it goes on to start."""
    return _open(_TYPE_SOFTWARE, _SOFTWARE_MINOR_FAULTS, tid, _ANY_CPU, _INHERIT_BY_THREADS, period=1)


def open_tracepoint(name: str, offsets: Mapping[str, int]) -> int:
    """Open a tracepoint. Raises OSError unless its record has these fields, in this order and at these offsets."""
    fields = "".join(rf".* {field};\s+offset:{offset};" for field, offset in offsets.items())
    found = re.search(rf"ID: (\d+){fields}", _read_tracepoint_format(name), re.DOTALL)
    if not found:
        raise OSError(f"this kernel's {name} tracepoint has an unknown layout")
    return _open(_TYPE_TRACEPOINT, int(found[1]), _ANY_PROCESS, cpu=0)


def _read_tracepoint_format(name: str) -> str:
    """Read through a mount of our own that is attached nowhere, since many hosts leave tracefs unmounted."""
    with contextlib.ExitStack() as stack:
        context = syscall("fsopen", b"tracefs", _MOUNT_CLOEXEC)
        stack.callback(os.close, context)
        syscall("fsconfig", context, _FSCONFIG_CMD_CREATE)
        mount = syscall("fsmount", context, _MOUNT_CLOEXEC)
        stack.callback(os.close, mount)
        return Path(f"/proc/self/fd/{mount}/events/{name}/format").read_text()


class Mappings(NamedTuple):
    mapped: list[tuple[int, bytes]]  # a PID, and the part of the path that matched
    forked: list[tuple[int, int]]  # a parent's PID, and its new child's
    lost: bool  # whether the ring overflowed


class MappingFeed:
    """Reports each executable mapping that any process makes on one CPU."""

    _RING_BYTES = 65536
    # Of data_head and data_tail in perf_event_mmap_page.
    _HEAD_OFFSET = 1024
    _TAIL_OFFSET = 1032
    _PATH_OFFSET = 40  # in a record of a mapping

    def __init__(self, cpu: int) -> None:
        self.fd = _open(_TYPE_SOFTWARE, _SOFTWARE_DUMMY, _ANY_PROCESS, cpu, _REPORT_MMAP | _WAKE_BY_BYTES)
        self._memory = mmap.mmap(self.fd, mmap.PAGESIZE + self._RING_BYTES)
        self._address = ctypes.addressof(ctypes.c_char.from_buffer(self._memory))
        self._ordering = Ordering()

    def read(self, paths: re.Pattern[bytes]) -> Mappings:
        """Take what has happened since the last call, keeping the mappings whose paths match."""
        data = self._drain()
        mapped = []
        forked = []
        lost = False
        position = 0
        while position < len(data):
            kind, size, pid, parent = _RECORD_START.unpack_from(data, position)
            if kind == _RECORD_LOST:
                lost = True
            elif kind == _RECORD_FORK and pid != parent:  # a process, and not a thread
                forked.append((parent, pid))
            elif kind == _RECORD_MMAP:
                found = paths.search(data, position + self._PATH_OFFSET, position + size)
                if found:
                    mapped.append((pid, found[0]))
            position += size
        return Mappings(mapped, forked, lost)

    def _drain(self) -> bytes:
        """Copy the records only after reading the head, and give their room back only after that."""
        head = self._ordering.load_acquire(self._address + self._HEAD_OFFSET)
        tail = self._ordering.load_acquire(self._address + self._TAIL_OFFSET)
        start = mmap.PAGESIZE + tail % self._RING_BYTES
        length = head - tail
        data = self._memory[start : start + length]
        wrapped_bytes = length - len(data)
        data += self._memory[mmap.PAGESIZE : mmap.PAGESIZE + wrapped_bytes]
        self._ordering.store_release(self._address + self._TAIL_OFFSET, head)
        return data
