"""Load probes/watch.c, and attach it to one process for as long as the watch lasts."""

import contextlib
import enum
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


class _Cookie(enum.IntEnum):
    """Tells watch.c what kind of function a probe is on."""

    TENSOR = 0
    ALLOC = 1
    ALLOC_PITCH = 2
    MAP_RANGE = 3
    FREE = 4
    UNMAP_RANGE = 5


_COOKIES = {
    Op.ALLOC: _Cookie.ALLOC,
    Op.ALLOC_MANAGED: _Cookie.ALLOC,
    Op.ALLOC_PINNED: _Cookie.ALLOC,
    Op.ALLOC_POOL: _Cookie.ALLOC,
    Op.ALLOC_PITCH: _Cookie.ALLOC_PITCH,
    Op.MAP: _Cookie.MAP_RANGE,
    Op.FREE: _Cookie.FREE,
    Op.UNMAP: _Cookie.UNMAP_RANGE,
}
_NEED_RETURN_PROBE = (_Cookie.ALLOC, _Cookie.ALLOC_PITCH)  # their address is known only once they return
# torch's caching allocator calls it for each tensor that comes or goes, whether or not a profiler runs.
_REPORTER = "_ZN3c1027reportMemoryUsageToProfilerE"
# On x86-64: `endbr64` and a load into %rax, which leave the arguments alone, and then a `push`.
_BEFORE_A_PUSH = re.compile(rb"(\xf3\x0f\x1e\xfa)?(\x48\x8b\x05....)?(?=\x41?[\x50-\x57])", re.DOTALL)
_PROLOGUE_BYTES = 16  # enough for that pattern
_TARGET = struct.Struct("12Q")  # the PID, the count of lost events, and the Python fields
_PYTHON_FIELDS = 10
_KEY = bytes(4)  # of the target map's only entry
EVENT = struct.Struct("3QqQ")  # the time, address, stack id, size (negative for a free), and whether it is a tensor
# The job chooses its libraries and how much it allocates, so all of these are bounded.
_EVENT_BYTES = 8 * MIB
_STACK_BYTES = 4 * MIB
_MAX_PENDING_CALLS = 2048
_MAX_SEEN_STACKS = 16384
_MAX_COPIES = 2  # of libcuda, and of libc10
_MAX_SYMBOL_BYTES = 16 * MIB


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
    """The maps and the programs of one watch."""

    def __init__(self, pid: int, image: Image, interpreter: Interpreter | None, loader: str) -> None:
        self._pid = pid
        self._image = image
        self._maps = {
            "target": bpf.Map.create("target", bpf.ARRAY, len(_KEY), _TARGET.size, 1),
            "pending": bpf.Map.create("pending", bpf.LRU_HASH, 4, EVENT.size, _MAX_PENDING_CALLS),
            "seen": bpf.Map.create("seen", bpf.HASH, 8, 8, _MAX_SEEN_STACKS),
            "events": bpf.Map.create("events", bpf.RING, 0, 0, _EVENT_BYTES),
            "stacks": bpf.Map.create("stacks", bpf.RING, 0, 0, _STACK_BYTES),
        }
        self._maps["target"].put(_KEY, _TARGET.pack(pid, 0, *_python_fields(interpreter)))
        self._programs = Programs([WATCH], self._maps, loader)
        self.events = bpf.Ring(self._maps["events"].fd, _EVENT_BYTES)
        self.stacks = bpf.Ring(self._maps["stacks"].fd, _STACK_BYTES)
        self.notes: list[str] = []

    @property
    def lost_events(self) -> bool:
        _, lost, *_ = _TARGET.unpack(self._maps["target"].get(_KEY) or b"")
        return bool(lost)

    @contextlib.contextmanager
    def attached(self) -> Iterator[None]:
        """Keep the probes in the process. The kernel also takes them out if we are killed."""
        torches = self._image.files(r"/libc10\.so$")
        drivers = self._image.files(r"/libcuda\.so[.\d]*$")
        if not drivers:
            raise WatchdogError(f"process {self._pid} has not loaded CUDA", "Give a PID that `status` lists.")
        has_seccomp = proc.status_field(f"/proc/{self._pid}/status", b"Seccomp") != [b"0"]
        if has_seccomp and not return_probes_are_safe(self._programs):
            self.notes.append("Only torch's tensors are followed: on this kernel more would crash the job.")
            drivers = []
        with contextlib.ExitStack() as undo:
            for code in (*drivers[:_MAX_COPIES], *torches[:_MAX_COPIES]):
                try:
                    for link in self._attach(code, code in drivers):
                        undo.callback(os.close, link)
                except (OSError, ValueError) as error:
                    self.notes.append(f"{code.path} is not followed: {error}.")
            yield

    def _attach(self, code: Code, is_driver: bool) -> Iterator[int]:
        """Probe one library, and yield the descriptor of each link."""
        with self._image.opened(code) as fd:
            points = _driver_points(fd) if is_driver else _torch_points(fd)
            if not points:
                raise ValueError("it lacks the functions to probe")
            path = b"/proc/self/fd/%d" % fd
            returning = [(offset, cookie) for offset, cookie in points if cookie in _NEED_RETURN_PROBE]
            yield from self._programs.attach_points("on_return", path, returning, self._pid)
            yield from self._programs.attach_points("on_enter", path, points, self._pid)


def _driver_points(fd: int) -> list[tuple[int, int]]:
    return [(offset, _COOKIES[op]) for offset, op in find_points(fd).ops.items() if op in _COOKIES]


def _torch_points(fd: int) -> list[tuple[int, int]]:
    functions = elf.functions(fd, True, _MAX_SYMBOL_BYTES)
    entries = [function.offset for function in functions if function.name.startswith(_REPORTER)]
    return [(_cheapest_point(fd, entry), _Cookie.TENSOR) for entry in entries]


def _cheapest_point(fd: int, entry: int) -> int:
    """Prefer a function's first `push`, which the kernel emulates. Most instructions cost a second, dearer trap."""
    if MACHINE != "x86_64":
        return entry
    found = _BEFORE_A_PUSH.match(os.pread(fd, _PROLOGUE_BYTES, entry))
    return entry + found.end() if found else entry
