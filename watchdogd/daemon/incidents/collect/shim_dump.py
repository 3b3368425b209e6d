"""The daemon's end of a dump. The worker is untrusted: it sends bytes under four fixed names, never a path."""

import contextlib
import os
import socket
import time
from collections.abc import Callable, Mapping

import msgspec

from watchdogd.base.libc import impatient
from watchdogd.base.text import decode, printable
from watchdogd.daemon.sockets.shims import RESCUE_BYTES, Link

STACKS, COUNTERS, SUMMARY, SNAPSHOT = NAMES = (
    "stacks.txt",
    "counters.json",
    "summary.json",
    "snapshot.pickle",
)
_MAX_HEADER = 1024
_MAX_CHUNK = 1 << 20
_SILENT = "the worker did not answer in time: a thread may be stuck holding the GIL or torch's allocator lock"


class _Reader:
    def __init__(self, channel: socket.socket) -> None:
        self._channel = channel
        self._buffer = b""
        self.deadline = 0.0

    def _fill(self) -> None:
        if (left := self.deadline - time.monotonic()) <= 0:
            raise TimeoutError
        self._channel.settimeout(left)
        if not (chunk := self._channel.recv(65536)):
            raise ValueError("the worker closed the channel")
        self._buffer += chunk

    def line(self) -> list[str]:
        while b"\n" not in self._buffer[:_MAX_HEADER]:
            if len(self._buffer) >= _MAX_HEADER:
                raise ValueError("the worker sent a malformed dump")
            self._fill()
        line, _, self._buffer = self._buffer.partition(b"\n")
        return [*printable(decode(line)).split(" ", 2), "", ""][:3]

    def up_to(self, size: int) -> bytes:
        if not self._buffer:
            self._fill()
        data, self._buffer = self._buffer[:size], self._buffer[size:]
        return data


def request_dump(
    link: Link,
    full: bool,
    deadlines: tuple[float, float],
    send_signal: Callable[[int], object],
    sink: Callable[[str, bytes], object],
    caps: Mapping[str, int],
    asked: Callable[[], object] = lambda: None,
) -> dict[str, str]:
    """`deadlines` are for the first answer and for the whole. Returns why each incomplete artefact is so."""
    problems = dict.fromkeys(NAMES, "the worker did not send it")
    pending = set(NAMES)
    ours, theirs = socket.socketpair()
    with impatient(), ours:
        reader = _Reader(ours)
        try:
            with theirs:
                socket.send_fds(link.socket, [msgspec.json.encode({"type": "dump", "full": full})], [theirs.fileno()])
            asked()
            reader.deadline = deadlines[0]
            word, number, _ = reader.line()
            # Only now has the shim vouched that the handler is still its own.
            if word == "signal" and number.isdecimal() and int(number):
                send_signal(int(number))
            reader.deadline = deadlines[1]
            _receive(reader, pending, problems, sink, dict(caps))
        except (OSError, ValueError) as error:
            problems |= dict.fromkeys(pending, _SILENT if isinstance(error, TimeoutError) else str(error))
    return problems


def _receive(
    reader: _Reader,
    pending: set[str],
    problems: dict[str, str],
    sink: Callable[[str, bytes], object],
    room: dict[str, int],
) -> None:
    while (header := reader.line())[0] != "done":
        word, name, rest = header
        if name in pending and word == "data" and rest.isdecimal() and 0 < (size := int(rest)) <= _MAX_CHUNK:
            room[name] -= size
            if room[name] < 0:
                raise ValueError(f"{name} is larger than the limit")
            while size:
                data = reader.up_to(size)
                size -= len(data)
                sink(name, data)
        elif name in pending and word in ("end", "missing"):
            pending.remove(name)
            del problems[name]
            if word == "missing":
                problems[name] = rest or "no reason given"
        else:
            raise ValueError("the worker sent a malformed dump")


def rescue_stacks(link: Link, send_signal: Callable[[int], object], deadline: float) -> bytes:
    """faulthandler's C handler, on a signal of its own, needs no GIL."""
    if not link.rescue_signal:
        return b""
    with contextlib.suppress(OSError):
        fd = link.rescue_fd
        os.lseek(fd, 0, os.SEEK_SET)
        written = 0
        sent = send_signal(link.rescue_signal)
        while sent and time.monotonic() < deadline:
            time.sleep(0.05)
            before, written = written, os.lseek(fd, 0, os.SEEK_CUR)
            if written and written == before:
                break
        return os.pread(fd, min(written, RESCUE_BYTES), 0)
    return b""
