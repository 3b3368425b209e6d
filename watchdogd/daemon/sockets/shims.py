"""Where workers' shims register. worker_shim/channel.py gives the protocol."""

import asyncio
import contextlib
import os
import socket
import time
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import msgspec

from watchdogd.base import libc, proc
from watchdogd.base.units import MIB
from watchdogd.daemon.sockets.server import CONTAINED_ROOT, Limits, Listener, Peer, Throttle, bind
from watchdogd.host.sensors.subuids import QuotaOwner

SOCKET = "shim.sock"
# Any local user may connect. A shim that passes a limit is dropped, and a real one reconnects.
MAX_PACKET = 4096
MAX_SHIMS_PER_USER = 256
_MESSAGES_PER_SHIM_BURST = 4  # after that, a user's shims may send one message a second each
_HELLO_WITHIN_S = 5.0
RESCUE_BYTES = MIB  # of the memory file to which faulthandler writes a stuck worker's stacks
_REPEAT_NOTE_S = 0.5  # a shim keeps a note for 2 s, and a retry loop must not fill its socket

_Count = Annotated[int, msgspec.Meta(ge=0, le=1 << 60)]


class Message(msgspec.Struct):
    type: str
    tid: _Count = 0
    signal: _Count = 0
    allocated: _Count = 0
    reserved: _Count = 0
    size: _Count = 0


def parse_message(packet: bytes) -> Message | None:
    """Decode a shim's packet. Return None if it is too long or damaged."""
    if len(packet) > MAX_PACKET:
        return None
    try:
        return msgspec.json.decode(packet, type=Message)
    except (ValueError, RecursionError):
        return None


@dataclass(eq=False)
class Link:
    """The connection to one worker's shim, and what the shim has told us."""

    socket: socket.socket
    stat: proc.Stat
    peer: int  # a uid, or CONTAINED_ROOT
    rescue_fd: int  # open for as long as the link exists, since a dump may outlast the connection
    tid: int = 0  # the shim's thread, in the worker's own PID namespace. It is 0 until the shim's hello.
    rescue_signal: int = 0
    torch: tuple[int, int] | None = None  # allocated and reserved
    out_of_memory: tuple[float, int] = (0.0, 0)  # when torch last raised that error, and for how many bytes
    emptied_at: float = 0.0  # when the shim last answered a request to empty torch's cache
    _last_note: str = ""
    _last_note_at: float = 0.0

    @property
    def uid(self) -> int:
        return 0 if self.peer == CONTAINED_ROOT else self.peer

    @property
    def cache_bytes(self) -> int:
        """What torch has reserved and holds no tensor in."""
        allocated, reserved = self.torch or (0, 0)
        return max(0, reserved - allocated)

    def ask_to_empty_cache(self) -> None:
        with contextlib.suppress(OSError):
            self.socket.send(b'{"type":"empty"}')

    def send_note(self, note: str) -> None:
        """Give the shim a note to add to the error that torch may be about to raise."""
        now = time.monotonic()
        if note == self._last_note and now - self._last_note_at <= _REPEAT_NOTE_S:
            return
        self._last_note = note
        self._last_note_at = now
        with contextlib.suppress(OSError):
            self.socket.send(msgspec.json.encode({"type": "refused", "note": note}))


class Shims:
    """The connected shims. It runs on the clients' loop, and calls its callbacks there."""

    def __init__(
        self,
        loop: asyncio.AbstractEventLoop,
        runtime_dir: Path,
        quota_owner: QuotaOwner,
        registered: Callable[[Link], object],
        signalled: Callable[[Link], object],
    ) -> None:
        self._loop = loop
        self._quota_owner = quota_owner
        self._registered = registered
        self._signalled = signalled
        self._links: dict[int, Link] = {}  # by PID
        self._hello_timers: dict[Link, asyncio.TimerHandle] = {}
        self._throttle = Throttle(per_s=MAX_SHIMS_PER_USER, burst=_MESSAGES_PER_SHIM_BURST * MAX_SHIMS_PER_USER)
        path = runtime_dir / SOCKET
        limits = Limits(MAX_SHIMS_PER_USER, quota_owner)
        self.listener = Listener(loop, path, bind(path, socket.SOCK_SEQPACKET), limits, self._accept)

    def link(self, stat: proc.Stat) -> Link | None:
        link = self._links.get(stat.pid)
        return link if link and link.stat.start == stat.start else None

    def _accept(self, listener: Listener, peer: Peer) -> None:
        # The PID is the kernel's word, not the worker's. The owner check catches one that has been reused.
        stat = proc.stat(peer.pid)
        is_root = peer.uid in (0, CONTAINED_ROOT)
        if not stat or (not is_root and proc.owner(peer.pid) != peer.uid):
            listener.drop(peer.connection)
            return
        rescue_fd = libc.memfd_create("stacks")
        os.ftruncate(rescue_fd, RESCUE_BYTES)
        libc.seal_size(rescue_fd)
        link = Link(peer.connection, stat, peer.uid, rescue_fd)
        weakref.finalize(link, os.close, rescue_fd)
        self._loop.add_reader(peer.connection.fileno(), self._read, link)
        self._hello_timers[link] = self._loop.call_later(_HELLO_WITHIN_S, self._drop, link)

    def _read(self, link: Link) -> None:
        try:
            packet = link.socket.recv(MAX_PACKET + 1)
            if not self._is_flooding(link) and (message := parse_message(packet)):
                self._handle(link, message)
            else:
                self._drop(link)
        except BlockingIOError:
            pass
        except (OSError, ValueError):
            self._drop(link)

    def _is_flooding(self, link: Link) -> bool:
        return link.peer != 0 and not self._throttle.allows(self._quota_owner(link.peer))

    def _handle(self, link: Link, message: Message) -> None:
        if message.type == "hello" and message.tid and not link.tid:
            self._cancel_hello_timer(link)
            link.tid = message.tid
            socket.send_fds(link.socket, [b'{"type":"welcome"}'], [link.rescue_fd])
            self._links[link.stat.pid] = link
            self._registered(link)
        elif message.type == "rescue":
            link.rescue_signal = message.signal
        elif message.type == "stats":
            link.torch = (message.allocated, message.reserved)
        elif message.type == "emptied":
            link.emptied_at = time.monotonic()
        elif message.type == "oom":
            link.out_of_memory = (time.monotonic(), message.size)
        elif message.type == "signalled" and link.tid:
            self._signalled(link)

    def _cancel_hello_timer(self, link: Link) -> None:
        if timer := self._hello_timers.pop(link, None):
            timer.cancel()

    def _drop(self, link: Link) -> None:
        self._cancel_hello_timer(link)
        self.listener.drop(link.socket)
        if self._links.get(link.stat.pid) is link:
            del self._links[link.stat.pid]
