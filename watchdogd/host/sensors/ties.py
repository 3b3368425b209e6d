"""Who is at the other end of a process's pipes and sockets, and whether it works. These reads can block."""

import contextlib
import functools
import marshal
import os
import re
import select
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from watchdogd.base import libc, proc
from watchdogd.base.children import spawn
from watchdogd.host.sensors import peers

# Work is judged over this long at least.
WINDOW_S = 1.0
_IDLE_CPU_SHARE = 0.005
_ANSWER_WITHIN_S = 3.0
_EXIT_WITHIN_S = 0.1
# Past this many children that cannot exit, local sockets go unexamined.
_MOST_STUCK_ASKERS = 16
_askers: list["subprocess.Popen[bytes]"] = []
_ESTABLISHED, _UNCONNECTED, _LISTENING = "01", "07", "0A"
_ACCEPTS = "00010000"
_MAPPED_IPV4 = "0000000000000000FFFF0000"
# The sockets of the driver, of multiprocessing and of the shim. A process has them whether or not anyone uses it.
_PLUMBING = re.compile(r"^@cuda-|/nvidia-|/pymp-|/shim\.sock$")


_Holders = dict[str, list[proc.Stat]]  # who in a session has each channel, the eldest first


class Link(NamedTuple):
    """A connection that is open at both ends."""

    peer: int | None  # its PID, if known
    inbound: bool


@dataclass(frozen=True)
class Ties:
    links: frozenset[Link] = frozenset()
    ports: frozenset[str] = frozenset()  # where it waits for clients
    cut: frozenset[int] = frozenset()  # descriptors of pipes and socket pairs that it was given, with no other end
    fed: bool = False  # its standard input is such a channel, and somebody has the other end
    blind: bool = False  # it has local sockets that could not be examined
    busy: bool | None = None  # since the reading before, if there was one
    has_worked: bool = False  # at any reading
    effort: tuple[float, float, int] | None = None  # the time, its CPU seconds, and the bytes that it has written


class _Network(NamedTuple):
    """One namespace's sockets, by inode."""

    inet: dict[int, tuple[str, str, str]]  # own address, peer's address and state
    unix: dict[int, tuple[bool, str]]  # whether it listens, and its path


def read(earlier: Mapping[proc.Stat, Ties | None]) -> dict[int, Ties]:
    """By PID. One that cannot be read has none. TCP peers are named only if they are among these processes."""
    networks: dict[str, _Network] = {}
    opened: dict[proc.Stat, tuple[str, dict[int, str], _Network]] = {}
    owners: dict[tuple[str, str], int] = {}
    channels = functools.cache(_channels)
    holders = functools.cache(functools.partial(_holders, channels=channels, everyone=functools.cache(_everyone)))
    for stat in earlier:
        with contextlib.suppress(OSError):
            folder = f"/proc/{proc.live_thread(stat.pid)}"
            files, namespace = channels(folder), os.readlink(f"{folder}/ns/net")
            network = networks[namespace] = networks.get(namespace) or _network(folder)
            opened[stat] = folder, files, network
            owners |= {entry[:2]: stat.pid for name in files.values() if (entry := network.inet.get(_inode(name)))}
    local = [(stat.pid, fd) for stat, (_, files, net) in opened.items() for fd in _local_connections(files, net)]
    ends = other_ends(local)
    found = {stat.pid: Ties(has_worked=bool(ties and ties.has_worked)) for stat, ties in earlier.items()}
    for stat, (folder, files, network) in opened.items():
        with contextlib.suppress(OSError):
            ties = _connections(stat, folder, files, network, owners, holders, ends)
            ties = _with_work(ties, stat.pid, earlier[stat] or Ties())
            if proc.is_running(*stat.identity):
                found[stat.pid] = ties
    return found


def _channels(folder: str) -> dict[int, str]:
    found = {}
    for fd in os.listdir(f"{folder}/fd"):
        with contextlib.suppress(FileNotFoundError):
            if (name := os.readlink(f"{folder}/fd/{fd}")).startswith(("pipe:[", "socket:[")):
                found[int(fd)] = name
    return found


