"""Whom to warn about and whom to stop. docs/decisions.md gives the reasons."""

import enum
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from watchdogd.daemon.stop.blame import users_of_room
from watchdogd.daemon.view.forecast import Forecast, forecast
from watchdogd.daemon.view.trend import REACTION_S, RECENT_S, STALL_SHARE, STALL_WINDOW_S, Trend, explains, last_stretch
from watchdogd.host.memory import swap_room
from watchdogd.host.model import Footprint, Job, Process
from watchdogd.host.runs import Run

RECLAIM_TAKES_S = 5.0
EPISODE_S = 600.0
_LULL_S = 2.0
_WHILE_SWAPPING_SHARE = 0.8


class Action(enum.Enum):
    NOTE = "note"  # fast growth, above the warning level
    WARN = "warn"
    RECLAIM = "reclaim"
    STOP = "stop"
    UNEXPLAINED = "unexplained"  # the floor is reached, and no measured growth did it
    INQUIRE = "inquire"  # and it falls on


@dataclass(frozen=True)
class Decision:
    action: Action
    job: Job | None = None  # for an inquiry, the one whose managed pages the fall is guessed to be
    forecast: Forecast | None = None
    since: float = 0.0
    grown_bytes: int = 0
    fall_bytes: int = 0
    stalled: bool = False
    candidates: tuple[tuple[Job, int], ...] = ()  # each one's growth in the fall's last stretch
    unclear: bool = False  # several are growing, and none is the main cause
    otherwise: "Decision | None" = None  # if this job may not be stopped
    bytes_per_s: float = 0.0  # of an unexplained fall
    until: float | None = None  # the last rise of a job that is blamed for its history

    @property
    def growers_since(self) -> float:
        """Of a history only the last third picks the processes, which spares a sibling that loaded earlier in it."""
        return self.since if self.until is None else self.until - (self.until - self.since) / 3

    @property
    def movers(self) -> list[Job]:
        """The other jobs that are taking the last of the memory."""
        return [job for job, grown in self.candidates if job is not self.job and grown >= self.fall_bytes / 8]


class Episode(NamedTuple):
    """A job that has been warned about stays quiet until it has grown well past where it settled."""

    warned_at: float = -math.inf
    noted_at: float = -math.inf
    peak: int = 0


class Past(NamedTuple):
    """What earlier decisions leave for later ones."""

    episodes: Mapping[Job, Episode] = {}
    blame_from: float = -math.inf
    reclaimed_at: float = -math.inf
    reported_spare: float = math.inf  # at the last shortage that no job explained
    reported_at: float = -math.inf

    def after_stop(self, now: float) -> "Past":
        """Blames no other job for memory lost before this stop, whether or not it comes back."""
        return self._replace(blame_from=now, reclaimed_at=now)


