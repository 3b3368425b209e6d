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

REPEAT_AFTER_S = 60.0  # the rate limit of alerts and log lines that repeat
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
        self._rate_limit = _RateLimit()
        self._dropped = 0  # messages that the writer had no room for, since the last that it took
        self._to_journal: Callable[..., None] | None = None
        self.missing: dict[str, str] = {}
        self._loop = asyncio.get_running_loop()
        self._for_outbox: deque[SentAlert] = deque()
        self._has_news = asyncio.Event()
        if journal is None:
            journal = _stderr_is_the_journal()
        if journal:
            try:
                from systemd.journal import send

                self._to_journal = send
            except ImportError:
                remedy = f"Install the [systemd] extra, as `{NAME} install` does."
                self.degraded("journal", f"systemd-python is missing, so alerts have no fields. {remedy}")

    def send(
        self, kind: str, message: str, fields: Mapping[str, object] = {}, key: Hashable = None, phone_text: str = ""
    ) -> None:
        """Write an alert to the journal, and queue it for outbox/outbox.py, which sends it to phones.

        Alerts with the same `key` go once a minute at most. A phone gets `message` by default.
        """
        skipped = 0 if key is None else self._rate_limit.admit((kind, key))
        if skipped is None:
            return
        named = {f"GPU_{name.upper()}": printable(str(value)) for name, value in fields.items() if value is not None}
        named |= {"MESSAGE_ID": KINDS[kind].message_id, "GPU_ALERT": kind}
        more = f" ({skipped} more like it.)" if skipped else ""
        self._write(KINDS[kind].priority, message + more, named)
        phone_text = phone_text or printable(message)
        self._for_outbox.append(SentAlert(kind, phone_text + more, fields))
        self._loop.call_soon_threadsafe(self._has_news.set)

    def _write(self, priority: int, message: str, fields: Mapping[str, str]) -> None:
        """Hand a message to the writer's thread, or drop it if the reader has stalled for too long."""
        text = printable(message)
        if self._dropped:
            text += f" ({self._dropped} messages were dropped.)"
        if self._writer.submit(lambda: self._deliver(priority, text, fields)):
            self._dropped = 0
        else:
            self._dropped += 1

    def _deliver(self, priority: int, text: str, fields: Mapping[str, str]) -> None:
        """Write to the journal, or else to stderr. This may block."""
        with contextlib.suppress(OSError):
            if self._to_journal:
                # Left out, these would name this function as the source of every message.
                place = {"CODE_FILE": "", "CODE_LINE": 0, "CODE_FUNC": ""}
                self._to_journal(text, PRIORITY=priority, SYSLOG_IDENTIFIER=NAME, **place, **fields)
            else:
                label = fields.get("GPU_ALERT") or _LABELS.get(priority, "error")
                os.write(sys.stderr.fileno(), f"{time.strftime('%H:%M:%S')} {label}: {text}\n".encode())

    def emit(self, record: logging.LogRecord) -> None:
        """Write a log line. A warning or an error that repeats, as a bug's or a full disk's would, is rate-limited."""
        message = record.getMessage()
        error = record.exc_info[1] if record.exc_info else None
        if error:
            # With no source text, which would have to come from the disk.
            frames = traceback.walk_tb(error.__traceback__)
            places = [f"{frame.f_code.co_filename}:{line}" for frame, line in frames]
            message += f": {error!r} at {' > '.join(places)}"
        if record.levelno == logging.INFO or self._rate_limit.admit(message) is not None:
            self._write(_PRIORITIES.get(record.levelno, syslog.LOG_ERR), message, {})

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


class _RateLimit:
    """Lets a key pass once in REPEAT_AFTER_S, and counts the times that it was held back."""

    def __init__(self) -> None:
        self._passed: dict[Hashable, tuple[float, int]] = {}  # when it last passed, and the count since
        self._pruned_at = 0.0

    def admit(self, key: Hashable) -> int | None:
        """Return None if the key is held back, and otherwise how often it was since it last passed."""
        now = time.monotonic()
        passed_at, skipped = self._passed.get(key, (-REPEAT_AFTER_S, 0))
        if now - passed_at < REPEAT_AFTER_S:
            self._passed[key] = (passed_at, skipped + 1)
            return None
        if now - self._pruned_at > REPEAT_AFTER_S:
            self._prune(now)
        self._passed[key] = (now, 0)
        return skipped

    def _prune(self, now: float) -> None:
        self._pruned_at = now
        entries = list(self._passed.items())  # a copy, since another thread may log meanwhile
        oldest = now - 2 * REPEAT_AFTER_S
        self._passed = {key: (passed_at, count) for key, (passed_at, count) in entries if passed_at > oldest}
