"""Reads whether a process is in use: who is at the other end of its pipes and sockets, and whether it works.

These reads can block, so none belongs on the decision loop.
"""

import contextlib
import os
import re
import socket
import stat as file_stat
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from watchdogd.base import proc
from watchdogd.host.sensors import activity, peers
from watchdogd.host.sensors.activity import Activity, Counters
from watchdogd.host.sensors.listeners import WatchedSockets

# A process's start is rounded down to a tick, so a pipe that is this much younger may still be older in truth.
START_ERROR_TICKS = 1

# By default the kernel hands out ports from here on. A lower one was chosen, so that somebody can find it.
_FIRST_EPHEMERAL_PORT = 32768

STDIN = 0
STDOUT = 1
STDERR = 2

# Values in the tables of /proc/net.
_ESTABLISHED = "01"
_UNCONNECTED = "07"
_LISTENING = "0A"
_STATES_OF_INTEREST = {
    "tcp": (_ESTABLISHED, _LISTENING),
    "tcp6": (_ESTABLISHED, _LISTENING),
    "udp": (_UNCONNECTED,),
    "udp6": (_UNCONNECTED,),
}
_MAPPED_IPV4_PREFIX = "0000000000000000FFFF0000"
_UNIX_LISTENING_FLAGS = "00010000"
_UNIX_DATAGRAM_TYPE = f"{socket.SOCK_DGRAM:04}"
_INET_INODE_COLUMN = 9
_UNIX_INODE_COLUMN = 6

# The sockets of the driver, of multiprocessing and of the shim. A process has them whether or not anyone uses it.
_PLUMBING = re.compile(r"^@cuda-|/nvidia-|/pymp-|/shim\.sock$")


class Link(NamedTuple):
    """A connection that is open at both ends."""

    peer: int | None  # the PID at the other end, if known
    inbound: bool


class Address(NamedTuple):
    """Where a socket waits for clients."""

    text: str  # a port or a path
    scope: str  # what sets it apart from others that read the same: a port's network namespace, or a path's socket


class History(NamedTuple):
    """What the readings have shown since a process lost its parent."""

    peak: Activity = Activity.IDLE
    took_client: bool = False  # one came to a listening socket, and was not left waiting
    kept_client: bool = False  # one was connected at two readings in a row, and was not among the processes read
    has_gap: bool = False  # for part of that time, a client could have come and gone unseen


@dataclass(frozen=True)
class Connections:
    """One reading of a process's connections and activity.

    A pipe or a socket pair counts as inherited if the process did not make it.
    """

    links: frozenset[Link] = frozenset()
    listening_on: frozenset[Address] = frozenset()
    listener_inodes: frozenset[int] = frozenset()
    public_ports: frozenset[Address] = frozenset()  # chosen TCP ports that none of the processes read is connected to
    has_outside_client: bool = False  # one that is not among the processes read
    broken_fds: frozenset[int] = frozenset()  # inherited, and nobody has the other end
    awaited_pipes: frozenset[str] = frozenset()  # inherited for reading, above stderr, and it has no writing end
    written_pipes: frozenset[str] = frozenset()  # it has a writing end, above stderr
    null_streams: frozenset[int] = frozenset()  # the standard streams that lead to /dev/null
    stdin_has_writer: bool = False  # its input is inherited, and somebody has the other end
    has_unreadable_sockets: bool = False  # some of its Unix sockets could not be examined
    session_has_leader: bool = True
    activity: Activity | None = None  # since the reading before, if there was one
    counters: Counters | None = None  # what the next reading compares with
    first_counters: Counters | None = None
    net_output_bytes: int = 0  # what it has written since the first reading, less what it has read
    history: History = field(default_factory=History)


class _InetSocket(NamedTuple):
    local: str  # an address and a port, in hexadecimal
    remote: str
    state: str

    @property
    def port(self) -> int:
        return int(self.local.rpartition(":")[2], 16)


