"""The rules that decide which job to stop. They only read the figures, and never act.

Blame goes to growth, not to size, so a host that is low but flat is left alone. At the floor there are two questions.
The jobs that are taking the last of the memory are frozen, which saves the host. The job that used up the room is the
one to stop (see blame.py). If there is no such job, the one that grew most in the last stretch of the fall is stopped.
Growth `explains` a fall if it is more than half of it, and `floor_at` raises the floor for growth that is fast.
"""

import enum
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from watchdogd.daemon.stop.blame import users_of_room
from watchdogd.daemon.view.trend import REACTION_S, RECENT_S, STALL_SHARE, STALL_WINDOW_S, Trend, explains, last_stretch
from watchdogd.host.memory import swap_room
from watchdogd.host.model import Footprint, Job, Process
from watchdogd.host.runs import Run

RECLAIM_TAKES_S = 5.0  # how long a stall is given to end after a reclaim
_RECLAIM_AGAIN_S = 6 * STALL_WINDOW_S  # a stall after this long is a new one, so reclaim is tried first again
_STALL_GOES_ON_S = 2.0  # the window that shows whether a stall has outlasted the reclaim
_RATE_WINDOW_S = 0.25  # for the speed that raises the floor
_LULL_S = 2.0  # swap is taken in batches and NVML answers late, so a job's growth can lag the fall by this much
_WHILE_SWAPPING_SHARE = 0.8  # writing to swap stalls the writer, so it is left alone up to this share of stall
_FREEZE_SHARE = 1 / 8  # a job with this much of the fall's last stretch is frozen during another's stop
_CLOSE_SECOND_SHARE = 1 / 2  # a runner-up with more of the first job's growth makes the blame unclear
_MAX_CANDIDATES = 8  # a shortage keeps the stacks of each


class Action(enum.Enum):
    RECLAIM = "reclaim"
    STOP = "stop"
    UNEXPLAINED = "unexplained"  # the floor is reached, and no measured growth did it
    INQUIRE = "inquire"  # an unexplained fall goes on, so the suspects are to be paused in turn


@dataclass(frozen=True)
class Decision:
    action: Action
    job: Job | None = None  # for an inquiry, the one whose managed pages the fall is guessed to be
    since: float = 0.0
    grown_bytes: int = 0
    fall_bytes: int = 0
    stalled: bool = False
    candidates: tuple[tuple[Job, int], ...] = ()  # each one's growth in the fall's last stretch
    unclear: bool = False  # several are growing, and none is the main cause
    otherwise: "Decision | None" = None  # what to do if this job may not be stopped
    bytes_per_s: float = 0.0  # of an unexplained fall
    until: float | None = None  # the last rise of a job that is blamed for its history

    @property
    def growers_since(self) -> float:
        """Return the time from which growth marks a process of the job as a victim.

        Of a long history only the last third counts, which spares a sibling that loaded earlier in it.
        """
        if self.until is None:
            return self.since
        return self.until - (self.until - self.since) / 3

    @property
    def also_growing(self) -> list[Job]:
        """List the other jobs that are taking the last of the memory."""
        least_bytes = self.fall_bytes * _FREEZE_SHARE
        return [job for job, grown in self.candidates if job is not self.job and grown >= least_bytes]


class Past(NamedTuple):
    """What earlier decisions leave for later ones."""

    blame_from: float = -math.inf
    reclaimed_at: float = -math.inf
    reported_spare: float = math.inf  # at the last shortage that no job explained
    reported_at: float = -math.inf

    def after_stop(self, now: float) -> "Past":
        """Blame no other job for memory lost before this stop, whether or not it comes back."""
        return self._replace(blame_from=now, reclaimed_at=now)


class _Grower(NamedTuple):
    job: Job
    grown: Footprint


