"""Helper programs, which may hang in the kernel and so are never waited for without a deadline."""

import contextlib
import os
import select
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import watchdogd
from watchdogd.base import libc
from watchdogd.base.text import decode

# `python -m` imports from its working folder, so that must not be one that others can write to.
_IMPORT_ROOT = os.path.dirname(os.path.dirname(os.path.abspath(watchdogd.__file__)))
_SANDBOX = os.path.join(_IMPORT_ROOT, "watchdogd", "base", "sandbox.py")
_MAX_OUTPUT_BYTES = 1 << 22


class ChildFailed(Exception):
    pass


def module_command(module: str, *arguments: object) -> list[str]:
    return [sys.executable, "-m", module, *map(str, arguments)]


def reader_command(pid: int, deadline_s: float, command: Sequence[str]) -> list[str]:
    """Wrap a program so that it can read that process, and do nothing else."""
    return [sys.executable, "-IS", _SANDBOX, str(deadline_s), str(pid), *command]


def spawn(command: Sequence[str], **options: Any) -> "subprocess.Popen[bytes]":
    """In a session of its own, so that Ctrl-C or Ctrl-Z on the daemon does not reach it."""
    options.setdefault("stdin", subprocess.DEVNULL)
    options.setdefault("stdout", subprocess.DEVNULL)
    return subprocess.Popen(command, cwd=_IMPORT_ROOT, start_new_session=True, **options)


def output_of(
    command: Sequence[str], deadline_s: float, feed: bytes = b"", expendable: bool = False, name: str = ""
) -> bytes:
    """Unlike subprocess.run(), this caps the output, ends the child's group, and does not wait for the killed.

    An `expendable` child gives up the daemon's priority and its safety from the OOM killer. Errors call it `name`.
    """
    end = time.monotonic() + deadline_s
    if not name:
        name = command[2] if command[1:2] == ["-m"] else os.path.basename(command[0])
    if deadline_s <= 0:
        raise ChildFailed(f"no time was left for {name}")
    with open(libc.memfd_create("input"), "w+b") as source:
        source.write(feed)
        source.seek(0)
        try:
            child = spawn(command, stdin=source, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
        except OSError as error:
            raise ChildFailed(f"cannot run {command[0]}: {error.strerror}") from None
    if expendable:
        with contextlib.suppress(OSError):
            os.setpriority(os.PRIO_PGRP, child.pid, 0)
            Path(f"/proc/{child.pid}/oom_score_adj").write_text("0")
    assert child.stdout and child.stderr
    out, errors = bytearray(), bytearray()
    streams = {child.stdout.fileno(): out, child.stderr.fileno(): errors}
    poll = select.poll()
    for fd in streams:
        poll.register(fd, select.POLLIN)
    try:
        while streams and (left := end - time.monotonic()) > 0:
            for fd, _ in poll.poll(left * 1000):
                if chunk := os.read(fd, 65536):
                    streams[fd] += chunk
                else:
                    poll.unregister(fd)
                    del streams[fd]
            if len(out) + len(errors) > _MAX_OUTPUT_BYTES:
                raise ChildFailed(f"{name} printed more than {_MAX_OUTPUT_BYTES} bytes")
        if streams:  # even if the child has ended, and only something that it started lives on
            raise subprocess.TimeoutExpired(command, deadline_s)
        if child.wait(max(0, end - time.monotonic())):
            lines = decode(bytes(errors)).strip().splitlines() or ["no message"]
            cause = lines[-1 if lines[0].startswith("Traceback") else 0][:200]
            raise ChildFailed(f"{name}: {cause} (exit status {child.returncode})")
        return bytes(out)
    except subprocess.TimeoutExpired:
        raise ChildFailed(f"{name} did not finish in {deadline_s:.2g} s") from None
    finally:
        if child.returncode is None:  # not collected yet, so the group's number is still its own
            with contextlib.suppress(OSError):
                os.killpg(child.pid, signal.SIGKILL)
        child.stdout.close()
        child.stderr.close()
