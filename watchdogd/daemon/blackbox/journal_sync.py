"""Ask journald to sync. Left alone it waits minutes, and a reset would lose the kernel's last lines."""

import contextlib
import math
import socket

# What `journalctl --sync` sends. A starved host may not be able to start that.
_ADDRESS = "/run/systemd/journal/io.systemd.journal"
_REQUEST = b'{"method":"io.systemd.Journal.Synchronize"}\0'
_EVERY_S = 2.0  # a rate limit, since each sync writes to the disk of a host that is in trouble


class JournalSync:
    def __init__(self) -> None:
        self._asked_at = -math.inf
        self._connection: socket.socket | None = None

    def ask(self, now: float) -> None:
        """Send the request without waiting. Its connection stays open until the next, in case it is still unread."""
        if now - self._asked_at < _EVERY_S:
            return
        self._asked_at = now
        if self._connection:
            self._connection.close()
        with contextlib.suppress(OSError):
            self._connection = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
            self._connection.connect(_ADDRESS)
            self._connection.send(_REQUEST)
