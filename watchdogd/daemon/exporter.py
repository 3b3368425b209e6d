"""Publishes the metrics as the config says: over HTTP, as a text file, both or neither."""

import os
import socket
from collections.abc import Callable
from pathlib import Path
from typing import Any

from watchdogd.daemon.context import Context
from watchdogd.loop import Loop, Workers
from watchdogd.outputs.metrics import Exposition
from watchdogd.outputs.scrape import ScrapeServer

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
        return f"Cannot write {path}: {error.strerror}. Under systemd, add its folder to ReadWritePaths=."
    return None


class Exporter:
    def __init__(self, context: Context, clients: Loop, status: Callable[[], dict[str, Any]]) -> None:
        self._context, self._clients, self._status = context, clients, status
        self._exposition = Exposition()
        self._writer: Workers | None = None
        self._server: ScrapeServer | None = None
        self._address: tuple[str, int] | None = None

    def configure(self) -> None:
        context, config = self._context, self._context.config
        address = (config.metrics_address, config.metrics_port) if config.metrics else None
        if self._server and address != self._address:
            self._clients.post(self._server.close)
            self._server = None
            context.loop.later(0.1, self.configure)  # the new address may need the old port
        elif address and not self._server:
            self._listen(address)
        elif not address:
            context.alerts.degraded("metrics", None)
        if config.metrics_textfile and not self._writer:
            self._writer = Workers(context.loop, "textfile", backlog=1)
            context.loop.every(TEXTFILE_EVERY_S, self._write)

    def _listen(self, address: tuple[str, int]) -> None:
        try:
            listener = socket.create_server(address, family=socket.AF_INET6 if ":" in address[0] else socket.AF_INET)
        except OSError as error:
            problem = f"Cannot serve metrics on {address[0]} port {address[1]}: {os.strerror(error.errno or 0)}."
            self._context.alerts.degraded("metrics", f"{problem} Change metrics.port or metrics.address.")
        else:
            self._server, self._address = ScrapeServer(self._clients, listener, self._fetch), address
            self._context.alerts.degraded("metrics", None)

    def _fetch(self, deliver: Callable[[bytes], None]) -> None:
        def build() -> None:
            status = self._status()
            self._clients.post(lambda: deliver(self._exposition.render(status)))

        self._context.loop.post(build)

    def _write(self) -> None:
        if self._writer and (path := self._context.config.metrics_textfile):
            text = self._exposition.render(self._status())
            self._writer.submit(
                lambda: _replace(path, text), lambda why: self._context.alerts.degraded("textfile", why)
            )
