"""The config in force, and whether the daemon may act on what it decides."""

import math
from dataclasses import dataclass

from watchdogd.config import Config


@dataclass
class Mode:
    config: Config  # a reload replaces it
    paused_until: float | None = None  # api/pauses.py sets it

    @property
    def acting(self) -> bool:
        return not self.config.dry_run and self.paused_until is None

    @property
    def why_not_acting(self) -> str:
        return "this is a dry run" if self.config.dry_run else "actions are paused"

    def resumes_in_s(self, now: float) -> float | None:
        return max(0, self.paused_until - now) if self.paused_until and self.paused_until < math.inf else None
