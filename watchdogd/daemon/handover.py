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

_FIRST_FD = 3  # systemd's SD_LISTEN_FDS_START
_FDS_PER_MESSAGE = 253  # the kernel's SCM_MAX_FD
_LINK = "link"  # the name under which every probe's link is stored


def _take_inherited() -> dict[int, str]:
    """Return the name of each descriptor that systemd passed, and hide its variables from our children."""
    names = os.environ.pop("LISTEN_FDNAMES", "")
    pid = os.environ.pop("LISTEN_PID", "")
    os.environ.pop("LISTEN_FDS", "")
    if not names or pid != str(os.getpid()):
        return {}
    return dict(enumerate(names.split(":"), _FIRST_FD))


def _map_prefix(config: Config) -> str:
    """Make a prefix for the maps' names, such that only a daemon which reads them in the same way takes them over."""
    types = Path(BUILT_DIR, "probes/types.h").read_bytes()
    settings = repr((config.max_allocations, config.only_under)).encode()
    return f"{zlib.crc32(types + settings):08x}-"


class Handover:
    """The last daemon's probes go on counting in its maps until ours are attached, so no call is missed."""

    def __init__(self, notifier: Notifier, config: Config) -> None:
        self._notifier = notifier
        self._inherited = _take_inherited()
        self._prefix = _map_prefix(config)
        self._stored: Collection[Hashable] | None = None  # the links in the store. None until take_over().

    @property
    def maps(self) -> dict[str, int]:
        """Return the last daemon's maps by name. Without its probes there are none, as they would have missed calls."""
        if _LINK not in self._inherited.values():
            return {}
        maps = {}
        for fd, name in self._inherited.items():
            if name.startswith(self._prefix):
                maps[name.removeprefix(self._prefix)] = fd
        return maps

    def take_over(self, ledger: Ledger | None) -> None:
        """Let go of the last daemon's probes, and store our maps. Call it once our own probes are attached."""
        for name in set(self._inherited.values()):
            self._remove(name)
        for fd in self._inherited:
            start_thread("detach", partial(os.close, fd))  # in parallel, since each link waits out a grace period
        self._inherited = {}
        self._stored = ()
        if ledger:
            for name, table in ledger.maps.items():
                self._store(self._prefix + name, [table.fd])

    def follow(self, links: Mapping[Hashable, int]) -> None:
        """Keep the store's links the same as ours, so that they outlast a crash too."""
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
