"""The host's end of the conversation with files/agent.py."""

import contextlib
import itertools
import json
import re
import signal
import socket
import threading
from collections.abc import Callable


class GuestError(Exception):
    pass


class GuestTimeout(GuestError):
    """The guest is running, but did not get there in time."""


class GuestDown(GuestError):
    """The guest has reset or lost power."""


class Process:
    """A command in the guest. Its output so far can be read at any time, even after the guest has gone."""

    def __init__(self, channel: "Channel", key: int, command: str) -> None:
        self.command = command
        # As in subprocess: None while it runs, and minus the signal's number if one ended it.
        self.status: int | None = None
        self._channel = channel
        self._key = key
        self._pid = 0
        self._output = {"stdout": bytearray(), "stderr": bytearray()}
        self._searched = 0

    @property
    def pid(self) -> int:
        """The shell's, which is the program's when the command is a single one or ends in `exec`."""
        self._wait_until(lambda: self._pid, 60, "start")
        return self._pid

    @property
    def stdout(self) -> str:
        return self._output["stdout"].decode(errors="replace")

    @property
    def stderr(self) -> str:
        return self._output["stderr"].decode(errors="replace")

    def __str__(self) -> str:
        return f"`{self.command}` (status {self.status})\nstdout: {self.stdout}\nstderr: {self.stderr}"

    def wait(self, timeout_s: float = 120) -> int:
        self._wait_until(lambda: self.status is not None, timeout_s, "end")
        return self.status

    def expect(self, pattern: str, timeout_s: float = 120) -> re.Match[str]:
        """Waits for a match in the whole lines of stdout that follow the previous match."""
        regex = re.compile(pattern, re.MULTILINE)

        def search() -> re.Match[str] | None:
            text = self.stdout
            return regex.search(text, self._searched, text.rfind("\n") + 1)

        self._wait_until(lambda: search() or self.status is not None, timeout_s, f"print {pattern!r}")
        match = search()
        if not match:
            raise GuestError(f"ended without printing {pattern!r}: {self}")
        self._searched = match.end()
        return match

    def write(self, text: str) -> None:
        self._channel.send("write", self._key, data=text.encode().decode("latin-1"))

    def close_input(self) -> None:
        self._channel.send("close_input", self._key)

    def kill(self, number: int = signal.SIGKILL, *, group: bool = False) -> None:
        self._channel.send("kill", self._key, number=number, group=group)

    def receive(self, message: dict) -> None:
        for stream, data in self._output.items():
            data += message.get(stream, "").encode("latin-1")
        self._pid = message.get("pid", self._pid)
        self.status = message.get("status", self.status)

    def _wait_until(self, done: Callable[[], object], timeout_s: float, goal: str) -> None:
        channel = self._channel
        with channel.changed:
            channel.changed.wait_for(lambda: done() or channel.closed, timeout_s)
            if done():
                return
            if channel.closed:
                raise GuestDown(f"the guest went down before this could {goal}: {self}")
            raise GuestTimeout(f"did not {goal} within {timeout_s} s: {self}")


class Channel:
    def __init__(self, port: socket.socket) -> None:
        self.changed = threading.Condition()
        self.closed = False
        # The agent announces itself as the end of command 0.
        self.boot = Process(self, 0, "boot")
        self._processes = {0: self.boot}
        self._keys = itertools.count(1)
        self._port = port
        self._sending = threading.Lock()
        threading.Thread(target=self._read, name="guest-channel", daemon=True).start()

    def start(self, command: str) -> Process:
        return self._request("start", command, command=command)

    def ping(self) -> Process:
        return self._request("ping", "ping")

    def send(self, action: str, key: int, **arguments: object) -> None:
        line = json.dumps({"action": action, "id": key, **arguments}) + "\n"
        # A guest that has gone is reported by the wait that follows.
        with self._sending, contextlib.suppress(ConnectionError):
            self._port.sendall(line.encode())

    def _request(self, action: str, title: str, **arguments: object) -> Process:
        key = next(self._keys)
        process = self._processes[key] = Process(self, key, title)
        self.send(action, key, **arguments)
        return process

    def _read(self) -> None:
        with contextlib.suppress(ConnectionError), self._port.makefile("rb") as lines:
            for line in lines:
                # A power cut can tear the last line.
                if line.endswith(b"\n"):
                    message = json.loads(line)
                    with self.changed:
                        self._processes[message["id"]].receive(message)
                        self.changed.notify_all()
        with self.changed:
            self.closed = True
            self.changed.notify_all()
