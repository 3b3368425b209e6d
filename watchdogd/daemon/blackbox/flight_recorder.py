"""The flight recorder's place in the daemon: when to sample, and when to sync."""

import asyncio
import math
import os
import time
from collections import deque
from typing import NamedTuple

from watchdogd.base import proc, tasks
from watchdogd.base.workers import Workers
from watchdogd.daemon.alerts import Alerts
from watchdogd.daemon.blackbox import earlier_boots
from watchdogd.daemon.blackbox.danger import Danger
from watchdogd.daemon.blackbox.hardware_monitor import HardwareMonitor
from watchdogd.daemon.blackbox.journal_sync import JournalSync
from watchdogd.daemon.blackbox.last_dump import LastDumper
from watchdogd.daemon.blackbox.recorder import Recorder
from watchdogd.daemon.blackbox.sampling import take_sample
from watchdogd.daemon.incidents.incidents import Incidents
from watchdogd.daemon.mode import Mode
from watchdogd.daemon.view.trend import CALM_SLEEP_S
from watchdogd.daemon.view.view import HostView
from watchdogd.evidence.history import history_dir
from watchdogd.evidence.samples import Call, Sample
from watchdogd.kernel.layout import Hold
from watchdogd.kernel.ledger import Ledger
from watchdogd.protocol.status import RecorderStatus

# How often a sample is taken near exhaustion, and at most while memory changes.
DANGER_EVERY_S = 0.2
CHANGING_EVERY_S = 1.0
# Available memory moves by itself, so it takes this many times the noise to count as a change.
_AVAILABLE_NOISE_FACTOR = 16
_CALLS_PER_SAMPLE = 8  # in flight, and as many that have returned
_MOST_CALLS_BETWEEN_SAMPLES = 8 * _CALLS_PER_SAMPLE
_LEVELS_KEPT = 16  # of the latest passes, to look up what was available before a call
# What is kept for a disk that does not answer. The oldest go first.
_BACKLOG = 64
_CLOSE_WITHIN_S = 5.0
_WATCHDOG_FIELDS = ("name", "armed", "timeout_s", "left_s")


class _LargeCall(NamedTuple):
    hold: Hold
    available_bytes: int  # before it began

    def as_recorded(self, in_flight: bool) -> Call:
        hold = self.hold
        return Call(hold.time_ns / 1e9, hold.pid, hold.size, hold.host_size, self.available_bytes, in_flight)


class _Totals(NamedTuple):
    """The figures whose change calls for a sample."""

    processes: int = 0
    gpu_bytes: int = 0
    available_bytes: int = 0


class _Unwritten(NamedTuple):
    sample: Sample
    must_sync: bool