class _UnixSocket(NamedTuple):
    listening: bool
    path: str


class _Network(NamedTuple):
    """One network namespace's sockets, by the name that /proc/PID/fd gives each."""

    namespace: str
    inet: dict[str, _InetSocket]
    unix: dict[str, _UnixSocket]  # without plumbing, and datagram sockets that only send
    listening_ports: set[int]

    def port_address(self, port: int) -> Address:
        return Address(f"port {port}", self.namespace)

    def listening_address(self, name: str) -> Address | None:
        """Return the port or the path on which a socket waits for clients, if it does."""
        inet = self.inet.get(name)
        if inet and inet.state != _ESTABLISHED:
            return self.port_address(inet.port)
        unix = self.unix.get(name)
        if unix and unix.listening:
            return Address(unix.path, name)
        return None


class _Pipe(NamedTuple):
    made_at_ticks: float  # before Linux 6.15, a pipe that has been used looks younger than it is
    is_reading_end: bool
    other_end_open: bool


class _OpenFiles(NamedTuple):
    """A process's pipes and sockets."""

    folder: str  # in /proc, of a live thread
    names: dict[int, str]  # by descriptor, such as "pipe:[123]"
    network: _Network


@dataclass
class _Findings:
    """What has been found so far, while one process's descriptors are gone through."""

    links: set[Link] = field(default_factory=set)
    listeners: dict[int, Address] = field(default_factory=dict)  # by inode
    inherited: dict[int, bool] = field(default_factory=dict)  # by descriptor, whether the other end is open
    read_pipes: set[str] = field(default_factory=set)  # inherited, above stderr
    written_pipes: set[str] = field(default_factory=set)
    has_unreadable_sockets: bool = False


def read(earlier: Mapping[proc.Stat, Connections | None], listeners: WatchedSockets) -> dict[int, Connections]:
    """Read these processes, each with its reading before. Return the new readings by PID.

    A process that cannot be read gets an empty reading. A TCP peer is named only if it is among these processes.
    """
    scan = _Scan()
    scan.load(list(earlier), listeners)
    readings = {}
    for stat, before in earlier.items():
        readings[stat.pid] = _read_process(scan, stat, before or Connections())
    return readings


def _read_process(scan: "_Scan", stat: proc.Stat, before: Connections) -> Connections:
    with contextlib.suppress(OSError):
        if found := scan.connections(stat):
            reading = _add_activity(found, activity.read_counters(stat.pid), before)
            if proc.is_running(*stat.identity):
                return _add_history(reading, before)
    return Connections(first_counters=before.first_counters, history=before.history)


def _add_activity(reading: Connections, counters: Counters, before: Connections) -> Connections:
    first = before.first_counters or counters
    net_output_bytes = counters.net_output_bytes - first.net_output_bytes
    reading = replace(reading, first_counters=first, net_output_bytes=net_output_bytes)
    if not before.counters:
        return replace(reading, counters=counters)
    latest = activity.between(before.counters, counters)
    if latest is None:
        # Keep the old answer, and let the window run on.
        return replace(reading, activity=before.activity, counters=before.counters)
    return replace(reading, activity=latest, counters=counters)


def _add_history(reading: Connections, before: Connections) -> Connections:
    earlier = before.history
    # A socket that was opened between two readings went unwatched until the second.
    has_new_listener = before.first_counters is not None and not reading.listener_inodes <= before.listener_inodes
    history = History(
        peak=max(earlier.peak, reading.activity or Activity.IDLE),
        took_client=earlier.took_client or reading.history.took_client,
        # At a single reading, the other end may be a fellow worker that is exiting.
        kept_client=earlier.kept_client or (before.has_outside_client and reading.has_outside_client),
        has_gap=earlier.has_gap or reading.history.has_gap or has_new_listener,
    )
    return replace(reading, history=history)


