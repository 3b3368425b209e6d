"""Reads which processes are in a process group of torch.distributed, and which of those are connected by TCP.

Connections alone would not do, since the independent workers of Dask and Ray also listen and connect to each other.
These reads can be slow, so none belongs on the decision loop.
"""

import contextlib
import os
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from watchdogd.base import proc
from watchdogd.base.files import read_or_empty

# The threads that last as long as a group does. torch has named NCCL's since 2.4, and gloo's since 2.10.
_GROUP_THREADS = (b"pt_nccl_watchdg", b"pt_gloo_runloop")
_STORE_THREAD = b"pt_tcpstore"

# In the tables of /proc/net.
_ESTABLISHED = "01"
_MAPPED_IPV4_PREFIX = "0000000000000000FFFF0000"
_INODE_COLUMN = 9


class GroupMember(NamedTuple):
    """A process that is in a process group."""

    peers: set[int]  # the PIDs of the members that it is connected to
    hosts_store: bool  # it runs the server at which the ranks of a run meet


def read_members(stats: Iterable[proc.Stat]) -> dict[int, GroupMember]:
    """Find the members of process groups among these processes, and return them by PID."""
    members = {}
    owners_by_network: dict[str, dict[str, int]] = {}  # in each namespace, PIDs by the name of a socket
    for stat in stats:
        names = _thread_names(stat.pid)
        if not any(name.startswith(_GROUP_THREADS) for name in names):
            continue
        with contextlib.suppress(OSError):
            network = os.readlink(f"/proc/{stat.pid}/ns/net")
            sockets = _sockets(stat.pid)
            if proc.is_running(*stat.identity):
                hosts_store = any(name.startswith(_STORE_THREAD) for name in names)
                members[stat.pid] = GroupMember(set(), hosts_store)
                owners_by_network.setdefault(network, {}).update(dict.fromkeys(sockets, stat.pid))

    for owners in owners_by_network.values():
        for pid, peer in _connected_pairs(owners):
            members[pid].peers.add(peer)
    return members


def _thread_names(pid: int) -> set[bytes]:
    return {read_or_empty(f"/proc/{pid}/task/{tid}/comm") for tid in proc.threads(pid)}


def _sockets(pid: int) -> list[str]:
    """List a process's sockets, by names such as "socket:[123]"."""
    names = []
    for fd in os.listdir(f"/proc/{pid}/fd"):
        with contextlib.suppress(FileNotFoundError):
            names.append(os.readlink(f"/proc/{pid}/fd/{fd}"))
    return [name for name in names if name.startswith("socket:[")]


def _connected_pairs(owners: dict[str, int]) -> Iterator[tuple[int, int]]:
    """Yield the PIDs at the two ends of each connection among these sockets of one namespace, both ways round."""
    ends: dict[tuple[str, str], int] = {}
    for reader in set(owners.values()):  # one is enough, unless it has just ended
        with contextlib.suppress(OSError):
            ends = {(local, remote): owners[name] for name, local, remote in _connections(reader) if name in owners}
        if ends:
            break
    for (local, remote), pid in ends.items():
        peer = ends.get((remote, local))
        if peer and peer != pid:
            yield pid, peer


def _connections(pid: int) -> Iterator[tuple[str, str, str]]:
    """Yield the name and both addresses of each connected TCP socket in a process's network namespace."""
    for protocol in ("tcp", "tcp6"):
        with contextlib.suppress(FileNotFoundError), open(f"/proc/{pid}/net/{protocol}") as table:
            for row in map(str.split, table):
                _slot, local, remote, state = row[:4]
                if state == _ESTABLISHED:
                    name = f"socket:[{row[_INODE_COLUMN]}]"
                    yield name, local.removeprefix(_MAPPED_IPV4_PREFIX), remote.removeprefix(_MAPPED_IPV4_PREFIX)
