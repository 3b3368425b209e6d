"""Read a process's stacks from outside, and find the line to name in them."""

import os
import re
import sys
import sysconfig
from collections.abc import Sequence

import msgspec

from watchdogd.base import proc
from watchdogd.base.children import ChildFailed, module_command, output_of, reader_command
from watchdogd.base.files import read_or_empty
from watchdogd.base.text import decode, printable
from watchdogd.evidence.incidents import Line
from watchdogd.host.programs import PYTHON
from watchdogd.kernel.layout import Hold

GET_PY_SPY = f"Run `{sys.executable} -m pip install py-spy`."
ALLOCATING = "Allocating thread"
WAITING = "Waiting thread"  # for a backward() that another thread runs
_AUTOGRAD = "torch/autograd/"
_PYTHON_FRAME = re.compile(r'^  File "(.{1,1024})", line (\d{1,9}),? in (.{1,256})$', re.MULTILINE)
_NATIVE_FRAME = re.compile(r"^  #\d+ (\S+?)(?:\+0x\w+)? \((.+)\)$", re.MULTILINE)
# The standard library, torch and ourselves.
_PLUMBING = r"^<frozen |/lib(64)?/python3\.\d+t?/(?!\w+-packages/)|/(torch|worker_shim|watchdogd)/"
# What only starts a program: multiprocessing's `python -c`, and the script that pip writes for a command.
_STARTER = r"^<string>:|/bin/[^/.]+:\d+ in <module>$"
_PACKAGE = r"/(site|dist)-packages/"
_NOT_USERS = re.compile(f"{_PLUMBING}|{_STARTER}|{_PACKAGE}")
# What to skip in search of a frame to name, in turn: to find the user's own code, then any package, then a starter.
_SKIPPED = (_NOT_USERS, re.compile(f"{_PLUMBING}|{_STARTER}"), re.compile(_PLUMBING))
_SYSTEM_LIBRARY = re.compile(r"/(libcuda|libcudart|libc|libpthread|libstdc\+\+|ld-linux[\w-]*)[.-][^/]*$")
# cudart is often linked statically, and the others are templates.
_ALLOCATOR = re.compile(r"cuda[A-Z]|(__|lib)?cudart|(\S+ )?(std|thrust|rmm|c10|at|torch)::")
# glibc's thread descriptor, which pthread_self() names, lies at or just below the thread pointer.
_DESCRIPTOR_BYTES = 4096
_MAX_KERNEL_STACKS = 32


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
    """Find py-spy beside the interpreter. PATH is never searched, since py-spy may read any job's memory."""
    beside = os.path.join(os.path.dirname(sys.executable), "py-spy")
    return beside if os.path.exists(beside) else os.path.join(sysconfig.get_path("scripts"), "py-spy")


def py_spy_problem() -> str | None:
    path = py_spy_path()
    return None if os.access(path, os.X_OK) else f"py-spy is not at {path}"


def runs_python(pid: int) -> bool:
    """Tell whether a process's program is Python. Its maps would show an embedded one too, but they can block."""
    try:
        program = os.readlink(f"/proc/{proc.live_thread(pid)}/exe")
    except OSError:
        return False
    return bool(PYTHON.match(os.path.basename(program)))


def python_stacks(pid: int, deadline_s: float, held: Hold | None = None, thread_pointer: int = 0) -> str:
    """Return the stacks in faulthandler's layout, the held thread or else the main one first. Raises ChildFailed."""
    threads = [thread for thread in _run_py_spy(pid, deadline_s) if thread.frames]
    if not threads:
        raise ChildFailed("py-spy found no Python frames")
    tid = held.tid if held else pid
    ids = {tid, proc.inner_id(pid, tid)}
    # backward() runs on a thread of autograd's, which has no Python frames or only those of hooks.
    in_backward = held and read_or_empty(f"/proc/{pid}/task/{tid}/comm").startswith(b"pt_autograd")

    def is_first(thread: _Thread) -> bool:
        if thread_pointer:
            return 0 <= thread_pointer - thread.thread_id < _DESCRIPTOR_BYTES
        return thread.os_thread_id in ids or (tid == pid and thread.thread_name == "MainThread")

    first = []
    waiting = []
    others = []
    for thread in threads:
        if is_first(thread):
            first.append(_format_thread(ALLOCATING if held else "Thread", thread))
        elif in_backward and _AUTOGRAD in thread.frames[0].filename:
            waiting.append(_format_thread(WAITING, thread))
        else:
            others.append(_format_thread("Thread", thread))
    return "\n".join(first + waiting + others)