class _Scan:
    """One pass over several processes. It reads each table and folder of /proc once, however large a pool is."""

    def __init__(self) -> None:
        self._open_files: dict[proc.Stat, _OpenFiles] = {}
        self._inet_owners: dict[tuple[str, str], int] = {}  # PIDs, by local and remote address
        self._unix_peers: dict[peers.Descriptor, peers.Peer] = {}
        self._served: dict[int, bool] = {}  # by inode, for each listener that is watched
        self._networks: dict[str, _Network] = {}
        self._names_by_folder: dict[str, dict[int, str]] = {}
        self._holders_by_session: dict[int, dict[str, list[proc.Stat]]] = {}
        self._all_processes: list[proc.Stat] = []

    def load(self, stats: list[proc.Stat], listeners: WatchedSockets) -> None:
        """List these processes' pipes and sockets, watch those that listen, and look up the peers of the others."""
        for stat in stats:
            with contextlib.suppress(OSError):
                folder = f"/proc/{proc.live_thread(stat.pid)}"
                self._open_files[stat] = _OpenFiles(folder, self._descriptor_names(folder), self._network(folder))

        unix_connections = []
        listening = {}
        for stat, files in self._open_files.items():
            for fd, name in files.names.items():
                if files.network.listening_address(name):
                    listening[_inode(name)] = (stat.pid, fd)
                elif inet := files.network.inet.get(name):
                    self._inet_owners[inet.local, inet.remote] = stat.pid
                elif name in files.network.unix:
                    unix_connections.append((stat.pid, fd))
        self._served = listeners.update(listening)
        self._unix_peers = peers.find(unix_connections)

    def connections(self, stat: proc.Stat) -> Connections | None:
        """Describe a loaded process's connections. Return None if its descriptors could not be listed."""
        files = self._open_files.get(stat)
        if not files:
            return None
        found = _Findings()
        for fd, name in files.names.items():
            if name.startswith("pipe"):
                self._add_pipe(found, stat, fd, files)
            elif address := files.network.listening_address(name):
                found.listeners[_inode(name)] = address
            elif inet := files.network.inet.get(name):
                peer_pid = self._inet_owners.get((inet.remote, inet.local))
                found.links.add(Link(peer_pid, inbound=inet.port in files.network.listening_ports))
            elif unix := files.network.unix.get(name):
                self._add_unix_socket(found, stat, fd, unix)
        pids_read = {other.pid for other in self._open_files}
        history = History(
            took_client=any(map(self._served.get, found.listeners)),
            has_gap=any(inode not in self._served for inode in found.listeners),
        )
        return Connections(
            links=frozenset(found.links),
            listening_on=frozenset(found.listeners.values()),
            listener_inodes=frozenset(found.listeners),
            public_ports=self._public_ports(files),
            has_outside_client=any(link.inbound and link.peer not in pids_read for link in found.links),
            null_streams=_null_streams(files.folder),
            session_has_leader=not stat.session or _is_alive(stat.session),
            history=history,
            broken_fds=frozenset(fd for fd, is_open in found.inherited.items() if not is_open),
            awaited_pipes=frozenset(found.read_pipes - found.written_pipes),
            written_pipes=frozenset(found.written_pipes),
            stdin_has_writer=found.inherited.get(STDIN, False),
            has_unreadable_sockets=found.has_unreadable_sockets,
        )

    def _public_ports(self, files: _OpenFiles) -> frozenset[Address]:
        """Find the TCP ports that a process has chosen to listen on, and that no loaded process is connected to."""
        sockets = [files.network.inet[name] for name in files.names.values() if name in files.network.inet]
        used_within = {inet.port for inet in sockets if (inet.remote, inet.local) in self._inet_owners}
        ports = set()
        for inet in sockets:
            if inet.state == _LISTENING and inet.port < _FIRST_EPHEMERAL_PORT and inet.port not in used_within:
                ports.add(files.network.port_address(inet.port))
        return frozenset(ports)

    def _add_pipe(self, found: _Findings, stat: proc.Stat, fd: int, files: _OpenFiles) -> None:
        name = files.names[fd]
        try:
            pipe = _examine_pipe(f"{files.folder}/fd/{fd}", name)
        except OSError:
            return
        if fd > STDERR and not pipe.is_reading_end:
            found.written_pipes.add(name)
        # A younger pipe proves nothing. A healthy job may keep one to a child of its own that has ended.
        older_than_process = pipe.made_at_ticks <= stat.start + START_ERROR_TICKS
        if fd > STDERR and not older_than_process:
            return
        found.inherited[fd] = pipe.other_end_open
        if fd > STDERR and pipe.is_reading_end and pipe.other_end_open:
            found.read_pipes.add(name)
            for pid in self._possible_makers(name, pipe, stat.session):
                found.links.add(Link(pid, inbound=False))

    def _add_unix_socket(self, found: _Findings, stat: proc.Stat, fd: int, unix: _UnixSocket) -> None:
        peer = self._unix_peers.get((stat.pid, fd))
        if not peer:
            if fd not in (STDOUT, STDERR):
                found.has_unreadable_sockets = True
            return

        peer_pid, peer_path, is_open = peer
        is_socket_pair = not unix.path and not peer_path
        if is_socket_pair:
            # Both ends of a pair name its maker as their peer.
            if peer_pid != stat.pid:
                found.inherited[fd] = is_open
                if fd > STDERR and is_open and _is_alive(peer_pid):
                    found.links.add(Link(peer_pid, inbound=False))
            return
        # An accepted connection has its listener's path. An outbound standard stream only goes to the journal.
        inbound = bool(unix.path)
        if is_open and (inbound or fd > STDERR) and not _PLUMBING.search(peer_path):
            found.links.add(Link(peer_pid or None, inbound))

    def _possible_makers(self, name: str, pipe: _Pipe, session: int) -> Iterator[int]:
        """Yield the session's processes that hold a pipe and are older than it.

        That finds a program whose fork server has died, and leaves out sibling workers, which are younger.
        """
        for holder in self._holders(session).get(name, ()):
            if holder.start + START_ERROR_TICKS < pipe.made_at_ticks:
                yield holder.pid

    def _holders(self, session: int) -> dict[str, list[proc.Stat]]:
        """Map each pipe and socket in a session to the processes that hold it."""
        if session in self._holders_by_session:
            return self._holders_by_session[session]
        if not self._all_processes:
            self._all_processes = [stat for stat in map(proc.stat, proc.pids()) if stat]
        holders: dict[str, list[proc.Stat]] = {}
        for stat in self._all_processes:
            if stat.session == session:
                with contextlib.suppress(OSError):
                    for name in self._descriptor_names(f"/proc/{stat.pid}").values():
                        holders.setdefault(name, []).append(stat)
        self._holders_by_session[session] = holders
        return holders

    def _descriptor_names(self, folder: str) -> dict[int, str]:
        if folder not in self._names_by_folder:
            self._names_by_folder[folder] = _list_pipes_and_sockets(folder)
        return self._names_by_folder[folder]

    def _network(self, folder: str) -> _Network:
        """Read the sockets of a process's network namespace, once for all of its processes.

        Raise OSError if the process ends meanwhile, or the others would seem to have no sockets.
        """
        namespace = os.readlink(f"{folder}/ns/net")
        if namespace not in self._networks:
            inet = _read_inet_sockets(folder)
            listening_ports = {entry.port for entry in inet.values() if entry.state == _LISTENING}
            self._networks[namespace] = _Network(namespace, inet, _read_unix_sockets(folder), listening_ports)
        return self._networks[namespace]


