"""--limit: asking the daemon to limit the job's tree, and asking again whenever it may have lost the limit."""

import time
from pathlib import Path

from watchdogd.base.errors import WatchdogError
from watchdogd.base.units import format_size
from watchdogd.commands.exec.messages import say
from watchdogd.protocol.control import SOCKET, NoDaemon, Request, ask

# How often to look for a new socket, which means a new daemon. A look is one stat().
_POLL_S = 0.2
# A pause or a crash leaves the socket as it was, so the request is also repeated this often.
_CONFIRM_S = 5.0
# A daemon that is starting turns us away. So the next try comes after this share of its socket's age.
_RETRY_SHARE_OF_SOCKET_AGE = 0.1


class Limit:
    def __init__(self, runtime_dir: Path, size: int) -> None:
        self._runtime_dir = runtime_dir
        self._size = size
        self._last_problem = ""
        self._asked_socket_time: float | None = None
        self._next_request_at = 0.0

    def request(self) -> None:
        """Ask the daemon for the limit, and tell the user if the answer has changed."""
        self._asked_socket_time = self._socket_time()
        wait_s = _CONFIRM_S
        problem = ""
        try:
            answer = ask(self._runtime_dir, Request("limit", size=self._size))
            if not answer["enforced"]:
                problem = "the daemon is paused, only observes, or has its gate off."
        except NoDaemon:
            problem = "it takes effect when a daemon starts."
        except WatchdogError as error:
            problem = str(error)
            socket_age_s = time.time() - (self._asked_socket_time or 0)
            wait_s = min(_CONFIRM_S, socket_age_s * _RETRY_SHARE_OF_SOCKET_AGE)
        self._report(problem)
        self._next_request_at = time.monotonic() + wait_s

    def maintain(self, _keeper_pid: int) -> None:
        """Repeat the request for as long as the job runs."""
        while True:
            time.sleep(_POLL_S)
            daemon_changed = self._socket_time() != self._asked_socket_time
            if daemon_changed or time.monotonic() >= self._next_request_at:
                self.request()

    def _report(self, problem: str) -> None:
        if problem == self._last_problem:
            return
        self._last_problem = problem
        if problem:
            say(f"--limit {format_size(self._size)} is not enforced: {problem}")
        else:
            say(f"--limit {format_size(self._size)} is now enforced.")

    def _socket_time(self) -> float | None:
        """Return when the daemon's socket was made, or None if there is none."""
        try:
            return (self._runtime_dir / SOCKET).stat().st_ctime
        except OSError:
            return None
