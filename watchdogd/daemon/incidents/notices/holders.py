"""Who held most memory at an incident, in no more detail than `ps` gives the user who may read it."""

from functools import partial
from typing import Any

from watchdogd.base import proc
from watchdogd.daemon.view.view import HostView
from watchdogd.host.model import Job, Process
from watchdogd.host.sensors.details import proc_is_public

_MOST = 8


def _gpu_bytes(holder: Job | Process, gpu_uuid: str | None) -> int:
    """Return what it holds on that GPU, or with None on all of them."""
    if not gpu_uuid:
        return holder.gpu_bytes
    processes = holder.members if isinstance(holder, Job) else [holder]
    return sum(int(p.gpu.on_gpus[gpu_uuid].latest) for p in processes if p.gpu and gpu_uuid in p.gpu.on_gpus)


def _size(holder: Job | Process, gpu_uuid: str | None) -> int:
    """On a discrete GPU the two are apart."""
    if gpu_uuid:
        return _gpu_bytes(holder, gpu_uuid)
    if isinstance(holder, Job):
        return max(holder.gpu_bytes, holder.host_bytes)
    return max(holder.gpu_bytes, holder.footprint.total if holder.footprint else 0)


class Holders:
    def __init__(self, view: HostView) -> None:
        self._view, self._public = view, proc_is_public()

    def seen_by(self, uid: int, gpu_uuid: str | None = None) -> list[dict[str, Any]]:
        """List the largest jobs, of one discrete GPU if it is given, each under its largest process.

        Those that are hidden make one row with no PID.
        """
        size = partial(_size, gpu_uuid=gpu_uuid)
        rows: list[dict[str, Any]] = []
        hidden: list[Job] = []
        for job in sorted(filter(size, self._view.tracker.jobs), key=size, reverse=True)[:_MOST]:
            process = max(job.members, key=size)
            if self._public or uid in (0, proc.owner(process.pid)):
                rows.append(_row(process.pid, _label(process, job), process.user, [job], gpu_uuid))
            else:
                hidden.append(job)
        return rows + [_row(None, "other users' jobs", None, hidden, gpu_uuid)] * bool(hidden)


def _label(process: Process, job: Job) -> str:
    """The row's figures are the whole job's, and must not read as the one process's."""
    others = len(job.members) - 1
    return process.label + f" and {others} more process{'es' * (others > 1)}" * bool(others)


def _row(pid: int | None, label: str, user: str | None, jobs: list[Job], gpu_uuid: str | None) -> dict[str, Any]:
    gpu_bytes = sum(_gpu_bytes(job, gpu_uuid) for job in jobs)
    sizes = {"gpu_bytes": gpu_bytes, "host_bytes": sum(job.host_bytes for job in jobs)}
    return {"pid": pid, "label": label, "user": user, **sizes}
