"""Read and write an untrusted, non-blocking socket within a deadline.

asyncio's streams will not do. They read ahead of any cap, and close a socket only on a later turn of the loop.
"""

import asyncio
import contextlib
import socket
import time

from watchdogd.base.tasks import Latch, within


async def receive_until(connection: socket.socket, end: bytes, max_bytes: int, within_s: float) -> bytes:
    """Read until the data holds `end` or is longer than `max_bytes`, or the peer stops sending. Raises OSError."""
    deadline = time.monotonic() + within_s
    data = b""
    while end not in data and len(data) <= max_bytes:
        await _ready(connection, deadline, writing=False)
        with contextlib.suppress(BlockingIOError):
            chunk = connection.recv(max_bytes + 1)
            if not chunk:
                break
            data += chunk
    return data


async def send_all(connection: socket.socket, data: bytes, within_s: float) -> None:
    """Send all of the data. Raises OSError."""
    deadline = time.monotonic() + within_s
    unsent = memoryview(data)
    while unsent:
        await _ready(connection, deadline, writing=True)
        with contextlib.suppress(BlockingIOError):
            sent_bytes = connection.send(unsent)
            unsent = unsent[sent_bytes:]


async def _ready(connection: socket.socket, deadline: float, writing: bool) -> None:
    """Wait until the socket can be read or written. Raise TimeoutError at the deadline."""
    left_s = deadline - time.monotonic()
    if left_s <= 0:
        raise TimeoutError
    loop = asyncio.get_running_loop()
    watch = loop.add_writer if writing else loop.add_reader
    unwatch = loop.remove_writer if writing else loop.remove_reader
    fd = connection.fileno()
    ready = Latch()
    watch(fd, ready.set)
    try:
        if not await within(left_s, ready):
            raise TimeoutError
    finally:
        unwatch(fd)
