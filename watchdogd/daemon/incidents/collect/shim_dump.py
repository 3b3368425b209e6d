"""The daemon's end of a dump. The worker is untrusted: it sends bytes under four fixed names, never a path."""

import os
import socket
import time
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import msgspec

from watchdogd.base.libc import interrupting_waits
from watchdogd.base.text import decode, printable
from watchdogd.daemon.sockets.shims import RESCUE_BYTES, Link

STACKS = "stacks.txt"
COUNTERS = "counters.json"
SUMMARY = "summary.json"
SNAPSHOT = "snapshot.pickle"
NAMES = (STACKS, COUNTERS, SUMMARY, SNAPSHOT)
_MAX_HEADER_BYTES = 1024
_MAX_CHUNK_BYTES = 1 << 20
_READ_BYTES = 65536  # the most of a snapshot that is in the daemon's memory at once
_RESCUE_POLL_S = 0.05  # faulthandler has finished once it has written nothing more for this long
_MALFORMED = "the worker sent a malformed dump"
_SILENT = "the worker did not answer in time: a thread may be stuck holding the GIL or torch's allocator lock"


class _Header(NamedTuple):
    word: str
    name: str  # of an artefact, or after "signal" its number
    rest: str  # a chunk's size, or why the artefact is missing


class _Reader:
    """Reads headers and chunks from the worker. Raises TimeoutError once `deadline` has passed."""

    def __init__(self, channel: socket.socket, deadline: float) -> None:
        self._channel = channel
        self._buffer = b""
        self.deadline = deadline

    def header(self) -> _Header:
        while b"\n" not in self._buffer[:_MAX_HEADER_BYTES]:
            if len(self._buffer) >= _MAX_HEADER_BYTES:
                raise ValueError(_MALFORMED)
            self._fill()
        line, _, self._buffer = self._buffer.partition(b"\n")
        word, _, after_word = printable(decode(line)).partition(" ")
        name, _, rest = after_word.partition(" ")
        return _Header(word, name, rest)

    def pieces(self, size: int) -> Iterator[bytes]:
        """Yield the next `size` bytes as they arrive."""
        while size:
            if not self._buffer:
                self._fill()
            piece = self._buffer[:size]
            self._buffer = self._buffer[size:]
            size -= len(piece)
            yield piece

    def _fill(self) -> None:
        left_s = self.deadline - time.monotonic()
        if left_s <= 0:
            raise TimeoutError
        self._channel.settimeout(left_s)
        data = self._channel.recv(_READ_BYTES)
        if not data:
            raise ValueError("the worker closed the channel")
        self._buffer += data


def request_dump(
    link: Link,
    full: bool,
    deadlines: tuple[float, float],
    send_signal: Callable[[int], object],
    sink: Callable[[str, bytes], object],
    caps: Mapping[str, int],
    asked: Callable[[], object] = lambda: None,
) -> dict[str, str]:
    """Ask a shim for a dump, and give each piece to `sink`. Return the reason for each artefact that is incomplete.

    `deadlines` are for the first answer and for the whole. `asked` is called once the shim has the request.
    """
    first_deadline, last_deadline = deadlines
    outcomes: dict[str, str | None] = {}  # of the artefacts that the worker has finished with
    why_unfinished = "the worker did not send it"
    ours, theirs = socket.socketpair()
    with interrupting_waits(), ours:
        reader = _Reader(ours, first_deadline)
        try:
            with theirs:
                socket.send_fds(link.socket, [msgspec.json.encode({"type": "dump", "full": full})], [theirs.fileno()])
            asked()
            word, number, _ = reader.header()
            # Only now has the shim vouched that the handler is still its own.
            if word == "signal" and number.isdecimal() and int(number):
                send_signal(int(number))
            reader.deadline = last_deadline
            _receive(reader, sink, caps, outcomes)
        except TimeoutError:
            why_unfinished = _SILENT
        except (OSError, ValueError) as error:
            why_unfinished = str(error)
    problems = {name: outcomes.get(name, why_unfinished) for name in NAMES}
    return {name: problem for name, problem in problems.items() if problem is not None}


def _receive(
    reader: _Reader, sink: Callable[[str, bytes], object], caps: Mapping[str, int], outcomes: dict[str, str | None]
) -> None:
    """Read artefacts until the worker is done. Put in `outcomes` None for a whole one, or why it is missing."""
    received = dict.fromkeys(NAMES, 0)
    while True:
        word, name, rest = reader.header()
        if word == "done":
            return
        if name not in NAMES or name in outcomes:
            raise ValueError(_MALFORMED)
        if word == "end":
            outcomes[name] = None
        elif word == "missing":
            outcomes[name] = rest or "no reason given"
        elif word == "data" and rest.isdecimal() and 0 < int(rest) <= _MAX_CHUNK_BYTES:
            received[name] += int(rest)
            if received[name] > caps[name]:
                raise ValueError(f"{name} is larger than the limit")
            for piece in reader.pieces(int(rest)):
                sink(name, piece)
        else:
            raise ValueError(_MALFORMED)


def rescue_stacks(link: Link, send_signal: Callable[[int], object], deadline: float) -> bytes:
    """Get a stuck worker's stacks from faulthandler, whose C handler has a signal of its own and needs no GIL."""
    if not link.rescue_signal:
        return b""
    try:
        os.lseek(link.rescue_fd, 0, os.SEEK_SET)  # the worker shares this offset, so it shows how much was written
        if not send_signal(link.rescue_signal):
            return b""
        written = 0
        while time.monotonic() < deadline:
            time.sleep(_RESCUE_POLL_S)
            before = written
            written = os.lseek(link.rescue_fd, 0, os.SEEK_CUR)
            if written and written == before:
                break
        return os.pread(link.rescue_fd, min(written, RESCUE_BYTES), 0)
    except OSError:
        return b""