def _is_alive(pid: int) -> bool:
    stat = proc.stat(pid)
    return stat is not None and not stat.ended


def _inode(name: str) -> int:
    return int(name.removeprefix("socket:[").removesuffix("]"))


def _null_streams(folder: str) -> frozenset[int]:
    streams = set()
    for fd in (STDIN, STDOUT, STDERR):
        with contextlib.suppress(FileNotFoundError):
            if os.readlink(f"{folder}/fd/{fd}") == os.devnull:
                streams.add(fd)
    return frozenset(streams)


def _list_pipes_and_sockets(folder: str) -> dict[int, str]:
    names = {}
    for fd in os.listdir(f"{folder}/fd"):
        with contextlib.suppress(FileNotFoundError):
            name = os.readlink(f"{folder}/fd/{fd}")
            if name.startswith(("pipe:[", "socket:[")):
                names[int(fd)] = name
    return names


def _read_socket_table(path: str, inode_column: int) -> Iterator[tuple[str, list[str]]]:
    """Yield each row of a table in /proc/net, with the name that /proc/PID/fd gives that socket."""
    with open(path, errors="replace") as table:
        for line in table:
            row = line.split()
            # A socket's path may hold a newline, and so make a row of any shape.
            if len(row) > inode_column and row[inode_column].isdecimal():
                yield f"socket:[{row[inode_column]}]", row


