"""sd_notify, without blocking. systemd-python is optional, and readiness must not depend on it."""

import contextlib
import os
import socket


class Notifier:
    def __init__(self) -> None:
        address = os.environ.pop("NOTIFY_SOCKET", "")  # our helpers must not inherit it
        self._address = "\0" + address[1:] if address.startswith("@") else address
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
        self.watchdog_s = int(os.environ.get("WATCHDOG_USEC") or 0) / 1e6

    @property
    def supervised(self) -> bool:
        return bool(self._address)

    def send(self, message: str) -> None:
        if self._address:
            with contextlib.suppress(OSError):
                self._socket.sendto(message.encode(), self._address)
