"""The daemon's end of the control socket."""

import asyncio
import socket
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from watchdogd.daemon.sockets.server import Listener
from watchdogd.evidence.leaks import LONGEST_S
from watchdogd.host.sensors.subuids import QuotaOwner
from watchdogd.protocol.control import ROOT_SOCKET, SOCKET, Request

MAX_REQUEST_BYTES = 4096
MAX_CLIENTS_PER_USER = 16
REQUEST_WITHIN_S = 2.0
_ANSWER_WITHIN_S = 15.0
_TOO_MANY = b'{"error":"too many requests from this user. Try again in a moment."}\n'


@dataclass(frozen=True)
class Client:
    pid: int
    uid: int  # or CONTAINED_ROOT
    reply: Callable[[Mapping[str, Any]], None]  # from any thread

    def refuse(self, problem: str) -> None:
        self.reply({"error": problem})


Handle = Callable[[Request, Client], object]


class _Conversation:
    def __init__(
        self,
        loop: asyncio.AbstractEventLoop,
        listener: Listener,
        handle: Handle,
        peer: socket.socket,
        pid: int,
        uid: int,
    ) -> None:
        self._loop, self._listener, self._handle, self._connection = loop, listener, handle, peer
        self._client = Client(pid, uid, self._reply)
        self._data = b""
        self._timer = self._loop.call_later(
            REQUEST_WITHIN_S, lambda: self._client.refuse(f"no request came within {REQUEST_WITHIN_S:g} s")
        )
        self._loop.add_reader(peer.fileno(), self._read)

    def _reply(self, answer: Mapping[str, Any]) -> None:
        self._loop.call_soon_threadsafe(self._answer, answer)

    def _read(self) -> None:
        try:
            chunk = self._connection.recv(MAX_REQUEST_BYTES + 1)
        except OSError:
            return self._close()
        self._data += chunk
        if chunk and b"\n" not in self._data and len(self._data) <= MAX_REQUEST_BYTES:
            return None
        self._loop.remove_reader(self._connection.fileno())
        self._restart_timer(_ANSWER_WITHIN_S)
        if len(self._data) > MAX_REQUEST_BYTES:
            return self._client.refuse(f"a request may have at most {MAX_REQUEST_BYTES} bytes")
        try:
            request = msgspec.json.decode(self._data, type=Request)
        except (ValueError, RecursionError) as error:
            return self._client.refuse(f"malformed request: {error}")
        if request.command == "leaks":
            self._restart_timer(2 * _ANSWER_WITHIN_S + min(request.seconds or 0, LONGEST_S))
        self._handle(request, self._client)
        return None

    def _answer(self, answer: Mapping[str, Any]) -> None:
        if self._connection.fileno() >= 0:
            self._data = msgspec.json.encode(answer) + b"\n"
            self._restart_timer(REQUEST_WITHIN_S)
            self._loop.remove_reader(self._connection.fileno())
            self._loop.add_writer(self._connection.fileno(), self._write)

    def _write(self) -> None:
        try:
            self._data = self._data[self._connection.send(self._data) :]
        except OSError:
            self._data = b""
        if not self._data:
            self._close()

    def _restart_timer(self, seconds: float) -> None:
        self._timer.cancel()
        self._timer = self._loop.call_later(seconds, self._close)

    def _close(self) -> None:
        self._timer.cancel()
        self._listener.drop(self._connection)


def serve(
    loop: asyncio.AbstractEventLoop, runtime_dir: Path, quota_owner: QuotaOwner, handle: Handle
) -> list[Listener]:
    """Runs on the clients' loop, and calls `handle` there."""

    def listen(path: Path, mode: int) -> Listener:
        def accept(peer: socket.socket, pid: int, uid: int) -> None:
            _Conversation(loop, listener, handle, peer, pid, uid)

        listener = Listener(loop, path, socket.SOCK_STREAM, MAX_CLIENTS_PER_USER, quota_owner, accept, _TOO_MANY, mode)
        return listener

    return [listen(runtime_dir / SOCKET, 0o666), listen(runtime_dir / ROOT_SOCKET, 0o600)]
