"""Thin a long history to a few records.

Time is cut into steps, and the worst record of each step is kept, so that a spike of a second still shows in a week.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from watchdogd.evidence.samples import Sample

Slack = Callable[[Sample], int]  # scores a record, and is lowest for the worst

_HOUR_S = 3600
_DAY_S = 24 * _HOUR_S
_ROUND_STEPS_S = (1, 5, 10, 30, 60, 120, 600, 1800, _HOUR_S, 3 * _HOUR_S, 6 * _HOUR_S, 12 * _HOUR_S)


class _Kept(NamedTuple):
    slack: int
    position: int  # in the series, whose clock may jump
    sample: Sample

    @property
    def rank(self) -> tuple[int, int]:
        """Lowest for the worst record, and among equals for the latest."""
        return self.slack, -self.position


class Bucket:
    """The records of one step. It keeps the worst, and beside it one for each event, such as the daemon's start."""

    def __init__(self, position: int, sample: Sample, slack: Slack) -> None:
        self.start = sample.time
        self.end = sample.time
        self.first_event = sample.event  # of its earliest record
        self.by_event = {sample.event: _Kept(slack(sample), position, sample)}

    @property
    def worst(self) -> Sample:
        return min(self.by_event.values(), key=lambda kept: kept.rank).sample

    def merge(self, other: "Bucket") -> None:
        if other.start < self.start:
            self.start = other.start
            self.first_event = other.first_event
        self.end = max(self.end, other.end)
        for event, kept in other.by_event.items():
            if event not in self.by_event or kept.rank < self.by_event[event].rank:
                self.by_event[event] = kept


def doubling(first_s: float) -> Iterator[float]:
    """Yield steps without end, each twice as long as the one before."""
    for doublings in itertools.count():
        yield first_s * 2**doublings


def bucketed(series: Iterable[Sample], most: int, slack: Slack, steps_s: Iterator[float]) -> tuple[list[Bucket], float]:
    """Thin a series as it is read, by the first of `steps_s` that keeps at most `most` records.

    Return the buckets in order of time, and the step. Each step must be a multiple of the one before, so that the
    short buckets merge into long ones.
    """
    step_s = next(steps_s)
    buckets: dict[int, Bucket] = {}
    kept_count = 0
    for position, sample in enumerate(series):
        kept_count += _insert(buckets, Bucket(position, sample, slack), step_s)
        while kept_count > most:
            step_s = next(steps_s)
            shorter = buckets.values()
            buckets = {}
            kept_count = 0
            for bucket in shorter:
                kept_count += _insert(buckets, bucket, step_s)
    return [buckets[index] for index in sorted(buckets)], step_s


def fitted(series: Iterable[Sample], most: int, slack: Slack) -> tuple[list[Sample], float]:
    """Return at most `most` records, and the round step that it took. The step is 0 if all of them fit."""
    rest = iter(series)
    head = list(itertools.islice(rest, most + 1))
    if len(head) <= most:
        return head, 0
    steps_s = itertools.chain(_ROUND_STEPS_S, doubling(_DAY_S))
    buckets, step_s = bucketed(itertools.chain(head, rest), most, slack, steps_s)
    return _records(buckets), step_s


def thinned(series: Iterable[Sample], step_s: float, slack: Slack) -> Iterator[Sample]:
    """Thin a series by a given step, holding only one step at a time. A step of 0 keeps every record."""
    if not step_s:
        yield from series
        return
    for _, records in itertools.groupby(series, lambda sample: sample.time // step_s):
        buckets: dict[int, Bucket] = {}
        for position, sample in enumerate(records):
            _insert(buckets, Bucket(position, sample, slack), step_s)
        yield from _records(buckets.values())


def _insert(buckets: dict[int, Bucket], new: Bucket, step_s: float) -> int:
    """Merge a bucket into the one for its step, and return how many more records are now kept."""
    index = int(new.start // step_s)
    if index not in buckets:
        buckets[index] = new
        return len(new.by_event)
    bucket = buckets[index]
    count_before = len(bucket.by_event)
    bucket.merge(new)
    return len(bucket.by_event) - count_before


def _records(buckets: Iterable[Bucket]) -> list[Sample]:
    """List what the buckets kept, in the order of the series."""
    kept: list[_Kept] = []
    for bucket in buckets:
        kept.extend(bucket.by_event.values())
    kept.sort(key=lambda each: each.position)
    return [each.sample for each in kept]
