"""Any length of history, reduced as it is read to what a chart can show."""

import heapq
from collections import defaultdict
from collections.abc import Iterable, Set
from dataclasses import dataclass, field

from watchdogd.base.users import user_name
from watchdogd.evidence.samples import JobSample, Sample

MOST_COLUMNS = 720
MOST_JOBS = 7
# The recorder is silent for at most 60 s.
_GAP_S = 150.0
_THINNEST_BAND = 250  # of all RAM, which is about a pixel

JobKey = tuple[int, int]  # PID and user. A job may change its name.


@dataclass(frozen=True)
class Point:
    """The worst moment from `start` to `end`, so that a spike of a second shows in a week."""

    start: float
    end: float
    total_bytes: int
    available_bytes: int
    reserve_bytes: int
    host_bytes: list[int]  # for each of the timeline's jobs, and then for all others together
    gpu_bytes: list[int]


@dataclass(frozen=True)
class Band:
    pid: int
    name: str
    peak_host_bytes: int
    peak_gpu_bytes: int
    title: str = ""  # with its user
    is_focus: bool = False


@dataclass(frozen=True)
class Timeline:
    runs: list[list[Point]] = field(default_factory=list)  # nothing was recorded between them
    jobs: list[Band] = field(default_factory=list)
    lowest_time: float = 0
    lowest_bytes: int = 0
    lowest_parts: dict[str, int] = field(default_factory=dict)
    has_device_memory: bool = False  # GPU memory that is not host RAM


@dataclass
class _Column:
    start: float
    end: float
    restart: bool
    slack_bytes: int
    worst: Sample

    def absorb(self, other: "_Column") -> None:
        if other.start < self.start:
            self.start, self.restart = other.start, other.restart
        self.end = max(self.end, other.end)
        if other.slack_bytes < self.slack_bytes:
            self.slack_bytes, self.worst = other.slack_bytes, other.worst


def _place(columns: dict[int, _Column], column: _Column, width_s: float) -> None:
    if (held := columns.setdefault(int(column.start // width_s), column)) is not column:
        held.absorb(column)


def reduce(samples: Iterable[Sample], focus: Set[int] = frozenset(), named: Set[int] = frozenset()) -> Timeline:
    """`focus` are the PIDs that the report is about, and `named` those of its other incidents."""
    focus_roots, named_roots = set(focus), set(named)
    columns: dict[int, _Column] = {}
    width_s, lowest = 1 / 64, None
    for sample in samples:
        # A job's root changes as the daemon learns more, so the one that an incident has may be in no record.
        focus_roots.update(process.job for process in sample.processes if process.pid in focus)
        named_roots.update(process.job for process in sample.processes if process.pid in named)
        sample.processes, sample.calls = [], []
        _place(columns, _Column(sample.time, sample.time, sample.event == "start", sample.slack_bytes, sample), width_s)
        if not lowest or sample.available_bytes <= lowest.available_bytes:
            lowest = sample
        while len(columns) > MOST_COLUMNS:
            narrow, columns, width_s = columns, {}, width_s * 2
            for column in narrow.values():
                _place(columns, column, width_s)
    if not lowest:
        return Timeline()
    ordered = [columns[index] for index in sorted(columns)]
    bands = _bands(ordered, focus_roots, named_roots)
    on_device = any(column.worst.device_bytes for column in ordered)
    unified = any(column.worst.parts[:1] != (0,) for column in ordered)
    return Timeline(
        _runs(ordered, list(bands)),
        list(bands.values()),
        lowest.time,
        lowest.available_bytes,
        lowest.breakdown,
        on_device and not unified,
    )


def _key(job: JobSample) -> JobKey:
    return job.pid, job.uid


def _bands(columns: list[_Column], focus: Set[int], named: Set[int]) -> dict[JobKey, Band]:
    """The focus however small, those that held most for longest, and the highest peaks, first of jobs with incidents.

    The steadiest come first, and so lie flat.
    """
    seen: dict[JobKey, Band] = {}
    area: defaultdict[JobKey, float] = defaultdict(float)
    for column, after in zip(columns, [*columns[1:], columns[-1]], strict=True):
        for job in column.worst.jobs:
            old = seen.get(_key(job), Band(0, "", 0, 0))
            peaks = max(old.peak_host_bytes, job.host_bytes), max(old.peak_gpu_bytes, job.gpu_bytes)
            title = f"{job.title or job.name} of {user_name(job.uid)}"
            seen[_key(job)] = Band(job.pid, job.name, *peaks, title, job.pid in focus)
            held_s = column.end - column.start + min(_GAP_S, max(0, after.start - column.end))
            area[_key(job)] += max(job.host_bytes, job.gpu_bytes) * held_s
    peak = {key: max(1, band.peak_host_bytes, band.peak_gpu_bytes) for key, band in seen.items()}
    visible = [key for key in seen if peak[key] >= columns[-1].worst.total_bytes // _THINNEST_BAND]
    ranked = [key for key in seen if seen[key].pid in focus]
    ranked += heapq.nlargest(MOST_JOBS // 2, visible, key=lambda key: area[key])
    ranked += heapq.nlargest(MOST_JOBS, visible, key=lambda key: (seen[key].pid in named, peak[key]))
    chosen = list(dict.fromkeys(ranked))[:MOST_JOBS]
    return {key: seen[key] for key in sorted(chosen, key=lambda key: -area[key] / peak[key])}


def _runs(columns: list[_Column], keys: list[JobKey]) -> list[list[Point]]:
    places = {key: index for index, key in enumerate(keys)}
    runs: list[list[Point]] = [[]]
    for column, after in zip(columns, [*columns[1:], None], strict=True):
        sample, host, gpu = column.worst, [0] * (len(keys) + 1), [0] * (len(keys) + 1)
        for job in sample.jobs:
            host[places.get(_key(job), -1)] += job.host_bytes
            gpu[places.get(_key(job), -1)] += job.gpu_bytes
        joined = after and not after.restart and after.start - column.end < _GAP_S
        end = after.start if after and joined else column.end
        runs[-1].append(
            Point(column.start, end, sample.total_bytes, sample.available_bytes, sample.reserve_bytes, host, gpu)
        )
        if after and not joined:
            runs.append([])
    return runs
