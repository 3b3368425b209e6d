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
# The protocol's limits.
MAX_PACKET_BYTES = 4096
MAX_CHUNK_BYTES = 1 << 20
RESCUE_FILE_BYTES = 1 << 18
STRUCT_UCRED = struct.Struct("3i")


@dataclass
class Dump:
    signal: int
    files: dict = field(default_factory=dict)
    missing: dict = field(default_factory=dict)

    @property
    def stacks(self):
        return self.files["stacks.txt"].decode()


class DaemonEnd:
    """A listening shim.sock in `runtime_dir`."""

    def __init__(self, runtime_dir):
        runtime_dir.mkdir(parents=True, exist_ok=True)
        self._path = runtime_dir / "shim.sock"
        self._peers = []
        self.listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        folder = os.open(runtime_dir, os.O_PATH)
        self.listener.bind(f"/proc/self/fd/{folder}/shim.sock")  # The real path may not fit in sun_path.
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
        connection, _ = self.listener.accept()
        peer = Peer(connection)
        self._peers.append(peer)
        return peer


class Peer:
    """One connected shim, whose hello has been read."""

    def __init__(self, connection):
        self.connection = connection
        connection.settimeout(DEADLINE_S)
        credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, STRUCT_UCRED.size)
        self.pid, _, _ = STRUCT_UCRED.unpack(credentials)
        self.seen = []
        self.hello = self.expect("hello")
        self._memfd = os.memfd_create("rescue", os.MFD_ALLOW_SEALING | os.MFD_CLOEXEC)
        os.ftruncate(self._memfd, RESCUE_FILE_BYTES)
        fcntl.fcntl(self._memfd, fcntl.F_ADD_SEALS, fcntl.F_SEAL_GROW | fcntl.F_SEAL_SHRINK)

    def close(self):
        self.connection.close()
        os.close(self._memfd)

    def send(self, message, *fds):
        socket.send_fds(self.connection, [json.dumps(message).encode()], fds)

    def expect(self, kind):
        """Return the next message of this type, or None once the shim hangs up. Keep every message in `seen`."""
        while packet := self.connection.recv(MAX_PACKET_BYTES):
            message = json.loads(packet)
            self.seen.append(message)
            if message["type"] == kind:
                return message
        return None

    def tgkill(self, signum):
        """Aim a signal at the shim's thread."""
        assert ctypes.CDLL(None).tgkill(self.pid, self.hello["tid"], signum) == 0

    def welcome(self):
        """Hand over the memfd, and return the rescue signal."""
        self.send({"type": "welcome"}, self._memfd)
        return self.expect("rescue")["signal"]

    def rescued_stacks(self):
        return os.pread(self._memfd, RESCUE_FILE_BYTES, 0).rstrip(b"\0").decode()

    def open_dump(self, full=True):
        """Ask for a dump, and return the channel as a file."""
        ours, theirs = socket.socketpair()
        with ours, theirs:
            self.send({"type": "dump", "full": full}, theirs.fileno())
            ours.settimeout(DEADLINE_S)
            return ours.makefile("rb")

    def dump(self, full=True, until="snapshot.pickle", send_signal=True):
        """Ask for a dump, and read its files up to and including `until`."""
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
    """Read one file's records into `dump`, and check their framing."""
    data = b""
    while True:
        header = channel.readline().decode("ascii").removesuffix("\n")
        word, found_name, *rest = header.split(" ", 2)
        assert found_name == name
        if word == "data":
            length = int(rest[0])
            assert 1 <= length <= MAX_CHUNK_BYTES
            data += channel.read(length)
        elif word == "end":
            dump.files[name] = data
            return
        else:
            assert word == "missing"
            assert not data
            dump.missing[name] = rest[0]
            return
