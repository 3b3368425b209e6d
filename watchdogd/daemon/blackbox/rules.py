"""Diagnose how a boot ended, from its last samples.

The kernel's log has no part in the verdict, since healthy start-ups log NV_ERR_NO_MEMORY too.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from watchdogd.base.units import format_duration, format_size
from watchdogd.daemon.blackbox.danger import HORIZON_S, LINGER_S
from watchdogd.daemon.view.trend import is_over_half_of, last_stretch
from watchdogd.evidence.samples import Call, JobSample, ProcessSample, Sample
from watchdogd.host.sensors.thermal import Temperature
from watchdogd.host.thresholds import noise_bytes

# When calm, the slowest record and the kernel's write-back together leave less than this unrecorded.
_BLIND_AFTER_S = 120.0
_FALL_SPANS_S = (1, 5, LINGER_S)  # from a burst to the whole time for which danger lasts
_LEAST_LATE_SHARE = 1 / 16  # with less of a fall in its last quarter, the growth had ended
_LEAST_EARLY_SHARE = 1 / 8  # with less of it before that, it was one step, which with room to spare is no trend
_SHORTAGES = ("exhausted", "falling")


@dataclass(frozen=True)
class Grower:
    job: JobSample
    grown_bytes: int


@dataclass(frozen=True)
class Diagnosis:
    name: str  # exhausted, falling, low, fine or unknown
    text: str
    growers: list[Grower]  # over all the samples, most first
    job: JobSample | None = None
    process: ProcessSample | None = None


def diagnose(samples: Sequence[Sample], outlived_s: float = 0) -> Diagnosis:
    """Say how the boot ended, and who is to blame. `outlived_s` is how long the journal goes on after the samples."""
    last = samples[-1]
    until_worst = samples[: _index_of_worst(samples) + 1]
    worst = until_worst[-1]
    name, condition = _condition(until_worst)
    sentences = [condition]
    has_recovered = _is_short(worst) and not _is_short(last)
    if has_recovered:
        later = format_duration(last.uptime_s - worst.uptime_s)
        sentences.append(f"{later} later, at the last record, {format_size(last.available_bytes)} was available.")

    job = None
    process = None
    if name in _SHORTAGES:
        job, process, blame = _blame(until_worst)
        sentences.append(blame)

    if outlived_s > _BLIND_AFTER_S:
        gap = f"The journal goes on for {format_duration(outlived_s)} after the last record."
        if name in _SHORTAGES and not has_recovered:
            sentences.append(gap)
        else:
            name = "unknown"
            job = None
            process = None
            sentences = ["The end was not recorded.", gap, f"{format_size(last.available_bytes)} was available then."]
    sentences += _circumstances(last, name)
    return Diagnosis(name, " ".join(sentences), _growers(samples), job, process)


def _index_of_worst(samples: Sequence[Sample]) -> int:
    """Find the recent sample in which memory was shortest, the latest among equals. With none short, take the last."""
    recent_from_s = samples[-1].uptime_s - LINGER_S
    short = [index for index, sample in enumerate(samples) if sample.uptime_s >= recent_from_s and _is_short(sample)]
    return min(reversed(short), key=lambda index: samples[index].available_bytes, default=len(samples) - 1)


def _oversized(sample: Sample) -> Call | None:
    """Find the largest call in flight that could not fit above the reserve."""
    oversized = []
    for call in sample.calls:
        room_bytes = max(0, call.available_bytes - sample.reserve_bytes)
        if call.in_flight and call.host_bytes > room_bytes:
            oversized.append(call)
    return max(oversized, key=lambda call: call.host_bytes, default=None)


def _is_short(sample: Sample) -> bool:
    return sample.stalled or sample.available_bytes < sample.reserve_bytes or _oversized(sample) is not None


def _fall(samples: Sequence[Sample], span_s: float) -> tuple[int, float]:
    """Return the fall since the latest sample that is at least `span_s` old, and how long it took."""
    last = samples[-1]
    old_enough = (sample for sample in reversed(samples) if sample.uptime_s <= last.uptime_s - span_s)
    start = next(old_enough, samples[0])
    return start.available_with_swap_bytes - last.available_with_swap_bytes, last.uptime_s - start.uptime_s


def _condition(samples: Sequence[Sample]) -> tuple[str, str]:
    """Name the state of memory at the last of these samples, and put it in a sentence."""
    last = samples[-1]
    level = f"{format_size(last.available_bytes)} of {format_size(last.total_bytes)} was available"
    if last.arc_bytes:
        level += f", with {format_size(last.arc_bytes)} more in ZFS's cache"
    if last.stalled:
        return "exhausted", f"The host ran out of memory: {level}, and it was stalling in reclaim."
    if _is_short(last):
        return "exhausted", f"The host ran out of memory: {level}."
    if rate := _dangerous_fall_rate(samples):
        return "falling", f"Memory was running out: {level}, and that was falling by {format_size(rate)}/s."
    if last.available_bytes < last.warn_bytes:
        return "low", f"Memory was low but steady: {level}."
    return "fine", f"Memory was fine: {level}."


def _dangerous_fall_rate(samples: Sequence[Sample]) -> float | None:
    """Return the bytes per second of a fall that was still going on, with the host low or close to its reserve."""
    last = samples[-1]
    if not last.danger:
        return None
    is_low = last.available_bytes < last.warn_bytes
    room_bytes = last.available_bytes - last.reserve_bytes
    for span_s in _FALL_SPANS_S:
        fall, took_s = _fall(samples, span_s)
        late_fall, _ = _fall(samples, span_s / 4)
        if fall <= noise_bytes(last.total_bytes) or late_fall <= fall * _LEAST_LATE_SHARE:
            continue
        is_steady = fall - late_fall > fall * _LEAST_EARLY_SHARE
        nears_reserve = fall * HORIZON_S > room_bytes * took_s
        if is_low or (is_steady and nears_reserve):
            return fall / max(took_s, 0.001)  # two samples may bear the same time
    return None


def _blame(samples: Sequence[Sample]) -> tuple[JobSample | None, ProcessSample | None, str]:
    """Blame the process in a call that could not fit, or else the job that made most of the end of the fall."""
    last = samples[-1]
    if call := _oversized(last):
        caller = next((process for process in last.processes if process.pid == call.pid), None)
        if caller:
            callers_job = next((job for job in last.jobs if job.pid == caller.job), None)
            asked = f"{format_size(call.size_bytes)}, begun with {format_size(call.available_bytes)} available"
            return callers_job, caller, f"{_label(callers_job, caller)} was in one allocation of {asked}."

    stretch = _last_stretch(samples)
    first = stretch[0]
    growers = _growers(stretch)
    if not growers:
        # A sample reads the host before its jobs, so a call's growth can show one sample ahead of its fall.
        longer = samples[-len(stretch) - 1 :]
        was_flat = longer[0].available_with_swap_bytes - first.available_with_swap_bytes < noise_bytes(last.total_bytes)
        if was_flat:
            growers = _growers(longer)
    fall_bytes = first.available_with_swap_bytes - last.available_with_swap_bytes
    if not growers or not is_over_half_of(growers[0].grown_bytes, fall_bytes):
        return None, None, "No one job explains it."
    job = growers[0].job
    process = _member_that_grew_most(job, first, last)
    took = format_duration(last.uptime_s - first.uptime_s)
    grown = f"{format_size(growers[0].grown_bytes)} in {took}, to {format_size(job.host_bytes)}"
    return job, process, f"{_label(job, process)} is the cause: the job grew by {grown}."


def _member_that_grew_most(job: JobSample, first: Sample, last: Sample) -> ProcessSample | None:
    before = {process.pid: process.host_bytes for process in first.processes}
    members = [process for process in last.processes if process.job == job.pid]
    return max(members, key=lambda member: member.host_bytes - before.get(member.pid, 0), default=None)


def _last_stretch(samples: Sequence[Sample]) -> Sequence[Sample]:
    """Return the samples of the end of the fall. A server that loaded earlier, and left room, is not to blame."""
    last = samples[-1]
    newest_first = ((index, samples[index].available_with_swap_bytes) for index in reversed(range(len(samples))))
    start, _ = last_stretch(newest_first, last.available_with_swap_bytes, last.warn_bytes)
    return samples[start:]


def _growers(samples: Sequence[Sample]) -> list[Grower]:
    """List the last sample's jobs that grew over these samples, most first."""
    grown: dict[int, int] = {}
    counted = {job.pid: job.grown_bytes for job in samples[0].jobs}
    for sample in samples[1:]:
        if sample.event == "start":
            counted = {}  # each run of the daemon counts growth from zero
        for job in sample.jobs:
            step = job.grown_bytes - counted.get(job.pid, 0)
            grown[job.pid] = grown.get(job.pid, 0) + step
            counted[job.pid] = job.grown_bytes
    last = samples[-1]
    least_bytes = max(1, noise_bytes(last.total_bytes))
    growers = [Grower(job, grown[job.pid]) for job in last.jobs if grown.get(job.pid, 0) >= least_bytes]
    return sorted(growers, key=lambda grower: -grower.grown_bytes)


def _label(job: JobSample | None, process: ProcessSample | None) -> str:
    names = [f"{who.title or who.name} (PID {who.pid})" for who in (process, job) if who]
    if job and process and job.pid == process.pid:
        return names[0]
    return " in job ".join(names)


def _circumstances(last: Sample, name: str) -> list[str]:
    """List the sentences on what else bears on the verdict."""
    sentences = []
    if name in _SHORTAGES and not last.acting:
        sentences.append("The daemon's actions were off.")
    if last.temperature_c is not None and Temperature(last.temperature_c, last.critical_c).hot:
        limit = f", where {last.critical_c:.0f} °C is critical" if last.critical_c else ""
        sentences.append(f"The host was hot: {last.temperature_c:.0f} °C{limit}.")
    elif name == "fine":
        sentences.append("Look to power, heat, firmware or the kernel.")
    return sentences