class _Fall(NamedTuple):
    """A loss of the host's memory, and the jobs that grew meanwhile, the largest growth first."""

    since: float
    bytes: int
    growers: list[_Grower]

    @property
    def measured_bytes(self) -> int:
        return sum(grower.grown.measured for grower in self.growers)

    def on_largest_grower(self, stalled: bool = False) -> Decision:
        """Decide to stop the job that grew most."""
        job, grown = self.growers[0]
        return replace(self.on_nobody(stalled), action=Action.STOP, job=job, grown_bytes=grown.total)

    def on_nobody(self, stalled: bool = False) -> Decision:
        """Decide to report the fall as unexplained."""
        candidates = tuple((job, grown.total) for job, grown in self.growers[:_MAX_CANDIDATES])
        return Decision(
            Action.UNEXPLAINED, since=self.since, fall_bytes=self.bytes, stalled=stalled, candidates=candidates
        )


class Judge(NamedTuple):
    """The decisions of one moment."""

    now: float
    trend: Trend
    jobs: Sequence[Job]
    past: Past
    gated: bool  # whether the gate will catch growth that passes the probes
    phantoms: Mapping[Process, int] = {}  # in a dry run, the bytes that a refusal or a stop would have taken away

    def decide(self) -> list[Decision]:
        """List what is to be done now, the most urgent first."""
        decision = self.emergency()
        return [decision] if decision else []

    def remember(self, carried_out: Iterable[Decision]) -> Past:
        """Return the past for the next judge, given the decisions that were acted on."""
        past = self.past
        if self.trend.level.available >= self.trend.thresholds.reserve_bytes:
            past = past._replace(reported_spare=math.inf)
        for decision in carried_out:
            while decision.otherwise:
                decision = decision.otherwise
            if decision.action == Action.RECLAIM:
                past = past._replace(reclaimed_at=self.now)
            elif decision.action in (Action.UNEXPLAINED, Action.INQUIRE) and not decision.stalled:
                spare = self.trend.room_for_growth(decision.since, decision.fall_bytes)
                past = past._replace(reported_spare=spare, reported_at=self.now)
        return past

    # The floor

    def emergency(self) -> Decision | None:
        """Decide what to do if the host is stalling or has fallen to its floor."""
        if self._is_short_only_in_dry_run():
            return None
        if self.trend.stalled(self.now):
            return self._stall()
        fall_rate = max(0, self.trend.fall_since(self.now - _RATE_WINDOW_S)) / _RATE_WINDOW_S
        if self.trend.level.available >= self.trend.floor_at(fall_rate):
            return None
        since, fall_bytes = self._last_stretch()
        if fall_bytes < self.trend.thresholds.noise_bytes / 2:
            return None  # low, but flat

        # The gate has already admitted any call in flight, so such a call is blamed only where there is no gate.
        in_flight_cap = 0 if self.gated else fall_bytes
        fall = _Fall(since, fall_bytes, self._growers(since, in_flight_cap))
        if explains(fall.measured_bytes, fall.bytes):
            return self._explained(fall, fall_rate)
        longer = self._fall_across_lull()
        if explains(self._ungated_sum(longer.growers), longer.bytes):
            return self._explained(longer, fall_rate)
        if explains(longer.measured_bytes, longer.bytes):
            return None  # the gate admitted that growth, and will refuse what does not fit
        return self._unexplained(fall, fall_rate)

    def _is_short_only_in_dry_run(self) -> bool:
        """Tell whether the refusals and stops that were only reported would have kept the host above its floor."""
        phantom_bytes = sum(self.phantoms.values())
        available = self.trend.level.available
        if not phantom_bytes or available >= self.trend.thresholds.reserve_bytes:
            return False
        return available + phantom_bytes >= self.trend.thresholds.floor_bytes

    def _last_stretch(self) -> tuple[float, int]:
        """Find when the host last had half a reserve more than now, or else the most since the last stop.

        Return that time, and the fall since.
        """
        spare = self.trend.spare
        newest_first = zip(reversed(spare.times), reversed(spare.values), strict=True)
        since_last_stop = itertools.takewhile(lambda point: point[0] >= self.past.blame_from, newest_first)
        enough_bytes = max(self._two_margins_bytes, self.trend.thresholds.noise_bytes)
        since, fall_bytes = last_stretch(since_last_stop, spare.latest, enough_bytes)
        return since or self.now, fall_bytes

    def _fall_across_lull(self) -> _Fall:
        """Look further back, since a moment's fall can outrun the figures of the job behind it."""
        since = max(self.now - _LULL_S, self.past.blame_from)
        fall_bytes = max(self.trend.fall_since(since), self.trend.thresholds.noise_bytes)
        return _Fall(since, fall_bytes, self._growers(since, 0))

    def _explained(self, fall: _Fall, fall_rate: float) -> Decision | None:
        """Choose the job to stop for a fall that measured growth explains, unless the danger has passed."""
        growers = [grower for grower in fall.growers if grower.grown.measured > 0]
        growers.sort(key=lambda grower: -grower.grown.measured)
        if not growers or not self._still_grows(growers[0].job, self.now - RECENT_S):
            return None  # it landed above the floor, and noise did the rest

        # The gate may have swapped to admit a call. Pages that come back then are not that call's doing.
        ungated_bytes = self._ungated_sum(growers)
        ungated_rate = sum(self._ungated_rate(grower.job) for grower in growers)
        floor_bytes = self.trend.floor_at(min(ungated_rate, fall_rate))
        if self.trend.room_for_growth(fall.since, ungated_bytes) >= floor_bytes:
            return None

        # The gate admits nothing below the reserve. If ungated growth took the host from there, only that is blamed.
        fall_bytes = fall.bytes
        below_reserve_bytes = self.trend.thresholds.reserve_bytes - self.trend.level.available
        if explains(ungated_bytes, below_reserve_bytes):
            fall_bytes = min(fall_bytes, ungated_bytes)
            growers = [_Grower(job, Footprint(driver=self._ungated(grown))) for job, grown in growers]
            growers.sort(key=lambda grower: -grower.grown.total)

        decision = _Fall(fall.since, fall_bytes, growers).on_largest_grower()
        if len(growers) > 1 and growers[1].grown.total > _CLOSE_SECOND_SHARE * growers[0].grown.total:
            decision = replace(decision, unclear=True)
        return self._by_history(decision, users_of_room(self.now, self.jobs, self.trend))

    def _unexplained(self, fall: _Fall, fall_rate: float) -> Decision | None:
        """Report a fall that no measured growth explains, and ask for an inquiry if it has gone on since."""
        guess = next((job for job, grown in fall.growers if explains(grown.guessed, fall.bytes)), None)
        floor_bytes = self.trend.floor_at(fall_rate) if guess else self.trend.thresholds.floor_bytes
        new_low_bytes = self.past.reported_spare - self.trend.thresholds.noise_bytes / 2
        spare = self.trend.room_for_growth(fall.since, fall.bytes)
        if spare >= min(floor_bytes, new_low_bytes):
            return None

        decision = fall.on_nobody()
        was_reported = self.past.reported_spare < math.inf and self.now > self.past.reported_at
        if was_reported:
            rate = (self.past.reported_spare - spare) / (self.now - self.past.reported_at)
            decision = replace(decision, action=Action.INQUIRE, job=guess, bytes_per_s=rate)
        users = users_of_room(self.now, self.jobs, self.trend)
        main_causes = [(job, run) for job, run in users if explains(run.bytes, self.trend.fall_since(run.since))]
        return self._by_history(decision, main_causes)

    def _by_history(self, fallback: Decision, users: Sequence[tuple[Job, Run]]) -> Decision:
        """Chain a stop of each job that used up the room, in their order, ahead of the fallback."""
        decision = fallback
        for rank in reversed(range(len(users))):
            job, run = users[rank]
            has_close_second = any(other.weight > _CLOSE_SECOND_SHARE * run.weight for _, other in users[rank + 1 :])
            decision = replace(
                fallback,
                action=Action.STOP,
                job=job,
                since=run.since,
                until=run.until,
                grown_bytes=int(job.growth.measured.since(run.since)),
                unclear=has_close_second,
                otherwise=decision,
            )
        return decision

    # Stalls

    def _stall(self) -> Decision | None:
        """Reclaim first. If the stall goes on, stop the job that caused most of the recent fall and still grows."""
        level = self.trend.level
        thresholds = self.trend.thresholds
        since_reclaim_s = self.now - self.past.reclaimed_at
        if since_reclaim_s > _RECLAIM_AGAIN_S:
            return Decision(Action.RECLAIM, stalled=True)
        goes_on = self.trend.stall_share(self.now, _STALL_GOES_ON_S) > STALL_SHARE
        reclaim_failed = goes_on and since_reclaim_s >= RECLAIM_TAKES_S
        if not reclaim_failed and level.available + swap_room(level) >= thresholds.floor_bytes:
            return None

        since = max(self.now - RECENT_S, self.past.blame_from)
        fall_bytes = self.trend.fall_since(since)
        fall = _Fall(since, fall_bytes, self._growers(since, fall_bytes))
        if fall.growers and self._caused_stall(fall.growers[0], fall_bytes):
            grown = fall.growers[0].grown
            if self._is_only_swapping(since, grown):
                return None
            if grown.total >= thresholds.noise_bytes:
                decision = fall.on_largest_grower(stalled=True)
                if level.available >= thresholds.warn_bytes:
                    return decision  # nobody has used up the room
                return self._by_history(decision, users_of_room(self.now, self.jobs, self.trend))
        return fall.on_nobody(stalled=True) if reclaim_failed else None

    def _caused_stall(self, grower: _Grower, fall_bytes: int) -> bool:
        """Tell whether the job explains the fall. A load that ended before the stall began did not cause it."""
        stall_began = self.now - STALL_WINDOW_S - RECLAIM_TAKES_S
        return explains(grower.grown.total, fall_bytes) and self._still_grows(grower.job, stall_began)

    def _is_only_swapping(self, since: float, grown: Footprint) -> bool:
        """Tell whether the stall is a job writing to swap, which ends with its load, or once the swap is full."""
        available = self.trend.level.available
        thresholds = self.trend.thresholds
        swap_bytes = self.trend.room_for_growth(since, self._ungated(grown)) - available
        is_writing = available < thresholds.warn_bytes and swap_bytes > thresholds.reserve_bytes
        return is_writing and self.trend.stall_share(self.now, STALL_WINDOW_S) < _WHILE_SWAPPING_SHARE

    # Growth

    @property
    def _two_margins_bytes(self) -> int:
        return 2 * self.trend.thresholds.margin_bytes

    def _growers(self, since: float, fall_bytes: int) -> list[_Grower]:
        """List the jobs that grew, most first.

        A call in flight is in no job's growth yet, so it is charged with whatever part of `fall_bytes` is left over.
        """
        growths = [(job, job.growth.since(since)) for job in self.jobs]
        left_over_bytes = fall_bytes - sum(max(0, grown.total) for _, grown in growths)
        growers = []
        for job, grown in growths:
            if left_over_bytes > 0:
                grown = grown._replace(gated=grown.gated + min(left_over_bytes, self._in_flight(job)))
            if grown.total > 0:
                growers.append(_Grower(job, grown))
        return sorted(growers, key=lambda grower: -grower.grown.total)

    def _still_grows(self, job: Job, since: float) -> bool:
        return job.growth.since(since).total > 0 or self._in_flight(job) > 0

    def _in_flight(self, job: Job) -> int:
        """Count the bytes of RAM that the job's unfinished calls have asked for."""
        return job.in_flight_bytes if self.trend.thresholds.unified else 0

    def _ungated(self, grown: Footprint) -> int:
        """Count the measured growth that the gate cannot refuse."""
        if self.gated:
            return grown.measured - grown.gated
        return grown.measured

    def _ungated_sum(self, growers: Iterable[_Grower]) -> int:
        return sum(self._ungated(grower.grown) for grower in growers)

    def _ungated_rate(self, job: Job) -> float:
        """Measure how fast the job grows outside the gate.

        The rate is 0 once it grows through the gate alone. So a loader that has finished staging its weights is
        refused, and not stopped.
        """
        growth = job.growth
        since = self.now - _RATE_WINDOW_S
        if self.gated and growth.gated_at > since:
            after_last_call = growth.since(min(growth.gated_at, self.now - REACTION_S))
            if self._ungated(after_last_call) <= 0:
                return 0
        return self._ungated(growth.since(since)) / _RATE_WINDOW_S
