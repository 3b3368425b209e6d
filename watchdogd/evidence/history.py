"""Read the flight recorder's files, one at a time, so that a week takes no more memory than an hour."""

import heapq
import itertools
import math
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from watchdogd.evidence import samples
from watchdogd.evidence.samples import FORMAT_VERSION, JobSample, ProcessSample, Sample

# Two rings, so that days of danger cannot push out the week.
SLOW = "slow"
FAST = "fast"
_NAME = re.compile(r"(\d{1,18})-([0-9a-f]{32})-(slow|fast)-(\d{1,18})\.v(\d{1,4})", re.ASCII)
_TAIL_BYTES = 1 << 16  # nearly always holds a file's last record


class Boot(NamedTuple):
    number: int  # counts up, whatever the clock does
    id: str


class Segment(NamedTuple):
    """One file of the history. Within a file the clock never jumps."""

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
    """List the history's files of every format version, by boot, then by ring, then oldest first."""
    try:
        names = os.listdir(history_dir(state_dir))
    except FileNotFoundError:
        return []
    found = []
    for name in names:
        if match := _NAME.fullmatch(name):
            boot_number, boot_id, ring, number, version = match.groups()
            found.append(Segment(Boot(int(boot_number), boot_id), ring, int(number), int(version)))
    return sorted(found)


def boots(state_dir: Path) -> list[Boot]:
    return sorted({segment.boot for segment in segments(state_dir)})


def last_of(state_dir: Path, segment: Segment) -> Sample | None:
    """Return a file's last whole record."""
    in_tail = samples.decode_last(_content(state_dir, segment, _TAIL_BYTES))
    return in_tail or samples.decode_last(_content(state_dir, segment))


def read(state_dir: Path, since: float = -math.inf, until: float = math.inf) -> Iterator[Sample]:
    """Yield the samples between two Unix times, in the order in which they were taken."""

    def read_file(segment: Segment) -> Iterator[Sample]:
        last = last_of(state_dir, segment)
        if not last or last.time < since:
            return
        for sample in samples.decode(_content(state_dir, segment)):
            if sample.time > until:
                return
            if sample.time >= since:
                yield sample

    for _, files in itertools.groupby(segments(state_dir), lambda segment: segment.boot):
        yield from _merge_rings(files, read_file)


def read_end(state_dir: Path, boot: Boot, span_s: float) -> Iterator[Sample]:
    """Yield the samples of the last `span_s` seconds that were recorded in a boot."""
    ends_s = {}
    for segment in segments(state_dir):
        if segment.boot == boot and (last := last_of(state_dir, segment)):
            ends_s[segment] = last.uptime_s
    start_s = max(ends_s.values(), default=0) - span_s

    def read_file(segment: Segment) -> Iterator[Sample]:
        for sample in samples.decode(_content(state_dir, segment)):
            if sample.uptime_s >= start_s:
                yield sample

    recent = [segment for segment, end_s in ends_s.items() if end_s >= start_s]
    return _merge_rings(recent, read_file)


def with_notebooks(series: Iterable[Sample], processes: Iterable[Mapping[str, Any]]) -> Iterator[Sample]:
    """Put notebooks' names into the samples' titles.

    Every user can read the history, so it has only public titles. `processes` are the entries of `status` or of
    incidents that this reader may see.
    """
    private_titles = {}
    for process in processes:
        if process.get("notebook") and "title" in process:
            public_title = process.get("public_title")
            private_titles[process.get("pid"), public_title] = process["title"]
            private_titles[process.get("job"), public_title] = process["title"]
    for sample in series:
        rows: list[JobSample | ProcessSample] = [*sample.jobs, *sample.processes]
        for row in rows:
            row.title = private_titles.get((row.pid, row.title), row.title)
        yield sample


def _merge_rings(files: Iterable[Segment], read_file: Callable[[Segment], Iterator[Sample]]) -> Iterator[Sample]:
    """Read one boot's files, and merge the samples of its two rings by uptime."""
    rings = []
    for _, ring in itertools.groupby(files, lambda segment: segment.ring):
        rings.append(itertools.chain.from_iterable(map(read_file, list(ring))))
    return heapq.merge(*rings, key=lambda sample: sample.uptime_s)


def _content(state_dir: Path, segment: Segment, tail_bytes: int | None = None) -> bytes:
    """Read a file, or only its tail. One that is gone, damaged or in another format reads as empty."""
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
