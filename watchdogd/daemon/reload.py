"""SIGHUP: read the config again, and keep the old one if the new is bad."""

import dataclasses
import logging
from collections.abc import Callable

from watchdogd.base.errors import WatchdogError
from watchdogd.base.workers import Busy, Workers
from watchdogd.config import Config
from watchdogd.config.settings import SETTINGS
from watchdogd.config.unknown_users import look_up_again, unknown_users
from watchdogd.daemon.alerts import Alerts
from watchdogd.daemon.mode import Mode

# The settings that only a restart can change.
READ_AT_START = (
    "state_dir",
    "runtime_dir",
    "loader",
    "registers",
    "libcuda",
    "skip_libcuda",
    "spare_ucx",
    "max_allocations",
    "journal",
    "recorder",
    "recorder_max_size",
)
LOOK_UP_USERS_EVERY_S = 10.0
log = logging.getLogger(__name__)


class Reloader:
    """Reads the config on a thread, since the disk or the directory service may block, and puts it in force."""

    def __init__(self, mode: Mode, alerts: Alerts, load: Callable[[], Config], apply: Callable[[Config], None]) -> None:
        self._mode = mode
        self._alerts = alerts
        self._load = load
        self._apply = apply
        self._reader = Workers("config", backlog=1)
        self._looking_up = False

    async def look_up_users(self) -> None:
        """Put in force the rules whose users could not be found before, and can be now."""
        old = self._mode.config
        if self._looking_up or not unknown_users(old):
            return
        self._looking_up = True
        try:
            new = await self._reader.run(lambda: look_up_again(old))
        except Busy:
            return  # a reload is waiting, and looks them up too
        finally:
            self._looking_up = False
        if new != old and self._mode.config is old:
            log.info("A user that the config names has been found.")
            self._apply(new)

    async def reload(self) -> None:
        try:
            new = await self._reader.run(self._load)
        except Busy:
            return  # the reading that waits will see the same file
        except WatchdogError as error:
            self._report(f"The config was not reloaded, and the old one stays in force: {error}")
            return

        old = self._mode.config
        kept = {name: getattr(old, name) for name in READ_AT_START if getattr(old, name) != getattr(new, name)}
        if kept:
            keys = ", ".join(SETTINGS[name].key for name in kept)
            self._report(f"Restart the daemon to change {keys}.")
        else:
            self._alerts.degraded("config", None)
        log.info("The config was reloaded.")
        self._apply(dataclasses.replace(new, **kept))

    def _report(self, problem: str) -> None:
        self._alerts.degraded("config", None)  # so that each reload logs its problem, even if it is the same
        self._alerts.degraded("config", problem)
