"""The least HTTP that Prometheus needs, on the clients' loop, so that no client can tie up a thread."""

import asyncio
import contextlib
import socket
import time
from collections.abc import Callable

from watchdogd.base import tasks
from watchdogd.daemon.sockets.streams import receive_until, send_all

# Whoever can reach the port may connect, so nothing that a client does may take memory or a connection for long.
MAX_CLIENTS = 32
MAX_REQUEST_BYTES = 8192
DEADLINE_S = 5.0  # for the whole of a connection
_REST_S = 0.002  # after each new connection, which bounds the work that a flood can cause
_END_OF_HEADERS = b"\r\n\r\n"

Fetch = Callable[[], asyncio.Future[bytes]]


class ScrapeServer:
    def __init__(self, loop: asyncio.AbstractEventLoop, listener: socket.socket, fetch: Fetch) -> None:
        """`fetch` is called on `loop`, and returns a future of that loop with the metrics."""
        self._loop = loop
        self._listener = listener
        self._fetch = fetch
        self._clients: dict[socket.socket, tasks.Latch] = {}  # the oldest first. The latch is set on eviction.
        listener.setblocking(False)
        loop.call_soon_threadsafe(self._listen)

    def close(self) -> None:
        self._loop.remove_reader(self._listener.fileno())
        self._listener.close()

    def _listen(self) -> None:
        if self._listener.fileno() >= 0:
            self._loop.add_reader(self._listener.fileno(), self._accept)

    def _accept(self) -> None:
        self._loop.remove_reader(self._listener.fileno())
        self._loop.call_later(_REST_S, self._listen)
        try:
            client, _ = self._listener.accept()
        except OSError:
            return
        client.setblocking(False)
        if len(self._clients) >= MAX_CLIENTS:
            self._evict_oldest()
        evicted = tasks.Latch()
        self._clients[client] = evicted
        tasks.spawn(self._serve(client, evicted))

    def _evict_oldest(self) -> None:
        """Make room, so that silent clients cannot keep a real one out. Its coroutine then ends, and closes it."""
        oldest = next(iter(self._clients))
        self._clients.pop(oldest).set()
        with contextlib.suppress(OSError):
            oldest.shutdown(socket.SHUT_RDWR)

    async def _serve(self, client: socket.socket, evicted: tasks.Latch) -> None:
        deadline = time.monotonic() + DEADLINE_S
        try:
            with client, contextlib.suppress(OSError):
                request = await receive_until(client, _END_OF_HEADERS, MAX_REQUEST_BYTES, DEADLINE_S)
                response = await self._respond(request, deadline, evicted)
                await send_all(client, response, deadline - time.monotonic())
        finally:
            self._clients.pop(client, None)

    async def _respond(self, request: bytes, deadline: float, evicted: tasks.Latch) -> bytes:
        """Return the response, which is empty if the client has left or been evicted, or the metrics are late."""
        if len(request) > MAX_REQUEST_BYTES:
            return _response(b"431 Request Header Fields Too Large", b"")
        if _END_OF_HEADERS not in request:
            return b""
        if not request.startswith((b"GET /metrics ", b"GET /metrics?")):
            return _response(b"404 Not Found", b"The metrics are at GET /metrics.\n")
        metrics = self._fetch()
        if await tasks.within(deadline - time.monotonic(), metrics, evicted) and metrics.done():
            return _response(b"200 OK", metrics.result())
        return b""


def _response(status: bytes, body: bytes) -> bytes:
    head = [
        b"HTTP/1.1 " + status,
        b"Content-Type: text/plain; version=0.0.4; charset=utf-8",
        b"Content-Length: %d" % len(body),
        b"Connection: close",
    ]
    return b"\r\n".join(head) + _END_OF_HEADERS + body
