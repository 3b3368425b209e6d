"""What `top` hears from the daemon. Threads do the asking, so keys work while the daemon is slow or gone."""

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
_STATUS_WITHIN_S = 3.0  # after this the screen says that it is stale
_SNAPSHOT_WITHIN_S = 15.0  # the daemon answers within 10 s


class Feed:
    """The latest status and incidents, which a thread keeps up to date."""

    def __init__(self, config: Config, interval_s: float, uid: int | None = None) -> None:
        """Ask for the first status, and raise WatchdogError if no daemon gives one."""
        self._config = config
        self._interval_s = interval_s
        self._uid = uid
        self._wake = threading.Event()
        self.status = only_user(ask_status(config.runtime_dir), uid)
        self.incidents: list[Incident] = []
        self.withheld = ""  # why there are no incidents to show, if some could not be read
        self._read_incidents()
        self.problem = ""  # why the status is old
        self.notice = ""  # how the latest snapshot went
        threading.Thread(target=self._follow, daemon=True).start()

    def dismiss_notice(self) -> None:
        self.notice = ""

    def snapshot(self, pid: int) -> None:
        """Start a snapshot of a process. `notice` tells how it goes."""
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
                self.status = only_user(status, self._uid)
                self.problem = ""
            except WatchdogError as error:
                self.problem = str(error)
            self._read_incidents()

    def _read_incidents(self) -> None:
        state_dir = self._config.state_dir
        try:
            wanted = (found for found in incidents.readable(state_dir) if found.concerns(self._uid))
            recent = list(itertools.islice(wanted, _MOST_INCIDENTS))
            self.withheld = "" if recent else incidents.withheld(state_dir)
        except OSError:
            recent = []
            self.withheld = f"Cannot read {incidents.incidents_dir(state_dir)}."
        self.incidents = recent
