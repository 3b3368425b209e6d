"""One run of the user's `ssh`, which cannot prompt, and whose output is bounded."""

import asyncio
import contextlib
import math
import os
import re
import signal
from pathlib import Path
from typing import cast

from watchdogd.base.text import decode
from watchdogd.base.units import MIB

# Enough for thousands of incidents, at a few KiB each. A host keeps 200 by default.
MOST_BYTES = 16 * MIB
_TAIL_BYTES = 4096  # of output that is kept to explain a failure
_GRACE_S = 1.0  # for ssh to exit after each signal
# ssh's own timeout comes this long after ours. It only ends an ssh whose caller was killed.
_CONNECT_MARGIN_S = 5
_STDIN = 0
_STDOUT = 1
_STDERR = 2
# Before OpenSSH 9.6, a name goes unquoted into a ProxyCommand's shell. So only a name's own characters pass.
_DESTINATION = re.compile(r"(ssh://)?(\w[\w.@+-]*@)?[\w:\[][\w.:%+\[\]-]*")
# What a config asks of an interactive login would get in the way. A shared connection is used, but never started:
# ending it would end the user's other sessions.
_OPTIONS = ("BatchMode=yes", "RemoteCommand=none", "ClearAllForwardings=yes", "ControlMaster=no")


class Ended(Exception):
    """ssh has exited."""


class Flooded(Exception):
    """The host has sent more than MOST_BYTES."""


def destination(text: str) -> str:
    """Check that a text names a host, and cannot be taken for an option or for shell code."""
    if not _DESTINATION.fullmatch(text):
        raise ValueError(f"{text!r} is not a host such as spark1, ada@10.0.0.2 or ssh://spark1:2222")
    return text


def command_line(host: str, remote: str, config_file: Path | None, timeout_s: float) -> list[str]:
    command = ["ssh", "-T", "-a", "-x"]  # no terminal, and no forwarding of the agent or of X11
    if config_file:
        command += ["-F", str(config_file)]
    command += [f"-o{option}" for option in _OPTIONS]
    command.append(f"-oConnectTimeout={math.ceil(timeout_s) + _CONNECT_MARGIN_S}")
    return [*command, "--", host, remote]


class Ssh(asyncio.SubprocessProtocol):
    """A running ssh, in a session of its own. asyncio calls the last four methods."""

    _transport: asyncio.SubprocessTransport

    def __init__(self) -> None:
        self._unread = bytearray()
        self._stderr = b""
        self._changed = asyncio.Event()  # more output has come, or its end
        self._exited = asyncio.Event()
        self._ended = False

    @classmethod
    async def start(cls, command: list[str]) -> "Ssh":
        # BatchMode does not reach a jump host's ssh. With no terminal and no askpass, that cannot prompt either.
        env = os.environ | {"SSH_ASKPASS_REQUIRE": "never"}
        _, ssh = await asyncio.get_running_loop().subprocess_exec(cls, *command, env=env, start_new_session=True)
        return ssh

    @property
    def exit_status(self) -> int | None:
        return self._transport.get_returncode()

    @property
    def stderr(self) -> str:
        """The end of ssh's messages."""
        return decode(self._stderr)

    @property
    def unread(self) -> str:
        """The end of the output that has not been read."""
        return decode(bytes(self._unread[-_TAIL_BYTES:]))

    def send(self, data: bytes) -> None:
        cast(asyncio.WriteTransport, self._transport.get_pipe_transport(_STDIN)).write(data)

    async def read_until(self, mark: bytes) -> bytes:
        """Return the output before the next mark, and drop the mark. Raise Ended or Flooded if none will come."""
        searched = 0
        while (end := self._unread.find(mark, searched)) < 0:
            if len(self._unread) > MOST_BYTES:
                raise Flooded
            if self._ended:
                raise Ended
            searched = max(0, len(self._unread) - len(mark))
            self._changed.clear()
            await self._changed.wait()
        data = bytes(self._unread[:end])
        del self._unread[: end + len(mark)]
        return data

    async def close(self) -> None:
        """End ssh and whatever it started."""
        for number in (signal.SIGTERM, signal.SIGKILL):
            if not self._exited.is_set():
                self._signal(number)
                with contextlib.suppress(asyncio.TimeoutError):
                    await asyncio.wait_for(self._exited.wait(), _GRACE_S)
        self._transport.close()

    def _signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._transport.get_pid(), number)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.SubprocessTransport, transport)

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        if fd == _STDERR:
            self._stderr = (self._stderr + data)[-_TAIL_BYTES:]
        elif len(self._unread) <= MOST_BYTES:
            self._unread += data
            self._changed.set()
        else:
            self._signal(signal.SIGTERM)  # what follows a gap must not be read as an answer
            cast(asyncio.ReadTransport, self._transport.get_pipe_transport(_STDOUT)).close()

    def process_exited(self) -> None:
        self._signal(signal.SIGKILL)  # a ProxyCommand may outlive ssh, and hold its pipes
        self._exited.set()

    def connection_lost(self, exc: Exception | None) -> None:
        self._ended = True
        self._changed.set()
