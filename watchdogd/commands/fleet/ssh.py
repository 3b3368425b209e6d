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
_STDERR_BYTES = 4096
_GRACE_S = 1.0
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
    if not _DESTINATION.fullmatch(text):
        raise ValueError(f"{text!r} is not a host such as spark1, ada@10.0.0.2 or ssh://spark1:2222")
    return text


def command_line(host: str, remote: str, config_file: Path | None, timeout_s: float) -> list[str]:
    # The caller's own deadline comes first. This one ends an ssh whose caller was killed.
    options = (*_OPTIONS, f"ConnectTimeout={math.ceil(timeout_s) + 5}")
    config = ["-F", str(config_file)] if config_file else []
    return ["ssh", "-T", "-a", "-x", *config, *(f"-o{option}" for option in options), "--", host, remote]


class Ssh(asyncio.SubprocessProtocol):
    _transport: asyncio.SubprocessTransport

    def __init__(self) -> None:
        self._unread, self._stderr = bytearray(), b""
        self._news, self._exited = asyncio.Event(), asyncio.Event()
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
        """Its end."""
        return decode(self._stderr)

    @property
    def unread(self) -> str:
        """Its end."""
        return decode(bytes(self._unread[-_STDERR_BYTES:]))

    def send(self, data: bytes) -> None:
        cast(asyncio.WriteTransport, self._transport.get_pipe_transport(0)).write(data)

    async def read_until(self, mark: bytes) -> bytes:
        searched = 0
        while (end := self._unread.find(mark, searched)) < 0:
            if len(self._unread) > MOST_BYTES:
                raise Flooded
            if self._ended:
                raise Ended
            searched = max(0, len(self._unread) - len(mark))
            self._news.clear()
            await self._news.wait()
        data = bytes(self._unread[:end])
        del self._unread[: end + len(mark)]
        return data

    async def close(self) -> None:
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
        if fd == 2:
            self._stderr = (self._stderr + data)[-_STDERR_BYTES:]
        elif len(self._unread) <= MOST_BYTES:
            self._unread += data
            self._news.set()
        else:
            self._signal(signal.SIGTERM)  # what follows a gap must not be read as an answer
            cast(asyncio.ReadTransport, self._transport.get_pipe_transport(1)).close()

    def process_exited(self) -> None:
        self._signal(signal.SIGKILL)  # a ProxyCommand may outlive ssh, and hold its pipes
        self._exited.set()

    def connection_lost(self, exc: Exception | None) -> None:
        self._ended = True
        self._news.set()
