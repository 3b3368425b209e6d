"""Turns a forecast into the facts of a warning."""

from watchdogd.daemon.gate.limits import limit_title
from watchdogd.daemon.view.forecast import Forecast
from watchdogd.evidence import facts
from watchdogd.host.model import Job, Process
from watchdogd.host.room import Allowance
from watchdogd.host.sensors.nvml import Device


def grower_of(job: Job, forecast: Forecast, now: float) -> Process:
    """Find the process that has grown most in the memory that the wall counts."""
    since = now - forecast.growth.duration_s if forecast.growth else now
    wall = forecast.wall
    members = job.growers(since)
    if isinstance(wall, Allowance):
        members = [member for member in members if member in wall.processes] or members
    if not wall:
        return members[0]

    def grown_on_gpus(process: Process) -> float:
        on_gpus = process.gpu.on_gpus if process.gpu else {}
        if isinstance(wall, Device):
            return on_gpus[wall.uuid].change_since(since) if wall.uuid in on_gpus else 0
        return sum(series.change_since(since) for series in on_gpus.values())

    return max(members, key=grown_on_gpus)


def _is_of_gpu_memory(grower: Process, forecast: Forecast, unified: bool) -> bool:
    """Tell whether growth is to be described in GPU memory, and not in RAM. It depends on what the wall counts."""
    wall = forecast.wall
    if wall is None and not unified:
        return False
    counts_both = wall is None or (isinstance(wall, Allowance) and wall.counts_ram)
    if counts_both and grower.footprint:
        return grower.gpu_bytes > grower.footprint.anonymous
    return True


def of_growth(
    job: Job,
    grower: Process,
    forecast: Forecast,
    available_bytes: int,
    unified: bool,
    unheld: facts.UnheldRam | facts.UnheldOnGpu | None = None,
) -> facts.Growing:
    """Describe a growing job, and the wall that it will reach."""
    in_gpu_memory = _is_of_gpu_memory(grower, forecast, unified)
    if in_gpu_memory:
        held_bytes = grower.gpu_bytes
        job_bytes = job.gpu_bytes
    else:
        held_bytes = grower.footprint.total if grower.footprint else 0
        job_bytes = job.host_bytes
    wall = forecast.wall
    gpu = None
    limit = None
    if isinstance(wall, Device):
        gpu = facts.Gpu(wall.index, wall.uuid)
    elif wall:
        limit = facts.OverLimit(wall.name, limit_title(wall.name, grower), wall.limit_bytes, max(0, wall.left_bytes))
    return facts.Growing(
        who=grower.label,
        job="" if grower in (job.root, job.command) else job.label,
        in_gpu_memory=in_gpu_memory,
        held_bytes=held_bytes,
        job_bytes=job_bytes,
        bytes_per_s=forecast.growth.bytes_per_s if forecast.growth else 0,
        seconds_left=forecast.seconds_left,
        free_bytes=forecast.room_bytes if gpu else available_bytes,
        gpu=gpu,
        limit=limit,
        unheld=unheld,
        is_a_guess=forecast.is_a_guess,
    )
