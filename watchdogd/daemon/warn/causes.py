"""Turns a forecast into the facts of a warning."""

from watchdogd.daemon.view.forecast import Forecast
from watchdogd.evidence import facts
from watchdogd.host.model import Job, Process


def of_growth(
    job: Job,
    grower: Process,
    forecast: Forecast,
    free_bytes: int,
    unheld: facts.UnheldRam | facts.UnheldOnGpu | None = None,
    gpu: facts.Gpu | None = None,
) -> facts.Growing:
    """Describe a growing job, in GPU memory where that is most of what it holds."""
    in_gpu_memory = 2 * job.gpu_bytes > job.host_bytes
    if in_gpu_memory:
        held_bytes = grower.gpu_bytes
        job_bytes = job.gpu_bytes
    else:
        held_bytes = grower.footprint.total if grower.footprint else 0
        job_bytes = job.host_bytes
    return facts.Growing(
        who=grower.label,
        job="" if grower in (job.root, job.command) else job.label,
        in_gpu_memory=in_gpu_memory,
        held_bytes=held_bytes,
        job_bytes=job_bytes,
        bytes_per_s=forecast.bytes_per_s,
        seconds_left=forecast.seconds_left,
        free_bytes=free_bytes,
        gpu=gpu,
        unheld=unheld,
    )
