"""Alerts and log lines: to journald or stderr, from a thread, so that a stalled reader stalls nothing."""

import asyncio
import contextlib
import logging
import os
import sys
import syslog
import time
import traceback
from collections import deque
from collections.abc import Callable, Hashable, Mapping
from typing import NamedTuple

from watchdogd import NAME
from watchdogd.base.text import printable
from watchdogd.base.workers import Workers
from watchdogd.config.alert_kinds import KINDS

REPEAT_AFTER_S = 60.0
_PRIORITIES = {logging.INFO: syslog.LOG_INFO, logging.WARNING: syslog.LOG_WARNING}
_LABELS = {syslog.LOG_INFO: "info", syslog.LOG_NOTICE: "notice", syslog.LOG_WARNING: "warning"}


def _stderr_is_the_journal() -> bool:
    info = os.fstat(sys.stderr.fileno())
    return os.environ.get("JOURNAL_STREAM") == f"{info.st_dev}:{info.st_ino}"


class SentAlert(NamedTuple):
    kind: str
    phone_text: str
    fields: Mapping[str, object]


class Alerts(logging.Handler):
    """Writes alerts and log lines, from any thread, and queues each alert for the outbox."""

    def __init__(self, journal: bool | None) -> None:
        super().__init__()
        self._writer = Workers("alerts", backlog=1024)
        self._sent: dict[Hashable, tuple[float, int]] = {}
        self._dropped = 0
        self._pruned_at = 0.0
        self._to_journal: Callable[..., None] | None = None
        self.missing: dict[str, str] = {}
        self._loop = asyncio.get_running_loop()
        self._for_outbox: deque[SentAlert] = deque()
        self._has_news = asyncio.Event()
        if _stderr_is_the_journal() if journal is None else journal:
            try:
                from systemd.journal import send

                self._to_journal = send
            except ImportError:
                remedy = f"Install the [systemd] extra, as `{NAME} install` does."
                self.degraded("journal", f"systemd-python is missing, so alerts have no fields. {remedy}")

    def emit(self, record: logging.LogRecord) -> None:
        """Plain log lines. One that repeats, as a bug's or a full disk's would, is rate-limited too."""
        message = record.getMessage()
        if error := record.exc_info and record.exc_info[1]:
            # With no source text, which would have to come from the disk.
            frames = traceback.walk_tb(error.__traceback__)
            message += f": {error!r} at " + " > ".join(f"{frame.f_code.co_filename}:{line}" for frame, line in frames)
        if record.levelno == logging.INFO or self._is_due(message) is not None:
            self._write(_PRIORITIES.get(record.levelno, syslog.LOG_ERR), message, {})

    def send(
        self, kind: str, message: str, fields: Mapping[str, object] = {}, key: Hashable = None, phone_text: str = ""
    ) -> None:
        """Send an alert. Those with the same `key` go once a minute at most. A phone gets `message` by default."""
        skipped = 0 if key is None else self._is_due((kind, key))
        if skipped is None:
            return
        named = {f"GPU_{name.upper()}": printable(str(value)) for name, value in fields.items() if value is not None}
        named |= {"MESSAGE_ID": KINDS[kind].message_id, "GPU_ALERT": kind}
        more = f" ({skipped} more like it.)" if skipped else ""
        self._write(KINDS[kind].priority, message + more, named)
        self._for_outbox.append(SentAlert(kind, (phone_text or printable(message)) + more, fields))
        self._loop.call_soon_threadsafe(self._has_news.set)

    async def wait_for_sent(self) -> None:
        await self._has_news.wait()
        self._has_news.clear()

    def take_sent(self) -> list[SentAlert]:
        """Return the alerts that were sent since the last call."""
        return [self._for_outbox.popleft() for _ in range(len(self._for_outbox))]

    def show_in_status(self, feature: str, message: str) -> None:
        """Have `status` list something as missing, with no alert."""
        self.missing[feature] = message

    def degraded(self, feature: str, message: str | None) -> None:
        """Say once what is missing, with its remedy. None means that it is back."""
        if message is None:
            self.missing.pop(feature, None)
        elif self.missing.get(feature) != message:
            self.missing[feature] = message
            self.send("degraded", message, {"feature": feature}, key=message)

    def flush(self) -> None:
        self._writer.drain(1)

    def _is_due(self, key: Hashable) -> int | None:
        now = time.monotonic()
        last, skipped = self._sent.get(key, (-REPEAT_AFTER_S, 0))
        if now - last < REPEAT_AFTER_S:
            self._sent[key] = (last, skipped + 1)
            return None
        if now - self._pruned_at > REPEAT_AFTER_S:
            self._pruned_at = now
            self._sent = {k: sent for k, sent in list(self._sent.items()) if now - sent[0] < 2 * REPEAT_AFTER_S}
        self._sent[key] = (now, 0)
        return skipped

    def _write(self, priority: int, message: str, fields: Mapping[str, str]) -> None:
        text = printable(message) + (f" ({self._dropped} messages were dropped.)" if self._dropped else "")
        queued = self._writer.submit(lambda: self._deliver(priority, text, fields))
        self._dropped = 0 if queued else self._dropped + 1

    def _deliver(self, priority: int, text: str, fields: Mapping[str, str]) -> None:
        with contextlib.suppress(OSError):
            if self._to_journal:
                place = {"CODE_FILE": "", "CODE_LINE": 0, "CODE_FUNC": ""}
                self._to_journal(text, PRIORITY=priority, SYSLOG_IDENTIFIER=NAME, **place, **fields)
            else:
                label = fields.get("GPU_ALERT") or _LABELS.get(priority, "error")
                os.write(sys.stderr.fileno(), f"{time.strftime('%H:%M:%S')} {label}: {text}\n".encode())
