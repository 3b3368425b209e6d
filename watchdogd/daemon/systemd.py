"""sd_notify, in order and from a thread. systemd-python is optional, and readiness must not depend on it."""

import array
import contextlib
import os
import socket
from collections.abc import Sequence
from functools import partial

from watchdogd.base.workers import Workers


class Notifier:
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
        if self._sender:
            copies = array.array("i", map(os.dup, fds))
            if not self._sender.submit(partial(self._send, message, copies)):
                self._send("", copies)

    def flush(self) -> None:
        if self._sender:
            self._sender.drain(1)

    def _send(self, message: str, fds: "array.array[int]") -> None:
        """With no message it only closes the descriptors."""
        with contextlib.suppress(OSError):
            if message:
                rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, fds)] * bool(fds)
                self._socket.sendmsg([message.encode()], rights, 0, self._address)
        for fd in fds:
            os.close(fd)
