"""Dumps that must be on disk before the hardware watchdog, or someone at the plug, ends the host."""

import logging
import math
from typing import Literal

from watchdogd.daemon.incidents.collect.collection import Depth
from watchdogd.daemon.incidents.incidents import Incidents
from watchdogd.daemon.mode import Mode
from watchdogd.daemon.view.trend import RECENT_S, STALL_WINDOW_S
from watchdogd.daemon.view.view import HostView
from watchdogd.evidence import facts
from watchdogd.evidence.facts import Result
from watchdogd.host.model import Job
from watchdogd.host.sensors.watchdog import Watchdog

# A stall may begin just before the feed that is due at half time, and the disk needs the rest.
_DEADLINE_SHARE = 0.4
_SHORTEST_DEADLINE_S = 0.5
# With a watchdog armed, a stall of this share counts once it has lasted a fifth of the timeout.
_HARD_STALL_SHARE = 0.5
_STALL_WINDOW_SHARE = 0.2
_EPISODE_ENDS_S = 60.0  # after this long without a stall or a near reset, the next one gets its own dump
log = logging.getLogger(__name__)

Occasion = Literal["reset", "stall"]


class LastDumper:
    """Dumps the likeliest culprit when the host stalls, or is about to be reset."""

    def __init__(self, mode: Mode, view: HostView, incidents: Incidents) -> None:
        self._mode = mode
        self._view = view
        self._incidents = incidents
        self._timeout_s: float | None = None
        self._seen_at = {"stall": -math.inf, "reset": -math.inf}

    def fit_deadline(self, watchdog: Watchdog | None) -> None:
        """Shorten every dump's deadline to fit the hardware watchdog's timeout."""
        timeout_s = watchdog.timeout_s if watchdog and watchdog.armed else None
        if timeout_s == self._timeout_s:
            return
        self._timeout_s = timeout_s
        if timeout_s:
            self._incidents.limit_dumps_to(timeout_s * _DEADLINE_SHARE)
            state = f"armed with a timeout of {timeout_s:g} s"
        else:
            self._incidents.limit_dumps_to(math.inf)
            state = "not armed"
        log.info(f"The hardware watchdog is {state}, so a dump gets {self._incidents.dump_deadline_s:g} s.")

    def occasion(self, now: float, watchdog: Watchdog | None) -> Occasion | None:
        """Return the reason for a last dump, if there is one. Each episode gives it only once."""
        occasion: Occasion
        if watchdog and watchdog.reset_is_near:
            occasion = "reset"
        elif self._is_stalling(now):
            occasion = "stall"
        else:
            return None
        is_new_episode = now - self._seen_at[occasion] > _EPISODE_ENDS_S
        self._seen_at[occasion] = now
        return occasion if is_new_episode else None

    def take(self, now: float, occasion: Occasion, watchdog: Watchdog | None) -> None:
        """Dump the process that has grown most, in the GPU job that is the likeliest culprit."""
        is_reset = occasion == "reset"
        if is_reset:
            log.warning("The hardware watchdog is not being fed, and is about to reset the host.")
        job = self._likeliest_culprit(now)
        if not job or not self._mode.config.dump:
            return

        deadline_s = self._incidents.dump_deadline_s
        if is_reset and watchdog and watchdog.left_s is not None:
            deadline_s = min(deadline_s, max(_SHORTEST_DEADLINE_S, watchdog.left_s / 2))
        depth = Depth.STACKS if self._mode.acting else Depth.OUTSIDE
        process = job.growers(now - RECENT_S)[0]
        draft = self._incidents.draft("snapshot", process, facts.LastDump(process.label, is_reset))
        incident = self._incidents.open(draft, depth=depth, deadline_s=deadline_s)
        self._incidents.conclude(incident, Result.RECORDED)

    def _likeliest_culprit(self, now: float) -> Job | None:
        """Return the GPU job that has lately grown most, or the largest if none has grown."""

        def rank(job: Job) -> tuple[int, int]:
            grown_bytes = job.growth.change_since(now - RECENT_S).total + job.in_flight_bytes
            if grown_bytes < self._view.thresholds.noise_bytes:
                grown_bytes = 0
            return grown_bytes, job.host_bytes

        gpu_jobs = [job for job in self._view.tracker.jobs if job.holds_gpu]
        return max(gpu_jobs, key=rank, default=None)

    def _is_stalling(self, now: float) -> bool:
        trend = self._view.trend
        # A short timeout would pass before a stall has lasted as long as the usual rule asks.
        if self._timeout_s and trend.level.available < trend.thresholds.warn_bytes:
            window_s = min(STALL_WINDOW_S, self._timeout_s * _STALL_WINDOW_SHARE)
            if trend.stall_share(now, window_s) > _HARD_STALL_SHARE:
                return True
        return trend.stalled(now)
