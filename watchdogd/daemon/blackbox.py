"""The flight recorder's place in the daemon."""

from typing import Any

from watchdogd.daemon.cases import Cases
from watchdogd.daemon.context import Context
from watchdogd.kernel.layout import Hold


class BlackBox:
    def __init__(self, context: Context, cases: Cases) -> None:
        self._context, self._cases = context, cases

    def start(self) -> None:
        """Once, just before the daemon reports ready."""

    def update(self, now: float) -> float:
        """On every pass. Returns how soon it wants the next."""
        return 1.0

    def large_call(self, call: Hold) -> None:
        """An allocation of at least shared.large_bytes has begun."""

    def report(self) -> dict[str, Any]:
        return {}

    def close(self) -> None:
        """At a clean exit."""
