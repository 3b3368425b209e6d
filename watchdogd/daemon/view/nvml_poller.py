"""The daemon's standing NVML helper, which it asks from a thread."""

import contextlib
import os
import subprocess

from watchdogd.base.children import spawn_standing
from watchdogd.host.sensors.nvml import HELPER, Reading, decode
from watchdogd.host.sensors.poller import Poller

# After a failure, the wait before the next question doubles from the first of these to the second.
_FIRST_RETRY_S = 1.0
_LONGEST_RETRY_S = 120.0


class NvmlPoller(Poller[Reading]):
    """Keeps a helper running between questions, and remembers its last answer."""

    def __init__(self) -> None:
        super().__init__("nvml", self._ask_helper)
        self._helper: subprocess.Popen[bytes] | None = None
        self._retry_s = _FIRST_RETRY_S
        self.reading = Reading(error="it has not answered yet")
        self.failures = 0  # in a row

    @property
    def helper_pid(self) -> int | None:
        return self._helper.pid if self._helper else None

    def is_due(self, now: float, age_s: float) -> bool:
        if self.reading.error:
            age_s = max(age_s, self._retry_s)
        return super().is_due(now, age_s)

    async def ask(self) -> Reading:
        self.reading = await super().ask()
        if self.reading.error:
            self._retry_s = min(2 * self._retry_s, _LONGEST_RETRY_S)
            self.failures += 1
        else:
            self._retry_s = _FIRST_RETRY_S
            self.failures = 0
        return self.reading

    def dismiss_helper(self) -> None:
        """End the helper once it has answered what it was asked. The next question starts another."""
        if self._helper:
            self._worker.submit(self._end_helper)

    def close(self) -> None:
        if helper := self._helper:
            helper.kill()

    def _ask_helper(self) -> Reading:
        """Get one reading, starting the helper if need be. This blocks, and runs on the poller's thread."""
        try:
            helper = self._helper or spawn_standing(HELPER, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        except OSError as error:
            return Reading(error=f"its helper cannot start: {error}")
        self._helper = helper
        assert helper.stdin and helper.stdout
        with contextlib.suppress(BrokenPipeError):
            os.write(helper.stdin.fileno(), b"\n")
        reading = decode(helper.stdout.readline())
        if reading.error:
            self._end_helper()
        return reading

    def _end_helper(self) -> None:
        if helper := self._helper:
            helper.kill()
            helper.communicate()
            self._helper = None
