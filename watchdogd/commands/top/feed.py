"""What `top` hears from the daemon. Threads do the asking, so keys work while the daemon is slow or gone."""

import contextlib
import itertools
import threading

from watchdogd import NAME
from watchdogd.base.errors import WatchdogError
from watchdogd.commands.status import only_user
from watchdogd.config import Config
from watchdogd.evidence import incidents
from watchdogd.evidence.incidents import Incident
from watchdogd.protocol.control import Request, ask, ask_status

_MOST_INCIDENTS = 8
_STATUS_WITHIN_S = 3.0
_SNAPSHOT_WITHIN_S = 15.0


class Feed:
    def __init__(self, config: Config, interval_s: float, uid: int | None = None) -> None:
        """Raises if there is no daemon to begin with."""
        self._config, self._interval_s, self._uid = config, interval_s, uid
        self._wake = threading.Event()
        self.status = only_user(ask_status(config.runtime_dir), uid)
        self.incidents, self.withheld = self._recent()
        self.problem = ""  # why the status is old
        self.notice = ""  # how the latest snapshot went
        threading.Thread(target=self._follow, daemon=True).start()

    def snapshot(self, pid: int) -> None:
        self.notice = f"Taking a snapshot of PID {pid}..."
        threading.Thread(target=self._snapshot, args=(pid,), daemon=True).start()

    def _snapshot(self, pid: int) -> None:
        try:
            number = ask(self._config.runtime_dir, Request("snapshot", pid), _SNAPSHOT_WITHIN_S)["id"]
            self.notice = f"Stored a snapshot of PID {pid}. See `{NAME} show {number}`."
        except WatchdogError as error:
            self.notice = f"No snapshot: {error}"
        self._wake.set()

    def _follow(self) -> None:
        while True:
            self._wake.wait(self._interval_s)
            self._wake.clear()
            try:
                status = ask_status(self._config.runtime_dir, _STATUS_WITHIN_S)
                self.status, self.problem = only_user(status, self._uid), ""
            except WatchdogError as error:
                self.problem = str(error)
            self.incidents, self.withheld = self._recent()

    def _recent(self) -> tuple[list[Incident], str]:
        """The incidents, or with none what this user may not read."""
        with contextlib.suppress(OSError):
            theirs = (found for found in incidents.readable(self._config.state_dir) if found.concerns(self._uid))
            recent = list(itertools.islice(theirs, _MOST_INCIDENTS))
            return recent, "" if recent else incidents.withheld(self._config.state_dir)
        return [], f"Cannot read {incidents.incidents_dir(self._config.state_dir)}."