def _read_inet_sockets(folder: str) -> dict[str, _InetSocket]:
    sockets = {}
    for protocol, states in _STATES_OF_INTEREST.items():
        if not os.path.exists(f"/proc/self/net/{protocol}"):  # the kernel may have no IPv6
            continue
        for name, row in _read_socket_table(f"{folder}/net/{protocol}", _INET_INODE_COLUMN):
            _slot, local, remote, state = row[:4]
            if state in states:
                local = local.removeprefix(_MAPPED_IPV4_PREFIX)
                remote = remote.removeprefix(_MAPPED_IPV4_PREFIX)
                sockets[name] = _InetSocket(local, remote, state)
    return sockets


def _read_unix_sockets(folder: str) -> dict[str, _UnixSocket]:
    sockets = {}
    for name, row in _read_socket_table(f"{folder}/net/unix", _UNIX_INODE_COLUMN):
        _slot, _references, _protocol, flags, kind = row[:5]
        path = " ".join(row[_UNIX_INODE_COLUMN + 1 :])
        if _PLUMBING.search(path):
            continue
        if kind != _UNIX_DATAGRAM_TYPE:
            sockets[name] = _UnixSocket(flags == _UNIX_LISTENING_FLAGS, path)
        elif path:
            sockets[name] = _UnixSocket(listening=True, path=path)
    return sockets


def _examine_pipe(link_path: str, name: str) -> _Pipe:
    """Examine another process's pipe through its link in /proc. Raise OSError if the link now leads elsewhere."""
    with contextlib.ExitStack() as cleanup:
        # By now the number may stand for a device, which must not be opened. O_PATH only holds on to the file.
        handle = os.open(link_path, os.O_PATH)
        cleanup.callback(os.close, handle)
        handle_path = f"/proc/self/fd/{handle}"
        if os.readlink(handle_path) != name:
            raise FileNotFoundError(link_path)

        # A pipe has no birth time. All its times start at its making, and use only moves them on.
        times = os.fstat(handle)
        age_s = time.time() - min(times.st_atime, times.st_ctime)
        made_at_ticks = proc.ticks_now() - age_s * proc.TICKS_PER_S
        # The link's own mode shows how the descriptor was opened.
        is_reading_end = not os.lstat(link_path).st_mode & file_stat.S_IWUSR

        # One more copy of the end that the process has changes nothing for it.
        access = os.O_RDONLY if is_reading_end else os.O_WRONLY
        same_end = os.open(handle_path, access | os.O_NONBLOCK)
        cleanup.callback(os.close, same_end)
        return _Pipe(made_at_ticks, is_reading_end, peers.is_open(same_end))
