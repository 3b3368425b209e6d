"""Tells a signal sent to the supervisor alone from one that the job has had too.

The receiver cannot tell kill from killpg. So an idle process in the same group collects what the group is sent.
"""

import os
import signal

from watchdogd.base import libc
from watchdogd.commands.exec import forks
from watchdogd.commands.exec.forks import Line

# systemd and `timeout` signal the main process first, and the rest just after.
_SAME_SIGNAL_WITHIN_S = 0.05
_ANSWER_WITHIN_S = 2.0


class GroupSignalDetector:
    def __init__(self, *not_its_own: Line) -> None:
        self.pid, self._line = forks.fork("gpu-job-witness", _serve, *not_its_own)

    def also_had(self, number: int) -> bool:
        for _ in self._line.waiting():
            pass  # answers that came too late
        self._line.send(number)
        return self._line.receive(_ANSWER_WITHIN_S) == number

    def close(self) -> None:
        self._line.close()


def _serve(line: Line) -> None:
    libc.prctl(libc.PR_SET_PDEATHSIG, signal.SIGKILL)
    forks.drop_streams()
    os.close(2)
    while number := line.receive():
        line.send(number if signal.sigtimedwait([number], _SAME_SIGNAL_WITHIN_S) else 0)
