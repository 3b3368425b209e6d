"""The daemon's last way to get stacks: a spare signal whose handler writes to the daemon's memfd."""

from __future__ import annotations

import os
import signal

from .handlers import StackHandler, spare_signal


class Rescue:
    def __init__(self) -> None:
        self._handler: StackHandler | None = None

    def write_to(self, fd: int) -> int:
        """Take a copy of `fd` and return the signal. Call on the shim's thread, which the daemon aims at."""
        if self._handler is not None and self._handler.is_installed():
            self._handler.redirect(os.dup(fd))
        else:
            self._handler = StackHandler(spare_signal(), os.dup(fd), all_threads=True)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [self._handler.signum])
        return self._handler.signum

    def mute(self) -> None:
        """Let go of the memfd. The handler stays, since the signal's default action is to kill."""
        if self._handler is not None:
            self._handler.redirect(os.open(os.devnull, os.O_WRONLY))
