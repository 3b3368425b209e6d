"""Messages that share stderr with the job."""

import contextlib
import os

from watchdogd import NAME
from watchdogd.base.text import printable

# As with env and timeout, these stay clear of the statuses that jobs use.
FAILED, NOT_RUNNABLE, NOT_FOUND = 125, 126, 127


def say(message: object) -> None:
    # The reader may have gone, and the job must still be ended.
    with contextlib.suppress(OSError):
        os.write(2, f"{NAME}: {printable(str(message))}\n".encode(errors="backslashreplace"))
