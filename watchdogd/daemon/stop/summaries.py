"""How a warning, a stop and a shortage are put into words."""

from typing import Any

from watchdogd.base.units import format_duration, format_size
from watchdogd.daemon.stop.judge import Decision
from watchdogd.daemon.view.forecast import Forecast
from watchdogd.host.model import Job, Process
from watchdogd.host.sensors.nvml import Device

Summary = tuple[str, dict[str, Any]]  # with the details behind it


def describe(job: Job, process: Process) -> str:
    return process.label if process in (job.root, job.command) else f"{process.label} in job {job.label}"


def _growing(job: Job, grower: Process, outlook: Forecast) -> str:
    """In GPU memory where that is most of the job's. The rate is the whole job's."""
    on_gpu, ram_bytes = 2 * job.gpu_bytes > job.host_bytes, grower.footprint.total if grower.footprint else 0
    own, whole = map(format_size, (grower.gpu_bytes, job.gpu_bytes) if on_gpu else (ram_bytes, job.host_bytes))
    rest = " and" if own == whole else f". Its job holds {whole} and"
    held = f"{describe(job, grower)} holds {own}{' of GPU memory' * on_gpu}"
    return f"{held}{rest} is growing by {format_size(outlook.bytes_per_s)}/s"


def _plight(decision: Decision, available: int) -> str:
    if decision.stalled:
        return f"The host is stalling in reclaim with {format_size(available)} available"
    return f"The host is down to {format_size(available)} available"


def of_growth(job: Job, grower: Process, outlook: Forecast, available: int) -> Summary:
    left = f"in about {format_duration(outlook.seconds_left)}" if outlook.seconds_left else "already"
    return (
        f"{_growing(job, grower, outlook)}. "
        f"{format_size(available)} is available, so the host is at its reserve {left}.",
        _pace(outlook),
    )


def of_filling(job: Job, grower: Process, device: Device, outlook: Forecast) -> Summary:
    return (
        f"{_growing(job, grower, outlook)} on "
        f"GPU {device.index}. {format_size(outlook.room_bytes)} is free there, so it is full in about "
        f"{format_duration(outlook.seconds_left)}.",
        _pace(outlook) | {"gpu": device.index, "gpu_uuid": device.uuid, "gpu_free_bytes": outlook.room_bytes},
    )


def _pace(outlook: Forecast) -> dict[str, Any]:
    return {"growth_bytes_per_s": int(outlook.bytes_per_s), "seconds_to_exhaustion": round(outlook.seconds_left, 2)}


def of_blame(job: Job, grower: Process, decision: Decision, available: int, now: float) -> Summary:
    run = job.cut_short.run if job.cut_short and job.cut_short.run.since == decision.since else None
    took_s = max((run.until if run else now) - decision.since, 0.001)
    grew = f"the job grew by {format_size(decision.grown_bytes)} in {format_duration(took_s)}"
    why = f"{grew}, to {format_size(job.host_bytes)}{', until it was refused' * bool(run)}"
    if decision.bytes_per_s and not decision.grown_bytes:
        why = "no figure shows its growth, but with the jobs paused in turn the fall could only be this one's"
    others = "".join(f" {mover.label} took the last of the room." for mover in decision.movers[:3])
    return (
        f"{_plight(decision, available)}. {describe(job, grower)} is the {'likeliest ' * decision.unclear}cause: "
        f"{why}.{'' if decision.unclear else others}",
        {
            "grown_bytes": decision.grown_bytes,
            "fall_bytes": decision.fall_bytes,
            "growth_bytes_per_s": int(decision.grown_bytes / took_s or decision.bytes_per_s),
            "stalled": decision.stalled,
            "candidates": _candidates(decision),
        },
    )


def _candidates(decision: Decision) -> list[dict[str, Any]]:
    return [{"job": job.root.pid, "name": job.name, "grown_bytes": size} for job, size in decision.candidates]


def of_shortage(decision: Decision, available: int, unheld: str) -> Summary:
    return (
        f"{_plight(decision, available)}, and no one job explains it.{unheld}"
        + f" The last fall was of {format_size(decision.fall_bytes)}."
        + "".join(f" {job.label} grew by {format_size(size)}." for job, size in decision.candidates[:3]),
        {"available_bytes": available, "fall_bytes": decision.fall_bytes, "candidates": _candidates(decision)},
    )
