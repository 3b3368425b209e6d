"""Reading the flight recorder's files, one at a time, so that a week takes no more memory than an hour."""

import heapq
import itertools
import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from watchdogd.evidence import samples
from watchdogd.evidence.samples import FORMAT_VERSION, JobSample, ProcessSample, Sample

# Two rings, so that days of danger cannot push out the week.
SLOW, FAST = "slow", "fast"
_NAME = re.compile(r"(\d{1,18})-([0-9a-f]{32})-(slow|fast)-(\d{1,18})\.v(\d{1,4})", re.ASCII)
_TAIL_BYTES = 1 << 16


class Boot(NamedTuple):
    number: int  # counts up, whatever the clock does
    id: str


class Segment(NamedTuple):
    """One file. Within it the clock never jumps."""

    boot: Boot
    ring: str
    number: int
    version: int = FORMAT_VERSION

    @property
    def name(self) -> str:
        return f"{self.boot.number:06}-{self.boot.id}-{self.ring}-{self.number:06}.v{self.version}"


def history_dir(state_dir: Path) -> Path:
    return state_dir / "history"


def segments(state_dir: Path) -> list[Segment]:
    """Of every version, each ring's oldest first."""
    try:
        matches = map(_NAME.fullmatch, os.listdir(history_dir(state_dir)))
    except FileNotFoundError:
        return []
    return sorted(Segment(Boot(int(m[1]), m[2]), m[3], int(m[4]), int(m[5])) for m in matches if m)


def boots(state_dir: Path) -> list[Boot]:
    return sorted({segment.boot for segment in segments(state_dir)})


def last_of(state_dir: Path, segment: Segment) -> Sample | None:
    found = samples.decode_last(_content(state_dir, segment, _TAIL_BYTES))
    return found or samples.decode_last(_content(state_dir, segment))


def read(state_dir: Path, since: float = -math.inf, until: float = math.inf) -> Iterator[Sample]:
    """The samples between two Unix times, in the order in which they were taken."""

    def ring(files: Iterable[Segment]) -> Iterator[Sample]:
        for segment in files:
            if (last := last_of(state_dir, segment)) and last.time >= since:
                found = samples.decode(_content(state_dir, segment))
                yield from (s for s in itertools.takewhile(lambda s: s.time <= until, found) if s.time >= since)

    for _, files in itertools.groupby(segments(state_dir), lambda segment: segment.boot):
        yield from _merged(map(ring, _rings(files)))


def read_end(state_dir: Path, boot: Boot, span_s: float) -> Iterator[Sample]:
    """The last seconds that were recorded in a boot."""
    files = (segment for segment in segments(state_dir) if segment.boot == boot)
    ends = {segment: last.uptime_s for segment in files if (last := last_of(state_dir, segment))}
    start_s = max(ends.values(), default=0) - span_s

    def ring(files: Iterable[Segment]) -> Iterator[Sample]:
        for segment in files:
            yield from (s for s in samples.decode(_content(state_dir, segment)) if s.uptime_s >= start_s)

    return _merged(map(ring, _rings(segment for segment, end_s in ends.items() if end_s >= start_s)))


def with_notebooks(series: Iterable[Sample], processes: Iterable[Mapping[str, Any]]) -> Iterator[Sample]:
    """The history is public, and notebooks are not. So they come from what the reader may see: `status`'s entries."""
    titles = {}
    for process in processes:
        if process.get("notebook") and "title" in process:
            for key in ("pid", "job"):
                titles[process.get(key), process.get("public_title")] = process["title"]
    for sample in series:
        rows: list[JobSample | ProcessSample] = [*sample.jobs, *sample.processes]
        for row in rows:
            row.title = titles.get((row.pid, row.title), row.title)
        yield sample


def _rings(files: Iterable[Segment]) -> list[list[Segment]]:
    return [list(ring) for _, ring in itertools.groupby(files, lambda segment: segment.ring)]


def _merged(rings: Iterable[Iterator[Sample]]) -> Iterator[Sample]:
    return heapq.merge(*rings, key=lambda sample: sample.uptime_s)


def _content(state_dir: Path, segment: Segment, tail_bytes: int | None = None) -> bytes:
    path = history_dir(state_dir) / segment.name
    if segment.version != FORMAT_VERSION or not os.path.isfile(path):
        return b""
    try:
        with open(path, "rb") as file:
            if tail_bytes:
                file.seek(max(0, os.fstat(file.fileno()).st_size - tail_bytes))
            return file.read()
    except PermissionError:
        raise
    except OSError:  # dropped just now as the oldest, or damaged
        return b""
