"""The flight recorder's place in the daemon: when to sample, and when to sync."""

import asyncio
import math
import os
import time
from collections import deque
from pathlib import Path

from watchdogd.base import tasks
from watchdogd.base.workers import Workers
from watchdogd.daemon.alerts import Alerts
from watchdogd.daemon.blackbox import earlier_boots
from watchdogd.daemon.blackbox.danger import Danger
from watchdogd.daemon.blackbox.hardware_monitor import HardwareMonitor
from watchdogd.daemon.blackbox.journal_sync import JournalSync
from watchdogd.daemon.blackbox.last_dump import LastDump
from watchdogd.daemon.blackbox.recorder import Recorder
from watchdogd.daemon.blackbox.sampling import take_sample
from watchdogd.daemon.incidents.incidents import Incidents
from watchdogd.daemon.mode import Mode
from watchdogd.daemon.view.trend import CALM_PAUSE_S
from watchdogd.daemon.view.view import HostView
from watchdogd.evidence.history import history_dir
from watchdogd.evidence.samples import Call, Sample
from watchdogd.kernel.layout import Hold
from watchdogd.kernel.ledger import Ledger
from watchdogd.protocol.status import RecorderStatus

DANGER_EVERY_S = 0.2
CHANGING_EVERY_S = 1.0
_CALLS_PER_SAMPLE = 8
# What is kept for a disk that does not answer. The oldest go first.
_BACKLOG = 64
_SHOWN = ("name", "armed", "timeout_s", "left_s")


