"""The alerts that each URL still waits for, and the file that keeps them. docs/formats.md gives the format."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Literal

import msgspec

from watchdogd.base.files import sync_folder
from watchdogd.config.values import Url
from watchdogd.daemon.outbox.messages import Alert
from watchdogd.evidence.stored import read_json

MAX_WAITING = 100


def key_of(url: Url) -> str:
    import hashlib  # it brings 3.5 MiB of OpenSSL, which a daemon with no URLs need not lock in memory

    return hashlib.sha256(url.secret.encode()).hexdigest()


class Queue(msgspec.Struct):
    alerts: list[Alert] = []
    dropped: int = 0

    def add(self, alert: Alert) -> None:
        self.alerts.append(alert)
        if len(self.alerts) > MAX_WAITING:
            self.alerts.remove(max(self.alerts, key=lambda each: each.priority))  # the oldest of the least severe
            self.dropped += 1

    def next_batch(self) -> tuple[list[Alert], int]:
        """With the count of those dropped. A post-mortem goes alone, since no other alert says why the host died."""
        reset = next((alert for alert in self.alerts if alert.kind == "postmortem"), None)
        return ([reset], 0) if reset else (list(self.alerts), self.dropped)

    def remove(self, alerts: list[Alert], dropped: int) -> None:
        self.alerts = [alert for alert in self.alerts if alert not in alerts]
        self.dropped = self.dropped - dropped if self.alerts else 0


class Spool(msgspec.Struct, kw_only=True):
    version: Literal[1] = 1
    queues: dict[str, Queue] = {}
    in_danger: bool = False  # an all-clear is owed

    def follow(self, urls: Iterable[Url]) -> None:
        """A new URL inherits what a removed one waited for, since it is probably that one, corrected."""
        keys = list(map(key_of, urls))
        left = [queue for key, queue in self.queues.items() if key not in keys and queue.alerts]
        self.queues = {key: self.queues.get(key) or (left.pop(0) if left else Queue()) for key in keys}


def path_of(state_dir: Path) -> Path:
    return state_dir / "outbox.json"


def read(state_dir: Path) -> Spool:
    try:
        return msgspec.convert(read_json(path_of(state_dir)), Spool)
    except FileNotFoundError:
        return Spool()


def write(state_dir: Path, data: bytes) -> None:
    """Synced, since the next thing to happen may be the reset that the alert warns of."""
    draft = path_of(state_dir).with_suffix(".new")
    with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path_of(state_dir))
    sync_folder(state_dir)