class FlightRecorder:
    """Samples the host on the loop, more often as danger nears, and has a thread write the samples."""

    def __init__(self, mode: Mode, view: HostView, ledger: Ledger | None, alerts: Alerts, incidents: Incidents) -> None:
        self._loop = asyncio.get_running_loop()
        self._mode = mode
        self._view = view
        self._ledger = ledger
        self._alerts = alerts
        self._incidents = incidents
        config = mode.config
        self._boot_id = proc.boot_id()
        self._recorder = Recorder(config.state_dir, self._boot_id, config.recorder_max_size.of(view.host.total))
        self._writer = Workers("recorder", backlog=1)
        guards_host = "JOURNAL_STREAM" in os.environ and config.only_under is None
        self._journal = JournalSync() if guards_host else None
        self._boots_examined = False
        self._hardware = HardwareMonitor(config.proc_root.parent / "sys", self._hardware_changed)
        self._last_dump = LastDumper(mode, view, incidents)
        self._danger = Danger()
        self._in_danger = False
        self._recording = False
        self._unwritten: deque[_Unwritten] = deque(maxlen=_BACKLOG)
        self._calls: list[_LargeCall] = []
        self._levels: deque[tuple[float, int]] = deque(maxlen=_LEVELS_KEPT)  # a time, and the bytes available
        self._sampled_at = -math.inf
        self._sampled_totals = _Totals()
        self._synced_time: float | None = None
        self._failure: str | None = None

    def start(self) -> None:
        """Begin to watch the hardware. Call this once, just before the daemon reports ready."""
        self._hardware.start()

    def update(self, now: float) -> float:
        """Take a sample or a last dump if one is due. Return the seconds within which to call this again."""
        view = self._view
        watchdog = self._hardware.watchdog
        self._levels.append((now, view.trend.level.available))
        occasion = self._last_dump.occasion(now, watchdog)
        was_in_danger = self._in_danger
        self._danger = self._danger.after(now, view.trend, view.in_flight_bytes)
        self._in_danger = self._danger.is_near(now) or bool(watchdog and watchdog.reset_is_near)
        danger_began = self._in_danger and not was_in_danger

        if self._mode.config.recorder != self._recording:
            self._recording = self._mode.config.recorder
            self._record(now, "start" if self._recording else "stop")
        elif self._recording and (occasion or danger_began or self._is_due(now)):
            self._record(now, "reset" if occasion == "reset" else "")
        if occasion:
            self._last_dump.take(now, occasion, watchdog)

        if self._in_danger and self._recording:
            return max(0, self._sampled_at + DANGER_EVERY_S - now)
        return CALM_SLEEP_S

    def large_call(self, call: Hold) -> None:
        """Keep for the next sample an allocation that the probes report as large."""
        if not self._recording:
            return
        self._calls.append(_LargeCall(call, self._available_before(call.time_ns / 1e9)))
        if len(self._calls) > _MOST_CALLS_BETWEEN_SAMPLES:
            returned, in_flight = self._calls_worth_recording()
            self._calls = returned + in_flight

    def report(self) -> RecorderStatus:
        watchdog = self._hardware.watchdog
        temperature = self._hardware.temperature
        return {
            "enabled": self._recording,
            "danger": self._in_danger,
            "synced_time": self._synced_time,
            "temperature_c": temperature.celsius if temperature else None,
            "watchdog": {key: getattr(watchdog, key) for key in _WATCHDOG_FIELDS} if watchdog else None,
            "dump_deadline_s": self._incidents.dump_deadline_s,
        }

    def close(self) -> None:
        """Record that the daemon has stopped cleanly, so that the next boot files no post-mortem."""
        if self._recording:
            self._record(time.monotonic(), "stop")
            self._writer.drain(_CLOSE_WITHIN_S)

    def _hardware_changed(self) -> None:
        watchdog = self._hardware.watchdog
        self._last_dump.fit_deadline(watchdog)
        if not self._boots_examined:
            self._boots_examined = True
            by_watchdog = bool(watchdog and watchdog.caused_boot)
            state_dir = self._mode.config.state_dir
            tasks.spawn(earlier_boots.examine(self._incidents, state_dir, self._boot_id, by_watchdog))
        if watchdog and watchdog.reset_is_near:
            self.update(time.monotonic())

    def _available_before(self, then: float) -> int:
        """Return what was available at the last pass before a time, or at the oldest pass that is kept."""
        for at, available_bytes in reversed(self._levels):
            if at <= then:
                return available_bytes
        _, oldest_bytes = self._levels[0]
        return oldest_bytes

    def _totals(self) -> _Totals:
        processes = self._view.tracker.gpu_processes
        gpu_bytes = sum(process.gpu_bytes for process in processes)
        return _Totals(len(processes), gpu_bytes, self._view.trend.level.available)

    def _is_due(self, now: float) -> bool:
        age_s = now - self._sampled_at
        if self._in_danger or age_s >= self._recorder.calm_every_s:
            return age_s >= DANGER_EVERY_S
        if age_s < CHANGING_EVERY_S:
            return False
        noise_bytes = self._view.thresholds.noise_bytes
        current = self._totals()
        earlier = self._sampled_totals
        return (
            current.processes != earlier.processes
            or abs(current.gpu_bytes - earlier.gpu_bytes) >= noise_bytes
            or abs(current.available_bytes - earlier.available_bytes) >= _AVAILABLE_NOISE_FACTOR * noise_bytes
        )

    def _calls_worth_recording(self) -> tuple[list[_LargeCall], list[_LargeCall]]:
        """Return the latest of the calls that have returned, and the largest of those in flight."""
        returned = []
        in_flight = []
        for call in self._calls:
            if self._ledger and self._ledger.is_in_flight(call.hold):
                in_flight.append(call)
            else:
                returned.append(call)
        in_flight.sort(key=lambda call: -call.hold.size)
        return returned[-_CALLS_PER_SAMPLE:], in_flight[:_CALLS_PER_SAMPLE]

    def _record(self, now: float, event: str) -> None:
        """Take a sample, and queue it for the writer."""
        sample = take_sample(self._view, now, self._mode.acting)
        sample.event = event
        sample.danger = self._in_danger
        returned, in_flight = self._calls_worth_recording()
        sample.calls = [call.as_recorded(in_flight=False) for call in returned]
        sample.calls += [call.as_recorded(in_flight=True) for call in in_flight]
        self._calls = in_flight  # each is in every sample until it returns

        must_sync = bool(event) or sample.danger
        if temperature := self._hardware.temperature:
            sample.temperature_c, sample.critical_c = temperature
            if temperature.hot:
                must_sync = True
        self._sampled_at = now
        self._sampled_totals = self._totals()
        self._unwritten.append(_Unwritten(sample, must_sync))
        self._writer.submit(self._write)  # refused only when another waits, which will take this sample too

    def _write(self) -> None:
        """Write the samples that wait. This runs on the writer's thread."""
        batch = [self._unwritten.popleft() for _ in range(len(self._unwritten))]
        if not batch:
            return
        last = batch[-1].sample
        must_sync = any(entry.must_sync for entry in batch)
        failure = None
        try:
            self._recorder.write([entry.sample for entry in batch], must_sync)
            if must_sync:
                self._synced_time = last.time
        except OSError as error:
            folder = history_dir(self._mode.config.state_dir)
            failure = f"Cannot write to {folder} ({error.strerror}), so no history is kept. Check the disk."
        if self._journal and last.danger and (last.stalled or last.available_bytes < last.warn_bytes):
            self._journal.ask(last.uptime_s)
        if failure != self._failure:
            self._failure = failure
            self._loop.call_soon_threadsafe(self._alerts.degraded, "recorder", failure)
