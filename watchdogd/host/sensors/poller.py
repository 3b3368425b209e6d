"""A reading that may hang in the driver, and so is taken on a thread and never waited for by the loop."""

import math
import time
from collections.abc import Callable
from typing import Generic, TypeVar

from watchdogd.base.workers import Workers

STALE_AFTER_S = 3.0
T = TypeVar("T")


class Poller(Generic[T]):
    def __init__(self, name: str, read: Callable[[], T]) -> None:
        self._worker, self._read = Workers(name), read
        self._asked_at: float | None = None
        self.answered_at = -math.inf

    def stale(self, now: float) -> bool:
        return self._asked_at is not None and now - self._asked_at > STALE_AFTER_S

    def is_due(self, now: float, age_s: float) -> bool:
        """One question at a time: a second would only hang beside the first."""
        return self._asked_at is None and now - self.answered_at >= age_s

    async def ask(self) -> T:
        self._asked_at = time.monotonic()
        try:
            return await self._worker.run(self._read)
        finally:
            self.answered_at, self._asked_at = time.monotonic(), None
