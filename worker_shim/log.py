"""Messages on stderr, and the guard that keeps the shim's failures out of the worker."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_STDERR_FD = 2
_MAX_REASON_CHARACTERS = 300  # A reason must fit on one line of the daemon's protocol.

_last_failure: dict[str, str] = {}


def say(message: str) -> None:
    """Write a line to stderr, without sys.stderr or logging, whose locks a stuck thread may hold."""
    line = f"worker_shim[{os.getpid()}]: {message}\n"
    with suppress(OSError):
        os.write(_STDERR_FD, line.encode(errors="backslashreplace"))


def describe(error: BaseException) -> str:
    """Describe an exception in one short line."""
    words = f"{type(error).__name__}: {error}".split()
    return " ".join(words)[:_MAX_REASON_CHARACTERS]


@contextmanager
def guarded(action: str) -> Iterator[None]:
    """Log an exception instead of raising it. Stay quiet if this action last failed in the same way."""
    try:
        yield
    except Exception as error:
        reason = describe(error)
        if _last_failure.get(action) != reason:
            _last_failure[action] = reason
            say(f"{action} failed: {reason}")
