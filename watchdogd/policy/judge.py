"""Whom to warn about and whom to stop. docs/decisions.md gives the reasons."""

import enum
import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from watchdogd.model import Footprint, Job
from watchdogd.policy.forecast import Forecast, forecast, room
from watchdogd.policy.series import Series
from watchdogd.policy.thresholds import Thresholds
from watchdogd.sensors.host import Level, Pressure
from watchdogd.units import GIB

REACTION_S = 0.05  # from a sample to the freeze, on a loaded host
STALL_SHARE = 0.2
STALL_WINDOW_S = 10.0
RECLAIM_TAKES_S = 5.0
RECENT_S = 30.0
EPISODE_S = 600.0
_LULL_S = 2.0
CALM_PAUSE_S = 1.0
SHORTEST_PAUSE_S = 0.004
# Close to the floor. A host that has been flat for a while may stay there for weeks, and must stay cheap.
_FLAT_PAUSE_S, _UNSETTLED_PAUSE_S = 0.1, 0.01
# What several processes can fault in together. The probes report anything faster.
_FASTEST_UNGATED_BYTES_PER_S = 8 * GIB


class Action(enum.Enum):
    NOTE = "note"  # fast growth with room to spare
    WARN = "warn"
    RECLAIM = "reclaim"
    STOP = "stop"
    UNEXPLAINED = "unexplained"  # the floor is reached, and no known job did it


@dataclass(frozen=True)
class Decision:
    action: Action
    job: Job | None = None
    forecast: Forecast | None = None
    since: float = 0.0
    grown_bytes: int = 0
    fall_bytes: int = 0
    stalled: bool = False
    candidates: tuple[tuple[Job, int], ...] = ()


@dataclass
class _Episode:
    """A job that has been warned about stays quiet until it has grown well past where it settled."""

    warned_at: float = -math.inf
    noted_at: float = -math.inf
    peak: int = 0


