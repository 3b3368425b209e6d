"""Finding the cause of a fall that no figure explains, by pausing the suspects."""

from collections.abc import Generator, Iterable, Sequence
from typing import NamedTuple

from watchdogd.daemon.view.trend import Trend
from watchdogd.host.model import Job

_SHORTEST_S, _SHORT_S, _LONGEST_S = 0.3, 2.0, 20.0


class Trial(NamedTuple):
    """The fall goes on if the host loses this much within this time."""

    bytes: int
    seconds: float


class Finding(NamedTuple):
    job: Job | None
    falls_while_paused: bool = False


def trial_for(bytes_per_s: float, trend: Trend) -> Trial | None:
    """None if the fall is too slow to show in a pause that the danger justifies."""
    thresholds = trend.thresholds
    longest_s = _LONGEST_S if trend.level.available < thresholds.floor_bytes / 2 else _SHORT_S
    seconds = min(longest_s, max(_SHORTEST_S, 2 * thresholds.noise_bytes / bytes_per_s))
    size = min(thresholds.noise_bytes // 2, int(bytes_per_s * seconds / 2))
    return Trial(size, seconds) if size >= thresholds.noise_bytes / 8 else None


def likeliest_first(jobs: Iterable[Job], growers: Iterable[tuple[Job, int]]) -> list[Job]:
    grown = dict(growers)
    return sorted(jobs, key=lambda job: (-grown.get(job, 0), -job.host_bytes))


def inquire(suspects: Sequence[Job], guess: Job | None) -> Generator[Sequence[Job], bool, Finding]:
    """Yields whom to pause, and is told whether the fall went on. The likeliest suspect comes first.

    All are paused at once, which saves the host, and let go by halves. `guess` is whose managed pages it may be.
    """
    if (yield suspects):
        return Finding(guess, falls_while_paused=True)  # as a queued GPU kernel does
    while len(suspects) > 1:
        likelier, others = suspects[: len(suspects) // 2], suspects[len(suspects) // 2 :]
        suspects = others if (yield likelier) else likelier
    # Twice, since a cause outside the suspects may have begun again by chance.
    return Finding(suspects[0] if (yield ()) and not (yield suspects) and (yield ()) else None)
