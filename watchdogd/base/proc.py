"""Reads a process's files in /proc. None of these reads takes the process's mmap lock, so none can block on it."""

import os
import re
import time
from typing import NamedTuple

from watchdogd.base.files import read_or_empty
from watchdogd.base.text import decode

Identity = tuple[int, int]  # a PID and its start, which together are never reused
TICKS_PER_S = os.sysconf("SC_CLK_TCK")
COMM_CHARS = 15  # how much of a process's name the kernel keeps

# Flags in /proc/PID/stat.
_PF_FORKNOEXEC = 0x40
_PF_KTHREAD = 0x200000
_HOST_PID_NAMESPACE = "pid:[4026531836]"  # the kernel gives the first namespace a fixed inode number
_STATUS_FIELD = re.compile(rb"\n(State|PPid|Uid|VmLck|RssAnon|RssFile|RssShmem|VmSwap|Threads):\s+(\w+)")

# Where the fields of /proc/PID/stat are, counted from the first after the name. See proc(5).
_STATE = 0
_PPID = 1
_PGRP = 2
_SESSION = 3
_TPGID = 5
_FLAGS = 6
_CPUCLOCK_SCHED = 2
_CHILDREN_CPU_TIMES = slice(13, 15)  # cutime and cstime
_NUM_THREADS = 17
_STARTTIME = 19
_EXIT_SIGNAL = 35


class Stat(NamedTuple):
    """What /proc/PID/stat says of a process or a thread."""

    pid: int
    comm: str
    state: str
    ppid: int
    group: int
    session: int
    terminal_group: int  # the terminal's foreground process group, or -1 with no terminal
    flags: int
    threads: int
    start: int  # ticks since boot
    is_thread: bool

    @property
    def ended(self) -> bool:
        """Tell whether the process is a zombie. If only its main thread is one, the process is still alive."""
        return self.state in "ZX" and self.threads <= 1

    @property
    def identity(self) -> Identity:
        return self.pid, self.start

    @property
    def forked(self) -> bool:
        """Tell whether the process was forked and has not called exec since."""
        return bool(self.flags & _PF_FORKNOEXEC)

    @property
    def in_kernel(self) -> bool:
        """Tell whether this is a kernel thread."""
        return bool(self.flags & _PF_KTHREAD)


class Usage(NamedTuple):
    """What /proc/PID/status says of a process. The sizes are in bytes."""

    name: bytes = b""  # the file's whole first line, which changes when the process's name does
    ppid: int = 0
    uid: int = 0
    anonymous: int = 0
    shared: int = 0
    swapped: int = 0
    file: int = 0
    locked: int = 0


def parse_stat(data: bytes) -> Stat | None:
    """Parse /proc/PID/stat. Return None if the text is empty or cut short."""
    # The name may hold anything, parentheses and newlines too, so split at the last bracket.
    head, _, tail = data.rpartition(b") ")
    pid, _, comm = head.partition(b" (")
    fields = tail.split()
    try:
        return Stat(
            pid=int(pid),
            comm=decode(comm),
            state=decode(fields[_STATE]),
            ppid=int(fields[_PPID]),
            group=int(fields[_PGRP]),
            session=int(fields[_SESSION]),
            terminal_group=int(fields[_TPGID]),
            flags=int(fields[_FLAGS]),
            threads=int(fields[_NUM_THREADS]),
            start=int(fields[_STARTTIME]),
            is_thread=fields[_EXIT_SIGNAL] == b"-1",  # only a main thread signals its parent
        )
    except (IndexError, ValueError):
        return None


def stat(pid: int) -> Stat | None:
    """Read /proc/PID/stat. Return None if there is no such process."""
    return parse_stat(read_or_empty(f"/proc/{pid}/stat"))


def cpu_seconds(pid: int) -> float | None:
    """Return the CPU time of all of a process's threads, and of the children that it has waited for."""
    _, _, tail = read_or_empty(f"/proc/{pid}/stat").rpartition(b") ")
    ticks = tail.split()[_CHILDREN_CPU_TIMES]
    if not ticks:
        return None
    # Its own time is not read in ticks, since rounding can add two at once to a process that is all but idle.
    return cpu_clock(pid) + sum(map(int, ticks)) / TICKS_PER_S


