"""The daemon's end of one courier: the child process that writes a notice to a job's stderr (courier.py)."""

import asyncio
import contextlib
import itertools
import logging
import math
import socket
from collections.abc import Sequence
from functools import partial

from watchdogd.base import tasks
from watchdogd.base.children import module_command, spawn
from watchdogd.base.tasks import Latch
from watchdogd.base.workers import Busy, Workers
from watchdogd.daemon.incidents.notices import protocol
from watchdogd.host.model import Process
from watchdogd.host.roles import is_kernel

_COURIER = "watchdogd.daemon.incidents.notices.courier"
_REAP_EVERY_S = 0.25
log = logging.getLogger(__name__)


class CourierLink:
    """Starts a courier and follows its progress. If the courier gives up, every latch is set, so nobody waits on."""

    def __init__(
        self, starter: Workers, job: Sequence[Process], scripts: Sequence[Process], uid: int, is_stop: bool
    ) -> None:
        """Start it. `job` leads from the process to be told up to its job's root.

        `scripts` are the ancestors above that root which may own the job's stderr.
        """
        lineage = [*job, *scripts]
        self._loop = asyncio.get_running_loop()
        self._lineage = lineage
        self.process = lineage[0]
        self.uid = uid
        self.is_stop = is_stop
        self.kernel = next(filter(is_kernel, reversed(lineage)), None)
        # The process whose failure a notice must wait for. None if it can be written at once.
        self.stderr_owner: Process | None = None
        self.awaits_failure = False
        self.taken = Latch()  # the job may end now
        self.tried = Latch()  # it is written, or has to wait
        self.over = Latch()  # it has ended, or is to be killed
        identities = itertools.chain.from_iterable(process.stat.identity for process in lineage)
        kernel_pid = self.kernel.pid if self.kernel else 0
        command = module_command(_COURIER, uid, kernel_pid, len(job), *identities)
        self.gone = tasks.spawn(self._run(starter, command))

    def deliver(self, notice: str, at_once: bool) -> None:
        """Hand over the notice, to be written at once or else if the owner fails."""
        self.awaits_failure = not at_once
        when = protocol.AT_ONCE if at_once else protocol.IF_IT_FAILS
        with contextlib.suppress(OSError):
            self._channel.send(when + notice.encode())

    def call_off(self) -> None:
        self.over.set()

    async def _run(self, starter: Workers, command: list[str]) -> None:
        """Start the courier, give it its time, and then kill and reap it."""
        self._channel, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._channel.setblocking(False)
        try:
            with theirs:
                child = await starter.run(partial(spawn, command, stdin=theirs))
            self._loop.add_reader(self._channel.fileno(), self._read)
            await tasks.within(protocol.NOTICE_WITHIN_S, self.over)
            if self.awaits_failure:
                await tasks.within(protocol.FAILURE_WITHIN_S, self.over)
        except (OSError, Busy) as error:
            log.warning(f"Cannot start a courier to tell a job's owner: {error!r}.")
            return
        finally:
            self._close()
        child.kill()
        await tasks.until(lambda: child.poll() is not None, math.inf, _REAP_EVERY_S)

    def _read(self) -> None:
        """Take one message from the courier. protocol.py lists them."""
        try:
            word = self._channel.recv(16)
        except OSError:
            word = b""
        if word == protocol.TRIED:
            self.tried.set()
        elif word:
            self.stderr_owner = next((process for process in self._lineage if process.pid == int(word)), None)
            self.taken.set()
        else:
            self._close()

    def _close(self) -> None:
        if self._channel.fileno() >= 0:
            self._loop.remove_reader(self._channel.fileno())
            self._channel.close()
        for step in (self.taken, self.tried, self.over):
            step.set()
