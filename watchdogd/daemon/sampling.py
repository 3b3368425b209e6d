"""The daemon's picture as one record of the flight recorder."""

import heapq
import time

from watchdogd.daemon.context import Context
from watchdogd.evidence.samples import PARTS, JobSample, ProcessSample, Sample
from watchdogd.policy.judge import RECENT_S, STALL_WINDOW_S

_MOST_ROWS = 256


def take_sample(context: Context, now: float) -> Sample:
    """Sizes and names only, which are public. Command lines are not."""
    judge, limits, parts = context.judge, context.limits, context.breakdown()
    jobs = [
        JobSample(job.root.pid, job.name, job.root.uid, job.backed_gpu_bytes, job.host_bytes, job.growth.total)
        for job in context.tracker.jobs
    ]
    # A job's growth may be in a compiler or a data loader, which holds no GPU.
    growing = (job for job in context.tracker.jobs if job.growth.since(now - RECENT_S).total >= limits.noise_bytes)
    shown = dict.fromkeys([*context.tracker.gpu_processes, *(job.growers(now - RECENT_S)[0] for job in growing)])
    processes = [
        ProcessSample(
            p.pid,
            p.name,
            p.job.root.pid if p.job else p.pid,
            p.backed_gpu_bytes,
            p.footprint.total if p.footprint else 0,
        )
        for p in shown
    ]
    return Sample(
        time=time.time(),
        uptime_s=now,
        available_bytes=judge.level.available,
        swap_free_bytes=judge.level.swap_free,
        reserve_bytes=limits.reserve_bytes,
        warn_bytes=limits.warn_bytes,
        parts=tuple(parts[name] for name in PARTS),
        stall_share=round(judge.stall_share(now, STALL_WINDOW_S), 3) if context.host.has_pressure else None,
        stalled=judge.stalled(now),
        acting=context.acting,
        jobs=heapq.nlargest(_MOST_ROWS, jobs, key=lambda job: job.gpu_bytes + job.host_bytes),
        processes=heapq.nlargest(_MOST_ROWS, processes, key=lambda process: process.gpu_bytes + process.host_bytes),
    )
