"""One libcuda file, and the probes in it: for every process, or for some."""

import contextlib
import itertools
import os
import threading
import time

from watchdogd.base import proc
from watchdogd.daemon.libraries.patchers import ExposedProbes
from watchdogd.kernel.ledger import Ledger
from watchdogd.kernel.placement.points import Points

_EVERYONE: proc.Identity = (0, 0)  # to the kernel, PID 0 means every process


class Library:
    """A file and its probes. The methods block, and may be called from any worker thread."""

    def __init__(self, ledger: Ledger, path: str, uid: int | None) -> None:
        self.path = path
        self.uid = uid  # whose process showed it to us. None for the host's own, which stay attached.
        self.points = Points({}, [])
        self.exposed = ExposedProbes(ledger)
        self.used_at = time.monotonic()
        self._ledger = ledger
        self._lock = threading.Lock()
        self._fd: int | None = None
        self._users: set[proc.Identity] = set()  # the processes that were seen to map it
        self._links: dict[proc.Identity, list[int]] = {}
        self.per_process = False

    @property
    def links(self) -> list[int]:
        """List the descriptors that keep the probes attached. It takes no lock, so the loop may call it."""
        return list(itertools.chain.from_iterable(list(self._links.values())))

    def open(self, fd: int, points: Points) -> None:
        with self._lock:
            self._fd = os.dup(fd)
            self.points = points

    def attach(self, user: proc.Stat | None = None) -> None:
        """Note a process that maps the file, and attach whatever probes are still missing."""
        with self._lock:
            if user:
                self._users.add(user.identity)
            self._attach()

    def update_exposed(self, user: proc.Stat, patches: bool) -> None:
        """Probe the functions that have no stub in one process, unless it patches libcuda and would overwrite them."""
        with self._lock:
            if self._fd is not None:
                self.exposed.update(self._fd, self.points, user, patches)

    def narrow(self) -> None:
        """Probe only the known users from now on, so that no other process's code is touched."""
        with self._lock:
            self.per_process = True
            try:
                self._attach()  # first, so that none of their calls is missed
            finally:
                self._detach(_EVERYONE)

    def has_users(self) -> bool:
        """Forget the users that have ended, and tell whether any is left."""
        self.exposed.forget_ended()
        with self._lock:
            for user in [user for user in self._users if not proc.is_running(*user)]:
                self._users.remove(user)
                self._detach(user)
            return bool(self._users)

    def close(self) -> None:
        with self._lock:
            self.exposed.close()
            for user in list(self._links):
                self._detach(user)
            if self._fd is not None:
                os.close(self._fd)
                self._fd = None

    def _attach(self) -> None:
        if self._fd is None or not self.points.ops:
            return
        wanted = self._users if self.per_process else {_EVERYONE}
        for user in wanted - self._links.keys():
            if user == _EVERYONE or proc.is_running(*user):
                pid, _ = user
                with contextlib.suppress(ProcessLookupError):
                    self._links[user] = self._ledger.attach(self._fd, self.points, pid)[0]

    def _detach(self, user: proc.Identity) -> None:
        for link in self._links.pop(user, ()):
            os.close(link)
