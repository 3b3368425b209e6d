"""Chooses the alerts that go out, paces them for each URL, and tries again until they have arrived."""

import asyncio
import logging
import math
import time
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

import msgspec

from watchdogd import NAME
from watchdogd.base import tasks
from watchdogd.base.tasks import Latch, errors_logged
from watchdogd.base.units import format_size
from watchdogd.base.workers import Workers, in_thread
from watchdogd.config import Config
from watchdogd.config.alert_kinds import KINDS, SEVERITIES
from watchdogd.config.values import Url
from watchdogd.daemon.alerts import Alerts
from watchdogd.daemon.mode import Mode
from watchdogd.daemon.outbox import messages, spool
from watchdogd.daemon.outbox.delivery import MOST_AT_ONCE, Outcome, deliver
from watchdogd.daemon.view.forecast import is_nearly_full
from watchdogd.daemon.view.view import HostView

_FIRST_RETRY_S, _LONGEST_RETRY_S = 5.0, 300.0
_LOOK_EVERY_S = 1.0
log = logging.getLogger(__name__)


def is_wanted(kind: str, config: Config) -> bool:
    if config.notify_kinds:
        return kind in config.notify_kinds
    return KINDS[kind].priority <= SEVERITIES[config.notify_severity]


@dataclass
class _Pace:
    tried_at: float = -math.inf
    priority: int = 0  # an alert that is more severe than this does not wait
    retry_s: float = 0.0
    cause: str = ""

    def is_due(self, now: float, queue: spool.Queue, interval_s: float) -> bool:
        worse = any(alert.priority < self.priority for alert in queue.alerts)
        return bool(queue.alerts) and now - self.tried_at >= (0 if worse else self.retry_s or interval_s)

    def after(self, now: float, outcome: Outcome, sent: int, most_severe: int) -> "_Pace":
        """After a failure, what waited behind that message must wait too, or it would be due again at once."""
        if not outcome.again:
            return _Pace(now, sent, 0, outcome.error)
        return _Pace(now, most_severe, min(max(_FIRST_RETRY_S, 2 * self.retry_s), _LONGEST_RETRY_S), outcome.error)


class Outbox:
    def __init__(self, mode: Mode, view: HostView, alerts: Alerts) -> None:
        self._mode, self._view, self._alerts = mode, view, alerts
        self._disk = Workers("spool")
        self._sending: set[Url] = set()
        self._paces: defaultdict[Url, _Pace] = defaultdict(_Pace)
        self._news = Latch()
        self._short_at = time.monotonic()
        self._saved = self._unsaved = b""
        try:
            self._spool = spool.read(mode.config.state_dir)
        except (OSError, ValueError) as error:
            log.warning(f"Cannot read {spool.path_of(mode.config.state_dir)}, so its alerts are not sent: {error}.")
            self._spool = spool.Spool()

    async def run(self) -> None:
        tasks.spawn(self._watch_for_calm())
        tasks.spawn(self._follow_alerts())
        while True:
            self._news = Latch()
            with errors_logged():
                self._start_what_is_due()
            waiting = self._mode.config.notify_urls and any(queue.alerts for queue in self._spool.queues.values())
            await tasks.within(_LOOK_EVERY_S if waiting else math.inf, self._news)

    def configure(self) -> None:
        self._news.set()

    def flush(self) -> None:
        self._take_new_alerts()
        self._disk.drain(1)

    async def _follow_alerts(self) -> None:
        while True:
            await self._alerts.wait_for_sent()
            self._take_new_alerts()

    def _take_new_alerts(self) -> None:
        for alert in self._alerts.take_sent():
            with errors_logged():
                self._take(alert.kind, alert.phone_text, alert.fields)

    def _take(self, kind: str, story: str, fields: Mapping[str, object]) -> None:
        config = self._mode.config
        if not (config.notify_urls and is_wanted(kind, config)) or fields.get("feature") == "notify":
            return
        available = fields.get("available_bytes")
        was_short = isinstance(available, int) and available < self._view.thresholds.warn_bytes
        if kind in messages.OF_MEMORY and (was_short or self._is_short()):
            self._short_at = time.monotonic()
            if not self._spool.in_danger:
                self._spool.in_danger = True
                tasks.spawn(self._watch_for_calm())
        self._add(messages.alert_of(kind, story, fields))

    def _add(self, alert: messages.Alert) -> None:
        self._spool.follow(self._mode.config.notify_urls)
        for queue in self._spool.queues.values():
            queue.add(alert)
        self._save()
        self._news.set()

    def _is_short(self) -> bool:
        view, margin = self._view, self._mode.config.warn_margin
        return view.trend.level.available < view.thresholds.warn_bytes or any(
            is_nearly_full(job, device, margin) for device in view.devices.discrete for job in view.jobs
        )

    async def _watch_for_calm(self) -> None:
        while self._spool.in_danger:
            await asyncio.sleep(_LOOK_EVERY_S)
            if self._is_short():
                self._short_at = time.monotonic()
            elif time.monotonic() - self._short_at >= self._mode.config.notify_interval_s:
                self._spool.in_danger = False
                self._add(messages.all_clear(f"{format_size(self._view.trend.level.available)} of RAM is available."))

    def _start_what_is_due(self) -> None:
        config, now = self._mode.config, time.monotonic()
        if config.notify_urls:
            self._spool.follow(config.notify_urls)
        for url in sorted(config.notify_urls, key=lambda url: self._paces[url].retry_s):
            queue, has_turn = self._spool.queues[spool.key_of(url)], len(self._sending) < MOST_AT_ONCE
            if has_turn and url not in self._sending and self._paces[url].is_due(now, queue, config.notify_interval_s):
                self._sending.add(url)
                tasks.spawn(self._send(url, queue))
        failing = [
            f"Sending to URL {place} ({url}) fails: {self._paces[url].cause}."
            for place, url in enumerate(config.notify_urls, 1)
            if self._paces[url].cause
        ]
        remedy = f" `sudo {NAME} notify --test` tries each URL."
        self._alerts.degraded("notify", " ".join(failing) + remedy if failing else None)

    async def _send(self, url: Url, queue: spool.Queue) -> None:
        (alerts, dropped), most_severe = queue.next_batch(), min(alert.priority for alert in queue.alerts)
        message, outcome = messages.fold(alerts, dropped), Outcome("no sender could be started", again=True)
        with errors_logged():
            outcome = await in_thread("outbox", partial(deliver, url, message))
        self._paces[url] = self._paces[url].after(time.monotonic(), outcome, message.priority, most_severe)
        if not outcome.again:
            queue.remove(alerts, dropped)
            self._save()
        self._sending.remove(url)
        self._news.set()

    def _save(self) -> None:
        """In a storm only the latest state is written. Sending never waits for the disk, which may be the fault."""
        self._unsaved, state_dir = msgspec.json.encode(self._spool), self._mode.config.state_dir

        def write() -> None:
            try:
                if (data := self._unsaved) != self._saved:
                    spool.write(state_dir, data)
                    self._saved = data
            except OSError as error:
                log.warning(f"Cannot write {spool.path_of(state_dir)}: {error.strerror}. A restart would lose alerts.")

        self._disk.submit(write)
