"""The daemon's end of the shim's protocol, blocking and strict, for testing the shim by itself."""

import ctypes
import fcntl
import json
import os
import socket
import struct
from dataclasses import dataclass, field

from .worker import DEADLINE_S

ARTEFACTS = ["stacks.txt", "counters.json", "summary.json", "snapshot.pickle"]


@dataclass
class Dump:
    signal: int
    files: dict = field(default_factory=dict)
    missing: dict = field(default_factory=dict)

    @property
    def stacks(self):
        return self.files["stacks.txt"].decode()


class DaemonEnd:
    def __init__(self, runtime_dir):
        runtime_dir.mkdir(parents=True, exist_ok=True)
        self._path = runtime_dir / "shim.sock"
        self._peers = []
        self.listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        folder = os.open(runtime_dir, os.O_PATH)
        self.listener.bind(f"/proc/self/fd/{folder}/shim.sock")
        os.close(folder)
        self.listener.listen()
        self.listener.settimeout(DEADLINE_S)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._path.unlink()
        self.listener.close()
        for peer in self._peers:
            peer.close()

    def accept(self):
        self._peers.append(Peer(self.listener.accept()[0]))
        return self._peers[-1]


class Peer:
    """One connected shim, whose hello has been read."""

    def __init__(self, connection):
        self.connection = connection
        connection.settimeout(DEADLINE_S)
        self.pid = struct.unpack("3i", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))[0]
        self.seen = []
        self.hello = self.expect("hello")
        self._memfd = os.memfd_create("rescue", os.MFD_ALLOW_SEALING | os.MFD_CLOEXEC)
        os.ftruncate(self._memfd, 1 << 18)
        fcntl.fcntl(self._memfd, fcntl.F_ADD_SEALS, fcntl.F_SEAL_GROW | fcntl.F_SEAL_SHRINK)

    def close(self):
        self.connection.close()
        os.close(self._memfd)

    def send(self, message, *fds):
        socket.send_fds(self.connection, [json.dumps(message).encode()], fds)

    def expect(self, kind):
        """The next message of this type, or None once the shim hangs up. All are kept in `seen`."""
        while packet := self.connection.recv(4096):
            self.seen.append(json.loads(packet))
            if self.seen[-1]["type"] == kind:
                return self.seen[-1]
        return None

    def tgkill(self, signum):
        assert ctypes.CDLL(None).tgkill(self.pid, self.hello["tid"], signum) == 0

    def welcome(self):
        """Hand over the memfd, and return the rescue signal."""
        self.send({"type": "welcome"}, self._memfd)
        return self.expect("rescue")["signal"]

    def rescued_stacks(self):
        return os.pread(self._memfd, 1 << 18, 0).rstrip(b"\0").decode()

    def open_dump(self, full=True):
        """Ask for a dump, and return the channel as a file."""
        ours, theirs = socket.socketpair()
        with ours, theirs:
            self.send({"type": "dump", "full": full}, theirs.fileno())
            ours.settimeout(DEADLINE_S)
            return ours.makefile("rb")

    def dump(self, full=True, until="snapshot.pickle", send_signal=True):
        with self.open_dump(full) as channel:
            word, number = channel.readline().split()
            assert word == b"signal"
            dump = Dump(int(number))
            if dump.signal and send_signal:
                self.tgkill(dump.signal)
            for name in ARTEFACTS[: ARTEFACTS.index(until) + 1]:
                read_artefact(channel, name, dump)
            if until == ARTEFACTS[-1]:
                assert channel.read() == b"done\n"
            return dump


def read_artefact(channel, name, dump):
    data = b""
    while True:
        word, found, *rest = channel.readline().decode("ascii").removesuffix("\n").split(" ", 2)
        assert found == name
        if word == "data":
            assert 1 <= int(rest[0]) <= 1 << 20
            data += channel.read(int(rest[0]))
        elif word == "end":
            dump.files[name] = data
            return
        else:
            assert word == "missing" and not data
            dump.missing[name] = rest[0]
            return
