"""The daemon's end of the control socket. A client sends one line of JSON, gets one back, and is disconnected."""

import asyncio
import contextlib
import socket
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from watchdogd.base import tasks
from watchdogd.daemon.sockets.server import Limits, Listener, Peer, bind
from watchdogd.daemon.sockets.streams import receive_until, send_all
from watchdogd.evidence.leaks import LONGEST_S
from watchdogd.host.sensors.subuids import QuotaOwner
from watchdogd.protocol.control import ROOT_SOCKET, SOCKET, Request

# Any local user may connect, so nothing that a client does may take memory or a connection for long.
MAX_REQUEST_BYTES = 4096
MAX_CLIENTS_PER_USER = 16
REQUEST_WITHIN_S = 2.0
_SEND_WITHIN_S = 2.0
_ANSWER_WITHIN_S = 15.0  # longer than a dump may take
_TOO_MANY = b'{"error":"too many requests from this user. Try again in a moment."}\n'

Answer = Mapping[str, Any]


@dataclass(frozen=True)
class Client:
    pid: int
    uid: int  # or CONTAINED_ROOT
    reply: Callable[[Answer], None]  # may be called from any thread

    def refuse(self, problem: str) -> None:
        self.reply({"error": problem})


Handle = Callable[[Request, Client], object]


def serve(
    loop: asyncio.AbstractEventLoop, runtime_dir: Path, quota_owner: QuotaOwner, handle: Handle
) -> list[Listener]:
    """Listen on the clients' loop, and call `handle` there. Root has a socket of its own, which no user can flood."""

    def accepted(listener: Listener, peer: Peer) -> None:
        tasks.spawn(_serve_client(listener, peer, handle))

    limits = Limits(MAX_CLIENTS_PER_USER, quota_owner, _TOO_MANY)
    listeners = []
    for name, mode in ((SOCKET, 0o666), (ROOT_SOCKET, 0o600)):
        path = runtime_dir / name
        listeners.append(Listener(loop, path, bind(path, socket.SOCK_STREAM, mode), limits, accepted))
    return listeners


async def _serve_client(listener: Listener, peer: Peer, handle: Handle) -> None:
    try:
        with contextlib.suppress(OSError):
            answer = await _get_answer(peer, handle)
            if answer is not None:
                await send_all(peer.connection, msgspec.json.encode(answer) + b"\n", _SEND_WITHIN_S)
    finally:
        listener.drop(peer.connection)


async def _get_answer(peer: Peer, handle: Handle) -> Answer | None:
    """Read the request and have it handled. Return None if the handler does not reply in time."""
    try:
        data = await receive_until(peer.connection, b"\n", MAX_REQUEST_BYTES, REQUEST_WITHIN_S)
    except TimeoutError:
        return {"error": f"no request came within {REQUEST_WITHIN_S:g} s"}
    if len(data) > MAX_REQUEST_BYTES:
        return {"error": f"a request may have at most {MAX_REQUEST_BYTES} bytes"}
    try:
        request = msgspec.json.decode(data, type=Request)
    except (ValueError, RecursionError) as error:
        return {"error": f"malformed request: {error}"}

    loop = asyncio.get_running_loop()
    answer: asyncio.Future[Answer] = loop.create_future()

    def reply(content: Answer) -> None:
        loop.call_soon_threadsafe(_keep_first, answer, content)

    handle(request, Client(peer.pid, peer.uid, reply))
    if await tasks.within(_time_to_answer_s(request), answer):
        return answer.result()
    return None


def _keep_first(future: asyncio.Future[Answer], answer: Answer) -> None:
    if not future.done():
        future.set_result(answer)


def _time_to_answer_s(request: Request) -> float:
    if request.command != "leaks":
        return _ANSWER_WITHIN_S
    watch_s = min(request.seconds or LONGEST_S, LONGEST_S)
    return watch_s + 2 * _ANSWER_WITHIN_S  # the watch's probes may have to be compiled first
