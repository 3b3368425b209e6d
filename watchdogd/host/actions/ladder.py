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

# A process that outlives SIGKILL by this long is taken to be stuck in the kernel or the driver.
UNKILLABLE_AFTER_S = 10.0
_LOOK_EVERY_S = 1.0  # after SIGKILL, so that one process that will not go does not shield a new child
Find = Callable[[], Iterable[proc.Stat]]


class Ladder:
    """Ends the processes that `find` returns. It asks before each step and at the end, since they may have forked."""

    def __init__(self, signaller: Signaller, find: Find) -> None:
        self._loop = asyncio.get_running_loop()
        self._signaller = signaller
        self._find = find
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
        """End the processes, and return those that outlive SIGKILL. With no grace period there is no SIGTERM."""
        if grace_s:
            survivors = await self._signal_and_wait(signal.SIGTERM, grace_s, grace_s, self.grace_over)
            if not survivors:
                return []
        self.grace_over.set()
        return await self._signal_and_wait(signal.SIGKILL, kill_wait_s, _LOOK_EVERY_S, Latch())

    async def _signal_and_wait(
        self, number: signal.Signals, wait_s: float, look_every_s: float, cut_short: asyncio.Future[None]
    ) -> list[proc.Stat]:
        """Signal each process once, and wait for all to end. Return those that still run when the wait is over."""
        deadline = time.monotonic() + wait_s
        while True:
            running = [stat for stat in self._find() if proc.is_running(*stat.identity)]
            now = time.monotonic()
            if not running or cut_short.done() or now >= deadline:
                return running
            for stat in running:
                self._send_once(stat, number)
            next_look = min(deadline, now + look_every_s)
            for stat in running:
                if not await self._wait_for_exit(stat, next_look, cut_short):
                    break

    def _send_once(self, stat: proc.Stat, number: signal.Signals) -> None:
        if self.sent.get(stat.identity) == number:
            return
        if self._signaller.send(stat, number, signal.SIGCONT):  # a stopped process cannot act on SIGTERM
            self.sent[stat.identity] = number

    async def _wait_for_exit(self, stat: proc.Stat, deadline: float, cut_short: asyncio.Future[None]) -> bool:
        """Wait for a process to end, and return whether it was seen to."""
        ended = Latch()
        pidfd = open_pidfd(stat)
        with contextlib.ExitStack() as undo:
            if pidfd is not None:
                undo.callback(os.close, pidfd)
                self._loop.add_reader(pidfd, ended.set)
                undo.callback(self._loop.remove_reader, pidfd)
            elif not proc.is_running(*stat.identity):
                return True
            await tasks.within(deadline - time.monotonic(), ended, cut_short)
        return ended.done()


def end_now(
    signaller: Signaller, find: Find, grace_s: float, kill_wait_s: float = UNKILLABLE_AFTER_S
) -> tuple[dict[proc.Identity, signal.Signals], list[proc.Stat]]:
    """End processes from a command, which may block. Return the last signal to each, and the survivors."""

    async def run_ladder() -> tuple[dict[proc.Identity, signal.Signals], list[proc.Stat]]:
        ladder = Ladder(signaller, find)
        survivors = await ladder.run(grace_s, kill_wait_s)
        return ladder.sent, survivors

    # Not asyncio.run(), which would take over the command's handling of Ctrl-C.
    with contextlib.closing(asyncio.new_event_loop()) as loop:
        return loop.run_until_complete(run_ladder())
