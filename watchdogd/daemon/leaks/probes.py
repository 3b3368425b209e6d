"""Load probes/watch.c, and attach it to the processes of a job."""

import contextlib
import mmap
import os
import struct
from collections.abc import Sequence
from typing import NamedTuple

from watchdogd.base import proc
from watchdogd.base.units import MIB
from watchdogd.daemon.leaks.layer_rules import Layer
from watchdogd.daemon.leaks.points import Point
from watchdogd.daemon.leaks.python import NEXT_THREAD, Interpreter
from watchdogd.kernel import bpf, perf
from watchdogd.kernel.canary import return_probes_are_safe
from watchdogd.kernel.loaders import WATCH, Programs

_LAYER_SLOTS = 8
_PYTHON_FIELDS = 10
_COUNTERS = struct.Struct(f"{2 * _LAYER_SLOTS}Q")  # each layer's cost, and then its lost events
_SETTINGS = struct.Struct(f"{1 + _PYTHON_FIELDS}Q")  # the size of a page, and the Python fields
_PID = struct.Struct("I")
# The time, address, stack id, size (negative for a free), torch's total, PID, layer, device, and whether it is pinned.
EVENT = struct.Struct("3QqQI2B?x")
_CALL_BYTES = 16
_BLOCK_KEY_BYTES = 16
_LAYER_SHIFT = 8  # in a cookie
_STEPPED_SHIFT = 16
# The job chooses its size and how much it allocates, so all of these are bounded.
MAX_PROCESSES = 32  # at once
_MAX_TARGETS = 256  # in a whole watch, as workers come and go
_MAX_THREADS = 256  # of a process, whose page faults are followed
_EVENT_BYTES = 4 * MIB
_STACK_BYTES = 4 * MIB
_MAX_PENDING_CALLS = 4096
_MAX_SAMPLED_BLOCKS = 65536
_MAX_SEEN_STACKS = 16384


class ProbedFile(NamedTuple):
    """An open file, and where in it one layer's probes go."""

    fd: int
    base: int  # added to an offset in the file, it gives the address in the process
    points: list[Point]


class Counters(NamedTuple):
    """What the probes have counted in one process."""

    cost_s: float
    lost: Sequence[int]  # events, by layer


def _python_fields(interpreter: Interpreter | None) -> list[int]:
    """List what watch.c needs to walk Python's stacks, in the order of its target struct."""
    if not interpreter:
        return [0] * _PYTHON_FIELDS
    layout = interpreter.layout
    second_pointer = layout.frame[1] + 1 if len(layout.frame) > 1 else 0  # plus one, so that 0 means there is none
    fields = [
        interpreter.thread_list,
        interpreter.main_thread,
        interpreter.main_thread,
        NEXT_THREAD,
        layout.thread_id,
        layout.frame[0],
        second_pointer,
    ]
    fields += [offset // 8 for offset in layout.in_frame]  # in words
    return [field % 2**64 for field in fields]  # addresses come from the job's memory, and may have wrapped


class Probes:
    """The maps and the programs of one watch. The kernel takes the probes out of the job when the watch ends."""

    def __init__(self, loader: str, has_return_probes: bool | None) -> None:
        self._targets = bpf.Map.create("targets", bpf.HASH, _PID.size, _COUNTERS.size + _SETTINGS.size, _MAX_TARGETS)
        maps = {
            "targets": self._targets,
            "pending": bpf.Map.create("pending", bpf.LRU_HASH, 8, _CALL_BYTES, _MAX_PENDING_CALLS),
            "sampled": bpf.Map.create("sampled", bpf.HASH, _BLOCK_KEY_BYTES, 4, _MAX_SAMPLED_BLOCKS),
            "seen": bpf.Map.create("seen", bpf.HASH, 8, 8, _MAX_SEEN_STACKS),
            "events": bpf.Map.create("events", bpf.RING, 0, 0, _EVENT_BYTES),
            "stacks": bpf.Map.create("stacks", bpf.RING, 0, 0, _STACK_BYTES),
        }
        self._sampled = maps["sampled"]
        self._programs = Programs([WATCH], maps, loader)
        # Where they crash a process with a seccomp filter, no process gets them: any may add a filter at any time.
        if has_return_probes is None:
            has_return_probes = return_probes_are_safe(self._programs)
        self.has_return_probes = has_return_probes
        self.events = bpf.Ring(maps["events"].fd, _EVENT_BYTES)
        self.stacks = bpf.Ring(maps["stacks"].fd, _STACK_BYTES)

    def add_target(self, pid: int, interpreter: Interpreter | None) -> bool:
        """Have the probes report on a process, and follow its page faults. Return False if there are too many."""
        settings = _SETTINGS.pack(mmap.PAGESIZE, *_python_fields(interpreter))
        if not self._targets.put(_PID.pack(pid), bytes(_COUNTERS.size) + settings):
            return False
        for tid in proc.threads(pid)[:_MAX_THREADS]:
            with contextlib.suppress(ProcessLookupError):
                bpf.attach_perf_event(self._programs.fds["on_fault"], perf.open_page_faults(tid))
        return True

    def counters(self, pid: int) -> Counters:
        counts = _COUNTERS.unpack_from(self._targets.get(_PID.pack(pid)) or b"")
        return Counters(sum(counts[:_LAYER_SLOTS]) / 1e9, counts[_LAYER_SLOTS:])

    def attach(self, pid: int, layer: Layer, libraries: Sequence[ProbedFile]) -> contextlib.ExitStack:
        """Put a layer's probes in a process. Closing the result takes them out. Raises OSError."""
        with contextlib.ExitStack() as links:
            for fd, _, points in libraries:
                path = b"/proc/self/fd/%d" % fd
                returning = [point for point in points if point.needs_return_probe]
                for program, chosen in (("on_return", returning), ("on_enter", points)):
                    cookies = [(point.offset, _cookie(layer, point)) for point in chosen]
                    for link in self._programs.attach_points(program, path, cookies, pid):
                        links.callback(os.close, link)
            return links.pop_all()

    def forget_samples(self, pid: int, layer: Layer) -> None:
        """Make room in the map of sampled blocks, once a layer's probes are out and will not see their frees."""
        owner = struct.pack("2I", pid, layer)
        for key, _ in list(self._sampled.items(batch=4096)):
            if key.endswith(owner):
                self._sampled.remove(key)


def _cookie(layer: Layer, point: Point) -> int:
    return point.signature | layer << _LAYER_SHIFT | point.is_stepped << _STEPPED_SHIFT
