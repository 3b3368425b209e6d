"""Atomic writes, and descriptors that the worker may close behind the shim's back."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO


@contextmanager
def atomic_write(path: str) -> Iterator[BinaryIO]:
    """Replace a file so that readers see the old content or all of the new. The umask sets its mode, for collectors."""
    folder, name = os.path.split(path)
    os.makedirs(folder, exist_ok=True)
    partial = os.path.join(folder, f".{name}.{os.getpid()}.tmp")
    with suppress(FileNotFoundError):
        os.unlink(partial)
    try:
        with open(partial, "xb") as file:
            yield file
        os.replace(partial, path)
    except BaseException:
        with suppress(OSError):
            os.unlink(partial)
        raise


class Descriptor:
    """A descriptor's number with the identity of its file.

    A worker that daemonises closes every descriptor and then reuses the numbers. The shim must not
    read, write or close those.
    """

    def __init__(self, number: int) -> None:
        self.number = number
        self._identity = os.fstat(number)

    def is_intact(self) -> bool:
        """Check that the number still refers to the same file."""
        try:
            return os.path.samestat(os.fstat(self.number), self._identity)
        except OSError:
            return False
