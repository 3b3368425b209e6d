"""Loads probes/watch.c, and attaches it to one process for as long as the watch lasts."""

import contextlib
import os
import re
import struct
from collections.abc import Iterator

from watchdogd.base import proc
from watchdogd.base.errors import WatchdogError
from watchdogd.base.libc import MACHINE
from watchdogd.base.units import MIB
from watchdogd.daemon.leaks.python import NEXT_THREAD, Interpreter
from watchdogd.host.sensors.image import Code, Image
from watchdogd.kernel import bpf, elf
from watchdogd.kernel.canary import return_probes_are_safe
from watchdogd.kernel.layout import Op
from watchdogd.kernel.loaders import WATCH, Programs
from watchdogd.kernel.placement.points import find_points

_TENSOR, _ALLOC, _ALLOC_PITCH, _MAP_RANGE, _FREE, _UNMAP_RANGE = range(6)
_COOKIES = dict.fromkeys((Op.ALLOC, Op.ALLOC_MANAGED, Op.ALLOC_PINNED, Op.ALLOC_POOL), _ALLOC)
_COOKIES |= {Op.ALLOC_PITCH: _ALLOC_PITCH, Op.MAP: _MAP_RANGE, Op.FREE: _FREE, Op.UNMAP: _UNMAP_RANGE}
# torch's caching allocator calls it for each tensor that comes or goes, whether or not a profiler runs.
_REPORTER = "_ZN3c1027reportMemoryUsageToProfilerE"
# On x86-64: `endbr64` and a load into %rax, which leave the arguments alone, and then a `push`.
_BEFORE_A_PUSH = re.compile(rb"(\xf3\x0f\x1e\xfa)?(\x48\x8b\x05....)?(?=\x41?[\x50-\x57])", re.DOTALL)
_TARGET, _KEY = struct.Struct("12Q"), bytes(4)
EVENT = struct.Struct("3QqQ")
_EVENT_BYTES, _STACK_BYTES = 8 * MIB, 4 * MIB


class Probes:
    def __init__(self, pid: int, image: Image, interpreter: Interpreter | None, loader: str) -> None:
        self._pid, self._image = pid, image
        self._maps = {
            "target": bpf.Map.create("target", bpf.ARRAY, len(_KEY), _TARGET.size, 1),
            "pending": bpf.Map.create("pending", bpf.LRU_HASH, 4, EVENT.size, 2048),
            "seen": bpf.Map.create("seen", bpf.HASH, 8, 8, 16384),
            "events": bpf.Map.create("events", bpf.RING, 0, 0, _EVENT_BYTES),
            "stacks": bpf.Map.create("stacks", bpf.RING, 0, 0, _STACK_BYTES),
        }
        fields = [0] * 10
        if interpreter:
            layout, main = interpreter.layout, interpreter.main_thread
            frame, inner = (*layout.frame, -1)[:2]
            fields = [interpreter.thread_list, main, main, NEXT_THREAD, layout.thread_id, frame, inner + 1]
            fields += [offset // 8 for offset in layout.in_frame]
        self._maps["target"].put(_KEY, _TARGET.pack(pid, 0, *(field % 2**64 for field in fields)))
        self._programs = Programs([WATCH], self._maps, loader)
        self.events = bpf.Ring(self._maps["events"].fd, _EVENT_BYTES)
        self.stacks = bpf.Ring(self._maps["stacks"].fd, _STACK_BYTES)
        self.notes: list[str] = []

    @property
    def lost_events(self) -> bool:
        return bool(_TARGET.unpack(self._maps["target"].get(_KEY) or b"")[1])

    @contextlib.contextmanager
    def attached(self) -> Iterator[None]:
        """The kernel also takes them out if this process is killed."""
        torches, drivers = self._image.files(r"/libc10\.so$"), self._image.files(r"/libcuda\.so[.\d]*$")
        if not drivers:
            raise WatchdogError(f"process {self._pid} has not loaded CUDA", "Give a PID that `status` lists.")
        filtered = proc.status_field(f"/proc/{self._pid}/status", b"Seccomp") != [b"0"]
        if filtered and not return_probes_are_safe(self._programs):
            self.notes.append("Only torch's tensors are followed: on this kernel more would crash the job.")
            drivers = []
        with contextlib.ExitStack() as undo:
            for code in (*drivers[:2], *torches[:2]):
                try:
                    for link in self._attach(code, code in drivers):
                        undo.callback(os.close, link)
                except (OSError, ValueError) as error:
                    self.notes.append(f"{code.path} is not followed: {error}.")
            yield

    def _attach(self, code: Code, is_driver: bool) -> Iterator[int]:
        with self._image.opened(code) as fd:
            if is_driver:
                points = [(at, _COOKIES[op]) for at, op in find_points(fd).ops.items() if op in _COOKIES]
            else:
                reporters = (f for f in elf.functions(fd, True, 16 * MIB) if f.name.startswith(_REPORTER))
                points = [(_cheapest_point(fd, function.offset), _TENSOR) for function in reporters]
            if not points:
                raise ValueError("it lacks the functions to probe")
            path, returning = b"/proc/self/fd/%d" % fd, [p for p in points if p[1] in (_ALLOC, _ALLOC_PITCH)]
            yield from self._programs.attach_points(path, returning, True, self._pid)
            yield from self._programs.attach_points(path, points, False, self._pid)


def _cheapest_point(fd: int, entry: int) -> int:
    """The kernel emulates a `push`. Most other instructions it steps over, with a second and dearer trap."""
    found = _BEFORE_A_PUSH.match(os.pread(fd, 16, entry)) if MACHINE == "x86_64" else None
    return entry + (found.end() if found else 0)
