"""Finds whose memory it is that no figure shows, by pausing all suspects and letting each run in turn."""

from collections.abc import Iterable
from typing import NamedTuple

from watchdogd.daemon.view.trend import Trend
from watchdogd.host.model import Job

FREEZE_TAKES_S = 0.1  # after this long, a paused job has taken its last page
_SHORTEST_TRIAL_S = 0.5  # NVML's answers lag by this much, and may yet show whose the memory is
_LONGEST_TRIAL_S = 60.0  # innocent jobs wait for it
_LEAST_SHARE_OF_NOISE = 1 / 8  # a smaller loss says nothing of whether the fall goes on


class _Trial(NamedTuple):
    suspect_runs: bool
    length: int  # as a multiple of the usual


# Memory must fall in each run and in no pause. The pauses differ, so that no regular cause elsewhere fits them.
_RUN = _Trial(True, 1)
_TRIALS = (_Trial(False, 1), _RUN, _Trial(False, 2), _RUN, _Trial(False, 1), _RUN, _Trial(False, 1))


class Inquiry:
    """Tries the suspects in their order. All stay paused until it is over, but for the one whose turn it is."""

    def __init__(self, now: float, trend: Trend, suspects: Iterable[Job], bytes_per_s: float) -> None:
        self._trend = trend
        noise_bytes = trend.thresholds.noise_bytes
        self._seconds = min(_LONGEST_TRIAL_S, max(_SHORTEST_TRIAL_S, noise_bytes / bytes_per_s))
        self._bytes = min(noise_bytes, bytes_per_s * self._seconds) / 2  # half of what the fall would take
        can_be_told = self._bytes >= noise_bytes * _LEAST_SHARE_OF_NOISE
        self.suspects = list(suspects) if can_be_told else []
        self.found: list[Job] = []
        self._waiting = list(self.suspects)
        self._too_little: dict[Job, float] = {}  # what each took in a run that did not count as a fall
        self._available_before_run = 0
        self._unseen_before: float | None = None
        self._start(0, now)

    @property
    def is_over(self) -> bool:
        return not self._waiting

    @property
    def running(self) -> Job | None:
        """The suspect that is not paused at this moment, if any."""
        return self._waiting[0] if self._waiting and _TRIALS[self._index].suspect_runs else None

    def update(self, now: float, unseen_bytes: float) -> None:
        """Go on to the next trial if the result of this one is in."""
        if self.is_over:
            return
        suspect = self.running
        elapsed_s = now - self._started_at
        if self._unseen_before is None or (not suspect and elapsed_s < FREEZE_TAKES_S):
            self._unseen_before = unseen_bytes
            return
        taken_bytes = unseen_bytes - self._unseen_before
        has_fallen = taken_bytes >= self._bytes
        grows_openly = suspect and suspect.growth.measured.since(self._started_at) >= self._bytes
        if not has_fallen and not grows_openly and elapsed_s < _TRIALS[self._index].length * self._seconds:
            return

        if suspect and has_fallen:
            self._start(self._index + 1, now)
        elif suspect:
            self._too_little[suspect] = taken_bytes
            self._next_suspect(now)
        elif has_fallen:
            self._waiting.clear()  # the cause is none of them
        elif self._index + 1 < len(_TRIALS) and self._has_room_for_another_run():
            self._start(self._index + 1, now)
        else:
            self.found.append(self._waiting[0])
            self._next_suspect(now)

    def _has_room_for_another_run(self) -> bool:
        available = self._trend.level.available
        last_run_bytes = self._available_before_run - available
        return self._index == 0 or available - last_run_bytes >= self._trend.thresholds.floor_bytes / 2

    def _next_suspect(self, now: float) -> None:
        """Move on. If all have had their turn and several share the fall, give the fastest a longer one."""
        del self._waiting[0]
        if not self._waiting and len(self._too_little) > 1 and sum(self._too_little.values()) >= self._bytes:
            fastest = max(self._too_little, key=lambda suspect: self._too_little[suspect])
            self._seconds = min(_LONGEST_TRIAL_S, self._seconds * 2 * self._bytes / self._too_little[fastest])
            self._waiting = [fastest]
            self._too_little.clear()
        self._start(_TRIALS.index(_RUN), now)

    def _start(self, index: int, now: float) -> None:
        self._index = index
        self._started_at = now
        self._unseen_before = None
        if _TRIALS[index].suspect_runs:
            self._available_before_run = self._trend.level.available