def _run_py_spy(pid: int, deadline_s: float) -> list[_Thread]:
    if problem := py_spy_problem():
        raise ChildFailed(problem)
    task = proc.live_thread(pid)
    # Blocking mode has left its targets stopped.
    command = reader_command(task, deadline_s, [py_spy_path(), "dump", "--nonblocking", "--json", "--pid", str(task)])
    try:
        return msgspec.json.decode(output_of(command, deadline_s, name="py-spy"), type=list[_Thread])
    except ValueError as error:
        raise ChildFailed(f"py-spy: {error}") from None


def _format_thread(title: str, thread: _Thread) -> str:
    name = f" [{thread.thread_name}]" if thread.thread_name else ""
    lines = [f"{title} {thread.thread_id:#018x}{name} (most recent call first):"]
    lines += [f'  File "{frame.filename}", line {frame.line} in {frame.name}' for frame in thread.frames]
    return "".join(f"{printable(line)}\n" for line in lines)


def native_stacks(pid: int, deadline_s: float, held: Hold | None = None) -> str:
    """Scan the held thread's native stack, or else every thread's. Raises ChildFailed."""
    start = (held.tid, held.sp, held.ip, held.caller) if held else ()
    command = module_command("watchdogd.daemon.incidents.collect.native", pid, *start)
    return decode(output_of(command, deadline_s, name="the reader of native stacks"))


def kernel_stacks(pid: int) -> str:
    """Return the kernel stacks of the threads in uninterruptible sleep, or else of the main thread."""
    states = {}
    for tid in proc.threads(pid):
        if stat := proc.parse_stat(read_or_empty(f"/proc/{pid}/task/{tid}/stat")):
            states[tid] = stat.state
    stuck = [tid for tid, state in states.items() if state == "D"]
    blocks = []
    for tid in stuck[:_MAX_KERNEL_STACKS] or [pid]:
        frames = decode(read_or_empty(f"/proc/{pid}/task/{tid}/stack"))
        if frames and tid in states:
            blocks.append(f"Thread {tid}, state {states[tid]}:\n{frames}")
    return "\n".join(blocks)


def guilty_line(stacks: str) -> Line | None:
    """Find the innermost frame that is the user's own, in the allocating thread or the one that waits for it."""
    if stacks.startswith((ALLOCATING, WAITING)):
        blocks = [block for block in stacks.split("\n\n") if block.startswith((ALLOCATING, WAITING))]
        stacks = "\n".join(blocks)
    frames = [Line(file, int(line), function) for file, line, function in _PYTHON_FRAME.findall(stacks)]
    if not frames:
        frames = [Line(file, 0, function) for function, file in _NATIVE_FRAME.findall(stacks)]
    return own_frame(frames)


def own_frame(frames: Sequence[Line]) -> Line | None:
    """Choose the frame that the user can change, from frames with the innermost first."""
    is_native = not any(frame.line for frame in frames)
    if is_native:
        return next(filter(is_users, frames), None)
    for skipped in _SKIPPED:
        for frame in frames:
            if not skipped.search(str(frame)):
                return frame
    return frames[0]


def is_users(frame: Line) -> bool:
    """Tell whether a frame is the user's own, and not a library's, the interpreter's or the system's."""
    if frame.line:
        return not _NOT_USERS.search(str(frame))
    return not (_SYSTEM_LIBRARY.search(frame.file) or _ALLOCATOR.match(frame.function))
