"""The daemon's end of the tracer. It keeps one running, and no call is held while there is none.

A held call goes on from here to gate/gate.py, which takes it with `next_call`.
"""

import asyncio
import collections
import contextlib
import logging
import socket
import subprocess

from watchdogd.base import tasks
from watchdogd.base.children import spawn_standing
from watchdogd.base.tasks import Latch
from watchdogd.base.workers import Workers
from watchdogd.daemon.tracer.messages import MAX_BYTES, READY, Freeze, HeldCall, Reply, encode, from_tracer
from watchdogd.kernel.layout import Command, Hold
from watchdogd.kernel.ledger import Ledger

_RESTART_AFTER_S = 0.4  # short, since the gate is open meanwhile, but a tracer that cannot start must not spin
_SEND_AGAIN_S = 0.005  # when the channel is full
_EXIT_WITHIN_S = 1.0  # the tracer first finishes what it is in the middle of
log = logging.getLogger(__name__)


class TracerLink:
    """Gives the gate each held call, and takes verdicts and freezes to the tracer."""

    def __init__(self, ledger: Ledger | None) -> None:
        self._loop = asyncio.get_running_loop()
        self._ledger = ledger
        self._worker = Workers("tracer")
        self._child: subprocess.Popen[bytes] | None = None
        self._channel: socket.socket | None = None
        self._calls: collections.deque[HeldCall] = collections.deque()
        self._unsent: collections.deque[bytes] = collections.deque()
        self._arrived = Latch()
        self.unanswered: set[Hold] = set()
        self.ready = False
        tasks.spawn(self._keep_running())

    @property
    def pid(self) -> int | None:
        return self._child.pid if self._child else None

    async def next_call(self) -> HeldCall:
        if not self._calls:
            self._arrived = Latch()
            await self._arrived
        return self._calls.popleft()

    def answer(self, hold: Hold, refused: bool) -> None:
        self.unanswered.discard(hold)
        self.send(Reply(hold.tid, hold.time_ns, refused))

    def correct(self, hold: Hold, free_bytes: int, total_bytes: int) -> None:
        """Have these figures written over the driver's answer, and the thread let go."""
        self.unanswered.discard(hold)
        self.send(Reply(hold.tid, hold.time_ns, answer=(free_bytes, total_bytes)))

    def send(self, message: Reply | Freeze) -> None:
        self._unsent.append(encode(message))
        if len(self._unsent) == 1:
            self._flush()

    def _flush(self) -> None:
        """Send what waits. A verdict must not be lost to a full channel, or its thread would be kept for minutes."""
        while self._unsent:
            try:
                if self._channel:
                    self._channel.send(self._unsent[0])
            except BlockingIOError:
                tasks.later(_SEND_AGAIN_S, self._flush)
                return
            except OSError:
                pass  # the tracer has ended, which lets its threads go
            self._unsent.popleft()

    def close(self) -> None:
        """End the tracer, once the loop has stopped."""
        if self._channel:
            self._channel.close()
        if self._child:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._child.wait(_EXIT_WITHIN_S)

    async def _keep_running(self) -> None:
        while True:
            try:
                channel = await self._worker.run(self._start)
                await self._listen(channel)
                log.warning("The tracer has ended, and is being started again. The gate is open meanwhile.")
            except Exception as error:
                log.warning(f"Cannot start the tracer: {error!r}.")
            self._open_the_gate()
            await asyncio.sleep(_RESTART_AFTER_S)

    def _open_the_gate(self) -> None:
        """Let go the calls that wait in the probe, and record that the kernel has let go those that were parked."""
        if self._ledger:
            self._ledger.shared.lease_until_ns = 0
            for hold in self.unanswered:
                self._ledger.command_call(Command.LET_GO, hold)

    def _start(self) -> socket.socket:
        """Start a tracer, once the last has ended, and return our end of its channel. It blocks."""
        if self._child:
            self._child.wait()
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs, ours:
            fds = [theirs.fileno()]
            if self._ledger:
                fds += [self._ledger.maps[name].fd for name in ("shared", "hold_events", "calls")]
                fds.append(self._ledger.programs.fds["on_command"])
            # It needs only the standard library, and whatever site-packages would run is locked in memory with it.
            self._child = spawn_standing("watchdogd.daemon.tracer.main", *fds, pass_fds=fds)
            ours.setblocking(False)
            return ours.dup()

    async def _listen(self, channel: socket.socket) -> None:
        """Take the tracer's messages until it ends."""
        closed = Latch()
        with channel:
            self._loop.add_reader(channel.fileno(), self._read, channel, closed)
            self._channel = channel
            await closed
            self._channel = None
            self._loop.remove_reader(channel.fileno())

    def _read(self, channel: socket.socket, closed: Latch) -> None:
        try:
            message = channel.recv(MAX_BYTES)
        except OSError:
            message = b""
        if not message:
            self.ready = False
            closed.set()
        elif message == READY:
            self.ready = True
        else:
            call = from_tracer(message)
            self.unanswered.add(call.hold)
            self._calls.append(call)
            self._arrived.set()
