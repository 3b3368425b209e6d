"""Publishes the metrics as the config says: over HTTP, as a text file, both or neither."""

import asyncio
import contextlib
import os
import socket
import time
from collections.abc import Callable
from pathlib import Path

from watchdogd import NAME
from watchdogd.base import tasks
from watchdogd.base.workers import Busy, Workers
from watchdogd.daemon.alerts import Alerts
from watchdogd.daemon.api.metrics import Exposition
from watchdogd.daemon.api.scrape import ScrapeServer
from watchdogd.daemon.mode import Mode
from watchdogd.host.sensors.subuids import QuotaOwner
from watchdogd.protocol.status import Status

TEXTFILE_EVERY_S = 15.0


def _replace(path: Path, text: bytes) -> str | None:
    # The folder is often node_exporter's user's, who could have put a link at either name.
    partial = path.with_name(f".{path.name}.tmp")
    try:
        partial.unlink(missing_ok=True)
        with open(partial, "xb") as file:
            file.write(text)
        os.replace(partial, path)
    except OSError as error:
        return f"Cannot write {path}: {error.strerror}. For the service, run `{NAME} install` again."
    return None


def _remove(path: Path) -> None:
    """node_exporter would serve its last figures for ever."""
    with contextlib.suppress(OSError):
        path.unlink()


class Exporter:
    def __init__(
        self,
        clients: asyncio.AbstractEventLoop,
        mode: Mode,
        alerts: Alerts,
        quota_owner: QuotaOwner,
        status: Callable[[], Status],
    ) -> None:
        self._loop = asyncio.get_running_loop()
        self._clients, self._mode, self._alerts, self._status = clients, mode, alerts, status
        self._exposition = Exposition(quota_owner)
        self._writer: Workers | None = None
        self._server: ScrapeServer | None = None
        self._address: tuple[str, int] | None = None
        self._textfile: Path | None = None
        self._rendered: tuple[Status | None, bytes] = (None, b"")

    def configure(self) -> None:
        config = self._mode.config
        address = (config.metrics_address, config.metrics_port) if config.metrics else None
        if self._server and address != self._address:
            self._clients.call_soon_threadsafe(self._server.close)
            self._server = None
            tasks.later(0.1, self.configure)  # the new address may need the old port
        elif address and not self._server:
            self._listen(address)
        elif not address:
            self._alerts.degraded("metrics", None)
        if config.metrics_textfile != self._textfile:
            self._move_textfile(config.metrics_textfile)

    def _move_textfile(self, path: Path | None) -> None:
        old, self._textfile = self._textfile, path
        if not self._writer:
            self._writer = Workers("textfile", backlog=3)
            tasks.every(TEXTFILE_EVERY_S, self._write)
            return
        if old:
            tasks.spawn(self._change(self._writer, lambda: _remove(old)))
        self._write()

    def _listen(self, address: tuple[str, int]) -> None:
        try:
            listener = socket.create_server(address, family=socket.AF_INET6 if ":" in address[0] else socket.AF_INET)
        except OSError as error:
            problem = f"Cannot serve metrics on {address[0]} port {address[1]}: {os.strerror(error.errno or 0)}."
            self._alerts.degraded("metrics", f"{problem} Change metrics.port or metrics.address.")
        else:
            self._server, self._address = ScrapeServer(self._clients, listener, self._fetch), address
            self._alerts.degraded("metrics", None)

    def _fetch(self, deliver: Callable[[bytes], None]) -> None:
        def build() -> None:
            status = self._status()
            self._clients.call_soon_threadsafe(lambda: deliver(self._render(status)))

        self._loop.call_soon_threadsafe(build)

    def _render(self, status: Status) -> bytes:
        """Once for each status, however many scrapes share it: rendering holds the GIL."""
        if status is not self._rendered[0]:
            self._rendered = (status, self._exposition.render(status, time.monotonic()))
        return self._rendered[1]

    def _write(self) -> None:
        if self._writer and (path := self._textfile):
            text = self._exposition.render(self._status(), time.monotonic())
            tasks.spawn(self._change(self._writer, lambda: _replace(path, text)))

    async def _change(self, writer: Workers, change: Callable[[], str | None]) -> None:
        with contextlib.suppress(Busy):
            self._alerts.degraded("textfile", await writer.run(change))
