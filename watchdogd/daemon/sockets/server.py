"""Unix sockets that any local user may connect to, within limits."""

import asyncio
import collections
import contextlib
import socket
import struct
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from watchdogd.base import proc
from watchdogd.host.sensors.subuids import QuotaOwner
from watchdogd.protocol.control import short_path

# Stands in for the uid of a container's root, who must not get the host's root's rights by a mount of our folder.
CONTAINED_ROOT = -1

_MAX_BUCKETS = 4096  # bounds a throttle's memory, however many uids it sees
_CONNECTIONS_PER_S = 50  # for each user
_USERS_AT_THEIR_CAP = 8  # the cap on all open connections, as a number of users who have reached their own
# Refusing takes the GIL too, which the decision loop needs. Past this rate the listener rests between refusals.
_REFUSALS_PER_S = 1000
_REFUSALS_BURST = 200
_REST_S = 0.02
_BACKLOG = 128
_UCRED = struct.Struct("iI4x")  # the PID and uid, without the gid


class Throttle:
    """A rate limit for each user, as a token bucket."""

    def __init__(self, per_s: float, burst: float) -> None:
        self._per_s = per_s
        self._burst = burst
        self._buckets: dict[int, tuple[float, float]] = {}  # the tokens, and when they were counted

    def allows(self, uid: int) -> bool:
        """Take one of the user's tokens. Return False if there is none."""
        now = time.monotonic()
        tokens, counted_at = self._buckets.get(uid, (self._burst, now))
        tokens = min(self._burst, tokens + (now - counted_at) * self._per_s)
        allowed = tokens >= 1
        if allowed:
            tokens -= 1
        if len(self._buckets) > _MAX_BUCKETS:
            self._buckets.clear()
        self._buckets[uid] = (tokens, now)
        return allowed


class Limits(NamedTuple):
    per_user: int  # open connections
    quota_owner: QuotaOwner
    refusal: bytes = b""  # sent to a client that is over a limit


class Peer(NamedTuple):
    """An accepted connection, and who the kernel says made it."""

    connection: socket.socket
    pid: int
    uid: int  # or CONTAINED_ROOT


def bind(path: Path, kind: int, mode: int = 0o666) -> socket.socket:
    """Make a listening socket, in place of any that an earlier daemon left."""
    server = socket.socket(socket.AF_UNIX, kind | socket.SOCK_NONBLOCK)
    path.unlink(missing_ok=True)
    with short_path(path.parent, path.name) as address:
        server.bind(address)
    path.chmod(mode)
    server.listen(_BACKLOG)
    return server


class Listener:
    """Accepts connections, and caps the number and the rate of those of each user but the host's root."""

    def __init__(
        self,
        loop: asyncio.AbstractEventLoop,
        path: Path,
        server: socket.socket,
        limits: Limits,
        accepted: Callable[["Listener", Peer], object],
    ) -> None:
        """`accepted` is called on `loop`, and must see to it that the connection is dropped in the end."""
        self._loop = loop
        self._path = path
        self._socket = server
        self._limits = limits
        self._accepted = accepted
        self._owners: dict[socket.socket, int] = {}
        self._open: collections.Counter[int] = collections.Counter()  # by owner
        self._connection_rate = Throttle(per_s=_CONNECTIONS_PER_S, burst=2 * limits.per_user)
        self._refusal_rate = Throttle(per_s=_REFUSALS_PER_S, burst=_REFUSALS_BURST)
        self._listen()

    def unlink(self) -> None:
        """Remove the socket's file, so that new clients find no daemon. Those that are connected are still served."""
        self._path.unlink(missing_ok=True)

    def drop(self, connection: socket.socket) -> None:
        """Close a connection, unless it is closed already, and take it off its user's count."""
        if connection.fileno() < 0:
            return
        self._loop.remove_reader(connection.fileno())
        self._loop.remove_writer(connection.fileno())
        connection.close()
        owner = self._owners.pop(connection)
        self._open[owner] -= 1
        if not self._open[owner]:
            del self._open[owner]

    def _listen(self) -> None:
        self._loop.add_reader(self._socket.fileno(), self._accept)

    def _rest(self) -> None:
        self._loop.remove_reader(self._socket.fileno())
        self._loop.call_later(_REST_S, self._listen)

    def _accept(self) -> None:
        try:
            connection, _ = self._socket.accept()
        except OSError:  # out of descriptors
            self._rest()
            return
        connection.setblocking(False)
        peer = _identify(connection)
        owner = self._limits.quota_owner(peer.uid)
        if peer.uid != 0 and not self._admits(owner):
            self._refuse(connection)
            return
        self._owners[connection] = owner
        self._open[owner] += 1
        self._accepted(self, peer)

    def _admits(self, owner: int) -> bool:
        per_user = self._limits.per_user
        if self._open[owner] >= per_user or self._open.total() >= _USERS_AT_THEIR_CAP * per_user:
            return False
        return self._connection_rate.allows(owner)

    def _refuse(self, connection: socket.socket) -> None:
        with connection, contextlib.suppress(OSError):
            connection.send(self._limits.refusal)
        if not self._refusal_rate.allows(0):  # one bucket for everybody
            self._rest()


def _identify(connection: socket.socket) -> Peer:
    pid, uid = _UCRED.unpack(connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _UCRED.size))
    if uid == 0 and _is_contained(pid):
        uid = CONTAINED_ROOT
    return Peer(connection, pid, uid)


def _is_contained(pid: int) -> bool:
    """Tell whether a peer is in a PID namespace below ours. One that has already gone counts as contained."""
    if pid == 0:
        return False  # it is in a namespace above ours
    their_ids = proc.status_field(f"/proc/{pid}/status", b"NSpid")
    our_ids = proc.status_field("/proc/self/status", b"NSpid")
    return len(their_ids) != len(our_ids)
