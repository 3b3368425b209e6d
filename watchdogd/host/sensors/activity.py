"""Reads whether a process is idle, works, or only spins."""

import enum
import re
import time
from typing import NamedTuple

from watchdogd.base import proc
from watchdogd.base.files import read_or_empty

# Activity is judged over this long at least.
WINDOW_S = 1.0
# Heartbeats keep an idle process from using no CPU at all.
_IDLE_CPU_SHARE = 0.005
# So does waking only to sleep again. An idle gloo rank does that 100 times a second, and each takes 25 to 160 µs.
_WAKE_UP_CPU_S = 250e-6
_MOST_WAKE_UP_CPU_SHARE = 0.03
# A loop that spins touches no new page. NUMA balancing still has it fault on the few that it uses.
_SPINNING_FAULTS_PER_S = 50
# Fields of /proc/PID/stat, counted from the one after the name.
_MINOR_FAULTS = 7
_MAJOR_FAULTS = 9
_CHILDREN_CPU = slice(13, 15)


class Activity(enum.IntEnum):
    IDLE = 0
    LIGHT_IO = 1  # with next to no CPU time. It may be a heartbeat, which only the whole job's figures can show
    SPINNING = 2  # it uses the CPU, with no input, no output and no new memory to show for it
    WORKING = 3


class Counters(NamedTuple):
    """A process's running totals. Its CPU time, reads and writes include those of the children that it has reaped."""

    time: float
    cpu_s: float
    wake_ups: int
    faults: int
    read_bytes: int
    written_bytes: int

    @property
    def net_output_bytes(self) -> int:
        return self.written_bytes - self.read_bytes


def between(then: Counters, now: Counters) -> Activity | None:
    """Tell what a process did between two readings. Return None if it is too soon to say that it did no work."""
    elapsed_s = now.time - then.time
    window_s = max(elapsed_s, WINDOW_S)
    cpu_share = (now.cpu_s - then.cpu_s) / window_s
    is_awake = cpu_share > _IDLE_CPU_SHARE
    if is_awake and now.faults - then.faults > _SPINNING_FAULTS_PER_S * window_s:
        return Activity.WORKING

    has_io = now.written_bytes > then.written_bytes or (is_awake and now.read_bytes > then.read_bytes)
    wake_ups = max(0, now.wake_ups - then.wake_ups)  # a thread that ends takes its count with it
    wake_up_share = min(wake_ups * _WAKE_UP_CPU_S / window_s, _MOST_WAKE_UP_CPU_SHARE)
    if cpu_share > _IDLE_CPU_SHARE + wake_up_share:
        return Activity.WORKING if has_io else Activity.SPINNING
    if has_io:
        return Activity.LIGHT_IO
    if elapsed_s < WINDOW_S:
        return None
    return Activity.IDLE


def read_counters(pid: int) -> Counters:
    """Read a process's totals. Raise OSError if it has ended."""
    own_cpu_s = proc.cpu_clock(pid)
    fields = read_or_empty(f"/proc/{pid}/stat").rpartition(b") ")[2].split()
    if not fields:
        raise ProcessLookupError(pid)
    io = dict(re.findall(rb"(\w+): (\d+)", read_or_empty(f"/proc/{pid}/io")))
    return Counters(
        time=time.monotonic(),
        cpu_s=own_cpu_s + sum(map(int, fields[_CHILDREN_CPU])) / proc.TICKS_PER_S,
        wake_ups=sum(_wake_ups(pid, tid) for tid in proc.threads(pid)),
        faults=int(fields[_MINOR_FAULTS]) + int(fields[_MAJOR_FAULTS]),
        read_bytes=int(io.get(b"rchar", 0)),
        written_bytes=int(io.get(b"wchar", 0)),
    )


def _wake_ups(pid: int, tid: int) -> int:
    words = proc.status_field(f"/proc/{pid}/task/{tid}/status", b"voluntary_ctxt_switches")
    return int(words[0]) if words else 0