class FlightRecorder:
    def __init__(self, mode: Mode, view: HostView, ledger: Ledger | None, alerts: Alerts, incidents: Incidents) -> None:
        self._loop = asyncio.get_running_loop()
        self._mode, self._view, self._ledger = mode, view, ledger
        self._alerts, self._incidents, config = alerts, incidents, mode.config
        self._boot_id = Path("/proc/sys/kernel/random/boot_id").read_text().strip().replace("-", "")
        self._recorder = Recorder(config.state_dir, self._boot_id, config.recorder_max_size.of(view.host.total))
        self._writer = Workers("recorder", backlog=1)
        guards_host = "JOURNAL_STREAM" in os.environ and config.only_under is None
        self._journal = JournalSync() if guards_host else None
        self._boots_examined = False
        self._hardware = HardwareMonitor(config.proc_root.parent / "sys", self._hardware_changed)
        self._last_dump = LastDump(mode, view, incidents)
        self._danger = Danger()
        self._in_danger = self._recording = False
        self._unwritten: deque[tuple[Sample, bool]] = deque(maxlen=_BACKLOG)
        self._calls: list[tuple[Hold, int]] = []  # each with what was available before it
        self._levels: deque[tuple[float, int]] = deque(maxlen=16)
        self._sampled_at = -math.inf
        self._sampled = (0, 0, 0)
        self._synced_time: float | None = None
        self._failure: str | None = None

    def start(self) -> None:
        """Once, just before the daemon reports ready."""
        self._hardware.start()

    def update(self, now: float) -> float:
        """On every pass. Returns how soon it wants the next."""
        view, config, watchdog = self._view, self._mode.config, self._hardware.watchdog
        self._levels.append((now, view.trend.level.available))
        was_in_danger, occasion = self._in_danger, self._last_dump.occasion(now, watchdog)
        self._danger = self._danger.after(now, view.trend, view.in_flight_bytes)
        self._in_danger = self._danger.is_near(now) or bool(watchdog and watchdog.reset_is_near)
        if config.recorder != self._recording:
            self._recording = config.recorder
            self._record(now, "start" if self._recording else "stop")
        elif self._recording and (occasion or self._in_danger > was_in_danger or self._is_due(now)):
            self._record(now, "reset" if occasion == "reset" else "")
        if occasion:
            self._last_dump.take(now, occasion, watchdog)
        return max(0, self._sampled_at + DANGER_EVERY_S - now) if self._in_danger and self._recording else CALM_PAUSE_S

    def large_call(self, call: Hold) -> None:
        """An allocation of at least shared.large_bytes has begun."""
        if self._recording:
            before = (available for at, available in reversed(self._levels) if at * 1e9 <= call.time_ns)
            self._calls.append((call, next(before, self._levels[0][1])))
            if len(self._calls) > 8 * _CALLS_PER_SAMPLE:
                self._sift_calls()

    def report(self) -> RecorderStatus:
        watchdog, temperature = self._hardware.watchdog, self._hardware.temperature
        return {
            "enabled": self._recording,
            "danger": self._in_danger,
            "synced_time": self._synced_time,
            "temperature_c": temperature.celsius if temperature else None,
            "watchdog": {key: getattr(watchdog, key) for key in _SHOWN} if watchdog else None,
            "dump_deadline_s": self._incidents.dump_deadline_s,
        }

    def close(self) -> None:
        """At a clean exit."""
        if self._recording:
            self._record(time.monotonic(), "stop")
            self._writer.drain(5)

    def _hardware_changed(self) -> None:
        watchdog = self._hardware.watchdog
        self._last_dump.fit(watchdog)
        if not self._boots_examined:
            self._boots_examined, by_watchdog = True, bool(watchdog and watchdog.caused_boot)
            state_dir = self._mode.config.state_dir
            tasks.spawn(earlier_boots.examine(self._incidents, state_dir, self._boot_id, by_watchdog))
        if watchdog and watchdog.reset_is_near:
            self.update(time.monotonic())

    def _outline(self) -> tuple[int, int, int]:
        processes = self._view.tracker.gpu_processes
        return len(processes), sum(process.gpu_bytes for process in processes), self._view.trend.level.available

    def _is_due(self, now: float) -> bool:
        age_s = now - self._sampled_at
        if self._in_danger or age_s >= self._recorder.calm_every_s:
            return age_s >= DANGER_EVERY_S
        if age_s < CHANGING_EVERY_S:
            return False
        noise = self._view.thresholds.noise_bytes
        steps = zip(self._outline(), self._sampled, (1, noise, 16 * noise), strict=True)
        return any(abs(current - earlier) >= step for current, earlier, step in steps)

    def _sift_calls(self) -> list[Call]:
        """Keeps those in flight, the largest first, and the latest of the rest."""
        ledger = self._ledger
        flying = [entry for entry in self._calls if ledger and ledger.is_in_flight(entry[0])]
        landed = [entry for entry in self._calls if entry not in flying][-_CALLS_PER_SAMPLE:]
        self._calls = landed + sorted(flying, key=lambda entry: -entry[0].size)[:_CALLS_PER_SAMPLE]
        return [
            Call(hold.time_ns / 1e9, hold.pid, hold.size, hold.host_size, available, index >= len(landed))
            for index, (hold, available) in enumerate(self._calls)
        ]

    def _record(self, now: float, event: str) -> None:
        sample, temperature = take_sample(self._view, now, self._mode.acting), self._hardware.temperature
        sample.event, sample.danger, sample.calls = event, self._in_danger, self._sift_calls()
        self._calls = [entry for entry, call in zip(self._calls, sample.calls, strict=True) if call.in_flight]
        if temperature:
            sample.temperature_c, sample.critical_c = temperature
        self._sampled_at, self._sampled = now, self._outline()
        self._unwritten.append((sample, bool(event or sample.danger or (temperature and temperature.hot))))
        self._writer.submit(self._write)  # refused only when another waits, which will take this sample too

    def _write(self) -> None:
        batch = [self._unwritten.popleft() for _ in range(len(self._unwritten))]
        if not batch:
            return
        sync, failure = any(urgent for _, urgent in batch), None
        try:
            self._recorder.write([sample for sample, _ in batch], sync)
            if sync:
                self._synced_time = batch[-1][0].time
        except OSError as error:
            folder = history_dir(self._mode.config.state_dir)
            failure = f"Cannot write to {folder} ({error.strerror}), so no history is kept. Check the disk."
        last = batch[-1][0]
        if self._journal and last.danger and (last.stalled or last.available_bytes < last.warn_bytes):
            self._journal.ask(last.uptime_s)
        if failure != self._failure:
            self._failure = failure
            self._loop.call_soon_threadsafe(lambda: self._alerts.degraded("recorder", failure))
