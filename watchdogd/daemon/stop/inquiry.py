"""Finds whose memory it is that no figure shows, by pausing all suspects and letting each run in turn."""

import enum
from collections.abc import Iterable
from typing import NamedTuple

from watchdogd.daemon.view.trend import Trend, is_over_half_of
from watchdogd.host.memory import swap_room
from watchdogd.host.model import Job, Run
from watchdogd.host.series import Series

_SHORTEST_TRIAL_S = 0.5  # NVML's answers lag by this much, and may yet show whose the memory is
_LONGEST_TRIAL_S = 60.0  # innocent jobs wait for it
_STEPS_PER_TRIAL = 1.5  # growth that comes in steps must be sure to take one
_LEAST_SHARE_OF_NOISE = 1 / 8  # a smaller loss says nothing of whether the fall goes on


class _Trial(NamedTuple):
    suspect_runs: bool
    length: int  # as a multiple of the usual


# Memory must fall in each run and in no pause. The pauses differ, so that no regular cause elsewhere fits them.
_RUN = _Trial(True, 1)
_TRIALS = (_Trial(False, 1), _RUN, _Trial(False, 2), _RUN, _Trial(False, 1), _RUN, _Trial(False, 1))


class _Reading(NamedTuple):
    at: float
    unseen_bytes: float
    available_with_swap_bytes: int

    def taken_since(self, earlier: "_Reading") -> float:
        """Return what has been taken unseen. The host must have lost it too, since a job's figures can come late."""
        lost_bytes = earlier.available_with_swap_bytes - self.available_with_swap_bytes
        return min(self.unseen_bytes - earlier.unseen_bytes, lost_bytes)


def _last_steps(unseen: Series, since: float, least_bytes: float, most_bytes: int) -> list[Run]:
    """Cut the end of the growth since a time into rises of at least `least_bytes`, the newest first."""
    steps: list[Run] = []
    until = unseen.times[-1]
    size_bytes = unseen.latest
    for time, value in unseen.newest_first():
        if time < since or (len(steps) > 1 and unseen.latest - size_bytes >= most_bytes):
            break
        if size_bytes - value >= least_bytes:
            steps.append(Run(time, until, int(size_bytes - value)))
            until = time
            size_bytes = value
    return steps


class Trials(enum.Enum):
    """How many of its trials a suspect has had."""

    TOO_FEW = enum.auto()
    ALL = enum.auto()


class Inquiry:
    """Tries the suspects in their order. All stay paused until it is over, but for the one whose turn it is."""

    def __init__(self, trend: Trend, suspects: Iterable[Job], unseen: Series, growth: Run, goes_on: bool) -> None:
        """Size the trials by the growth that is to be traced. Its steps are known only if it `goes_on` at the floor."""
        self._trend = trend
        self._unseen = unseen
        thresholds = trend.thresholds
        steps = []
        if goes_on:
            steps = _last_steps(unseen, growth.since, thresholds.noise_bytes / 2, thresholds.floor_bytes)
        longest_step_s = max((step.until - step.since for step in steps), default=0)
        wanted_s = max(
            _SHORTEST_TRIAL_S, thresholds.noise_bytes / growth.bytes_per_s, _STEPS_PER_TRIAL * longest_step_s
        )
        self._seconds = min(_LONGEST_TRIAL_S, wanted_s)
        self._bytes = min(thresholds.noise_bytes, growth.bytes_per_s * self._seconds) / 2  # half of what would go
        can_be_told = self._bytes >= thresholds.noise_bytes * _LEAST_SHARE_OF_NOISE
        self.suspects = list(suspects) if can_be_told else []
        self._waiting = list(self.suspects)
        self.found: dict[Job, Trials] = {}  # those that may be the cause
        self.cleared: dict[Job, float] = {}  # each with what it took in a run that did not count as a fall
        self.has_fallen_in_a_pause = False  # so that the cause is none of them, or is a GPU kernel
        self._index = 0  # of the trial
        self._before: _Reading | None = None  # at its start
        self._before_run: _Reading | None = None  # at the start of the last run
        # A pause cuts short a step of ordinary memory, but not one call to the driver.
        is_ordinary = is_over_half_of(trend.swappable.change_since(growth.since), growth.bytes)
        room_bytes = trend.level.available + swap_room(trend.level)
        if len(steps) > 1 and not is_ordinary and room_bytes <= max(step.bytes for step in steps):
            self.found = dict.fromkeys(self._waiting, Trials.TOO_FEW)  # the host could not bear a single run
            self._waiting = []

    @property
    def is_over(self) -> bool:
        return not self._waiting

    @property
    def running(self) -> Job | None:
        """The suspect that is not paused at this moment, if any."""
        return self._waiting[0] if self._waiting and _TRIALS[self._index].suspect_runs else None

    def update(self, now: float, are_still: bool) -> None:
        """Go on to the next trial if the result of this one is in. `are_still` says that the pause has taken hold."""
        if self.is_over:
            return
        suspect = self.running
        reading = _Reading(now, self._unseen.latest, self._trend.level.available_with_swap)
        if not self._before or not (suspect or are_still):
            self._before = reading
            return
        taken_bytes = reading.taken_since(self._before)
        has_fallen = taken_bytes >= self._bytes
        grows_openly = suspect and suspect.growth.measured.change_since(self._before.at) >= self._bytes
        if not has_fallen and not grows_openly and now - self._before.at < _TRIALS[self._index].length * self._seconds:
            return

        if suspect and has_fallen:
            self._start(self._index + 1, reading)
        elif suspect:
            self.cleared[suspect] = taken_bytes
            self._next_suspect(reading)
        elif has_fallen:
            self.has_fallen_in_a_pause = True
            self._waiting.clear()
        elif not self._before_run:
            self._start(self._index + 1, reading)
        elif reading.taken_since(self._before_run) < self._bytes / 2:
            self._next_suspect(reading)  # NVML has since shown what it took
        elif self._index + 1 < len(_TRIALS) and self._has_room_for_another_run(self._before_run):
            self._start(self._index + 1, reading)
        else:
            was_last = self._index + 1 == len(_TRIALS)
            self.found[self._waiting[0]] = Trials.ALL if was_last else Trials.TOO_FEW
            self._next_suspect(reading)

    def cut_short(self) -> None:
        """End the inquiry. A suspect that has had a run with a fall and a pause with none may be the cause."""
        if self._waiting and self._index > _TRIALS.index(_RUN) + 1:
            self.found[self._waiting[0]] = Trials.TOO_FEW
        self._waiting = []

    def _has_room_for_another_run(self, before_last: _Reading) -> bool:
        level = self._trend.level
        last_run_bytes = before_last.available_with_swap_bytes - level.available_with_swap
        return level.available - last_run_bytes >= self._trend.thresholds.critical_bytes

    def _next_suspect(self, reading: _Reading) -> None:
        """Move on. If all have had their turn and several share the fall, give the fastest a longer one."""
        del self._waiting[0]
        if not self._waiting and len(self.cleared) > 1 and sum(self.cleared.values()) >= self._bytes:
            fastest = max(self.cleared, key=lambda suspect: self.cleared[suspect])
            self._seconds = min(_LONGEST_TRIAL_S, self._seconds * 2 * self._bytes / self.cleared[fastest])
            self._waiting = [fastest]
            self.cleared.clear()
        self._start(_TRIALS.index(_RUN), reading)

    def _start(self, index: int, reading: _Reading) -> None:
        self._index = index
        self._before = None  # a pause is measured from when it has taken hold
        if _TRIALS[index].suspect_runs:
            self._before = self._before_run = reading
