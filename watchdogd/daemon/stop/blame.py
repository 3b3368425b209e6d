"""The rule that chooses the victim when the host is short of memory. docs/incidents.md states it in five sentences."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from watchdogd.daemon.ending.ranks import are_one_distributed_job
from watchdogd.evidence.facts import Grounds
from watchdogd.host.model import NO_RUN, Job, Run
from watchdogd.host.series import Series

RANKS = ("low", "normal", "high", "guaranteed")  # the priorities, and above them a job within its guarantee

# Growth counts at the pace of the slowest third of its period. With halves, any two loads would pass for a leak.
_PARTS = 3
_MOST_UNEVEN = 4  # a third with more than this many times the growth of another has a load in it
_SHORTEST_PART_S = 0.05  # a few samples
_NEXT_PART_FACTOR = 1.25  # so that some period comes within a fifth of any run's real length
# Growth goes on if it has kept this share of its pace. So a server's warm-up does not pass for the rest of its load.
_GOING_SHARE = 1 / 2
# A job with more than this share of the first suspect's growth could as well be the cause.
_RIVAL_SHARE = 1 / 2
# One load fades during the longest pause. What is left may be a leak between two steps, or a notebook's few loads.
_RESTING_SHARE = 1 / 2
# A load and a leak's one large step look alike. In that doubt, it is far better to lose a job this much smaller.
_SMALL_SHARE = 1 / 4


class Standing(NamedTuple):
    """How a job may be treated."""

    may_end: bool = False  # not if it is protected, uses no GPU or is outside --only-under, or if stopping is off
    rank: int = RANKS.index("normal")


class Suspect(NamedTuple):
    """A job, and its growth past its own earlier peak.

    Say that a job has leaked 40 MiB/s for 10 minutes. Its `recent` growth is then 23 GiB. If it has taken the last
    of the memory at that pace too, all 23 GiB are `continuing`, and a job is blamed for that. If it stopped a
    minute ago, none is, and its recent growth only makes it a rival, which fades as it rests.
    """

    job: Job | None  # None stands for the memory that no job's figures show
    standing: Standing
    continuing: Run  # its largest growth that is known to go on, or that only a pause or a refusal has ended
    recent: Run  # its largest growth, which may be over, or may only be between two steps
    taken_bytes: int = 0  # of the last of the memory
    is_found_by_pausing: bool = False
    has_only_loaded: bool = False  # its recent growth is not steady

    @property
    def resting_bytes(self) -> float:
        """What its recent growth counts for once the longest pause is over."""
        return _RESTING_SHARE * self.recent.bytes


class Choice(NamedTuple):
    ranking: list[Suspect]  # the likeliest cause first
    victim: Job | None  # None if the cause may not be ended
    rivals: list[Suspect]  # if one of these is the real cause, another job should go

    @property
    def is_clear(self) -> bool:
        return self.ranking[0].continuing.bytes > 0 and not self.rivals


class StopVerdict(NamedTuple):
    """The decision to end a job. judge.py makes it once the cause is clear, or the wait is over."""

    victim: Job
    cause: Suspect  # the victim itself, unless that has a lower rank
    grounds: Grounds
    is_for_a_load: bool = False  # and not for steady growth


def choose(suspects: Iterable[Suspect], short_bytes: int, is_time_up: bool) -> Choice:
    """Rank the suspects, and choose whom to end so that the host gets `short_bytes` back."""

    def weight(suspect: Suspect) -> tuple[float, int]:
        resting_bytes = suspect.resting_bytes if is_time_up else 0
        return max(suspect.continuing.bytes, resting_bytes), suspect.taken_bytes

    ranking = sorted(suspects, key=weight, reverse=True)
    first, *others = ranking
    victim = victim_for(first, ranking, short_bytes)
    rivals = []
    for other in others:
        is_close = other.recent.bytes > _RIVAL_SHARE * first.continuing.bytes
        if is_close and not _go_together(victim, victim_for(other, ranking, short_bytes)):
            rivals.append(other)
    return Choice(ranking, victim, rivals)


def victim_for(cause: Suspect, ranking: Sequence[Suspect], short_bytes: int) -> Job | None:
    """Return the lowest job that the cause outranks and that holds enough, or else the cause itself."""
    has_a_claim = cause.job and cause.job.holds_gpu  # priorities are for sharing a GPU
    for suspect in sorted(ranking, key=lambda suspect: suspect.standing.rank):
        is_outranked = has_a_claim and suspect.standing.rank < cause.standing.rank
        if is_outranked and suspect.standing.may_end and suspect.job and suspect.job.host_bytes >= short_bytes:
            return suspect.job
    return cause.job if cause.standing.may_end else None


def _go_together(one: Job | None, other: Job | None) -> bool:
    return bool(one and other and (one is other or are_one_distributed_job(one, other)))


def with_loads(suspects: Sequence[Suspect], fitted_at: float | None, now: float, least_bytes: int) -> list[Suspect]:
    """Count even a single load as recent growth, where steady growth alone would blame the wrong job.

    `fitted_at` is when the paused jobs still had room for all that they need now, if they ever had.
    """
    if fitted_at is not None and not any(suspect.recent.bytes for suspect in suspects):
        loads_since = {suspect.job: fitted_at for suspect in suspects if suspect.job}  # who has taken their room?
    else:
        loads_since = _small_jobs_beside(max(suspects, key=lambda suspect: suspect.continuing.bytes), suspects)

    counted = []
    for suspect in suspects:
        job = suspect.job
        load = NO_RUN
        if job and job in loads_since:
            grown = Run(loads_since[job], now, int(job.growth.peaks.change_since(loads_since[job])))
            load = largest_kept([grown], job.growth.measured, least_bytes)
        if load.bytes > suspect.recent.bytes:
            counted.append(suspect._replace(recent=load, has_only_loaded=True))
        else:
            counted.append(suspect)
    return counted


def _small_jobs_beside(first: Suspect, suspects: Sequence[Suspect]) -> dict[Job, float]:
    """Find the much smaller jobs that may go in place of the first suspect, each with when its growth may have begun.

    A job that started later is left out, since its load is only its start-up.
    """
    if not first.job or not first.continuing.bytes:
        return {}
    if first.job.unmeasured_managed_bytes:
        return {}  # a rival means a wait, and no pause stops a GPU kernel that is filling it
    longest_s = _NEXT_PART_FACTOR * (first.continuing.until - first.continuing.since)
    began_at = max(first.continuing.until - longest_s, first.job.growth.first_seen_at)
    small = {}
    for job, standing, *_ in suspects:
        if not job or not standing.may_end:
            continue
        if job.growth.first_seen_at <= began_at and job.growth.peaks.change_since(began_at) > 0:
            lost_bytes = sum(other.host_bytes for other, *_ in suspects if other and _go_together(job, other))
            if lost_bytes < _SMALL_SHARE * first.job.host_bytes:
                small[job] = began_at
    return small


def runs(peaks: Series, now: float) -> Iterator[Run]:
    """Measure a job's growth in each period that ends now, and all through which it grew.

    `peaks` is the job's highest size so far, over time. Each period is cut into thirds, and the least of their rises
    counts three times. So rises of 2, 3 and 4 GiB are a run of 6 GiB, and a load's 0, 9 and 0 GiB are none.
    """
    if not peaks.times:
        return
    part_s = max(_SHORTEST_PART_S, now - peaks.times[-1])
    while now - (_PARTS - 1) * part_s >= peaks.times[0]:
        sizes = [peaks.at(now - part * part_s) for part in range(_PARTS + 1)]
        rises = [later - earlier for later, earlier in itertools.pairwise(sizes)]
        if 0 < max(rises) <= _MOST_UNEVEN * min(rises):
            yield Run(now - _PARTS * part_s, now, int(_PARTS * min(rises)))
        part_s *= _NEXT_PART_FACTOR


def goes_on(run: Run, latest: Run) -> bool:
    """Tell whether a job's latest growth continues one of its runs."""
    return latest.bytes_per_s >= _GOING_SHARE * run.bytes_per_s


def largest(some: Iterable[Run]) -> Run:
    return max(some, key=lambda run: run.bytes, default=NO_RUN)


def largest_kept(some: Iterable[Run], sizes: Series, least_bytes: int) -> Run:
    """Return the largest of these runs, less what the job has since given back. Ignore any under `least_bytes`."""
    kept = [Run(since, until, min(size, int(sizes.change_since(since)))) for since, until, size in some]
    return largest(run for run in kept if run.bytes >= least_bytes)
