"""Dumps that must be on disk before the hardware watchdog, or someone at the plug, ends the host."""

import logging
import math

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
_HARD_STALL_SHARE = 0.5
_EPISODE_ENDS_S = 60.0
log = logging.getLogger(__name__)


class LastDump:
    def __init__(self, mode: Mode, view: HostView, incidents: Incidents) -> None:
        self._mode = mode
        self._view = view
        self._incidents = incidents
        self._timeout_s: float | None = None
        self._seen_at = {"stall": -math.inf, "reset": -math.inf}

    def fit(self, watchdog: Watchdog | None) -> None:
        timeout_s = watchdog.timeout_s if watchdog and watchdog.armed else None
        if timeout_s != self._timeout_s:
            self._timeout_s = timeout_s
            self._incidents.limit_dumps_to((timeout_s or math.inf) * _DEADLINE_SHARE)
            deadline_s = self._incidents.dump_deadline_s
            state = f"armed with a timeout of {timeout_s:g} s" if timeout_s else "not armed"
            log.info(f"The hardware watchdog is {state}, so a dump gets {deadline_s:g} s.")

    def occasion(self, now: float, watchdog: Watchdog | None) -> str:
        """`reset` or `stall`, once in each episode."""
        occasion = "reset" if watchdog and watchdog.reset_is_near else "stall" if self._stalls(now) else ""
        if not occasion:
            return ""
        seen_at, self._seen_at[occasion] = self._seen_at[occasion], now
        return occasion if now - seen_at > _EPISODE_ENDS_S else ""

    def take(self, now: float, occasion: str, watchdog: Watchdog | None) -> None:
        if occasion == "reset":
            log.warning("The hardware watchdog is not being fed, and is about to reset the host.")

        def suspicion(job: Job) -> tuple[int, int]:
            grown = job.growth.since(now - RECENT_S).total + job.in_flight_bytes
            return grown if grown >= self._view.thresholds.noise_bytes else 0, job.host_bytes

        job = max((job for job in self._view.tracker.jobs if job.holds_gpu), key=suspicion, default=None)
        if job and self._mode.config.dump:
            process = job.growers(now - RECENT_S)[0]
            depth = Depth.STACKS if self._mode.acting else Depth.OUTSIDE
            left_s = watchdog.left_s if watchdog and occasion == "reset" else None
            deadline_s = min(self._incidents.dump_deadline_s, math.inf if left_s is None else max(0.5, left_s / 2))
            draft = self._incidents.draft("snapshot", process, facts.LastDump(process.label, occasion == "reset"))
            incident = self._incidents.open(draft, depth=depth, deadline_s=deadline_s)
            self._incidents.conclude(incident, Result.RECORDED)

    def _stalls(self, now: float) -> bool:
        """A short timeout would pass before a stall has lasted long enough to act on."""
        trend = self._view.trend
        if self._timeout_s and trend.level.available < trend.thresholds.warn_bytes:
            window_s = min(STALL_WINDOW_S, self._timeout_s / 5)
            if trend.stall_share(now, window_s) > _HARD_STALL_SHARE:
                return True
        return trend.stalled(now)
