"""The rules that decide which job to warn about. They only read the figures, and never act."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from watchdogd.daemon.view.forecast import Forecast, forecast
from watchdogd.daemon.view.trend import Trend
from watchdogd.host.model import Job, Process

EPISODE_S = 600.0  # the least time between two warnings about one job
_EPISODE_ENDS_AFTER_S = 60.0  # this long above the warning level makes the next shortage a new one
_BYSTANDER_SHARE = 1 / 4  # a job with less of the host's fall is not warned about


class Due(NamedTuple):
    """A job that is to be warned about, or only noted in the log while the host still has much room."""

    job: Job
    forecast: Forecast
    is_warning: bool


class Episode(NamedTuple):
    """The warnings about one job. It gets no more until it has grown well past the size at which it settled."""

    warned_at: float = -math.inf
    noted_at: float = -math.inf
    peak: int = 0


class Episodes:
    """Remembers what has been said about each job."""

    def __init__(self) -> None:
        self._episodes: dict[Job, Episode] = {}
        self._low_at = -math.inf

    def decide(self, now: float, trend: Trend, jobs: Sequence[Job], phantoms: Mapping[Process, int]) -> list[Due]:
        """List the warnings and notes that are due. `phantoms` is memory that only a dry run has let processes take."""
        if trend.level.available < trend.thresholds.warn_bytes:
            self._low_at = now
        self._episodes = {job: self._episode(now, job) for job in jobs if job in self._episodes}
        dues = [due for job in jobs if (due := self._due(now, trend, job, phantoms))]
        for job, _, is_warning in dues:
            if is_warning:
                self._episodes[job] = self._episode(now, job)._replace(warned_at=now, peak=job.growth.total)
            else:
                self._episodes[job] = self._episode(now, job)._replace(noted_at=now)
        return dues

    def _episode(self, now: float, job: Job) -> Episode:
        """Bring the job's episode up to date."""
        episode = self._episodes.get(job) or Episode()
        if now - self._low_at > _EPISODE_ENDS_AFTER_S:
            return episode._replace(warned_at=-math.inf)
        if now - episode.warned_at < EPISODE_S:
            return episode._replace(peak=max(episode.peak, job.growth.total))
        return episode

    def _due(self, now: float, trend: Trend, job: Job, phantoms: Mapping[Process, int]) -> Due | None:
        thresholds = trend.thresholds
        outlook = forecast(now, job, trend)
        if not outlook or outlook.seconds_left > thresholds.warn_horizon_s:
            return None
        episode = self._episode(now, job)
        if now - episode.warned_at < EPISODE_S:
            return None
        if outlook.grown_bytes < _BYSTANDER_SHARE * trend.fall_since(now - outlook.window_s):
            return None
        if any(phantoms.get(member) for member in job.members):
            return None  # outside a dry run it would not have grown

        if outlook.room_bytes + sum(phantoms.values()) >= thresholds.warn_bytes:
            if now - episode.noted_at < EPISODE_S:
                return None
            return Due(job, outlook, is_warning=False)
        was_warned = episode.warned_at > -math.inf
        if was_warned and job.growth.total < episode.peak + 2 * thresholds.margin_bytes:
            return None
        return Due(job, outlook, is_warning=True)
