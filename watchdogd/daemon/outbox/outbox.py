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
from watchdogd.daemon.outbox.delivery import MOST_AT_ONCE, Receipt, deliver
from watchdogd.daemon.view.forecast import is_nearly_full
from watchdogd.daemon.view.view import HostView

# The wait after a failure doubles, from the first of these to the second.
_FIRST_RETRY_S = 5.0
_LONGEST_RETRY_S = 300.0
_LOOK_EVERY_S = 1.0
log = logging.getLogger(__name__)


def is_wanted(kind: str, config: Config) -> bool:
    if config.notify_kinds:
        return kind in config.notify_kinds
    return KINDS[kind].priority <= SEVERITIES[config.notify_severity]


@dataclass
class Pace:
    """When one URL may next be sent to."""

    tried_at: float = -math.inf
    priority: int = 0  # an alert that is more severe than this does not wait
    retry_s: float = 0.0  # 0 unless the last try is to be repeated
    cause: str = ""  # of the last try's failure

    def is_due(self, now: float, queue: spool.Backlog, interval_s: float) -> bool:
        if not queue.alerts:
            return False
        if any(alert.priority < self.priority for alert in queue.alerts):
            return True
        wait_s = self.retry_s or interval_s
        return now - self.tried_at >= wait_s

    def after(self, now: float, outcome: Receipt, sent: int, most_severe: int) -> "Pace":
        """Return the pace after a try. `sent` is the message's priority, and `most_severe` that of its whole queue."""
        if not outcome.again:
            return Pace(now, sent, 0, outcome.error)
        retry_s = min(max(_FIRST_RETRY_S, 2 * self.retry_s), _LONGEST_RETRY_S)
        # What waited behind the failed message must wait too, or the URL would be due again at once.
        return Pace(now, most_severe, retry_s, outcome.error)


class Outbox:
    """Takes alerts from `Alerts`, queues them on disk for each URL, and has delivery.py send them."""

    def __init__(self, mode: Mode, view: HostView, alerts: Alerts) -> None:
        self._mode = mode
        self._view = view
        self._alerts = alerts
        self._disk = Workers("spool")
        self._sending: set[Url] = set()
        self._paces: defaultdict[Url, Pace] = defaultdict(Pace)
        self._news = Latch()
        self._short_at = time.monotonic()
        self._saved = b""
        self._unsaved = b""
        try:
            self._spool = spool.read(mode.config.state_dir)
        except (OSError, ValueError) as error:
            log.warning(f"Cannot read {spool.path_of(mode.config.state_dir)}, so its alerts are not sent: {error}.")
            self._spool = spool.Spool()

    async def run(self) -> None:
        """Send whatever is due, for as long as the daemon runs."""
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
        """Queue an alert if it is wanted. One that tells of a shortage is later followed by an all-clear."""
        config = self._mode.config
        if not config.notify_urls or not is_wanted(kind, config):
            return
        if fields.get("feature") == "notify":
            return  # the news that sending fails would only join the queue that is stuck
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
        """Tell whether the host or any discrete GPU is short of memory."""
        view = self._view
        if view.trend.level.available < view.thresholds.warn_bytes:
            return True
        margin = self._mode.config.warn_margin
        for device in view.devices.discrete:
            for job in view.jobs:
                if is_nearly_full(job, device, margin):
                    return True
        return False

    async def _watch_for_calm(self) -> None:
        """Queue the all-clear once memory has not been short for a whole interval."""
        while self._spool.in_danger:
            await asyncio.sleep(_LOOK_EVERY_S)
            if self._is_short():
                self._short_at = time.monotonic()
            elif time.monotonic() - self._short_at >= self._mode.config.notify_interval_s:
                self._spool.in_danger = False
                self._add(messages.all_clear(f"{format_size(self._view.trend.level.available)} of RAM is available."))

    def _start_what_is_due(self) -> None:
        config = self._mode.config
        now = time.monotonic()
        if config.notify_urls:
            self._spool.follow(config.notify_urls)
        working_first = sorted(config.notify_urls, key=lambda url: self._paces[url].retry_s)
        for url in working_first:
            if url in self._sending or len(self._sending) >= MOST_AT_ONCE:
                continue
            queue = self._spool.queues[spool.key_of(url)]
            if self._paces[url].is_due(now, queue, config.notify_interval_s):
                self._sending.add(url)
                tasks.spawn(self._send(url, queue))
        self._report_failures()

    def _report_failures(self) -> None:
        """Have `status` and the journal say which URLs fail, if any."""
        failures = []
        for place, url in enumerate(self._mode.config.notify_urls, 1):
            if cause := self._paces[url].cause:
                failures.append(f"Sending to URL {place} ({url}) fails: {cause}.")
        message = None
        if failures:
            message = f"{' '.join(failures)} `sudo {NAME} notify --test` tries each URL."
        self._alerts.degraded("notify", message)

    async def _send(self, url: Url, queue: spool.Backlog) -> None:
        """Send a queue's next batch as one message. The batch stays queued if the try is to be repeated."""
        alerts, dropped = queue.next_batch()
        most_severe = min(alert.priority for alert in queue.alerts)
        message = messages.combine(alerts, dropped)
        outcome = Receipt("no sender could be started", again=True)
        with errors_logged():
            outcome = await in_thread("outbox", partial(deliver, url, message))
        self._paces[url] = self._paces[url].after(time.monotonic(), outcome, message.priority, most_severe)
        if not outcome.again:
            queue.remove(alerts, dropped)
            self._save()
        self._sending.remove(url)
        self._news.set()

    def _save(self) -> None:
        """Have a thread write the latest state of the queues. Sending never waits for the disk, which may be hung."""
        self._unsaved = msgspec.json.encode(self._spool)
        state_dir = self._mode.config.state_dir

        def write() -> None:
            data = self._unsaved
            try:
                if data != self._saved:
                    spool.write(state_dir, data)
                    self._saved = data
            except OSError as error:
                log.warning(f"Cannot write {spool.path_of(state_dir)}: {error.strerror}. A restart would lose alerts.")

        self._disk.submit(write)