class Judge(NamedTuple):
    """The decisions of one moment."""

    now: float
    trend: Trend
    jobs: Sequence[Job]
    past: Past
    gated: bool  # whether the gate will catch growth that passes the probes
    phantoms: Mapping[Process, int] = {}  # in a dry run, the bytes that a refusal or a stop would have taken away

    def decide(self) -> list[Decision]:
        return [decision for decision in (self.emergency(), *map(self._warning, self.jobs)) if decision]

    def remember(self, carried_out: Iterable[Decision]) -> Past:
        now, past, level = self.now, self.past, self.trend.level
        episodes = {job: self._episode(job) for job in self.jobs if job in past.episodes}
        if level.available >= self.trend.thresholds.reserve_bytes:
            past = past._replace(reported_spare=math.inf)
        for decision in carried_out:
            while decision.otherwise:
                decision = decision.otherwise
            job, action = decision.job, decision.action
            if job and action == Action.NOTE:
                episodes[job] = self._episode(job)._replace(noted_at=now)
            elif job and action == Action.WARN:
                episodes[job] = self._episode(job)._replace(warned_at=now, peak=job.growth.total)
            elif action == Action.RECLAIM:
                past = past._replace(reclaimed_at=now)
            elif action in (Action.UNEXPLAINED, Action.INQUIRE) and not decision.stalled:
                spare = self.trend.room_for_growth(decision.since, decision.fall_bytes)
                past = past._replace(reported_spare=spare, reported_at=now)
        return past._replace(episodes=episodes)

    def _episode(self, job: Job) -> Episode:
        """The job's episode as of now. A minute with room to spare ends it."""
        episode = self.past.episodes.get(job) or Episode()
        if self.now - self.trend.low_at > 60:
            return episode._replace(warned_at=-math.inf)
        if self.now - episode.warned_at < EPISODE_S:
            return episode._replace(peak=max(episode.peak, job.growth.total))
        return episode

    def _warning(self, job: Job) -> Decision | None:
        now, trend, thresholds = self.now, self.trend, self.trend.thresholds
        outlook = forecast(now, job, trend)
        if not outlook or outlook.seconds_left > thresholds.warn_horizon_s:
            return None
        episode, since = self._episode(job), now - outlook.window_s
        if now - episode.warned_at < EPISODE_S:
            return None
        if 4 * outlook.grown_bytes < trend.fall_since(since):
            return None  # a bystander in another job's fall
        if any(self.phantoms.get(member) for member in job.members):
            return None
        if outlook.room_bytes + sum(self.phantoms.values()) >= thresholds.warn_bytes:
            return Decision(Action.NOTE, job, outlook, since) if now - episode.noted_at >= EPISODE_S else None
        if episode.warned_at > -math.inf and job.growth.total < episode.peak + 2 * thresholds.margin_bytes:
            return None
        return Decision(Action.WARN, job, outlook, since)

    def emergency(self) -> Decision | None:
        now, trend = self.now, self.trend
        thresholds, level = trend.thresholds, trend.level
        phantom = sum(self.phantoms.values())
        if (
            phantom
            and level.available < thresholds.reserve_bytes
            and level.available + phantom >= thresholds.floor_bytes
        ):
            return None  # live, it would not have come to this
        if trend.stalled(now):
            return self._stall()
        fall_rate = max(0, trend.fall_since(now - 0.25)) / 0.25
        if level.available >= trend.floor_at(fall_rate):
            return None
        since, fall = self._last_stretch()
        if fall < thresholds.noise_bytes / 2:
            return None  # low, but flat
        ranked = self._ranked(since, 0 if self.gated else fall)
        if not explains(sum(grown.measured for _, grown in ranked), fall):
            # Swap is taken in batches and NVML answers late, so a moment's fall can outrun the job behind it.
            earlier = max(now - _LULL_S, self.past.blame_from)
            longer, ranked_then = max(trend.fall_since(earlier), thresholds.noise_bytes), self._ranked(earlier, 0)
            if not explains(sum(self._ungated(grown) for _, grown in ranked_then), longer):
                known = explains(sum(grown.measured for _, grown in ranked_then), longer)
                return None if known else self._unexplained(since, fall, ranked, fall_rate)
            since, fall, ranked = earlier, longer, ranked_then
        measured = sorted((pair for pair in ranked if pair[1].measured > 0), key=lambda pair: -pair[1].measured)
        if not any(self._still_grows(job, now - RECENT_S) for job, _ in measured[:1]):
            return None  # it landed above the floor, and noise did the rest
        lately = sum(self._ungated_rate(job) for job, _ in measured)
        # The gate may have swapped to admit a call. Pages that come back then are not that call's doing.
        ungated = sum(self._ungated(grown) for _, grown in measured)
        if trend.room_for_growth(since, ungated) >= trend.floor_at(min(lately, fall_rate)):
            return None
        if explains(ungated, thresholds.reserve_bytes - level.available):  # the gate admits nothing below the reserve
            fall, measured = min(fall, ungated), [(job, Footprint(driver=self._ungated(g))) for job, g in measured]
            measured.sort(key=lambda pair: -pair[1].total)
        last_straw = _blame(Action.STOP, measured[0][0], since, fall, measured)
        last_straw = replace(last_straw, unclear=len(measured) > 1 and 2 * measured[1][1].total > measured[0][1].total)
        return self._by_history(last_straw, users_of_room(now, self.jobs, trend))

    def _ungated(self, grown: Footprint) -> int:
        return grown.measured - (grown.gated if self.gated else 0)

    def _ungated_rate(self, job: Job) -> float:
        """Nothing if it has since grown through the gate alone, as a loader does once its staging is over."""
        growth, since = job.growth, self.now - 0.25
        lately = self._ungated(growth.since(min(growth.gated_at, self.now - REACTION_S)))
        is_over = self.gated and growth.gated_at > since and lately <= 0
        return 0 if is_over else self._ungated(growth.since(since)) / 0.25

    def _by_history(self, last_straw: Decision, users: Sequence[tuple[Job, Run]]) -> Decision:
        """Puts the jobs that used up the room before the one that took the last of it."""
        decision = last_straw
        for rank, (job, run) in reversed(list(enumerate(users))):
            decision = replace(
                last_straw,
                action=Action.STOP,
                job=job,
                since=run.since,
                until=run.until,
                grown_bytes=int(job.growth.measured.since(run.since)),
                unclear=any(2 * other.weight > run.weight for _, other in users[rank + 1 :]),
                otherwise=decision,
            )
        return decision

    def _unexplained(
        self, since: float, fall: int, ranked: list[tuple[Job, Footprint]], fall_rate: float
    ) -> Decision | None:
        now, trend, past = self.now, self.trend, self.past
        guess = next((job for job, grown in ranked if explains(grown.guessed, fall)), None)
        floor = trend.floor_at(fall_rate) if guess else trend.thresholds.floor_bytes
        spare = trend.room_for_growth(since, fall)
        if spare >= min(floor, past.reported_spare - trend.thresholds.noise_bytes / 2):
            return None
        shortage = _blame(Action.UNEXPLAINED, None, since, fall, ranked)
        if past.reported_spare < math.inf and now > past.reported_at:
            rate = (past.reported_spare - spare) / (now - past.reported_at)
            shortage = replace(shortage, action=Action.INQUIRE, job=guess, bytes_per_s=rate)
        users = users_of_room(now, self.jobs, trend)
        return self._by_history(
            shortage, [(j, run) for j, run in users if explains(run.bytes, trend.fall_since(run.since))]
        )

    def _stall(self) -> Decision | None:
        now, trend, past = self.now, self.trend, self.past
        if now - past.reclaimed_at > 6 * STALL_WINDOW_S:
            return Decision(Action.RECLAIM, stalled=True)
        waited = now - past.reclaimed_at >= RECLAIM_TAKES_S and trend.stall_share(now, 2) > STALL_SHARE
        if not waited and trend.level.available + swap_room(trend.level) >= trend.thresholds.floor_bytes:
            return None
        since = max(now - RECENT_S, past.blame_from)
        fall = trend.fall_since(since)
        ranked = self._ranked(since, fall)
        for job, grown in ranked[:1]:
            # A load that ended before the stall began did not cause it.
            guilty = explains(grown.total, fall) and self._still_grows(job, now - STALL_WINDOW_S - RECLAIM_TAKES_S)
            if guilty and self._is_only_swapping(since, grown):
                return None
            if guilty and grown.total >= trend.thresholds.noise_bytes:
                low = trend.level.available < trend.thresholds.warn_bytes
                users = users_of_room(now, self.jobs, trend) if low else []
                return self._by_history(_blame(Action.STOP, job, since, fall, ranked, stalled=True), users)
        return _blame(Action.UNEXPLAINED, None, since, fall, ranked, stalled=True) if waited else None

    def _is_only_swapping(self, since: float, grown: Footprint) -> bool:
        """Writing to swap stalls the writer. That ends with its load, or at the floor once the swap is full."""
        trend = self.trend
        swap = trend.room_for_growth(since, self._ungated(grown)) - trend.level.available
        is_writing = trend.level.available < trend.thresholds.warn_bytes and swap > trend.thresholds.reserve_bytes
        return is_writing and trend.stall_share(self.now, STALL_WINDOW_S) < _WHILE_SWAPPING_SHARE

    def _last_stretch(self) -> tuple[float, int]:
        """When the host last had half a reserve more than now, or else the most since the last stop."""
        spare, thresholds = self.trend.spare, self.trend.thresholds
        points = zip(reversed(spare.times), reversed(spare.values), strict=True)
        unpaid = itertools.takewhile(lambda point: point[0] >= self.past.blame_from, points)
        since, fall = last_stretch(unpaid, spare.latest, max(2 * thresholds.margin_bytes, thresholds.noise_bytes))
        return since or self.now, fall

    def _still_grows(self, job: Job, since: float) -> bool:
        return job.growth.since(since).total > 0 or self._in_flight(job) > 0

    def _in_flight(self, job: Job) -> int:
        return job.in_flight_bytes if self.trend.thresholds.unified else 0

    def _ranked(self, since: float, fall: int) -> list[tuple[Job, Footprint]]:
        """The jobs that grew, most first. A call in flight is in no job's growth, and answers for the rest."""
        grown = [(job, job.growth.since(since)) for job in self.jobs]
        if (rest := fall - sum(max(0, growth.total) for _, growth in grown)) > 0:
            grown = [(job, g._replace(gated=g.gated + min(rest, self._in_flight(job)))) for job, g in grown]
        return sorted((pair for pair in grown if pair[1].total > 0), key=lambda pair: -pair[1].total)


def _blame(
    action: Action, job: Job | None, since: float, fall: int, ranked: list[tuple[Job, Footprint]], stalled: bool = False
) -> Decision:
    candidates = tuple((candidate, grown.total) for candidate, grown in ranked[:8])
    return Decision(action, job, None, since, candidates[0][1] if job else 0, fall, stalled, candidates)
