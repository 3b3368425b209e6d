"""Who held most memory at an incident, in no more detail than `ps` gives the user who may read it."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

from watchdogd.base import proc
from watchdogd.daemon.sockets.shims import Shims
from watchdogd.daemon.view.view import HostView
from watchdogd.host.model import Job, Process
from watchdogd.host.sensors.details import proc_is_public

_MOST_JOBS = 8
_MOST_RIVALS = 2  # they are named in the alert itself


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
    def __init__(self, view: HostView, shims: Shims) -> None:
        self._view = view
        self._shims = shims
        self._public = proc_is_public()

    def seen_by(self, uid: int, gpu_uuid: str | None = None) -> list[dict[str, Any]]:
        """List the largest jobs, of one discrete GPU if it is given, each under its largest process.

        Those that are hidden make one row with no PID.
        """
        return self._rows(self._view.tracker.jobs, _MOST_JOBS, uid, gpu_uuid)

    def rivals_of(
        self, own: Job | None, sharers: Sequence[Process] | None, uid: int, gpu_uuid: str | None
    ) -> list[dict[str, Any]]:
        """List the other jobs that hold GPU memory, of those with a process among `sharers` if it is given.

        Those that may be orphans come first, since nobody may need them, and then the largest.
        """
        rivals = []
        for job in self._view.tracker.jobs:
            is_sharer = sharers is None or any(process.job is job for process in sharers)
            is_large = _gpu_bytes(job, gpu_uuid) >= self._view.thresholds.noise_bytes
            if job is not own and is_sharer and (is_large or _may_be_orphan(job)):
                rivals.append(job)
        suspects = [job for job in rivals if _may_be_orphan(job)]
        others = [job for job in rivals if job not in suspects]
        return self._rows(suspects, _MOST_RIVALS, uid, gpu_uuid) + self._rows(others, _MOST_RIVALS, uid, gpu_uuid)

    def cache_bytes(self, job: Job) -> int:
        """Return how much of a job's GPU memory is only torch's cache, as far as its shims have said."""
        links = [self._shims.link(member.stat) for member in job.members]
        return min(job.gpu_bytes, sum(link.cache_bytes for link in links if link))

    def _rows(self, jobs: Iterable[Job], most: int, uid: int, gpu_uuid: str | None) -> list[dict[str, Any]]:
        size = partial(_size, gpu_uuid=gpu_uuid)
        rows: list[dict[str, Any]] = []
        hidden: list[Job] = []
        holding = [job for job in jobs if size(job)]
        holding.sort(key=size, reverse=True)
        for job in holding[:most]:
            process = max(job.members, key=size)
            if self._public or uid in (0, proc.owner(process.pid)):
                who = {"pid": process.pid, "label": _label(process, job), "user": process.user}
                rows.append(who | self._sizes([job], gpu_uuid))
            else:
                hidden.append(job)
        if hidden:
            rows.append({"pid": None, "label": "other users' jobs", "user": None} | self._sizes(hidden, gpu_uuid))
        return rows

    def _sizes(self, jobs: list[Job], gpu_uuid: str | None) -> dict[str, Any]:
        return {
            "gpu_bytes": sum(_gpu_bytes(job, gpu_uuid) for job in jobs),
            "host_bytes": sum(job.host_bytes for job in jobs),
            "cache_bytes": sum(map(self.cache_bytes, jobs)),
            "may_be_orphan": all(map(_may_be_orphan, jobs)),
        }


def _may_be_orphan(job: Job) -> bool:
    return job.largest_holder.may_be_orphan


def _label(process: Process, job: Job) -> str:
    """Name a job by one process and a count, so that the whole job's figures do not read as that process's."""
    others = len(job.members) - 1
    if others == 0:
        return process.label
    noun = "process" if others == 1 else "processes"
    return f"{process.label} and {others} more {noun}"
