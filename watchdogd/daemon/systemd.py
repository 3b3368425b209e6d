"""sd_notify, in order and from a thread. systemd-python is optional, and readiness must not depend on it."""

import array
import contextlib
import os
import socket
from collections.abc import Sequence
from functools import partial

from watchdogd.base.workers import Workers

_FLUSH_WITHIN_S = 1.0  # at exit, which a systemd that does not read must not delay for long


class Notifier:
    """Sends messages to systemd. It does nothing if systemd did not start the daemon."""

    def __init__(self) -> None:
        address = os.environ.pop("NOTIFY_SOCKET", "")  # our helpers must not inherit it
        self._address = "\0" + address[1:] if address.startswith("@") else address
        self._sender = Workers("notify") if address else None
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self.watchdog_s = int(os.environ.get("WATCHDOG_USEC") or 0) / 1e6

    @property
    def supervised(self) -> bool:
        return bool(self._sender)

    def send(self, message: str, fds: Sequence[int] = ()) -> None:
        """Queue a message, with copies of these descriptors. It is dropped if the queue is full."""
        if not self._sender:
            return
        copies = [os.dup(fd) for fd in fds]
        if not self._sender.submit(partial(self._send, message, copies)):
            _close_all(copies)

    def flush(self) -> None:
        if self._sender:
            self._sender.drain(_FLUSH_WITHIN_S)

    def _send(self, message: str, fds: list[int]) -> None:
        ancillary = []
        if fds:
            ancillary.append((socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", fds)))
        with contextlib.suppress(OSError):
            self._socket.sendmsg([message.encode()], ancillary, 0, self._address)
        _close_all(fds)


def _close_all(fds: list[int]) -> None:
    for fd in fds:
        os.close(fd)
