"""Where workers' shims register. docs/formats.md gives the protocol."""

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
from watchdogd.daemon.sockets.server import CONTAINED_ROOT, Listener, Throttle
from watchdogd.host.sensors.subuids import QuotaOwner

SOCKET = "shim.sock"
MAX_PACKET = 4096
MAX_SHIMS_PER_USER = 256
RESCUE_BYTES = 1 << 20
_HELLO_WITHIN_S = 5.0
_REPEAT_NOTE_S = 0.5  # a shim keeps one for 2 s, and a retry loop must not fill its socket

_Count = Annotated[int, msgspec.Meta(ge=0, le=1 << 60)]


class Message(msgspec.Struct):
    type: str
    tid: _Count = 0
    signal: _Count = 0
    allocated: _Count = 0
    reserved: _Count = 0
    size: _Count = 0


@dataclass(eq=False)
class Link:
    socket: socket.socket
    stat: proc.Stat
    peer: int  # a uid, or CONTAINED_ROOT
    rescue_fd: int  # open for as long as the link exists, since a dump may outlast the connection
    hello_timer: asyncio.TimerHandle | None = None
    tid: int = 0  # the shim's thread, in the worker's own PID namespace
    rescue_signal: int = 0
    torch: tuple[int, int] | None = None  # allocated and reserved
    out_of_memory: tuple[float, int] = (0.0, 0)  # when torch last raised that error, and for how many bytes
    _noted: tuple[float, str] = (0.0, "")

    @property
    def uid(self) -> int:
        return 0 if self.peer == CONTAINED_ROOT else self.peer

    def send_note(self, note: str) -> None:
        """For the error that torch may be about to raise."""
        if note != self._noted[1] or time.monotonic() - self._noted[0] > _REPEAT_NOTE_S:
            self._noted = (time.monotonic(), note)
            with contextlib.suppress(OSError):
                self.socket.send(msgspec.json.encode({"type": "refused", "note": note}))


class Shims:
    """Runs on the clients' loop. The callbacks are called there too."""

    def __init__(
        self,
        loop: asyncio.AbstractEventLoop,
        runtime_dir: Path,
        quota_owner: QuotaOwner,
        registered: Callable[[Link], object],
        signalled: Callable[[Link], object],
    ) -> None:
        self._loop, self._registered, self._signalled = loop, registered, signalled
        self._quota_owner = quota_owner
        self._links: dict[int, Link] = {}
        self._throttle = Throttle(per_s=MAX_SHIMS_PER_USER, burst=4 * MAX_SHIMS_PER_USER)
        self.listener = Listener(
            loop, runtime_dir / SOCKET, socket.SOCK_SEQPACKET, MAX_SHIMS_PER_USER, quota_owner, self._accept
        )

    def link(self, stat: proc.Stat) -> Link | None:
        link = self._links.get(stat.pid)
        return link if link and link.stat.start == stat.start else None

    def _accept(self, connection: socket.socket, pid: int, uid: int) -> None:
        # The PID is the kernel's word, not the worker's. The owner check catches one that has been reused.
        stat = proc.stat(pid)
        if not stat or (uid not in (0, CONTAINED_ROOT) and proc.owner(pid) != uid):
            return self.listener.drop(connection)
        rescue = libc.memfd_create("stacks")
        os.ftruncate(rescue, RESCUE_BYTES)
        libc.seal_size(rescue)
        link = Link(connection, stat, uid, rescue)
        weakref.finalize(link, os.close, rescue)
        self._loop.add_reader(connection.fileno(), lambda: self._read(link))
        link.hello_timer = self._loop.call_later(_HELLO_WITHIN_S, lambda: self._drop(link))
        return None

    def _read(self, link: Link) -> None:
        try:
            packet = link.socket.recv(MAX_PACKET + 1)
            if len(packet) > MAX_PACKET or (link.peer and not self._throttle.allows(self._quota_owner(link.peer))):
                raise ValueError
            self._handle(link, msgspec.json.decode(packet, type=Message))
        except BlockingIOError:
            pass
        except (OSError, ValueError, RecursionError):
            self._drop(link)

    def _handle(self, link: Link, message: Message) -> None:
        if message.type == "hello" and message.tid and not link.tid:
            self._stop_waiting(link)
            link.tid = message.tid
            socket.send_fds(link.socket, [b'{"type":"welcome"}'], [link.rescue_fd])
            self._links[link.stat.pid] = link
            self._registered(link)
        elif message.type == "rescue":
            link.rescue_signal = message.signal
        elif message.type == "stats":
            link.torch = (message.allocated, message.reserved)
        elif message.type == "oom":
            link.out_of_memory = (time.monotonic(), message.size)
        elif message.type == "signalled" and link.tid:
            self._signalled(link)

    @staticmethod
    def _stop_waiting(link: Link) -> None:
        if link.hello_timer:
            link.hello_timer.cancel()

    def _drop(self, link: Link) -> None:
        self._stop_waiting(link)
        self.listener.drop(link.socket)
        if self._links.get(link.stat.pid) is link:
            del self._links[link.stat.pid]
