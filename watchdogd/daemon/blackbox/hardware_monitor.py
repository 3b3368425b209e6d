"""Follows the temperature and the hardware watchdog from a thread, since reading either may block."""

import asyncio
import time
from collections.abc import Callable
from pathlib import Path

from watchdogd.base.workers import start_thread
from watchdogd.host.sensors import watchdog
from watchdogd.host.sensors.thermal import Temperature, Zones
from watchdogd.host.sensors.watchdog import Watchdog

_EVERY_S = 5.0
_READINGS_PER_TIMEOUT = 10  # of a watchdog that tells its time left, so that a coming reset is seen in time


class HardwareMonitor:
    def __init__(self, sys_root: Path, changed: Callable[[], object]) -> None:
        """`changed` runs on the loop: after the first reading, and then whenever the watchdog's state changes."""
        self._loop = asyncio.get_running_loop()
        self._sys_root = sys_root
        self._changed = changed
        self.temperature: Temperature | None = None
        self.watchdog: Watchdog | None = None

    def start(self) -> None:
        start_thread("hardware", self._follow)

    def _follow(self) -> None:
        zones = Zones(self._sys_root)
        self.watchdog = watchdog.find(self._sys_root)
        reported_state: object = object()  # unlike any state, so that the first reading is reported
        temperature_due_at = 0.0
        while True:
            now = time.monotonic()
            self.watchdog = self._read_again(self.watchdog)
            state = _state_of(self.watchdog)
            if state != reported_state:
                reported_state = state
                self._loop.call_soon_threadsafe(self._changed)
            if now >= temperature_due_at:
                self.temperature = zones.hottest()
                temperature_due_at = now + _EVERY_S
            time.sleep(_pause_s(self.watchdog))

    def _read_again(self, known: Watchdog | None) -> Watchdog | None:
        if known and not known.folder:
            return known  # it is known only from systemd's settings
        if known and known.folder and known.armed:
            return watchdog.read(known.folder)
        return watchdog.from_sysfs(self._sys_root)  # at any time a module may be loaded, or a watchdog armed


def _state_of(dog: Watchdog | None) -> object:
    return (dog.armed, dog.timeout_s, dog.reset_is_near) if dog else None


def _pause_s(dog: Watchdog | None) -> float:
    if dog and dog.left_s is not None and dog.timeout_s:
        return min(_EVERY_S, dog.timeout_s / _READINGS_PER_TIMEOUT)
    return _EVERY_S
