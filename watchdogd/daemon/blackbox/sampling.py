"""The view of the host as one record of the flight recorder."""

import heapq
import time

from watchdogd.daemon.view.trend import RECENT_S, STALL_WINDOW_S
from watchdogd.daemon.view.view import HostView
from watchdogd.evidence.samples import PARTS, GpuSample, JobSample, ProcessSample, Sample
from watchdogd.host.model import Job, Process

_MOST_ROWS = 256  # of jobs, and of processes. The largest are kept.


def take_sample(view: HostView, now: float, acting: bool) -> Sample:
    """Record sizes, names and public titles only, since every user can read the history."""
    trend = view.trend
    thresholds = view.thresholds
    parts = view.breakdown.parts()
    jobs = [_job_sample(job) for job in view.tracker.jobs]
    processes = [_process_sample(view, process) for process in _notable_processes(view, now)]
    stall_share = None
    if view.host.has_pressure:
        stall_share = round(trend.stall_share(now, STALL_WINDOW_S), 3)
    return Sample(
        time=time.time(),
        uptime_s=now,
        available_bytes=trend.level.available,
        swap_free_bytes=trend.level.swap_free,
        reserve_bytes=thresholds.reserve_bytes,
        warn_bytes=thresholds.warn_bytes,
        parts=tuple(parts[name] for name in PARTS),
        stall_share=stall_share,
        stalled=trend.stalled(now),
        acting=acting,
        jobs=heapq.nlargest(_MOST_ROWS, jobs, key=lambda job: job.gpu_bytes + job.host_bytes),
        processes=heapq.nlargest(_MOST_ROWS, processes, key=lambda process: process.gpu_bytes + process.host_bytes),
        gpus=[GpuSample(gpu.index, gpu.total_bytes, gpu.used_bytes) for gpu in view.devices.discrete],
        arc_bytes=trend.level.arc,
    )


def _notable_processes(view: HostView, now: float) -> list[Process]:
    """List the GPU processes, and the process that grew most in each growing job."""
    notable = list(view.tracker.gpu_processes)
    since = now - RECENT_S
    for job in view.tracker.jobs:
        if job.growth.change_since(since).total < view.thresholds.noise_bytes:
            continue
        grower = job.growers(since)[0]  # it may be a compiler or a data loader, which holds no GPU
        if grower not in notable:
            notable.append(grower)
    return notable


def _job_sample(job: Job) -> JobSample:
    return JobSample(
        pid=job.root.pid,
        name=job.name,
        uid=job.root.uid,
        gpu_bytes=job.gpu_bytes,
        host_bytes=job.host_bytes,
        grown_bytes=job.growth.total,
        title=job.namesake.placed_title(),
    )


def _process_sample(view: HostView, process: Process) -> ProcessSample:
    return ProcessSample(
        pid=process.pid,
        name=process.name,
        job=process.job.root.pid if process.job else process.pid,
        gpu_bytes=process.gpu_bytes,
        host_bytes=process.footprint.total if process.footprint else 0,
        gpus=tuple(view.devices.bytes_by_index(process)),
        title=process.placed_title(),
    )
