"""SIGTERM, a grace period, SIGKILL, and a report of who would not go."""

import os
import signal
from collections.abc import Callable, Iterable
from functools import partial

from watchdogd.actions.signals import Signaller, open_pidfd
from watchdogd.loop import Loop
from watchdogd.model import Process

UNKILLABLE_AFTER_S = 10.0


class Termination:
    """`targets` is asked again before SIGKILL and before the end, since they may have forked meanwhile."""

    def __init__(
        self,
        loop: Loop,
        signaller: Signaller,
        targets: Callable[[], Iterable[Process]],
        ended: Callable[[], object],
        stuck: Callable[[list[Process]], object],
    ) -> None:
        self._loop, self._signaller = loop, signaller
        self._targets, self._ended, self._stuck = targets, ended, stuck
        self._waiting: dict[Process, int] = {}
        self.signalled: list[Process] = []
        self.killed = False

    def start(self, grace_s: float) -> None:
        if not grace_s:
            self.kill()
        else:
            self._signal_newcomers()
            self._loop.later(grace_s, self.kill)
        if not self._waiting:
            self._ended()

    def kill(self) -> None:
        if self.killed or (self.signalled and not self._waiting):
            return
        self.killed = True
        for process in self._waiting:
            self._signaller.send(process.stat, signal.SIGKILL)
        self._signal_newcomers()
        self._loop.later(UNKILLABLE_AFTER_S, lambda: self._waiting and self._stuck(list(self._waiting)))

    def _signal_newcomers(self) -> None:
        numbers = (signal.SIGKILL,) if self.killed else (signal.SIGTERM, signal.SIGCONT)
        known = set(self.signalled)
        for process in self._targets():
            if process not in known and (pidfd := open_pidfd(process.stat)) is not None:
                if not self._signaller.send(process.stat, *numbers) and not self._signaller.may_signal(process.pid):
                    os.close(pidfd)
                    continue
                self.signalled.append(process)
                self._waiting[process] = pidfd
                self._loop.watch(pidfd, partial(self._gone, process))

    def _gone(self, process: Process) -> None:
        pidfd = self._waiting.pop(process)
        self._loop.unwatch(pidfd)
        os.close(pidfd)
        if not self._waiting:
            self._signal_newcomers()
        if not self._waiting:
            self._ended()
