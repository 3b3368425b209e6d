"""Reduce a history of any length, as it is read, to what a chart can show."""

import heapq
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Set
from dataclasses import dataclass, field

from watchdogd.base.users import user_name
from watchdogd.evidence.digest import Bucket, bucketed, doubling
from watchdogd.evidence.samples import JobSample, Sample

MOST_COLUMNS = 720  # a little over a pixel each
MOST_JOBS = 7  # style.css has a colour for each
_FINEST_STEP_S = 1 / 64  # well below the recorder's fastest rate
_GAP_S = 150.0  # a longer silence is a gap, since a running recorder writes at least every 60 s
_CHART_PIXELS = 250  # about its height. A job that would not fill one gets no band.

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
    """A job that has a colour of its own in the chart."""

    pid: int
    name: str
    peak_host_bytes: int
    peak_gpu_bytes: int
    title: str = ""  # with its user
    is_focus: bool = False


@dataclass(frozen=True)
class Timeline:
    stretches: list[list[Point]] = field(default_factory=list)  # nothing was recorded between them
    jobs: list[Band] = field(default_factory=list)
    lowest_time: float = 0  # when least memory was available
    lowest_bytes: int = 0
    lowest_parts: dict[str, int] = field(default_factory=dict)
    has_device_memory: bool = False  # GPU memory that is not host RAM

    @property
    def points(self) -> list[Point]:
        return list(itertools.chain.from_iterable(self.stretches))


class _Survey:
    """What must be learned from every sample, since thinning keeps only a few."""

    def __init__(self, focus: Set[int], named: Set[int]) -> None:
        self._focus = focus
        self._named = named
        self.focus_roots = set(focus)
        self.named_roots = set(named)
        self.lowest: Sample | None = None

    def observe(self, samples: Iterable[Sample]) -> Iterator[Sample]:
        """Pass samples through, less their processes and calls, which the chart does not need."""
        for sample in samples:
            # A job's root changes as the daemon learns more, so the one that an incident has may be in no record.
            for process in sample.processes:
                if process.pid in self._focus:
                    self.focus_roots.add(process.job)
                if process.pid in self._named:
                    self.named_roots.add(process.job)
            if not self.lowest or sample.available_bytes <= self.lowest.available_bytes:
                self.lowest = sample
            sample.processes = []
            sample.calls = []
            yield sample


def reduce(samples: Iterable[Sample], focus: Set[int] = frozenset(), named: Set[int] = frozenset()) -> Timeline:
    """Make the timeline of a history. `focus` are the PIDs of the report's incident, and `named` those of others."""
    survey = _Survey(focus, named)
    steps_s = doubling(_FINEST_STEP_S)
    columns, _ = bucketed(survey.observe(samples), MOST_COLUMNS, lambda sample: sample.slack_bytes, steps_s)
    if not survey.lowest:
        return Timeline()
    bands = _choose_bands(columns, survey.focus_roots, survey.named_roots)
    is_unified = any(column.worst.has_device_memory_in_ram for column in columns)
    return Timeline(
        stretches=_stretches(columns, list(bands)),
        jobs=list(bands.values()),
        lowest_time=survey.lowest.time,
        lowest_bytes=survey.lowest.available_bytes,
        lowest_parts=survey.lowest.breakdown,
        has_device_memory=not is_unified and any(column.worst.device_bytes for column in columns),
    )


def _key(job: JobSample) -> JobKey:
    return job.pid, job.uid


def _all_bands(columns: list[Bucket], focus: Set[int]) -> dict[JobKey, Band]:
    """Make a band for every job, with its peaks and its latest name."""
    bands: dict[JobKey, Band] = {}
    for column in columns:
        for job in column.worst.jobs:
            so_far = bands.get(_key(job), Band(job.pid, job.name, 0, 0))
            bands[_key(job)] = Band(
                pid=job.pid,
                name=job.name,
                peak_host_bytes=max(so_far.peak_host_bytes, job.host_bytes),
                peak_gpu_bytes=max(so_far.peak_gpu_bytes, job.gpu_bytes),
                title=f"{job.title or job.name} of {user_name(job.uid)}",
                is_focus=job.pid in focus,
            )
    return bands


def _byte_seconds(columns: list[Bucket]) -> dict[JobKey, float]:
    """Sum each job's size over time, which is its area in the chart."""
    areas: defaultdict[JobKey, float] = defaultdict(float)
    for column, following in itertools.zip_longest(columns, columns[1:]):
        held_s = column.end - column.start
        if following:
            held_s += min(_GAP_S, max(0, following.start - column.end))
        for job in column.worst.jobs:
            areas[_key(job)] += max(job.host_bytes, job.gpu_bytes) * held_s
    return areas


def _choose_bands(columns: list[Bucket], focus: Set[int], named: Set[int]) -> dict[JobKey, Band]:
    """Choose the jobs that get a band, and order them with the steadiest first, so that those lie flat.

    The focus gets one however small it is. Next come the jobs that held most for longest, then the jobs that have
    incidents, and then the highest peaks.
    """
    bands = _all_bands(columns, focus)
    areas = _byte_seconds(columns)
    peaks = {key: max(1, band.peak_host_bytes, band.peak_gpu_bytes) for key, band in bands.items()}
    pixel_bytes = columns[-1].worst.total_bytes // _CHART_PIXELS
    visible = [key for key in bands if peaks[key] >= pixel_bytes]

    ranked = [key for key, band in bands.items() if band.is_focus]
    ranked += heapq.nlargest(MOST_JOBS // 2, visible, key=lambda key: areas[key])
    ranked += heapq.nlargest(MOST_JOBS, visible, key=lambda key: (bands[key].pid in named, peaks[key]))
    chosen = list(dict.fromkeys(ranked))[:MOST_JOBS]
    chosen.sort(key=lambda key: areas[key] / peaks[key], reverse=True)
    return {key: bands[key] for key in chosen}


def _stretches(columns: list[Bucket], keys: list[JobKey]) -> list[list[Point]]:
    """Turn the columns into points, and start a new stretch after each gap or restart of the daemon."""
    stretches = []
    stretch = []
    for column, following in itertools.zip_longest(columns, columns[1:]):
        if following and following.first_event != "start" and following.start - column.end < _GAP_S:
            stretch.append(_point(column, following.start, keys))
        else:
            stretch.append(_point(column, column.end, keys))
            stretches.append(stretch)
            stretch = []
    return stretches


def _point(column: Bucket, end: float, keys: list[JobKey]) -> Point:
    sample = column.worst
    others = len(keys)  # the place of the jobs that have no band
    host = [0] * (others + 1)
    gpu = [0] * (others + 1)
    for job in sample.jobs:
        place = keys.index(_key(job)) if _key(job) in keys else others
        host[place] += job.host_bytes
        gpu[place] += job.gpu_bytes
    return Point(column.start, end, sample.total_bytes, sample.available_bytes, sample.reserve_bytes, host, gpu)
