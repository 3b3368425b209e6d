"""The one way in which processes are ended: SIGTERM, a grace period, and SIGKILL."""

import asyncio
import contextlib
import os
import signal
import time
from collections.abc import Callable, Iterable

from watchdogd.base import proc, tasks
from watchdogd.base.tasks import Latch
from watchdogd.host.actions.signals import Signaller, open_pidfd

UNKILLABLE_AFTER_S = 10.0
_LOOK_EVERY_S = 1.0  # after SIGKILL, so that one process that will not go does not shield a newcomer
Find = Callable[[], Iterable[proc.Stat]]


class Ladder:
    """`find` says whom to end. It is asked again before SIGKILL and before the end, since they may have forked."""

    def __init__(self, signaller: Signaller, find: Find) -> None:
        self._loop = asyncio.get_running_loop()
        self._signaller, self._find = signaller, find
        self.sent: dict[proc.Identity, signal.Signals] = {}  # the last signal to each
        self.grace_over = Latch()

    def skip_grace_period(self) -> None:
        self.grace_over.set()

    def interrupt(self, stat: proc.Stat) -> bool:
        """Send SIGINT ahead of the other signals, and return whether it arrived. It counts as a part of the ending."""
        if not self._signaller.send(stat, signal.SIGINT):
            return False
        self.sent[stat.identity] = signal.SIGINT
        return True

    async def run(self, grace_s: float, kill_wait_s: float = UNKILLABLE_AFTER_S) -> list[proc.Stat]:
        """Returns those that outlive SIGKILL. With no grace period there is no SIGTERM."""
        if grace_s and not await self._step(signal.SIGTERM, grace_s, grace_s, self.grace_over):
            return []
        self.grace_over.set()
        return await self._step(signal.SIGKILL, kill_wait_s, _LOOK_EVERY_S, Latch())

    async def _step(
        self, number: signal.Signals, for_s: float, every_s: float, cut: asyncio.Future[None]
    ) -> list[proc.Stat]:
        deadline = time.monotonic() + for_s
        while left := [stat for stat in self._find() if proc.is_running(*stat.identity)]:
            if cut.done() or (now := time.monotonic()) >= deadline:
                break
            for stat in left:
                if self.sent.get(stat.identity) != number and self._signaller.send(stat, number, signal.SIGCONT):
                    self.sent[stat.identity] = number
            for stat in left:
                if not await self._has_ended(stat, min(deadline, now + every_s), cut):
                    break
        return left

    async def _has_ended(self, stat: proc.Stat, deadline: float, cut: asyncio.Future[None]) -> bool:
        ended = Latch()
        with contextlib.ExitStack() as undo:
            if (pidfd := open_pidfd(stat)) is not None:
                undo.callback(os.close, pidfd)
                self._loop.add_reader(pidfd, ended.set)
                undo.callback(self._loop.remove_reader, pidfd)
            elif not proc.is_running(*stat.identity):
                return True
            await tasks.within(deadline - time.monotonic(), ended, cut)
        return ended.done()


def end_now(
    signaller: Signaller, find: Find, grace_s: float, kill_wait_s: float = UNKILLABLE_AFTER_S
) -> tuple[dict[proc.Identity, signal.Signals], list[proc.Stat]]:
    """The ladder for a command, which may block. Returns the last signal to each, and the survivors."""

    async def climb() -> tuple[dict[proc.Identity, signal.Signals], list[proc.Stat]]:
        ladder = Ladder(signaller, find)
        survivors = await ladder.run(grace_s, kill_wait_s)
        return ladder.sent, survivors

    # Not asyncio.run(), which would take over the command's handling of Ctrl-C.
    with contextlib.closing(asyncio.new_event_loop()) as loop:
        return loop.run_until_complete(climb())
