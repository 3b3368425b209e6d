"""The shim's two kinds of socket to the daemon, and the protocol on them, which later releases must keep.

The `Connection` is permanent and carries short messages. A `Channel` carries one dump, so that the worker
needs no access to the daemon's state folder.

The shim connects to shim.sock (SOCK_SEQPACKET), and retries every second. Each packet is a JSON object of at most
4096 bytes. Unknown types and keys are ignored.

    From    `type`     Content
    shim    hello      `version`, and its thread's `tid`
    daemon  welcome    A size-sealed memfd
    shim    rescue     A spare `signal` that writes all stacks to the memfd
    shim    stats      torch's `allocated` and `reserved`
    shim    oom        The `size` that torch just failed to allocate
    daemon  refused    A `note` for torch's error
    daemon  empty      A request to empty torch's cache
    shim    emptied    It has done so, or has declined
    shim    signalled  A request to be asked for a dump
    daemon  dump       A stream socket. `full: false` asks only for stacks.

On that stream the shim writes stacks.txt, counters.json, summary.json and snapshot.pickle, in the lines below.
If it fails, it closes the stream without `done`.

    signal N            0, or a signal for the daemon to send to tid. The shim waits 1 s for it.
    data NAME LENGTH    then LENGTH bytes, 1 MiB at most; repeated
    end NAME            or, in place of data and end: missing NAME REASON
    done
"""

from __future__ import annotations

import array
import json
import os
import select
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from .dump import Writer
from .files import Descriptor

PROTOCOL_VERSION = 1
# The protocol's limits.
_MAX_PACKET_BYTES = 4096
_MAX_CHUNK_BYTES = 1 << 20
# Time spent waiting for the daemon over a whole dump. Time spent in torch does not count.
SEND_BUDGET_S = 20.0


class Connection:
    """The connection to the daemon's shim.sock. Each packet is one JSON object, and no call blocks on the daemon."""

    def __init__(self, runtime_dir: str) -> None:
        self._runtime_dir = runtime_dir
        # One attribute, so that another thread never sees a socket with the wrong descriptor.
        self._open: tuple[socket.socket, Descriptor] | None = None

    def is_connected(self) -> bool:
        return self._intact_socket() is not None

    def connect(self, tid: int) -> None:
        """Try once to connect and say hello. A daemon that is absent, or too busy to accept, is not an error."""
        try:
            folder = os.open(self._runtime_dir, os.O_PATH | os.O_DIRECTORY)
        except OSError:
            return
        try:
            sock = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
            self._open = (sock, Descriptor(sock.fileno()))
            sock.setblocking(False)
            sock.connect(f"/proc/self/fd/{folder}/shim.sock")  # The real path may not fit in sun_path.
        except OSError:
            self.close()
        finally:
            os.close(folder)
        self.send(type="hello", version=PROTOCOL_VERSION, tid=tid)

    def send(self, **message: object) -> bool:
        """Send a message if that is possible at once, and return whether it was sent."""
        sock = self._intact_socket()
        if sock is None:
            return False
        try:
            sock.send(json.dumps(message).encode(), socket.MSG_NOSIGNAL)
        except BlockingIOError:
            return False
        except OSError:
            self.close()
            return False
        return True

    def wait_readable(self, timeout_s: float) -> bool:
        """Wait for a message or a hang-up, and return whether one came."""
        sock = self._intact_socket()
        if sock is None:
            return False
        poller = select.poll()
        poller.register(sock, select.POLLIN)
        return bool(poller.poll(timeout_s * 1000))

    @contextmanager
    def receive(self) -> Iterator[tuple[dict[str, Any], int | None]]:
        """Yield the next message, or {}, and the descriptor that came with it. Close the descriptor afterwards."""
        packet, fds = self._receive_packet()
        try:
            yield _parse_message(packet), fds[0] if fds else None
        finally:
            for fd in fds:
                os.close(fd)

    def hang_up(self) -> None:
        """End the connection from another thread, which wakes `wait_readable`."""
        sock = self._intact_socket()
        if sock is not None:
            with suppress(OSError):
                sock.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        """Close this process's descriptor only, so that a forked child leaves its parent connected."""
        sock = self._intact_socket()
        self._open = None
        if sock is not None:
            sock.close()

    def _receive_packet(self) -> tuple[bytes, list[int]]:
        sock = self._intact_socket()
        if sock is None:
            return b"", []
        fds = array.array("i")
        room_for_one_fd = socket.CMSG_SPACE(fds.itemsize)
        try:
            # socket.recv_fds ignores its flags, so the descriptor would survive an exec.
            packet, ancillary, _, _ = sock.recvmsg(_MAX_PACKET_BYTES, room_for_one_fd, socket.MSG_CMSG_CLOEXEC)
        except BlockingIOError:
            return b"", []
        except OSError:
            self.close()
            return b"", []
        for level, kind, data in ancillary:
            if level == socket.SOL_SOCKET and kind == socket.SCM_RIGHTS:
                fds.frombytes(data)
        if not packet:  # The daemon has hung up.
            self.close()
        return packet, list(fds)

    def _intact_socket(self) -> socket.socket | None:
        """Return the socket, or None if there is none or the worker has closed its descriptor."""
        current = self._open
        if current is None:
            return None
        sock, descriptor = current
        if descriptor.is_intact():
            return sock
        self._open = None
        sock.detach()  # The number may now be one of the worker's files, which must stay open.
        return None


def _parse_message(packet: bytes) -> dict[str, Any]:
    try:
        message = json.loads(packet)
    except (ValueError, RecursionError):
        return {}
    return message if isinstance(message, dict) else {}


class Channel:
    """A dump's `Sink` that sends each file to the daemon as framed records."""

    def __init__(self, fd: int) -> None:
        self._socket = socket.socket(fileno=os.dup(fd))
        self._budget_s = SEND_BUDGET_S
        self._artefact_name = ""

    def line(self, text: str) -> None:
        self._send(text.encode("ascii", "backslashreplace") + b"\n")

    @contextmanager
    def artefact(self, name: str) -> Iterator[Writer]:
        self._artefact_name = name
        yield self
        self.line(f"end {name}")

    def write(self, data: bytes) -> None:
        """Send the next part of the open artefact."""
        view = memoryview(data)
        for start in range(0, len(view), _MAX_CHUNK_BYTES):
            chunk = view[start : start + _MAX_CHUNK_BYTES]
            self.line(f"data {self._artefact_name} {len(chunk)}")
            self._send(chunk)

    def missing(self, reason: str, *names: str) -> None:
        for name in names:
            self.line(f"missing {name} {reason}")

    def close(self) -> None:
        self._socket.close()

    def _send(self, data: bytes | memoryview) -> None:
        if self._budget_s <= 0:
            raise TimeoutError("the daemon reads too slowly")
        started = time.monotonic()
        self._socket.settimeout(self._budget_s)
        self._socket.sendall(data, socket.MSG_NOSIGNAL)
        self._budget_s -= time.monotonic() - started
