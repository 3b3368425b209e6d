"""The alerts that each URL still waits for, and the file that keeps them. outbox.json is a `Spool`, as JSON."""

from collections.abc import Iterable
from pathlib import Path
from typing import Literal

import msgspec

from watchdogd.base.files import sync_folder, write_atomically
from watchdogd.config.values import Url
from watchdogd.daemon.outbox.messages import Alert
from watchdogd.evidence.stored import read_json

MAX_WAITING = 100  # for each URL, so that one that is down for weeks cannot fill the daemon's memory


def key_of(url: Url) -> str:
    """Hash a URL, so that the file holds no secret."""
    import hashlib  # it brings 3.5 MiB of OpenSSL, which a daemon with no URLs need not lock in memory

    return hashlib.sha256(url.secret.encode()).hexdigest()


class Backlog(msgspec.Struct):
    """The alerts that one URL has yet to get, the oldest first."""

    alerts: list[Alert] = []
    dropped: int = 0

    def add(self, alert: Alert) -> None:
        self.alerts.append(alert)
        if len(self.alerts) > MAX_WAITING:
            least_severe = max(self.alerts, key=lambda each: each.priority)  # and of those the oldest
            self.alerts.remove(least_severe)
            self.dropped += 1

    def next_batch(self) -> tuple[list[Alert], int]:
        """Return the alerts for the next message, and the count of dropped ones that it should mention."""
        for alert in self.alerts:
            if alert.kind == "postmortem":
                return [alert], 0  # it goes alone, since no other alert says why the host died
        return list(self.alerts), self.dropped

    def remove(self, alerts: list[Alert], dropped: int) -> None:
        """Forget a batch that has been sent."""
        self.alerts = [alert for alert in self.alerts if alert not in alerts]
        if self.alerts:
            self.dropped -= dropped
        else:
            self.dropped = 0


class Spool(msgspec.Struct, kw_only=True):
    version: Literal[1] = 1
    queues: dict[str, Backlog] = {}  # by the SHA-256 of the URL
    in_danger: bool = False  # an all-clear is owed

    def follow(self, urls: Iterable[Url]) -> None:
        """Keep a queue for each URL. A new URL inherits a removed one's, since it is probably that one, corrected."""
        keys = [key_of(url) for url in urls]
        abandoned = [queue for key, queue in self.queues.items() if key not in keys and queue.alerts]
        queues = {}
        for key in keys:
            if key in self.queues:
                queues[key] = self.queues[key]
            elif abandoned:
                queues[key] = abandoned.pop(0)
            else:
                queues[key] = Backlog()
        self.queues = queues


def path_of(state_dir: Path) -> Path:
    return state_dir / "outbox.json"


def read(state_dir: Path) -> Spool:
    try:
        return msgspec.convert(read_json(path_of(state_dir)), Spool)
    except FileNotFoundError:
        return Spool()


def write(state_dir: Path, data: bytes) -> None:
    """Replace the file and sync it, since the next thing to happen may be the reset that the alert warns of."""
    write_atomically(path_of(state_dir), data, mode=0o600)
    sync_folder(state_dir)