def cpu_clock(pid: int) -> float:
    """Return a process's CPU time to the nanosecond, or 0 if it has ended. Unlike /proc, this never waits."""
    try:
        return time.clock_gettime(~pid << 3 | _CPUCLOCK_SCHED)  # as clock_getcpuclockid() makes the id
    except OSError:
        return 0


def parse_usage(data: bytes, pid: int) -> Usage | None:
    """Parse /proc/PID/status. Return None if the process has ended."""
    fields = dict(_STATUS_FIELD.findall(data))
    if b"State" not in fields:
        return None
    sizes_kib = fields
    if fields[b"State"] in (b"Z", b"X"):
        if fields.get(b"Threads", b"1") in (b"0", b"1"):
            return None
        # Only the main thread has ended. It shows no memory, but the other threads do.
        thread_status = read_or_empty(f"/proc/{pid}/task/{live_thread(pid)}/status")
        sizes_kib = dict(_STATUS_FIELD.findall(thread_status))
    try:
        return Usage(
            name=data[: data.find(b"\n")],
            ppid=int(fields.get(b"PPid", 0)),
            uid=int(fields.get(b"Uid", 0)),
            anonymous=int(sizes_kib.get(b"RssAnon", 0)) * 1024,
            shared=int(sizes_kib.get(b"RssShmem", 0)) * 1024,
            swapped=int(sizes_kib.get(b"VmSwap", 0)) * 1024,
            file=int(sizes_kib.get(b"RssFile", 0)) * 1024,
            locked=int(sizes_kib.get(b"VmLck", 0)) * 1024,
        )
    except ValueError:
        return None


def usage(pid: int) -> Usage | None:
    """Read /proc/PID/status. Return None if the process has ended."""
    return parse_usage(read_or_empty(f"/proc/{pid}/status"), pid)


def status_field(path: str, name: bytes) -> list[bytes]:
    """Return the words of one field of a status file, or none if the field or the file is missing."""
    _, _, rest = read_or_empty(path).partition(b"\n" + name + b":")
    line, _, _ = rest.partition(b"\n")
    return line.split()


def signal_mask(path: str, name: bytes) -> int:
    """Read a set of signals, such as SigIgn, from a status file. In the result, bit N is signal N."""
    words = status_field(path, name)
    if not words:
        return 0
    return int(words[0], 16) << 1  # the kernel has signal 1 in bit 0


def pids() -> list[int]:
    return [int(name) for name in os.listdir("/proc") if name.isdigit()]


def threads(pid: int) -> list[int]:
    try:
        return [int(name) for name in os.listdir(f"/proc/{pid}/task")]
    except OSError:
        return []


def live_thread(pid: int) -> int:
    """Return a thread through which to read a process. A main thread that has ended shows no memory or descriptors."""
    for tid in threads(pid):
        thread = parse_stat(read_or_empty(f"/proc/{pid}/task/{tid}/stat"))
        if thread and thread.state not in "ZX":
            return tid
    return pid


def inner_id(pid: int, tid: int) -> int:
    """Return a thread's id in its own PID namespace."""
    ids = status_field(f"/proc/{pid}/task/{tid}/status", b"NSpid")
    return int(ids[-1]) if ids else tid


def in_host_pid_namespace() -> bool:
    return os.readlink("/proc/self/ns/pid") == _HOST_PID_NAMESPACE


def owner(pid: int) -> int:
    """Return the uid that owns a process. One that runs with mixed ids, as a setuid program does, is root's."""
    uids = set(status_field(f"/proc/{pid}/status", b"Uid"))
    if len(uids) != 1:
        return 0
    return int(uids.pop())


def is_running(pid: int, start: int) -> bool:
    """Tell whether the process that had this PID and start is still alive."""
    found = stat(pid)
    return found is not None and found.start == start and not found.ended


def ticks_now() -> float:
    """Return the present time on the clock of `Stat.start`."""
    return time.clock_gettime(time.CLOCK_BOOTTIME) * TICKS_PER_S


def cgroup_and_parents(cgroup: str) -> list[str]:
    """List a cgroup and those above it, innermost first."""
    cgroups = [cgroup]
    parent = os.path.dirname(cgroup)
    while parent and parent != cgroups[-1]:
        cgroups.append(parent)
        parent = os.path.dirname(parent)
    return cgroups


def boot_id() -> str:
    """Return the kernel's id of this boot, as the journal writes it."""
    with open("/proc/sys/kernel/random/boot_id") as file:
        return file.read().strip().replace("-", "")
