"""Unix sockets that any local user may connect to, within limits."""

import asyncio
import collections
import contextlib
import socket
import struct
import time
from collections.abc import Callable
from pathlib import Path

from watchdogd.base import proc
from watchdogd.host.sensors.subuids import QuotaOwner
from watchdogd.protocol.control import short_path

# Stands in for the uid of a container's root, who must not get the host's root's rights by a mount of our folder.
CONTAINED_ROOT = -1


def _is_contained(pid: int) -> bool:
    """PID 0 is a peer in a namespace above ours. One that has already gone gets no benefit of the doubt."""
    theirs, ours = (len(proc.status_field(f"/proc/{name}/status", b"NSpid")) for name in (pid, "self"))
    return bool(pid) and theirs != ours


class Throttle:
    """A token bucket for each user."""

    def __init__(self, per_s: float, burst: float) -> None:
        self._per_s, self._burst = per_s, burst
        self._buckets: dict[int, tuple[float, float]] = {}

    def allows(self, uid: int) -> bool:
        now = time.monotonic()
        tokens, then = self._buckets.get(uid, (self._burst, now))
        tokens = min(self._burst, tokens + (now - then) * self._per_s)
        if len(self._buckets) > 4096:
            self._buckets.clear()
        self._buckets[uid] = (tokens - (tokens >= 1), now)
        return tokens >= 1


class Listener:
    """Caps the open connections and the rate of each user but the host's root."""

    def __init__(
        self,
        loop: asyncio.AbstractEventLoop,
        path: Path,
        kind: int,
        per_user: int,
        quota_owner: QuotaOwner,
        accepted: Callable[[socket.socket, int, int], object],
        refusal: bytes = b"",
        mode: int = 0o666,
    ) -> None:
        self._loop, self._path, self._accepted, self._refusal = loop, path, accepted, refusal
        self._per_user, self._quota_owner = per_user, quota_owner
        self._shares: dict[socket.socket, int] = {}
        self._open: collections.Counter[int] = collections.Counter()
        self._throttle = Throttle(per_s=50, burst=2 * per_user)
        self._flood = Throttle(per_s=1000, burst=200)
        self._socket = socket.socket(socket.AF_UNIX, kind | socket.SOCK_NONBLOCK)
        path.unlink(missing_ok=True)
        with short_path(path.parent, path.name) as address:
            self._socket.bind(address)
        path.chmod(mode)
        self._socket.listen(128)
        self._listen()

    def close(self) -> None:
        self._path.unlink(missing_ok=True)

    def drop(self, connection: socket.socket) -> None:
        if connection.fileno() >= 0:
            self._loop.remove_reader(connection.fileno())
            self._loop.remove_writer(connection.fileno())
            connection.close()
            self._open -= collections.Counter([self._shares.pop(connection)])

    def _listen(self) -> None:
        self._loop.add_reader(self._socket.fileno(), self._accept)

    def _rest(self) -> None:
        self._loop.remove_reader(self._socket.fileno())
        self._loop.call_later(0.02, self._listen)

    def _accept(self) -> None:
        try:
            connection, _ = self._socket.accept()
        except OSError:
            return self._rest()  # out of descriptors
        connection.setblocking(False)
        pid, uid = struct.unpack("iI4x", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
        if not uid and _is_contained(pid):
            uid = CONTAINED_ROOT
        share = self._quota_owner(uid)
        crowded = self._open[share] >= self._per_user or self._open.total() >= 8 * self._per_user
        if uid and (crowded or not self._throttle.allows(share)):
            with connection, contextlib.suppress(OSError):
                connection.send(self._refusal)
            # Refusing takes the GIL too, which the decision loop needs.
            return None if self._flood.allows(0) else self._rest()
        self._shares[connection] = share
        self._open[share] += 1
        self._accepted(connection, pid, uid)
        return None
