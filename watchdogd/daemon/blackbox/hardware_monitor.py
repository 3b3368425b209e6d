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


class HardwareMonitor:
    def __init__(self, sys_root: Path, changed: Callable[[], object]) -> None:
        """`changed` runs on the loop: after the first reading, and then whenever the watchdog's state changes."""
        self._loop = asyncio.get_running_loop()
        self._sys_root, self._changed = sys_root, changed
        self.temperature: Temperature | None = None
        self.watchdog: Watchdog | None = None

    def start(self) -> None:
        start_thread("hardware", self._follow)

    def _follow(self) -> None:
        zones = Zones(self._sys_root)
        known: object = ()
        self.watchdog = watchdog.find(self._sys_root)
        due_at = 0.0
        while True:
            dog, now = self.watchdog, time.monotonic()
            if dog and dog.folder:
                # Someone may arm it, or another, at any time.
                dog = self.watchdog = watchdog.read(dog.folder) if dog.armed else watchdog.from_sysfs(self._sys_root)
            elif not dog:
                dog = self.watchdog = watchdog.from_sysfs(self._sys_root)  # its module may be loaded later
            if (state := dog and (dog.armed, dog.timeout_s, dog.reset_is_near)) != known:
                known = state
                self._loop.call_soon_threadsafe(self._changed)
            if now >= due_at:
                self.temperature, due_at = zones.hottest(), now + _EVERY_S
            counting_down = dog and dog.left_s is not None and dog.timeout_s
            time.sleep(min(_EVERY_S, counting_down / 10) if counting_down else _EVERY_S)
