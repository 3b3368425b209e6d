"""--limit: asking the daemon for the tree's budget, and again whenever a new daemon may have lost it."""

import time
from pathlib import Path

from watchdogd.base.errors import WatchdogError
from watchdogd.base.units import format_size
from watchdogd.commands.exec.messages import say
from watchdogd.protocol.control import SOCKET, NoDaemon, Request, ask

_LOOK_S = 0.2
# A pause or a crash leaves the socket as it was.
_CONFIRM_S = 5.0


class Limit:
    def __init__(self, runtime_dir: Path, size: int) -> None:
        self._runtime_dir, self._size = runtime_dir, size
        self._problem = ""
        self._asked: int | None = None
        self._due = 0.0

    def request(self) -> None:
        """Before the job is forked, this covers its first allocation."""
        self._asked, wait_s = self._socket_made_ns(), _CONFIRM_S
        try:
            enforced = ask(self._runtime_dir, Request("limit", size=self._size))["enforced"]
            problem = "" if enforced else "the daemon is paused, only observes, or has its gate off."
        except NoDaemon:
            problem = "it takes effect when a daemon starts."
        except WatchdogError as error:
            problem = str(error)
            # A daemon that is starting turns us away, so the newer its socket, the sooner we ask again.
            wait_s = min(_CONFIRM_S, (time.time_ns() - (self._asked or 0)) / 1e9 / 10)
        if problem != self._problem:
            say(f"--limit {format_size(self._size)} is {f'not enforced: {problem}' if problem else 'now enforced.'}")
        self._problem = problem
        self._due = time.monotonic() + wait_s

    def maintain(self, _root: int) -> None:
        while True:
            time.sleep(_LOOK_S)
            if self._socket_made_ns() != self._asked or time.monotonic() >= self._due:
                self.request()

    def _socket_made_ns(self) -> int | None:
        try:
            return (self._runtime_dir / SOCKET).stat().st_ctime_ns
        except OSError:
            return None
