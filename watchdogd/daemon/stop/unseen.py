"""A shortage's dealings with memory that no job's figures show: when to hold an inquiry, and what it has found.

In an ordinary stop there is no such memory. Then `UnseenMemory` finds nobody, pauses nobody and delays nothing.
"""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field

from watchdogd.daemon.stop.blame import Choice, StopVerdict, Suspect, largest
from watchdogd.daemon.stop.falls import Fall, UnseenGrowth
from watchdogd.daemon.stop.inquiry import Inquiry, Trials
from watchdogd.daemon.view.trend import REACTION_S, Trend, is_over_half_of
from watchdogd.host.model import NO_RUN, WORKING_SHARE, Job, Run

_LONGEST_INQUIRY_S = 300.0  # then all run for a while, well before torch gives up on a collective after 10 minutes
_SLEEPING_SHARE = 0.001  # of one core. A job that used less can hardly have touched a page.

Takers = Mapping[Job | None, Run]  # what each paused job had just taken, with None for the unseen memory


@dataclass
class PastInquiries:
    """What earlier inquiries have shown. It outlasts a shortage, until the reserve is back or a job is stopped."""

    cleared: set[Job] = field(default_factory=set)  # by one that ran out of time
    has_fallen_in_a_pause: bool = False
    repeat_below_bytes: float = math.inf  # of available memory

    def follow(self, available_bytes: int) -> None:
        """Have one that found nobody repeated once half of what was left has gone, counted from the highest since."""
        self.repeat_below_bytes = max(self.repeat_below_bytes, available_bytes / 2)


