"""Find the cause of a fall that no figure explains, by pausing the suspects."""

from collections.abc import Generator, Iterable, Sequence
from typing import NamedTuple

from watchdogd.daemon.view.trend import Trend
from watchdogd.host.model import Job

# The bounds of one trial. Innocent jobs are paused too, so only a host below half its floor justifies the longest.
_SHORTEST_S = 0.3
_USUAL_LONGEST_S = 2.0
_CRITICAL_LONGEST_S = 20.0
_LEAST_SHARE_OF_NOISE = 1 / 8  # a smaller loss says nothing of whether the fall goes on


class Trial(NamedTuple):
    """One pause. The fall goes on if the host loses this much within this time."""

    bytes: int
    seconds: float


class Finding(NamedTuple):
    job: Job | None
    falls_while_paused: bool = False


def trial_for(bytes_per_s: float, trend: Trend) -> Trial | None:
    """Size a trial for a fall of this speed. Return None if it is too slow to show in a pause that is justified."""
    noise_bytes = trend.thresholds.noise_bytes
    critically_low = trend.level.available < trend.thresholds.floor_bytes / 2
    longest_s = _CRITICAL_LONGEST_S if critically_low else _USUAL_LONGEST_S
    ample_s = 2 * noise_bytes / bytes_per_s
    seconds = min(longest_s, max(_SHORTEST_S, ample_s))
    expected_bytes = bytes_per_s * seconds
    size = min(noise_bytes // 2, int(expected_bytes / 2))
    if size < noise_bytes * _LEAST_SHARE_OF_NOISE:
        return None
    return Trial(size, seconds)


def likeliest_first(jobs: Iterable[Job], growers: Iterable[tuple[Job, int]]) -> list[Job]:
    """Sort suspects by their measured growth, and then by their size."""
    grown = dict(growers)
    return sorted(jobs, key=lambda job: (-grown.get(job, 0), -job.host_bytes))


def inquire(suspects: Sequence[Job], guess: Job | None) -> Generator[Sequence[Job], bool, Finding]:
    """Bisect the suspects, the likeliest of which comes first. Yield whom to pause, and be told if the fall went on.

    All are paused at first, which saves the host. If the fall goes on even so, the finding is `guess`: the job whose
    managed pages it may be, since a queued GPU kernel can touch those while its process is paused.
    """
    falls = yield suspects
    if falls:
        return Finding(guess, falls_while_paused=True)
    while len(suspects) > 1:
        half = len(suspects) // 2
        falls = yield suspects[:half]
        suspects = suspects[half:] if falls else suspects[:half]

    # Let the last suspect run twice, since a cause outside the suspects may have begun again by chance.
    for paused, should_fall in (((), True), (suspects, False), ((), True)):
        falls = yield paused
        if falls != should_fall:
            return Finding(None)
    return Finding(suspects[0])
