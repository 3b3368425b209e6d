"""Runs helper programs. A helper may hang in the kernel, so every wait for one has a deadline."""

import contextlib
import os
import select
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from typing import Any

import watchdogd
from watchdogd.base import libc
from watchdogd.base.text import decode

_PACKAGE_FOLDER = os.path.dirname(os.path.abspath(watchdogd.__file__))
# `python -m` imports from its working folder, so that must not be one that others can write to.
_IMPORT_ROOT = os.path.dirname(_PACKAGE_FOLDER)
_SANDBOX = os.path.join(_PACKAGE_FOLDER, "base", "sandbox.py")
_MAX_OUTPUT_BYTES = 4 << 20  # the output is kept in the daemon's locked memory
_PIPE_BYTES = 65536  # what a pipe holds by default
_MAX_CAUSE_CHARS = 200  # an error must fit in one line of an alert


class ChildFailed(Exception):
    """A helper could not start, failed, printed too much or was late. The message says which."""


def module_command(module: str, *arguments: object) -> list[str]:
    """Build the command that runs a module with this Python."""
    return [sys.executable, "-m", module, *map(str, arguments)]


def reader_command(pid: int, deadline_s: float, command: Sequence[str]) -> list[str]:
    """Wrap a command in a sandbox where it can read process `pid`, and do nothing else."""
    return [sys.executable, "-IS", _SANDBOX, str(deadline_s), str(pid), *command]


def spawn(command: Sequence[str], **options: Any) -> "subprocess.Popen[bytes]":
    """Start a helper in a session of its own, so that Ctrl-C or Ctrl-Z on the daemon does not reach it."""
    options.setdefault("stdin", subprocess.DEVNULL)
    options.setdefault("stdout", subprocess.DEVNULL)
    return subprocess.Popen(command, cwd=_IMPORT_ROOT, start_new_session=True, **options)


def spawn_standing(module: str, *numbers: int, **options: Any) -> "subprocess.Popen[bytes]":
    """Start a helper that stays, by calling its module's `main` with the numbers. It can import no other package.

    `site` and `-m` would add 1 MiB to its memory, and a locale's files 150 KiB.
    """
    call = f"from {module} import main; main({', '.join(map(str, numbers))})"
    return spawn([sys.executable, "-ES", "-c", call], env=os.environ | {"LC_ALL": "C"}, **options)


def output_of(
    command: Sequence[str],
    deadline_s: float,
    feed: bytes = b"",
    expendable: bool = False,
    name: str = "",
    **options: Any,
) -> bytes:
    """Run a helper with `feed` on its stdin, and return its stdout. Raise ChildFailed, calling the helper `name`.

    Unlike subprocess.run(), this caps the output, kills the helper's whole group, and does not wait for it to die.
    An `expendable` helper gives up the daemon's priority and its immunity to the OOM killer. `options` are Popen's.
    """
    deadline = time.monotonic() + deadline_s
    name = name or _name_of(command)
    if deadline_s <= 0:
        raise ChildFailed(f"no time was left for {name}")
    child = _spawn_with_input(command, feed, options)
    assert child.stdout and child.stderr
    try:
        if expendable:
            _make_expendable(child.pid)
        output, errors = _read_until_closed(child.stdout.fileno(), child.stderr.fileno(), deadline, name)
        status = child.wait(max(0, deadline - time.monotonic()))
    except (TimeoutError, subprocess.TimeoutExpired):
        raise ChildFailed(f"{name} did not finish in {deadline_s:.2g} s") from None
    finally:
        # Until the helper has been waited for, no other group can have its number.
        if child.returncode is None:
            with contextlib.suppress(OSError):
                os.killpg(child.pid, signal.SIGKILL)
        child.stdout.close()
        child.stderr.close()
    if status != 0:
        raise ChildFailed(f"{name}: {_cause_in(errors)} (exit status {status})")
    return output


def _name_of(command: Sequence[str]) -> str:
    if len(command) > 2 and command[1] == "-m":
        return command[2]
    return os.path.basename(command[0])


def _spawn_with_input(command: Sequence[str], feed: bytes, options: dict[str, Any]) -> "subprocess.Popen[bytes]":
    """Start a helper with its input in a memory file, since a write to a pipe could block."""
    with open(libc.memfd_create("input"), "w+b") as source:
        source.write(feed)
        source.seek(0)
        try:
            return spawn(command, stdin=source, stdout=subprocess.PIPE, stderr=subprocess.PIPE, **options)
        except OSError as error:
            raise ChildFailed(f"cannot run {command[0]}: {error.strerror}") from None


def _make_expendable(pid: int) -> None:
    with contextlib.suppress(OSError):
        os.setpriority(os.PRIO_PGRP, pid, 0)
        # Not a Path, which would put each PID in Python's table of interned strings, and so make that grow.
        with open(f"/proc/{pid}/oom_score_adj", "r+b", buffering=0) as score:
            if int(score.read()) < 0:  # the helper may have raised it further by now
                score.write(b"0")


def _read_until_closed(stdout: int, stderr: int, deadline: float, name: str) -> tuple[bytes, bytes]:
    """Read both pipes to their ends. Raise TimeoutError if one stays open, even in a process that the helper left."""
    output = bytearray()
    errors = bytearray()
    open_pipes = {stdout: output, stderr: errors}
    poll = select.poll()
    for fd in open_pipes:
        poll.register(fd, select.POLLIN)
    while open_pipes:
        left_s = deadline - time.monotonic()
        if left_s <= 0:
            raise TimeoutError
        for fd, _ in poll.poll(left_s * 1000):
            chunk = os.read(fd, _PIPE_BYTES)
            if chunk:
                open_pipes[fd] += chunk
            else:
                poll.unregister(fd)
                del open_pipes[fd]
        if len(output) + len(errors) > _MAX_OUTPUT_BYTES:
            raise ChildFailed(f"{name} printed more than {_MAX_OUTPUT_BYTES} bytes")
    return bytes(output), bytes(errors)


def _cause_in(errors: bytes) -> str:
    """Pick the line of a helper's stderr that says what went wrong: the first, or a traceback's last."""
    lines = decode(errors).strip().splitlines()
    if not lines:
        return "no message"
    cause = lines[0]
    if cause.startswith("Traceback"):
        cause = lines[-1]
    return cause[:_MAX_CAUSE_CHARS]
