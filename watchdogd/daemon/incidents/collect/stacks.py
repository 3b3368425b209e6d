"""Reading a process's stacks from outside, and finding the line to name in them."""

import contextlib
import os
import re
import sys
import sysconfig
from collections.abc import Sequence

import msgspec

from watchdogd.base import proc
from watchdogd.base.children import ChildFailed, module_command, output_of, reader_command
from watchdogd.base.text import decode, printable
from watchdogd.evidence.incidents import Line
from watchdogd.host.programs import PYTHON
from watchdogd.kernel.layout import Hold

GET_PY_SPY = f"Run `{sys.executable} -m pip install py-spy`."
ALLOCATING, WAITING = "Allocating thread", "Waiting thread"
_AUTOGRAD = "torch/autograd/"
_PYTHON_FRAME = re.compile(r'^  File "(.{1,1024})", line (\d{1,9}),? in (.{1,256})$', re.MULTILINE)
_NATIVE_FRAME = re.compile(r"^  #\d+ (\S+?)(?:\+0x\w+)? \((.+)\)$", re.MULTILINE)
_PLUMBING = r"^<frozen |/lib(64)?/python3\.\d+t?/(?!\w+-packages/)|/(torch|worker_shim|watchdogd)/"
# What only starts a program: multiprocessing's `python -c`, and the script that pip writes for a command.
_STARTER = r"|^<string>:|/bin/[^/.]+:\d+ in <module>$"
# Ever more willing: the user's own code, then any package but the plumbing, then a starter, then anything.
_PASSED_OVER = tuple(
    map(re.compile, (_PLUMBING + _STARTER + r"|/(site|dist)-packages/", _PLUMBING + _STARTER, _PLUMBING, "$^"))
)
_SYSTEM_LIBRARY = re.compile(r"/(libcuda|libcudart|libc|libpthread|libstdc\+\+|ld-linux[\w-]*)[.-][^/]*$")
# cudart is often linked statically, and the others are templates.
_ALLOCATOR = re.compile(r"cuda[A-Z]|(__|lib)?cudart|(\S+ )?(std|thrust|rmm|c10|at|torch)::")
# glibc's thread descriptor, which pthread_self() names, lies at or just below the thread pointer.
_DESCRIPTOR_BYTES = 4096


class _Frame(msgspec.Struct):
    name: str
    filename: str
    line: int


class _Thread(msgspec.Struct):
    thread_id: int
    frames: list[_Frame]
    thread_name: str | None = None
    os_thread_id: int | None = None


def py_spy_path() -> str:
    """Beside the interpreter, never on PATH: it may read any job's memory."""
    beside = os.path.join(os.path.dirname(sys.executable), "py-spy")
    return beside if os.path.exists(beside) else os.path.join(sysconfig.get_path("scripts"), "py-spy")


def py_spy_problem() -> str | None:
    return None if os.access(path := py_spy_path(), os.X_OK) else f"py-spy is not at {path}"


def runs_python(pid: int) -> bool:
    """By its program alone: its maps would show an embedded one too, but reading them can block."""
    with contextlib.suppress(OSError):
        return bool(PYTHON.match(os.path.basename(os.readlink(f"/proc/{proc.live_thread(pid)}/exe"))))
    return False


def python_stacks(pid: int, deadline_s: float, held: Hold | None = None, thread_pointer: int = 0) -> str:
    """In faulthandler's layout, the held thread or else the main one first. Raises ChildFailed."""
    if problem := py_spy_problem():
        raise ChildFailed(problem)
    task = proc.live_thread(pid)
    # Blocking mode has left its targets stopped.
    command = reader_command(task, deadline_s, [py_spy_path(), "dump", "--nonblocking", "--json", "--pid", str(task)])
    try:
        threads = msgspec.json.decode(output_of(command, deadline_s, name="py-spy"), type=list[_Thread])
    except ValueError as error:
        raise ChildFailed(f"py-spy: {error}") from None
    tid = held.tid if held else pid
    ids = {tid, proc.inner_id(pid, tid)}

    def is_first(thread: _Thread) -> bool:
        if thread_pointer:
            return 0 <= thread_pointer - thread.thread_id < _DESCRIPTOR_BYTES
        return thread.os_thread_id in ids or (tid == pid and thread.thread_name == "MainThread")

    # backward() runs on a thread of autograd's, which has no Python frames or only those of hooks.
    for_autograd = held and proc.read(f"/proc/{pid}/task/{tid}/comm").startswith(b"pt_autograd")

    def title_of(thread: _Thread) -> str:
        if held and is_first(thread):
            return ALLOCATING
        return WAITING if for_autograd and thread.frames and _AUTOGRAD in thread.frames[0].filename else "Thread"

    blocks = []
    for thread in sorted(threads, key=lambda thread: (not is_first(thread), title_of(thread) != WAITING)):
        title = title_of(thread)
        name = f" [{thread.thread_name}]" if thread.thread_name else ""
        lines = [f"{title} {thread.thread_id:#018x}{name} (most recent call first):"]
        lines += [f'  File "{frame.filename}", line {frame.line} in {frame.name}' for frame in thread.frames]
        if thread.frames:
            blocks.append("".join(f"{printable(line)}\n" for line in lines))
    if not blocks:
        raise ChildFailed("py-spy found no Python frames")
    return "\n".join(blocks)


def native_stacks(pid: int, deadline_s: float, held: Hold | None = None) -> str:
    start = (held.tid, held.sp, held.ip, held.caller) if held else ()
    return decode(output_of(module_command("watchdogd.daemon.incidents.collect.native", pid, *start), deadline_s))


def kernel_stacks(pid: int) -> str:
    """Of the threads in uninterruptible sleep, or else of the main one."""
    stats = {tid: proc.parse_stat(proc.read(f"/proc/{pid}/task/{tid}/stat")) for tid in proc.threads(pid)}
    blocks = []
    for tid in [tid for tid, stat in stats.items() if stat and stat.state == "D"][:32] or [pid]:
        if (stat := stats.get(tid)) and (frames := decode(proc.read(f"/proc/{pid}/task/{tid}/stack"))):
            blocks.append(f"Thread {tid}, state {stat.state}:\n{frames}")
    return "\n".join(blocks)


def guilty_line(stacks: str) -> Line | None:
    """The innermost frame that is the user's own, in the allocating thread or the one that waits for it."""
    own = [block for block in stacks.split("\n\n") if block.startswith((ALLOCATING, WAITING))]
    if stacks.startswith((ALLOCATING, WAITING)):
        stacks = "\n".join(own)
    frames = [Line(file, int(line), function) for file, line, function in _PYTHON_FRAME.findall(stacks)]
    return own_frame(frames or [Line(file, 0, function) for function, file in _NATIVE_FRAME.findall(stacks)])


def own_frame(frames: Sequence[Line]) -> Line | None:
    """Of frames with the innermost first, the one that the user can change."""
    if not any(frame.line for frame in frames):
        return next(filter(is_users, frames), None)
    return next((frame for pattern in _PASSED_OVER for frame in frames if not pattern.search(str(frame))), None)


def is_users(frame: Line) -> bool:
    """Not a library's, the interpreter's or the system's."""
    if frame.line:
        return not _PASSED_OVER[0].search(str(frame))
    return not (_SYSTEM_LIBRARY.search(frame.file) or _ALLOCATOR.match(frame.function))
