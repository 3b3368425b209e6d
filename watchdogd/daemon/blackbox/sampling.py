"""The view of the host as one record of the flight recorder."""

import heapq
import time

from watchdogd.daemon.view.trend import RECENT_S, STALL_WINDOW_S
from watchdogd.daemon.view.view import HostView
from watchdogd.evidence.samples import PARTS, GpuSample, JobSample, ProcessSample, Sample

_MOST_ROWS = 256


def take_sample(view: HostView, now: float, acting: bool) -> Sample:
    """Sizes, names and public titles only. Command lines and notebooks are not public."""
    trend, thresholds, parts = view.trend, view.thresholds, view.breakdown.parts()
    jobs = [
        JobSample(
            job.root.pid,
            job.name,
            job.root.uid,
            job.gpu_bytes,
            job.host_bytes,
            job.growth.total,
            job.namesake.placed_title(),
        )
        for job in view.tracker.jobs
    ]
    # A job's growth may be in a compiler or a data loader, which holds no GPU.
    growing = (job for job in view.tracker.jobs if job.growth.since(now - RECENT_S).total >= thresholds.noise_bytes)
    shown = dict.fromkeys([*view.tracker.gpu_processes, *(job.growers(now - RECENT_S)[0] for job in growing)])
    processes = [
        ProcessSample(
            p.pid,
            p.name,
            p.job.root.pid if p.job else p.pid,
            p.gpu_bytes,
            p.footprint.total if p.footprint else 0,
            tuple(view.devices.bytes_by_index(p)),
            p.placed_title(),
        )
        for p in shown
    ]
    return Sample(
        time=time.time(),
        uptime_s=now,
        available_bytes=trend.level.available,
        swap_free_bytes=trend.level.swap_free,
        reserve_bytes=thresholds.reserve_bytes,
        warn_bytes=thresholds.warn_bytes,
        parts=tuple(parts[name] for name in PARTS),
        stall_share=round(trend.stall_share(now, STALL_WINDOW_S), 3) if view.host.has_pressure else None,
        stalled=trend.stalled(now),
        acting=acting,
        jobs=heapq.nlargest(_MOST_ROWS, jobs, key=lambda job: job.gpu_bytes + job.host_bytes),
        processes=heapq.nlargest(_MOST_ROWS, processes, key=lambda process: process.gpu_bytes + process.host_bytes),
        gpus=[GpuSample(gpu.index, gpu.total_bytes, gpu.used_bytes) for gpu in view.devices.discrete],
    )
