"""Publishes the metrics as the config says: over HTTP, as a text file, both or neither."""

import asyncio
import contextlib
import os
import socket
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from watchdogd import NAME
from watchdogd.base import tasks
from watchdogd.base.files import write_atomically
from watchdogd.base.workers import Busy, Workers
from watchdogd.daemon.alerts import Alerts
from watchdogd.daemon.api.metrics import Exposition
from watchdogd.daemon.api.scrape import ScrapeServer
from watchdogd.daemon.mode import Mode
from watchdogd.host.sensors.subuids import QuotaOwner
from watchdogd.protocol.status import Status

TEXTFILE_EVERY_S = 15.0  # a common interval between scrapes
_TEXTFILE_BACKLOG = 3  # so that a hung disk does not heap up renderings
_REBIND_AFTER_S = 0.1  # the old server closes on another thread, and the new address may need its port


def _write_textfile(path: Path, text: bytes) -> str | None:
    """Replace the text file, and return what went wrong.

    The folder is often node_exporter's user's, who could put links in it. The atomic write follows none.
    """
    try:
        write_atomically(path, text, sync=False)
    except OSError as error:
        return f"Cannot write {path}: {error.strerror}. For the service, run `{NAME} install` again."
    return None


def _remove_textfile(path: Path) -> None:
    """Remove a text file that is no longer written, or node_exporter would serve its last figures for ever."""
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
        self._clients = clients
        self._mode = mode
        self._alerts = alerts
        self._status = status
        self._exposition = Exposition(quota_owner)
        self._writer: Workers | None = None
        self._server: ScrapeServer | None = None
        self._address: tuple[str, int] | None = None
        self._textfile: Path | None = None
        self._rendered_status: Status | None = None
        self._rendered_text = b""

    def configure(self) -> None:
        """Start, move or stop each output, so that it agrees with the config."""
        config = self._mode.config
        address = (config.metrics_address, config.metrics_port) if config.metrics else None
        if self._server and address != self._address:
            self._clients.call_soon_threadsafe(self._server.close)
            self._server = None
            tasks.later(_REBIND_AFTER_S, self.configure)
        elif address and not self._server:
            self._listen(address)
        elif not address:
            self._alerts.degraded("metrics", None)
        if config.metrics_textfile != self._textfile:
            self._move_textfile(config.metrics_textfile)

    def _listen(self, address: tuple[str, int]) -> None:
        host, port = address
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            listener = socket.create_server(address, family=family)
        except OSError as error:
            problem = f"Cannot serve metrics on {host} port {port}: {os.strerror(error.errno or 0)}."
            self._alerts.degraded("metrics", f"{problem} Change metrics.port or metrics.address.")
            return
        self._server = ScrapeServer(self._clients, listener, self._fetch)
        self._address = address
        self._alerts.degraded("metrics", None)

    def _fetch(self) -> asyncio.Future[bytes]:
        """Take the status on the decision loop, and render it back on the clients' loop, from which this is called."""
        metrics: asyncio.Future[bytes] = self._clients.create_future()

        def take_status() -> None:
            self._clients.call_soon_threadsafe(deliver, self._status())

        def deliver(status: Status) -> None:
            metrics.set_result(self._render(status))

        self._loop.call_soon_threadsafe(take_status)
        return metrics

    def _render(self, status: Status) -> bytes:
        """Render each status once, however many scrapes share it, since rendering holds the GIL."""
        if status is not self._rendered_status:
            self._rendered_text = self._exposition.render(status, time.monotonic())
            self._rendered_status = status
        return self._rendered_text

    def _move_textfile(self, path: Path | None) -> None:
        old_path = self._textfile
        self._textfile = path
        if not self._writer:
            self._writer = Workers("textfile", backlog=_TEXTFILE_BACKLOG)
            tasks.every(TEXTFILE_EVERY_S, self._update_textfile)
            return
        if old_path:
            tasks.spawn(self._run_on(self._writer, partial(_remove_textfile, old_path)))
        self._update_textfile()

    def _update_textfile(self) -> None:
        if self._writer and self._textfile:
            text = self._exposition.render(self._status(), time.monotonic())
            tasks.spawn(self._run_on(self._writer, partial(_write_textfile, self._textfile, text)))

    async def _run_on(self, writer: Workers, change: Callable[[], str | None]) -> None:
        """Change the text file on the writer's thread, and report the problem that the change returns."""
        with contextlib.suppress(Busy):
            problem = await writer.run(change)
            self._alerts.degraded("textfile", problem)