def _inode(name: str) -> int:
    return int(name[8:-1]) if name.startswith("socket") else -1


def _rows(path: str, inode_column: int) -> list[list[str]]:
    with contextlib.suppress(FileNotFoundError), open(path, errors="replace") as table:
        # A socket's path may hold a newline, and so make a row of any shape.
        return [row for line in table if len(row := line.split()) > inode_column and row[inode_column].isdecimal()]
    return []


def _network(folder: str) -> _Network:
    inet = {
        int(row[9]): (row[1].removeprefix(_MAPPED_IPV4), row[2].removeprefix(_MAPPED_IPV4), row[3])
        for kind in ("tcp", "tcp6", "udp", "udp6")
        for row in _rows(f"{folder}/net/{kind}", 9)
        if row[3] in ((_ESTABLISHED, _LISTENING) if "tcp" in kind else (_UNCONNECTED,))
    }
    streams = (row for row in _rows(f"{folder}/net/unix", 6) if row[4] != f"{socket.SOCK_DGRAM:04}")
    return _Network(inet, {int(row[6]): (row[3] == _ACCEPTS, " ".join(row[7:])) for row in streams})


def _connections(
    stat: proc.Stat,
    folder: str,
    files: dict[int, str],
    network: _Network,
    owners: dict[tuple[str, str], int],
    holders: Callable[[int], _Holders],
    ends: Mapping[peers.Descriptor, peers.Peer],
) -> Ties:
    links, ports, blind = set(), set(), False
    given: dict[int, bool] = {}  # whether the other end is open
    inputs: dict[str, float] = {}  # the open pipes that it was given to read, and when each was made
    served = {own.rpartition(":")[2] for own, _, state in network.inet.values() if state == _LISTENING}
    for fd, name in files.items():
        if name.startswith("pipe"):
            with contextlib.suppress(OSError):
                made_at, reads, is_open = _pipe(f"{folder}/fd/{fd}", name)
                if fd <= 2 or made_at <= stat.start + 1:
                    given[fd] = is_open
                    inputs |= {name: made_at} if fd > 2 and reads and is_open else {}
        elif entry := network.inet.get(_inode(name)):
            own, other, state = entry
            port = own.rpartition(":")[2]
            if state == _ESTABLISHED:
                links.add(Link(owners.get((other, own)), port in served))
            else:
                ports.add(f"port {int(port, 16)}")
        elif (local := network.unix.get(_inode(name))) and not _PLUMBING.search(local[1]):
            if local[0]:
                ports.add(local[1])
                continue
            if (stat.pid, fd) not in ends:
                blind |= fd not in (1, 2)
                continue
            peer, path, is_open = ends[stat.pid, fd]
            if not path and not local[1]:  # a pair names its maker as the peer
                if peer != stat.pid:
                    given[fd] = is_open
                    if fd > 2 and is_open and (maker := proc.stat(peer)) and not maker.ended:
                        links.add(Link(peer, False))
            elif is_open and (local[1] or fd > 2) and not _PLUMBING.search(path):  # not its output, to the journal
                links.add(Link(peer or None, bool(local[1])))
    if inputs:
        links |= {Link(pid, False) for pid in _makers(inputs, holders(stat.session))}
    cut = frozenset(fd for fd, is_open in given.items() if not is_open)
    return Ties(frozenset(links), frozenset(ports), cut, given.get(0, False), blind)


def _pipe(path: str, name: str) -> tuple[float, bool, bool]:
    """When it was made, in ticks, whether this is its reading end, and whether the other is open.

    Before Linux 6.15, a pipe that has been used looks younger than it is.
    """
    with contextlib.ExitStack() as undo:
        # By now the number may stand for a device, which must not be opened.
        undo.callback(os.close, handle := os.open(path, os.O_PATH))
        if os.readlink(held := f"/proc/self/fd/{handle}") != name:
            raise FileNotFoundError
        times, reads = os.fstat(handle), not os.lstat(path).st_mode & 0o200
        made_at = proc.ticks_now() - (time.time() - min(times.st_atime, times.st_ctime)) * proc.TICKS_PER_S
        # One more of the end that the process has changes nothing for it.
        undo.callback(os.close, end := os.open(held, (os.O_RDONLY if reads else os.O_WRONLY) | os.O_NONBLOCK))
        return made_at, reads, peers.is_open(end)


