"""Who held most memory at an incident, in no more detail than `ps` gives the user who may read it."""

from functools import partial
from typing import Any

from watchdogd.base import proc
from watchdogd.daemon.view.view import HostView
from watchdogd.host.model import Job, Process
from watchdogd.host.sensors.details import proc_is_public

_MOST_JOBS = 8


def _gpu_bytes(holder: Job | Process, gpu_uuid: str | None) -> int:
    """Return what a job or a process holds on that GPU, or with None on all of them."""
    if not gpu_uuid:
        return holder.gpu_bytes
    processes = holder.members if isinstance(holder, Job) else [holder]
    total = 0
    for process in processes:
        if process.gpu and gpu_uuid in process.gpu.on_gpus:
            total += int(process.gpu.on_gpus[gpu_uuid].latest)
    return total


def _size(holder: Job | Process, gpu_uuid: str | None) -> int:
    """Return the size to rank a holder by: the larger of its GPU memory and its RAM, unless one GPU is meant."""
    if gpu_uuid:
        return _gpu_bytes(holder, gpu_uuid)
    if isinstance(holder, Job):
        return max(holder.gpu_bytes, holder.host_bytes)
    return max(holder.gpu_bytes, holder.footprint.total if holder.footprint else 0)


class Holders:
    def __init__(self, view: HostView) -> None:
        self._view = view
        self._public = proc_is_public()

    def seen_by(self, uid: int, gpu_uuid: str | None = None) -> list[dict[str, Any]]:
        """List the largest jobs, of one discrete GPU if it is given, each under its largest process.

        Those that are hidden make one row with no PID.
        """
        size = partial(_size, gpu_uuid=gpu_uuid)
        rows: list[dict[str, Any]] = []
        hidden: list[Job] = []
        holding = [job for job in self._view.tracker.jobs if size(job)]
        holding.sort(key=size, reverse=True)
        for job in holding[:_MOST_JOBS]:
            process = max(job.members, key=size)
            if self._public or uid in (0, proc.owner(process.pid)):
                rows.append(_row(process.pid, _label(process, job), process.user, [job], gpu_uuid))
            else:
                hidden.append(job)
        if hidden:
            rows.append(_row(None, "other users' jobs", None, hidden, gpu_uuid))
        return rows


def _label(process: Process, job: Job) -> str:
    """Name a job by one process and a count, so that the whole job's figures do not read as that process's."""
    others = len(job.members) - 1
    if others == 0:
        return process.label
    noun = "process" if others == 1 else "processes"
    return f"{process.label} and {others} more {noun}"


def _row(pid: int | None, label: str, user: str | None, jobs: list[Job], gpu_uuid: str | None) -> dict[str, Any]:
    gpu_bytes = sum(_gpu_bytes(job, gpu_uuid) for job in jobs)
    host_bytes = sum(job.host_bytes for job in jobs)
    return {"pid": pid, "label": label, "user": user, "gpu_bytes": gpu_bytes, "host_bytes": host_bytes}
