"""What the last samples of a boot say about its end. The kernel's lines are evidence, and have no say."""

from collections.abc import Sequence
from dataclasses import dataclass

from watchdogd.base.units import format_duration, format_size
from watchdogd.daemon.blackbox.danger import HORIZON_S, LINGER_S
from watchdogd.daemon.view.trend import explains, last_stretch
from watchdogd.evidence.samples import Call, JobSample, ProcessSample, Sample
from watchdogd.host.sensors.thermal import Temperature
from watchdogd.host.thresholds import noise_bytes

# When calm, the slowest record and the kernel's write-back together leave less than this unrecorded.
_BLIND_AFTER_S = 120.0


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
    """`outlived_s` is how long the journal goes on after the last sample."""
    last = samples[-1]
    recent = [index for index, sample in enumerate(samples) if sample.uptime_s >= last.uptime_s - LINGER_S]
    short = [index for index in recent if _is_short(samples[index])]
    end = min(reversed(short), key=lambda index: samples[index].available_bytes) if short else recent[-1]
    name, text = _condition(samples[: end + 1])
    if short and not _is_short(last):
        later = format_duration(last.uptime_s - samples[end].uptime_s)
        text += f" {later} later, at the last record, {format_size(last.available_bytes)} was available."
    job = process = None
    if name in ("exhausted", "falling"):
        job, process, blame = _blame(samples[: end + 1])
        text += f" {blame}"
    if outlived_s > _BLIND_AFTER_S:
        gap = f"The journal goes on for {format_duration(outlived_s)} after the last record."
        if name in ("fine", "low") or (name == "exhausted" and not _is_short(last)):
            name, job, process = "unknown", None, None
            text = f"The end was not recorded. {gap} {format_size(last.available_bytes)} was available then."
        else:
            text += f" {gap}"
    return Diagnosis(name, text + _circumstances(last, name), _growers(samples), job, process)


def _oversized(sample: Sample) -> Call | None:
    calls = (c for c in sample.calls if c.in_flight and c.host_bytes > max(0, c.available_bytes - sample.reserve_bytes))
    return max(calls, key=lambda call: call.host_bytes, default=None)


def _is_short(sample: Sample) -> bool:
    return sample.stalled or sample.available_bytes < sample.reserve_bytes or _oversized(sample) is not None


def _fall(samples: Sequence[Sample], span_s: float) -> tuple[int, float]:
    """From the latest sample that is at least this old, and over how long."""
    last = samples[-1]
    then = next((s for s in reversed(samples) if s.uptime_s <= last.uptime_s - span_s), samples[0])
    return then.spare_bytes - last.spare_bytes, last.uptime_s - then.uptime_s


def _condition(samples: Sequence[Sample]) -> tuple[str, str]:
    last = samples[-1]
    level = f"{format_size(last.available_bytes)} of {format_size(last.total_bytes)} was available"
    if _is_short(last):
        return "exhausted", f"The host ran out of memory: {level}{', and it was stalling in reclaim' * last.stalled}."
    low, room = last.available_bytes < last.warn_bytes, last.available_bytes - last.reserve_bytes
    for span_s in (1, 5, LINGER_S):
        fall, took_s = _fall(samples, span_s)
        lately = _fall(samples, span_s / 4)[0]
        # Growth that has ended is no trend, and with room to spare nor is one step.
        trend = last.danger and fall > noise_bytes(last.total_bytes) and lately > fall / 16
        if trend and (low or (fall - lately > fall / 8 and fall * HORIZON_S > room * took_s)):
            rate = format_size(fall / max(took_s, 0.001))
            return "falling", f"Memory was running out: {level}, and that was falling by {rate}/s."
    if low:
        return "low", f"Memory was low but steady: {level}."
    return "fine", f"Memory was fine: {level}."


def _blame(samples: Sequence[Sample]) -> tuple[JobSample | None, ProcessSample | None, str]:
    last = samples[-1]
    jobs = {job.pid: job for job in last.jobs}
    if (call := _oversized(last)) and (process := next((p for p in last.processes if p.pid == call.pid), None)):
        job = jobs.get(process.job)
        asked = f"{format_size(call.size_bytes)}, begun with {format_size(call.available_bytes)} available"
        return job, process, f"{_label(job, process)} was in one allocation of {asked}."
    stretch = _last_stretch(samples)
    fall, took_s = stretch[0].spare_bytes - last.spare_bytes, last.uptime_s - stretch[0].uptime_s
    # A sample reads the host before its jobs, so a call's growth can show one sample ahead of its fall.
    longer = samples[-len(stretch) - 1 :]
    was_flat = longer[0].spare_bytes - stretch[0].spare_bytes < noise_bytes(last.total_bytes)
    growers = _growers(stretch) or _growers(longer if was_flat else stretch)
    if not growers or not explains(growers[0].grown_bytes, fall):
        return None, None, "No one job explains it."
    job, before = growers[0].job, {process.pid: process.host_bytes for process in stretch[0].processes}
    members = (process for process in last.processes if process.job == job.pid)
    process = max(members, key=lambda p: p.host_bytes - before.get(p.pid, 0), default=None)
    grown = f"{format_size(growers[0].grown_bytes)} in {format_duration(took_s)}, to {format_size(job.host_bytes)}"
    return job, process, f"{_label(job, process)} is the cause: the job grew by {grown}."


def _last_stretch(samples: Sequence[Sample]) -> Sequence[Sample]:
    """The end of the fall. A server that loaded earlier, and left room, is not to blame."""
    points = ((index, samples[index].spare_bytes) for index in reversed(range(len(samples))))
    return samples[last_stretch(points, samples[-1].spare_bytes, samples[-1].warn_bytes)[0] :]


def _growers(samples: Sequence[Sample]) -> list[Grower]:
    """Of the jobs in the last sample. Each run of the daemon counts growth from zero."""
    grown: dict[int, int] = {}
    counted = {job.pid: job.grown_bytes for job in samples[0].jobs}
    for sample in samples[1:]:
        if sample.event == "start":
            counted = {}
        for job in sample.jobs:
            grown[job.pid] = grown.get(job.pid, 0) + job.grown_bytes - counted.get(job.pid, 0)
            counted[job.pid] = job.grown_bytes
    found = (Grower(job, grown.get(job.pid, 0)) for job in samples[-1].jobs)
    noise = max(1, noise_bytes(samples[-1].total_bytes))
    return sorted((grower for grower in found if grower.grown_bytes >= noise), key=lambda g: -g.grown_bytes)


def _label(job: JobSample | None, process: ProcessSample | None) -> str:
    names = [f"{who.title or who.name} (PID {who.pid})" for who in (process, job) if who]
    return names[0] if job and process and job.pid == process.pid else " in job ".join(names)


def _circumstances(last: Sample, name: str) -> str:
    text = ""
    if name in ("exhausted", "falling") and not last.acting:
        text += " The daemon's actions were off."
    if last.temperature_c is not None and Temperature(last.temperature_c, last.critical_c).hot:
        limit = f", where {last.critical_c:.0f} °C is critical" if last.critical_c else ""
        text += f" The host was hot: {last.temperature_c:.0f} °C{limit}."
    elif name == "fine":
        text += " Look to power, heat, firmware or the kernel."
    return text