class UnseenMemory:
    """Traces the unseen memory of one shortage to a job, with inquiry.py."""

    def __init__(self, trend: Trend, growth: UnseenGrowth, past: PastInquiries, work: Mapping[Job, float]) -> None:
        """`work` is the share of a core that each job used just before the shortage."""
        self._trend = trend
        self.size = growth.size
        self.without_dips = growth.without_dips
        self._grown_bytes = 0.0  # in the last fall for which it was blamed, less any way back up from a dip
        self._past = past
        self._work = work
        self._inquiry: Inquiry | None = None
        self._found: dict[Job, Trials] = {}  # the jobs that may be the cause
        self.is_out_of_time = False  # the shortage is to end with nobody found, and the trials go on at the next fall

    @property
    def is_being_traced(self) -> bool:
        return self._inquiry is not None

    def _work_of(self, job: Job | None) -> float:
        return self._work.get(job, 0) if job else 0

    # The unseen memory's growth. The jobs' figures may only be late to show it.

    def record_growth(self, since: float) -> None:
        """Record how much it has grown in a fall that began at that time."""
        self._grown_bytes = max(0, self.without_dips.change_since(since))

    def is_mostly_explained_by(self, size_bytes: float) -> bool:
        """Tell whether that many bytes are more than half of the recorded growth."""
        return is_over_half_of(size_bytes, self._grown_bytes)

    # The inquiry.

    def needs_inquiry(self, choice: Choice, fall: Fall, takers: Takers) -> bool:
        """Tell whether unseen memory could be the cause, or is taking the last of the room."""
        if self._inquiry or self._found or self.is_out_of_time or fall.is_stall:
            return False
        if self._trend.level.available >= self._past.repeat_below_bytes:
            return False
        could_be_cause = any(not each.job and each.recent.bytes for each in (choice.ranking[0], *choice.rivals))
        return could_be_cause or None in takers

    def start_inquiry(self, pausable: Sequence[Job], growth: Run, takers: Takers) -> None:
        """Start to try the jobs in turn for this growth, the likeliest first."""
        # A job that is known to grow fast could take all that is left in one trial.
        room_bytes = max(0, self._trend.level.available - self._trend.thresholds.critical_bytes)
        suspects = [job for job in pausable if takers.get(job, NO_RUN).bytes_per_s * REACTION_S <= room_bytes]
        suspects.sort(key=lambda job: (job in self._past.cleared, job in takers, -self._work_of(job)))
        self._inquiry = Inquiry(self._trend, suspects, self.size, growth, None in takers)
        # With no trial at all it is a guess, which only a job at work must answer for.
        if not self._past.has_fallen_in_a_pause:
            self._found = {job: Trials.TOO_FEW for job in self._inquiry.found if self._work_of(job) >= WORKING_SHARE}
        if self._inquiry.is_over:
            self._end_inquiry()

    def update(self, now: float, shortage_age_s: float, jobs: Collection[Job], are_still: Callable[[], bool]) -> None:
        """Take any inquiry a step further, and forget the jobs that have ended."""
        if inquiry := self._inquiry:
            inquiry.update(now, are_still())
            if shortage_age_s >= _LONGEST_INQUIRY_S:
                inquiry.cut_short()
                self._past.cleared.update(inquiry.cleared)
                self.is_out_of_time = not inquiry.found
            self._found = inquiry.found
            self._past.has_fallen_in_a_pause |= inquiry.has_fallen_in_a_pause
            if inquiry.is_over:
                self._end_inquiry()
        self._found = {job: trials for job, trials in self._found.items() if job in jobs}

    def _end_inquiry(self) -> None:
        self._inquiry = None
        if not self._found and not self.is_out_of_time:
            # Jobs are not to be paused over and over for a cause that is none of them.
            self._past.repeat_below_bytes = self._trend.level.available / 2

    def record_fall(self) -> None:
        """Clear the jobs that a finished inquiry found. They are paused, so they fitted its trials by chance."""
        if not self._inquiry:
            self._found = {}

    def stop_tracing(self) -> None:
        """Drop the inquiry and its findings, since the jobs' figures have caught up with the memory."""
        self._inquiry = None
        self._found = {}

    # What the judge makes of it.

    def is_traced_to(self, job: Job) -> bool:
        return job in self._found

    def with_trials(self, paused: set[Job]) -> set[Job]:
        """Add an inquiry's suspects to the paused jobs, and take out the one whose turn it is to run."""
        if not self._inquiry:
            return paused
        return paused.union(self._inquiry.suspects) - {self._inquiry.running}

    def charge_to_found(self, everyone: list[Suspect]) -> list[Suspect]:
        """Count the first suspect, which is the unseen memory, as growth of the jobs that were found, if any were."""
        if not self._found:
            return everyone
        unseen, *suspects = everyone
        for index, suspect in enumerate(suspects):
            if suspect.job in self._found:
                continuing = largest([suspect.continuing, unseen.continuing])
                suspects[index] = Suspect(
                    suspect.job, suspect.standing, continuing, continuing, suspect.taken_bytes, is_found_by_pausing=True
                )
        return sorted(suspects, key=lambda suspect: -self._work_of(suspect.job))

    def lacks_trials(self, suspect: Suspect) -> bool:
        return suspect.job in self._found and self._found[suspect.job] is Trials.TOO_FEW

    def may_be_found_by_chance(self, suspect: Suspect) -> bool:
        """Tell whether the case against a job that was found is weak: it had few trials, or showed no sign of work."""
        has_slept = suspect.job in self._found and self._work_of(suspect.job) < _SLEEPING_SHARE
        return has_slept or self.lacks_trials(suspect)

    def guess(self, now: float, choice: Choice, fall: Fall, are_still: Callable[[], bool]) -> StopVerdict | None:
        """Blame a job's managed memory for a fall that no pause stops, since a queued GPU kernel may be filling it."""
        are_all_paused = self._inquiry and not self._inquiry.running and are_still()
        has_pausing_failed = are_all_paused or self._past.has_fallen_in_a_pause
        has_just_fallen_unseen = fall.is_new(now) and None in fall.takers
        if not (has_pausing_failed and has_just_fallen_unseen and fall.is_critical):
            return None
        guesses = []
        for suspect in choice.ranking:
            job = suspect.job
            is_working = self._work_of(job) >= WORKING_SHARE
            if job and is_working and suspect.standing.may_end and job.unmeasured_managed_bytes >= fall.bytes:
                guesses.append(StopVerdict(job, suspect, "guess"))
        return max(guesses, key=lambda guess: guess.victim.growth.guessed.latest, default=None)
