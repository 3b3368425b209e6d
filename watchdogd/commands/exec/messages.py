"""The messages and exit statuses of `exec` itself, which share stderr and the status with the job."""

import contextlib
import os

from watchdogd import NAME
from watchdogd.base.text import printable

# These are the statuses of `env` and `timeout`, which stay clear of those that jobs use.
FAILED = 125
NOT_RUNNABLE = 126
NOT_FOUND = 127
# A shell reports a death by signal as this plus the signal's number.
SIGNAL_STATUS_BASE = 128

STDERR = 2


def say(message: object) -> None:
    """Write one line to stderr. Ignore a reader that has gone, since the job must still be ended."""
    line = f"{NAME}: {printable(str(message))}\n"
    with contextlib.suppress(OSError):
        os.write(STDERR, line.encode(errors="backslashreplace"))
