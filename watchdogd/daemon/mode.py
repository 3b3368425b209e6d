"""The config in force, and whether the daemon may act on what it decides."""

import math
from dataclasses import dataclass
from pathlib import Path

from watchdogd.config import Config
from watchdogd.evidence.facts import Reason


@dataclass
class Mode:
    config: Config
    paused_until: float | None = None  # on the monotonic clock, and infinite for a pause with no end

    @property
    def acting(self) -> bool:
        return not self.config.dry_run and self.paused_until is None

    @property
    def why_not_acting(self) -> Reason:
        return Reason.DRY_RUN if self.config.dry_run else Reason.PAUSED

    @property
    def unusual_state_dir(self) -> Path | None:
        """The state folder, if a command would have to be told of it."""
        if self.config.state_dir == Config.state_dir:
            return None
        return self.config.state_dir

    def configure(self, config: Config) -> None:
        self.config = config

    def pause(self, until: float) -> None:
        self.paused_until = until

    def resume(self) -> None:
        self.paused_until = None

    def resumes_in_s(self, now: float) -> float | None:
        """Return what is left of the pause, or None if there is none or it has no end."""
        if self.paused_until is None or self.paused_until == math.inf:
            return None
        return max(0, self.paused_until - now)
