"""perf events: single uprobes, tracepoints, and news of executable mappings."""

import contextlib
import ctypes
import mmap
import os
import re
import struct
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from watchdogd import ARCH_DIR
from watchdogd.base.libc import syscall
from watchdogd.kernel.bpf import address

_SOFTWARE, _TRACEPOINT, _DUMMY, _CLOEXEC = 1, 2, 9, 8
_MMAP, _WATERMARK = 1 << 8, 1 << 14
_RECORD_MMAP, _RECORD_LOST, _RECORD_FORK = 1, 2, 7


def _open(kind: int, config: int, pid: int, cpu: int, flags: int = 0, path: int = 0, offset: int = 0) -> int:
    attributes = struct.pack("IIQ24xQI4xQQ40x", kind, 112, config, flags, 1, path, offset)
    return syscall("perf_event_open", attributes, pid, cpu, -1, _CLOEXEC)


def open_uprobe(path: bytes, offset: int, returns: bool, pid: int) -> int:
    kind = int(Path("/sys/bus/event_source/devices/uprobe/type").read_text())
    # A BPF program on a uprobe runs on every CPU, whichever one the event names.
    return _open(kind, int(returns), pid or -1, -1 if pid else 0, path=address(path), offset=offset)


def open_tracepoint(name: str, offsets: Mapping[str, int]) -> int:
    """Raises OSError unless its fields are at those offsets."""
    # A mount of our own, attached nowhere, since many hosts leave tracefs unmounted.
    with contextlib.ExitStack() as stack:
        context = syscall("fsopen", b"tracefs", 1)
        stack.callback(os.close, context)
        syscall("fsconfig", context, 6)
        mount = syscall("fsmount", context, 1)
        stack.callback(os.close, mount)
        layout = Path(f"/proc/self/fd/{mount}/events/{name}/format").read_text()
    fields = "".join(rf".* {field};\s+offset:{offset};" for field, offset in offsets.items())
    if not (found := re.search(rf"ID: (\d+){fields}", layout, re.DOTALL)):
        raise OSError(f"this kernel's {name} tracepoint has an unknown layout")
    return _open(_TRACEPOINT, int(found[1]), -1, 0)


class Mappings(NamedTuple):
    mapped: list[tuple[int, bytes]]  # a PID, and the part of the path that matched
    forked: list[int]  # new PIDs
    lost: bool


class MappingFeed:
    """Reports each executable mapping that any process makes on one CPU."""

    _SIZE = 65536
    # Of data_head and data_tail in perf_event_mmap_page.
    _HEAD_OFFSET = 1024
    _TAIL_OFFSET = 1032
    _PATH_OFFSET = 40  # in a record of a mapping

    def __init__(self, cpu: int) -> None:
        self.fd = _open(_SOFTWARE, _DUMMY, -1, cpu, _MMAP | _WATERMARK)
        self._memory = mmap.mmap(self.fd, mmap.PAGESIZE + self._SIZE)
        self._address = ctypes.addressof(ctypes.c_char.from_buffer(self._memory))
        ordering = ctypes.PyDLL(f"{ARCH_DIR}/ordering.so")
        self._acquire = ordering.load_acquire
        self._acquire.argtypes = [ctypes.c_void_p]
        self._acquire.restype = ctypes.c_uint64
        self._release = ordering.store_release
        self._release.argtypes = [ctypes.c_void_p, ctypes.c_uint64]

    def read(self, paths: re.Pattern[bytes]) -> Mappings:
        """Take what has happened since the last call, keeping the mappings whose paths match."""
        data = self._drain()
        mapped = []
        forked = []
        lost = False
        position = 0
        while position < len(data):
            kind, _, size, pid, parent = struct.unpack_from("IHHII", data, position)
            if kind == _RECORD_LOST:
                lost = True
            elif kind == _RECORD_FORK and pid != parent:
                forked.append(pid)
            elif kind == _RECORD_MMAP and (found := paths.search(data, position + self._PATH_OFFSET, position + size)):
                mapped.append((pid, found[0]))
            position += size
        return Mappings(mapped, forked, lost)

    def _drain(self) -> bytes:
        """Copy the records only after reading the head, and give their room back only after that."""
        head = self._acquire(self._address + self._HEAD_OFFSET)
        tail = self._acquire(self._address + self._TAIL_OFFSET)
        start = mmap.PAGESIZE + tail % self._SIZE
        length = head - tail
        data = self._memory[start : start + length]
        data += self._memory[mmap.PAGESIZE : mmap.PAGESIZE + length - len(data)]
        self._release(self._address + self._TAIL_OFFSET, head)
        return data
