"""Messages on stderr, and the guard that keeps the shim's failures out of the worker."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

_last_failure: dict[str, str] = {}


def say(message: str) -> None:
    # Not sys.stderr or logging: a stuck thread may hold their locks.
    with suppress(OSError):
        os.write(2, f"worker_shim[{os.getpid()}]: {message}\n".encode(errors="backslashreplace"))


def describe(error: BaseException) -> str:
    """One bounded line."""
    return " ".join(f"{type(error).__name__}: {error}".split())[:300]


@contextmanager
def guarded(action: str) -> Iterator[None]:
    """Report an exception instead of raising it, unless this action last failed in the same way."""
    try:
        yield
    except Exception as error:
        reason = describe(error)
        if _last_failure.get(action) != reason:
            _last_failure[action] = reason
            say(f"{action} failed: {reason}")
