"""Keeps the ledger and its probes in systemd's descriptor store, which outlasts a restart and is emptied by a stop."""

import os
import zlib
from collections.abc import Collection, Hashable, Mapping
from functools import partial
from pathlib import Path

from watchdogd import BUILT_DIR
from watchdogd.base.workers import start_thread
from watchdogd.config import Config
from watchdogd.daemon.systemd import Notifier
from watchdogd.kernel.ledger import Ledger

_FIRST_FD, _FDS_PER_MESSAGE = 3, 253
_LINK = "link"


class Handover:
    """The last daemon's probes go on counting in its maps until ours are attached, so no call is missed."""

    def __init__(self, notifier: Notifier, config: Config) -> None:
        self._notifier = notifier
        names, pid, _ = (os.environ.pop(f"LISTEN_{name}", "") for name in ("FDNAMES", "PID", "FDS"))
        self._inherited = dict(enumerate(names.split(":"), _FIRST_FD)) if names and pid == str(os.getpid()) else {}
        # Maps are taken over only by a daemon that reads them in the same way.
        layout = (
            Path(BUILT_DIR, "probes/types.h").read_bytes() + repr((config.max_allocations, config.only_under)).encode()
        )
        self._prefix = f"{zlib.crc32(layout):08x}-"
        self._stored: Collection[Hashable] | None = None

    @property
    def maps(self) -> dict[str, int]:
        """None without their probes, since they would have missed calls."""
        found = {
            name.removeprefix(self._prefix): fd for fd, name in self._inherited.items() if name.startswith(self._prefix)
        }
        return found if _LINK in self._inherited.values() else {}

    def take_over(self, ledger: Ledger | None) -> None:
        """Once our probes are attached. Lets go of the last daemon's, and stores our maps."""
        for name in set(self._inherited.values()):
            self._remove(name)
        for fd in self._inherited:
            start_thread("detach", partial(os.close, fd))
        self._inherited, self._stored = {}, ()
        for name, table in ledger.maps.items() if ledger else ():
            self._store(self._prefix + name, [table.fd])

    def follow(self, links: Mapping[Hashable, int]) -> None:
        """Keeps the store's links the same as ours, so that they outlast a crash too."""
        if self._stored is not None and self._stored != links.keys():
            self._remove(_LINK)
            self._store(_LINK, list(links.values()))
            self._stored = set(links)

    def _store(self, name: str, fds: list[int]) -> None:
        for first in range(0, len(fds), _FDS_PER_MESSAGE):
            # A map polls as broken, and systemd would drop it.
            self._notifier.send(f"FDSTORE=1\nFDPOLL=0\nFDNAME={name}", fds[first : first + _FDS_PER_MESSAGE])

    def _remove(self, name: str) -> None:
        self._notifier.send(f"FDSTOREREMOVE=1\nFDNAME={name}")