def _everyone() -> list[proc.Stat]:
    """The eldest first."""
    return sorted(filter(None, map(proc.stat, proc.pids())), key=lambda stat: stat.start)


def _holders(
    session: int, channels: Callable[[str], dict[int, str]], everyone: Callable[[], list[proc.Stat]]
) -> _Holders:
    found: _Holders = {}
    for stat in (stat for stat in everyone() if stat.session == session):
        with contextlib.suppress(OSError):
            for name in channels(f"/proc/{stat.pid}").values():
                found.setdefault(name, []).append(stat)
    return found


def _makers(pipes: dict[str, float], holders: _Holders) -> Iterator[int]:
    """Who has one of them and is older than it, such as a program whose fork server has died. Siblings are younger."""
    for name, made_at in pipes.items():
        for stat in holders.get(name, ()):
            if stat.start + 1 >= made_at:
                break
            yield stat.pid


def _local_connections(files: dict[int, str], network: _Network) -> Iterator[int]:
    """Yield the descriptors of local sockets that have, or had, another end."""
    for fd, name in files.items():
        if local := network.unix.get(_inode(name)):
            listens, path = local
            if not listens and not _PLUMBING.search(path):
                yield fd


def other_ends(descriptors: list[peers.Descriptor]) -> dict[peers.Descriptor, peers.Peer]:
    """Ask a child process for the peers of these sockets. One that it cannot examine is left out."""
    _askers[:] = [child for child in _askers if child.poll() is None]
    if not descriptors or len(_askers) >= _MOST_STUCK_ASKERS:
        return {}
    with open(libc.memfd_create("descriptors"), "w+b") as question:
        marshal.dump(descriptors, question)
        question.seek(0)
        try:
            child = spawn([sys.executable, "-I", "-S", peers.__file__], stdin=question, stdout=subprocess.PIPE)
        except OSError:
            return {}
    assert child.stdout
    # It is waited for only briefly, because its exit is what may hang.
    _askers.append(child)
    found: dict[peers.Descriptor, peers.Peer] = {}
    with child.stdout, contextlib.suppress(EOFError):
        answer = select.poll()
        answer.register(child.stdout, select.POLLIN)
        if answer.poll(_ANSWER_WITHIN_S * 1000):
            found = marshal.load(child.stdout)
    child.kill()
    with contextlib.suppress(subprocess.TimeoutExpired):
        child.wait(_EXIT_WITHIN_S)
    return found


def _with_work(ties: Ties, pid: int, earlier: Ties) -> Ties:
    written = re.search(rb"wchar: (\d+)", proc.read(f"/proc/{pid}/io"))
    cpu_clock = ~pid << 3 | 2  # as clock_getcpuclockid(3) makes it: all its threads, to the nanosecond
    # A child that came and went between two readings shows only here. Its writes are in wchar already.
    children_s = sum(map(int, proc.read(f"/proc/{pid}/stat").rpartition(b") ")[2].split()[13:15])) / proc.TICKS_PER_S
    effort = time.monotonic(), time.clock_gettime(cpu_clock) + children_s, int(written[1]) if written else 0
    if not earlier.effort:
        return replace(ties, has_worked=earlier.has_worked, effort=effort)
    elapsed_s, cpu_s, wrote = (now - then for now, then in zip(effort, earlier.effort, strict=True))
    busy = wrote > 0 or cpu_s > _IDLE_CPU_SHARE * max(elapsed_s, WINDOW_S)
    if elapsed_s < WINDOW_S and not busy:
        return replace(ties, busy=earlier.busy, has_worked=earlier.has_worked, effort=earlier.effort)
    return replace(ties, busy=busy, has_worked=busy or earlier.has_worked, effort=effort)
