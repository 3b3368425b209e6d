"""One process's /proc files. None of these reads takes the process's mmap lock."""

import os
import re
import time
from pathlib import PurePosixPath
from typing import NamedTuple

from watchdogd.base.text import decode

Identity = tuple[int, int]  # a PID and its start, which together are never reused
TICKS_PER_S = os.sysconf("SC_CLK_TCK")
_CHUNK_BYTES = 16384
_FORKED_WITHOUT_EXEC = 0x40
_KERNEL_THREAD = 0x200000
_HOST_PID_NAMESPACE = "pid:[4026531836]"
_STATUS = re.compile(rb"\n(State|PPid|Uid|VmLck|RssAnon|RssFile|RssShmem|VmSwap|Threads):\s+(\w+)")


class Stat(NamedTuple):
    pid: int
    comm: str
    state: str
    ppid: int
    group: int
    session: int
    terminal_group: int  # the terminal's foreground process group, or -1 with no terminal
    flags: int
    threads: int
    start: int  # ticks since boot: with the PID, the process's identity
    is_thread: bool

    @property
    def ended(self) -> bool:
        """A zombie main thread with live siblings is a live process."""
        return self.state in "ZX" and self.threads <= 1

    @property
    def identity(self) -> Identity:
        return self.pid, self.start

    @property
    def forked(self) -> bool:
        return bool(self.flags & _FORKED_WITHOUT_EXEC)

    @property
    def in_kernel(self) -> bool:
        return bool(self.flags & _KERNEL_THREAD)


class Usage(NamedTuple):
    name: bytes = b""
    ppid: int = 0
    uid: int = 0
    anonymous: int = 0
    shared: int = 0
    swapped: int = 0
    file: int = 0
    locked: int = 0


def read_whole(fd: int) -> bytes:
    """Read an open file from its start to its end.

    No size is enough: `status` lists up to 65,536 groups before the memory figures. A short read is no sign of the
    end either, since a table such as `vmstat` comes a page at a time.
    """
    data = bytearray()
    while chunk := os.pread(fd, _CHUNK_BYTES, len(data)):
        data += chunk
    return bytes(data)


def read(path: str) -> bytes:
    """Read the whole file. Return nothing if it cannot be read, as when its process has gone."""
    try:
        fd = os.open(path, os.O_RDONLY)
        try:
            return read_whole(fd)
        finally:
            os.close(fd)
    except OSError:
        return b""


def parse_stat(data: bytes) -> Stat | None:
    # The name may hold anything, parentheses and newlines too, so split at the last bracket.
    head, _, tail = data.rpartition(b") ")
    pid, _, comm = head.partition(b" (")
    f = tail.split()
    try:
        numbers = (int(f[i]) for i in (1, 2, 3, 5, 6, 17, 19))
        return Stat(int(pid), decode(comm), decode(f[0]), *numbers, f[35] == b"-1")  # type: ignore[call-arg, arg-type]
    except (IndexError, ValueError):
        return None


def stat(pid: int) -> Stat | None:
    return parse_stat(read(f"/proc/{pid}/stat"))


def cpu_seconds(pid: int) -> float | None:
    """Of all its threads, and of the children that it has waited for."""
    ticks = read(f"/proc/{pid}/stat").rpartition(b") ")[2].split()[11:15]
    return sum(map(int, ticks)) / TICKS_PER_S if ticks else None


def parse_usage(data: bytes, pid: int) -> Usage | None:
    """From /proc/PID/status. None once the process has ended."""
    fields = dict(_STATUS.findall(data))
    if b"State" not in fields:
        return None
    if fields[b"State"] in b"ZX":
        if fields.get(b"Threads", b"1") in b"01":
            return None
        fields = dict(_STATUS.findall(read(f"/proc/{pid}/task/{live_thread(pid)}/status"))) | {
            key: fields[key] for key in (b"PPid", b"Uid") if key in fields
        }
    try:
        ids = (int(fields.get(key, 0)) for key in (b"PPid", b"Uid"))
        sizes = (int(fields.get(key, 0)) * 1024 for key in (b"RssAnon", b"RssShmem", b"VmSwap", b"RssFile", b"VmLck"))
        return Usage(data[: data.find(b"\n")], *ids, *sizes)
    except ValueError:
        return None


def usage(pid: int) -> Usage | None:
    return parse_usage(read(f"/proc/{pid}/status"), pid)


def status_field(path: str, name: bytes) -> list[bytes]:
    return read(path).partition(b"\n" + name + b":")[2].partition(b"\n")[0].split()


def signal_mask(path: str, name: bytes) -> int:
    """Bit N is signal N."""
    return int(b"".join(status_field(path, name)) or b"0", 16) << 1


def pids() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdigit()]


def threads(pid: int) -> list[int]:
    try:
        return [int(name) for name in os.listdir(f"/proc/{pid}/task")]
    except OSError:
        return []


def live_thread(pid: int) -> int:
    """A zombie main thread has no memory, descriptors or command line: its siblings do."""
    for tid in threads(pid):
        found = parse_stat(read(f"/proc/{pid}/task/{tid}/stat"))
        if found and found.state not in "ZX":
            return tid
    return pid


def inner_id(pid: int, tid: int) -> int:
    """The thread's id in its own PID namespace."""
    ids = status_field(f"/proc/{pid}/task/{tid}/status", b"NSpid")
    return int(ids[-1]) if ids else tid


def in_host_pid_namespace() -> bool:
    return os.readlink("/proc/self/ns/pid") == _HOST_PID_NAMESPACE


def owner(pid: int) -> int:
    """Whose process it is. One that runs with mixed ids, as a setuid program does, is root's."""
    ids = set(status_field(f"/proc/{pid}/status", b"Uid"))
    return int(ids.pop()) if len(ids) == 1 else 0


def is_running(pid: int, start: int) -> bool:
    found = stat(pid)
    return found is not None and found.start == start and not found.ended


def ticks_now() -> float:
    return time.clock_gettime(time.CLOCK_BOOTTIME) * TICKS_PER_S


def lineage(cgroup: str) -> list[str]:
    """The cgroup and those above it, innermost first."""
    return [cgroup, *map(str, PurePosixPath(cgroup).parents)]
