"""A reading that may hang in the driver, and so is taken on a thread and never waited for by the loop."""

import math
import time
from collections.abc import Callable
from typing import Generic, TypeVar

from watchdogd.base.workers import Workers

STALE_AFTER_S = 3.0
T = TypeVar("T")


class Poller(Generic[T]):
    """Calls `read` on its own thread, and keeps track of when it was last asked and last answered."""

    def __init__(self, name: str, read: Callable[[], T]) -> None:
        self._worker = Workers(name)
        self._read = read
        self._asked_at: float | None = None  # None unless an answer is awaited
        self.answered_at = -math.inf

    def stale(self, now: float) -> bool:
        """Tell whether an answer is overdue."""
        return self._asked_at is not None and now - self._asked_at > STALE_AFTER_S

    def is_due(self, now: float, age_s: float) -> bool:
        """Tell whether the last answer is `age_s` old and none is awaited. A second question would only hang too."""
        return self._asked_at is None and now - self.answered_at >= age_s

    def may_ask(self) -> bool:
        """Tell whether a question can be put now, however fresh the last answer is."""
        return self.is_due(time.monotonic(), 0)

    async def ask(self) -> T:
        self._asked_at = time.monotonic()
        try:
            return await self._worker.run(self._read)
        finally:
            self.answered_at = time.monotonic()
            self._asked_at = None
