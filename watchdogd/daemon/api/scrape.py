"""The least HTTP that Prometheus needs, on the clients' loop, so that no client can tie up a thread."""

import asyncio
import contextlib
import socket
from collections.abc import Callable

MAX_CLIENTS = 32
MAX_REQUEST_BYTES = 8192
DEADLINE_S = 5.0

Fetch = Callable[[Callable[[bytes], None]], None]


class ScrapeServer:
    def __init__(self, loop: asyncio.AbstractEventLoop, listener: socket.socket, fetch: Fetch) -> None:
        """`fetch` calls its argument with the metrics, on `loop`."""
        self._loop, self._listener, self._fetch = loop, listener, fetch
        self._clients: dict[socket.socket, asyncio.TimerHandle] = {}
        listener.setblocking(False)
        loop.call_soon_threadsafe(self._listen)

    def close(self) -> None:
        self._loop.remove_reader(self._listener.fileno())
        self._listener.close()

    def _listen(self) -> None:
        if self._listener.fileno() >= 0:
            self._loop.add_reader(self._listener.fileno(), self._accept)

    def _accept(self) -> None:
        # A short rest bounds the work that a flood can cause.
        self._loop.remove_reader(self._listener.fileno())
        self._loop.call_later(0.002, self._listen)
        with contextlib.suppress(OSError):
            client, _ = self._listener.accept()
            client.setblocking(False)
            if len(self._clients) >= MAX_CLIENTS:
                self._drop(next(iter(self._clients)))  # the oldest, so that silent clients cannot keep a real one out
            self._clients[client] = self._loop.call_later(DEADLINE_S, lambda: self._drop(client))
            request = bytearray()
            self._loop.add_reader(client.fileno(), lambda: self._read(client, request))

    def _read(self, client: socket.socket, request: bytearray) -> None:
        try:
            request += (chunk := client.recv(MAX_REQUEST_BYTES))
        except OSError:
            chunk = b""
        if not chunk:
            self._drop(client)
        elif len(request) > MAX_REQUEST_BYTES:
            self._respond(client, b"431 Request Header Fields Too Large", b"")
        elif b"\r\n\r\n" in request and request.startswith((b"GET /metrics ", b"GET /metrics?")):
            self._loop.remove_reader(client.fileno())
            self._fetch(lambda body: self._respond(client, b"200 OK", body))
        elif b"\r\n\r\n" in request:
            self._respond(client, b"404 Not Found", b"The metrics are at GET /metrics.\n")

    def _respond(self, client: socket.socket, status: bytes, body: bytes) -> None:
        head = b"HTTP/1.1 %s\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8\r\n" % status
        unsent = bytearray(head + b"Content-Length: %d\r\nConnection: close\r\n\r\n" % len(body) + body)

        def write() -> None:
            try:
                del unsent[: client.send(unsent)]
            except OSError:
                unsent.clear()
            if not unsent:
                self._drop(client)

        if client in self._clients:
            self._loop.remove_reader(client.fileno())
            self._loop.add_writer(client.fileno(), write)

    def _drop(self, client: socket.socket) -> None:
        self._clients.pop(client).cancel()
        self._loop.remove_reader(client.fileno())
        self._loop.remove_writer(client.fileno())
        client.close()
