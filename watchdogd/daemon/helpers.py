"""Keeps the guardian and the tracer running. No call is held unless both are."""

import contextlib
import logging
import marshal
import socket
import subprocess
from collections.abc import Callable
from typing import Any

from watchdogd.actions.release import release_held
from watchdogd.actions.tracer import MAX_MESSAGE
from watchdogd.children import module_command, spawn
from watchdogd.daemon.context import Context
from watchdogd.loop import Workers

_RESTART_AFTER_S = 0.5
log = logging.getLogger(__name__)


class _Helper:
    """A child with a channel, on which its first message says that it is ready."""

    name = ""

    def __init__(self, context: Context, starter: Workers) -> None:
        self._context, self._starter = context, starter
        self._child: subprocess.Popen[bytes] | None = None
        self._channel: socket.socket | None = None
        self._closed = False
        self.ready = False
        self._start()

    @property
    def pid(self) -> int | None:
        return self._child.pid if self._child else None

    def close(self) -> None:
        self._closed, self.ready = True, False
        if self._channel:
            self._channel.close()
        if self._child:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._child.wait(1)

    def _spawn(self, channel: int) -> "subprocess.Popen[bytes]":
        raise NotImplementedError

    def _receive(self, message: bytes) -> None:
        pass

    def _send(self, message: bytes) -> None:
        if self._channel:
            with contextlib.suppress(OSError):
                self._channel.send(message)

    def _start(self) -> None:
        def work() -> socket.socket:
            if self._child:
                self._child.wait()
            ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
            with theirs:
                try:
                    self._child = self._spawn(theirs.fileno())
                except OSError as error:
                    log.warning(f"Cannot start the {self.name}: {error}.")
            ours.setblocking(False)
            return ours

        def started(channel: socket.socket) -> None:
            self._channel = channel
            self._context.loop.watch(channel.fileno(), self._read)

        if not self._closed:
            self._starter.submit(work, started)

    def _read(self) -> None:
        assert self._channel
        try:
            message = self._channel.recv(MAX_MESSAGE)
        except OSError:
            message = b""
        if message:
            was_ready, self.ready = self.ready, True
            if was_ready:
                self._receive(message)
            return
        log.warning(f"The {self.name} has ended, and is being started again. The gate is open meanwhile.")
        self.ready = False
        self._context.loop.unwatch(self._channel.fileno())
        self._channel.close()
        self._channel = None
        if ledger := self._context.ledger:
            ledger.shared.lease_until_ns = 0
            # More than once: its channel closes before its tracees are detached.
            for delay_s in (0, 0.05, _RESTART_AFTER_S - 0.1):
                self._context.loop.later(delay_s, lambda: release_held(ledger.maps["holds"]))
        self._context.loop.later(_RESTART_AFTER_S, self._start)


class Guardian(_Helper):
    name = "guardian"

    def beat(self) -> None:
        self._send(b".")

    def close(self) -> None:
        self._send(b"q")
        super().close()

    def _spawn(self, channel: int) -> "subprocess.Popen[bytes]":
        ledger = self._context.ledger
        fds = [ledger.maps["holds"].fd] if ledger else []
        command = module_command("watchdogd.actions.guardian", self._context.config.runtime_dir, *fds or [-1])
        return spawn(command, stdin=channel, stdout=channel, pass_fds=fds)


class Tracer(_Helper):
    name = "tracer"

    def __init__(self, context: Context, starter: Workers, asked: Callable[[int, Any], None]) -> None:
        self._asked = asked
        super().__init__(context, starter)

    def answer(self, number: int, refused_tids: list[int]) -> None:
        self._send(marshal.dumps((number, refused_tids)))

    def escort(self, processes: list[tuple[int, int]]) -> None:
        self._send(marshal.dumps((0, processes)))

    def restart(self) -> None:
        if self._child and self.ready:
            self._child.kill()

    def _receive(self, message: bytes) -> None:
        self._asked(*marshal.loads(message))

    def _spawn(self, channel: int) -> "subprocess.Popen[bytes]":
        assert self._context.ledger
        maps = self._context.ledger.maps
        fds = [channel, *(maps[name].fd for name in ("shared", "hold_events", "holds", "calls"))]
        return spawn(module_command("watchdogd.actions.tracer", *fds), pass_fds=fds)
