"""The dump signal: its handler, noticing a plain kill, and receiving the daemon's."""

from __future__ import annotations

import os
import signal
import time

from .handlers import StackHandler
from .stack_file import StackFile

_DAEMON_SIGNAL_WAIT_S = 1.0
_SETTLE_S = 0.05


class Trigger:
    def __init__(self, signum: int, trace_dir: str | None) -> None:
        self._trace_dir = trace_dir
        self.file = StackFile(trace_dir)
        self._handler = StackHandler(signum, self.file.open())
        self._seen_offset = 0

    def reopen(self) -> None:
        """Give the handler a file of this process's own."""
        self.file = StackFile(self._trace_dir)
        self._seen_offset = 0
        try:
            fd = self.file.open()
        except OSError:
            self._handler.redirect(os.open(os.devnull, os.O_WRONLY))  # Not into the parent's file.
            raise
        self._handler.redirect(fd)

    def has_fired(self) -> bool:
        """Whether the handler has run since the last call. Its only trace is the file's offset."""
        if not self._handler.output.is_intact():
            self.reopen()
        if self._offset() == self._seen_offset:
            return False
        # The handler makes many small writes, and one signal must count once.
        for _ in range(10):
            self._seen_offset = self._offset()
            time.sleep(_SETTLE_S)
            if self._offset() == self._seen_offset:
                break
        return True

    def offer(self) -> int:
        """The signal that the daemon may send now, or 0 if the application has a use for it."""
        if self._handler.chains or not self._handler.is_installed():
            return 0
        signal.sigtimedwait([self._handler.signum], 0)  # One that came too late for the last dump.
        return self._handler.signum

    def receive(self) -> None:
        """Take the signal that the daemon aims at the shim's thread.

        That thread blocks it, so no handler runs: a late one starts no second dump, and it cannot reach
        a handler that the application set after offer().
        """
        signal.sigtimedwait([self._handler.signum], _DAEMON_SIGNAL_WAIT_S)

    def _offset(self) -> int:
        return os.lseek(self._handler.output.number, 0, os.SEEK_CUR)