@dataclass
class Judge:
    limits: Thresholds
    gated: bool = True  # whether the gate will catch growth that passes the probes
    level: Level = field(default_factory=lambda: Level(0))
    _spare: Series | None = None
    _stalled_s: Series | None = None
    _reclaims: Series | None = None
    _episodes: dict[Job, _Episode] = field(default_factory=dict)
    _blame_from: float = -math.inf
    _reclaimed_at: float = -math.inf
    _low_at: float = -math.inf
    _fell_at: float = -math.inf
    _reported_spare: float = math.inf  # at the last shortage that no job explained

    def observe(self, now: float, level: Level, pressure: Pressure) -> None:
        self.level = level
        spare = level.available + level.swap_free
        if not (self._spare and self._stalled_s and self._reclaims):
            self._spare, self._stalled_s, self._reclaims = Series(spare), *map(Series, pressure)
        self._spare.record(now, spare)
        for series, value in zip((self._stalled_s, self._reclaims), pressure, strict=True):
            if value != series.latest:
                series.record(now, value)
        if self.fall_since(now - 1) > self.limits.noise_bytes:
            self._fell_at = now
        if level.available < self.limits.warn_bytes:
            self._low_at = now
        if level.available >= self.limits.reserve_bytes:
            self._reported_spare = math.inf

    def acted(self, now: float) -> None:
        """A job was stopped. The fall so far is paid for, whether or not its memory comes back."""
        self._blame_from = self._reclaimed_at = now

    def not_reported(self) -> None:
        """The last unexplained shortage reached nobody, so it is still news."""
        self._reported_spare = math.inf

    def fall_since(self, then: float) -> int:
        return -int(self._spare.since(then)) if self._spare else 0

    def stall_share(self, now: float, window_s: float) -> float:
        return self._stalled_s.since(now - window_s) / window_s if self._stalled_s else 0.0

    def stalled(self, now: float) -> bool:
        half = STALL_WINDOW_S / 2
        recent = self.stall_share(now, half)
        earlier = 2 * self.stall_share(now, STALL_WINDOW_S) - recent
        return min(recent, earlier) > STALL_SHARE and bool(self._reclaims and self._reclaims.since(now - half))

    def pause_s(self, now: float) -> float:
        """How long the loop may sleep and still reach the floor first."""
        level, floor = self.level, self.limits.floor_bytes
        distance = level.available - floor
        if distance <= 0:
            distance += level.disk_swap_free
        rate = max(self.fall_since(now - window) / window for window in (0.1, 1.0))
        fell = now - self._fell_at < RECENT_S or self.fall_since(now - RECENT_S) > self.limits.noise_bytes
        unsettled = fell and level.available < self.limits.warn_bytes
        pause = max(_UNSETTLED_PAUSE_S if unsettled else _FLAT_PAUSE_S, abs(distance) / _FASTEST_UNGATED_BYTES_PER_S)
        if rate > self.limits.noise_bytes / 4:
            pause = min(pause, abs(distance + floor - self._floor(rate)) / rate / 4)
        return min(CALM_PAUSE_S, max(SHORTEST_PAUSE_S, pause))

    def nears_floor(self, now: float) -> bool:
        """Whether the last second's fall would reach it in another."""
        return self.fall_since(now - 1) > max(
            self.level.available - self.limits.floor_bytes, self.limits.noise_bytes / 4
        )

    def decide(self, now: float, jobs: Sequence[Job]) -> list[Decision]:
        if len(self._episodes) > len(jobs):
            self._episodes = {job: self._episodes[job] for job in jobs if job in self._episodes}
        if now - self._low_at > 60:
            for episode in self._episodes.values():
                episode.warned_at = -math.inf
        decisions = [self._emergency(now, jobs), *(self._warning(now, job) for job in jobs)]
        return [decision for decision in decisions if decision]

    def _warning(self, now: float, job: Job) -> Decision | None:
        limits = self.limits
        episode = self._episodes.get(job)
        if episode and now - episode.warned_at < EPISODE_S:
            episode.peak = max(episode.peak, job.growth.total)
            return None
        outlook = forecast(now, job, self.level, limits)
        if not outlook or outlook.seconds_left > limits.warn_horizon_s:
            return None
        if 4 * outlook.grown_bytes < self.fall_since(now - outlook.window_s):
            return None  # a bystander in another job's fall
        episode = self._episodes.setdefault(job, _Episode())
        if outlook.room_bytes >= limits.warn_bytes:
            if now - episode.noted_at < EPISODE_S:
                return None
            episode.noted_at = now
            return Decision(Action.NOTE, job, outlook, now - outlook.window_s)
        if episode.warned_at > -math.inf and job.growth.total < episode.peak + 2 * limits.margin_bytes:
            return None
        episode.warned_at, episode.peak = now, job.growth.total
        return Decision(Action.WARN, job, outlook, now - outlook.window_s)

    def _emergency(self, now: float, jobs: Sequence[Job]) -> Decision | None:
        limits, level = self.limits, self.level
        if self.stalled(now):
            return self._stall(now, jobs)
        fall_rate = max(0, self.fall_since(now - 0.25)) / 0.25
        if level.available >= self._floor(fall_rate):
            return None
        since, fall = self._last_stretch()
        if fall < limits.noise_bytes / 2:
            return None  # low, but flat
        ranked = self._ranked(jobs, since, 0 if self.gated else fall)
        if not ranked or 2 * ranked[0][1].total <= fall:
            spare = level.available + level.disk_swap_free
            if spare >= min(limits.floor_bytes, self._reported_spare - limits.noise_bytes):
                return None
            if self._has_a_known_cause(now, jobs):
                return None
            self._reported_spare = spare
            return self._blame(Action.UNEXPLAINED, None, since, fall, ranked)
        job, grown = ranked[0]
        if not self._still_grows(job, now - RECENT_S):
            return None  # it landed above the floor, and noise did the rest
        lately = job.growth.since(now - 0.25)
        ungated_rate = (lately.total - (lately.gated if self.gated else 0)) / 0.25
        if room(level, grown.anonymous, grown.total) >= self._floor(min(ungated_rate, fall_rate)):
            return None
        return self._blame(Action.STOP, job, since, fall, ranked)

    def _floor(self, bytes_per_s: float) -> float:
        """Never above the reserve: NVML reports in steps, and one large step looks like a huge rate."""
        return min(self.limits.reserve_bytes, self.limits.floor_bytes + max(0, bytes_per_s) * REACTION_S)

    def _stall(self, now: float, jobs: Sequence[Job]) -> Decision | None:
        if now - self._reclaimed_at > 6 * STALL_WINDOW_S:
            self._reclaimed_at = now
            return Decision(Action.RECLAIM, stalled=True)
        waited = now - self._reclaimed_at >= RECLAIM_TAKES_S and self.stall_share(now, 2) > STALL_SHARE
        if not waited and self.level.available + self.level.disk_swap_free >= self.limits.floor_bytes:
            return None
        since = max(now - RECENT_S, self._blame_from)
        fall = self.fall_since(since)
        ranked = self._ranked(jobs, since, fall)
        for job, grown in ranked[:1]:
            # A load that ended before the stall began did not cause it.
            guilty = 2 * grown.total > fall and self._still_grows(job, now - STALL_WINDOW_S - RECLAIM_TAKES_S)
            if guilty and grown.total >= self.limits.noise_bytes:
                return self._blame(Action.STOP, job, since, fall, ranked, stalled=True)
        return self._blame(Action.UNEXPLAINED, None, since, fall, ranked, stalled=True) if waited else None

    def _last_stretch(self) -> tuple[float, int]:
        """When the host last had half a reserve more than now, or else the most since the last stop."""
        assert self._spare
        spare = self._spare
        enough = max(2 * self.limits.margin_bytes, self.limits.noise_bytes)
        since, fall = spare.times[-1], 0.0
        for index in range(len(spare.times) - 1, -1, -1):
            if spare.times[index] < self._blame_from or fall >= enough:
                break
            if spare.values[index] - spare.latest > fall:
                since, fall = spare.times[index], spare.values[index] - spare.latest
        return since, int(fall)

    def _has_a_known_cause(self, now: float, jobs: Sequence[Job]) -> bool:
        """Swap is taken in batches before any RAM comes free, so a moment's fall can outrun the job behind it."""
        since = max(now - _LULL_S, self._blame_from)
        return any(
            2 * job.growth.since(since).total > max(self.fall_since(since), self.limits.noise_bytes) for job in jobs
        )

    def _still_grows(self, job: Job, since: float) -> bool:
        return job.growth.since(since).total > 0 or self._in_flight(job) > 0

    def _in_flight(self, job: Job) -> int:
        return sum(member.gpu.account.in_flight for member in job.members if member.gpu) if self.limits.unified else 0

    def _ranked(self, jobs: Sequence[Job], since: float, fall: int) -> list[tuple[Job, Footprint]]:
        """A call that has not returned is in no job's growth yet. It answers for the rest of `fall`."""
        grown = [(job, job.growth.since(since)) for job in jobs]
        if (rest := fall - sum(max(0, growth.total) for _, growth in grown)) > 0:
            grown = [(job, g._replace(gated=g.gated + min(rest, self._in_flight(job)))) for job, g in grown]
        return sorted((pair for pair in grown if pair[1].total > 0), key=lambda pair: -pair[1].total)

    @staticmethod
    def _blame(
        action: Action,
        job: Job | None,
        since: float,
        fall: int,
        ranked: Sequence[tuple[Job, Footprint]],
        stalled: bool = False,
    ) -> Decision:
        candidates = tuple((candidate, grown.total) for candidate, grown in ranked[:5])
        return Decision(action, job, None, since, candidates[0][1] if job else 0, fall, stalled, candidates)
