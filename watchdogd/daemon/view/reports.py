"""The view of the host as JSON, for `status` and for incidents."""

from collections import Counter, defaultdict
from collections.abc import Iterable

from watchdogd.base import proc
from watchdogd.base.text import printable
from watchdogd.daemon.mode import Mode
from watchdogd.daemon.sockets.shims import Link, Shims
from watchdogd.daemon.view.forecast import forecast_gpu, forecast_host, shown_rate
from watchdogd.daemon.view.trend import STALL_WINDOW_S
from watchdogd.daemon.view.view import HostView
from watchdogd.host.memory import swap_room
from watchdogd.host.model import GpuUse, Job, Process
from watchdogd.host.selectors import is_protected
from watchdogd.host.sensors.nvml import Device
from watchdogd.host.series import Series
from watchdogd.kernel.layout import KINDS
from watchdogd.protocol.status import (
    DeviceStatus,
    GpuShare,
    HostStatus,
    Identity,
    JobStatus,
    MemberStatus,
    NvmlStatus,
    ProcessStatus,
    UserStatus,
)

_MOST_MEMBERS = 256  # listed for one job
_CALL_COUNTS = ("calls", "failed", "held", "arrays", "graph_nodes")


def identity_of(process: Process) -> Identity:
    """Say who a process is. This is read off the loop, so a process that has just been found may lack some of it."""
    place = process.placement
    details = process.namesake.details
    return {
        "name": process.name,
        "title": process.placed_title(private=True),
        "public_title": process.placed_title(),
        "notebook": details.notebook if details and details.notebook else None,
        "command": process.command,
        "user": process.user,
        "unit": printable(place.unit) if place and place.unit else None,
        "container": place.container if place else None,
        "container_name": place.container_name if place else None,
        "slurm_job": place.slurm_job if place else None,
        "pod": place.pod if place else None,
        "cgroup": printable(place.cgroup) if place else None,
    }


def age_s(process: Process) -> int:
    return int((proc.ticks_now() - process.stat.start) / proc.TICKS_PER_S)


def _idle_s(job: Job | None) -> int | None:
    if not job or job.idle_s is None:
        return None
    return round(job.idle_s)


def _torch_sizes(link: Link | None, gpu: GpuUse) -> dict[str, int] | None:
    """Split a process's GPU memory by what its shim last heard from torch."""
    if not link or not link.torch:
        return None
    tensors, reserved = link.torch
    return {
        "tensors_bytes": tensors,
        "cache_bytes": link.cache_bytes,
        "outside_bytes": max(0, gpu.bytes - reserved),
    }


def _members(job: Job) -> list[MemberStatus]:
    return [
        MemberStatus(
            pid=process.pid,
            name=process.name,
            title=process.title(),
            gpu_bytes=process.gpu_bytes,
            host_bytes=process.footprint.total,
        )
        for process in job.members[:_MOST_MEMBERS]
        if process.footprint
    ]


def _user_totals(uid: int, processes: list[Process]) -> UserStatus:
    number = str(uid)
    names = (process.user for process in processes if process.user != number)
    return {
        "uid": uid,
        "user": next(names, number),
        "jobs": len({process.job for process in processes}),
        "gpu_bytes": sum(process.gpu_bytes for process in processes),
        "host_bytes": sum(process.footprint.total for process in processes if process.footprint),
    }


class Reports:
    """Builds the parts of a status that describe the host, its GPUs, its jobs and its processes."""

    def __init__(self, mode: Mode, view: HostView, shims: Shims) -> None:
        self._mode = mode
        self._view = view
        self._shims = shims

    def process(self, process: Process, now: float) -> ProcessStatus:
        gpu = process.gpu or GpuUse()
        account = gpu.account
        usage = process.usage
        link = self._shims.link(process.stat)
        return {
            "pid": process.pid,
            "uid": process.uid,
            "job": process.job.root.pid if process.job else process.pid,
            **identity_of(process),
            "gpu_bytes": gpu.bytes,
            "kinds": {kind: getattr(account, kind) for kind in KINDS} | {"other": gpu.other_bytes},
            "in_flight_bytes": account.in_flight,
            "managed_resident_bytes": gpu.touched.total,
            "managed_measured_bytes": gpu.touched.measured,
            "nvml_bytes": gpu.nvml_bytes,
            "devices": gpu.devices,
            "gpus": self._gpus([process]),
            "anonymous_bytes": usage.anonymous if usage else 0,
            "shared_bytes": usage.shared if usage else 0,
            "host_bytes": process.footprint.total if process.footprint else 0,
            "growth_bytes_per_s": self._growth_rate(process, now),
            "age_s": age_s(process),
            "idle_s": _idle_s(process.job),
            "calls": {name: getattr(account, name) for name in _CALL_COUNTS},
            "exact": not account.lost,
            "protected": is_protected(process, self._mode.config.protected),
            "shim": link is not None,
            "torch": _torch_sizes(link, gpu),
        }

    def _growth_rate(self, process: Process, now: float) -> int:
        """Return how fast a process grows: on its GPUs if they are discrete, and otherwise in RAM."""
        if process.gpu and not self._view.thresholds.unified:
            return self._rate(process.gpu.on_gpus.values(), now)
        if process.growth:
            return self._rate([process.growth], now)
        return 0

    def _rate(self, series: Iterable[Series], now: float) -> int:
        return sum(shown_rate(now, each, self._view.thresholds.noise_bytes) for each in series)

    def _gpus(self, processes: Iterable[Process]) -> list[GpuShare]:
        sizes: Counter[int] = Counter()
        for process in processes:
            sizes.update(self._view.devices.bytes_by_index(process))
        return [{"index": index, "bytes": size} for index, size in sorted(sizes.items())]

    def _device(self, device: Device, now: float) -> DeviceStatus:
        seconds_left = {}
        if self._view.devices.discrete and device.processes:
            for job in self._view.tracker.jobs:
                outlook = forecast_gpu(now, job, device, self._mode.config.warn_margin)
                if outlook and outlook.growth:
                    seconds_left[job] = outlook.seconds_left
        first = min(seconds_left, key=lambda job: seconds_left[job], default=None)
        return {
            "index": device.index,
            "uuid": device.uuid,
            "name": device.name,
            "total_bytes": device.total_bytes,
            "used_bytes": device.used_bytes,
            "seconds_to_exhaustion": round(seconds_left[first], 2) if first else None,
            "growing_job": first.root.pid if first else None,
        }

    def job(self, job: Job, now: float) -> JobStatus:
        outlook = forecast_host(now, job, self._view.trend)
        is_growing = outlook.growth and not (outlook.is_a_guess and job.idle_s)
        if self._view.thresholds.unified:
            growth = self._rate((job.growth.measured, job.growth.guessed), now)
        else:
            growth = sum(self._growth_rate(member, now) for member in job.members)
        namesake = job.namesake
        return {
            "pid": job.root.pid,
            "name": job.name,
            "title": namesake.placed_title(private=namesake.uid == job.root.uid),
            "public_title": namesake.placed_title(),
            "uid": job.root.uid,
            "user": job.root.user,
            "gpu_bytes": job.gpu_bytes,
            "host_bytes": job.host_bytes,
            "growth_bytes_per_s": growth,
            "seconds_to_exhaustion": round(outlook.seconds_left, 2) if is_growing else None,
            "age_s": age_s(job.root),
            "idle_s": _idle_s(job),
            "gpus": self._gpus(job.members),
            "members": _members(job),
        }

    def users(self) -> list[UserStatus]:
        """Sum each user's memory, largest first. It goes by process, since a job under sudo has several users."""
        owned: defaultdict[int, list[Process]] = defaultdict(list)
        for process in self._view.tracker.members:
            owned[process.uid].append(process)
        totals = [_user_totals(uid, processes) for uid, processes in owned.items()]
        return sorted(totals, key=lambda total: (-total["gpu_bytes"], -total["host_bytes"]))

    def host(self, now: float) -> HostStatus:
        level = self._view.trend.level
        thresholds = self._view.thresholds
        accounting = self._view.residency.accounting
        stall = None
        if self._view.host.has_pressure:
            stall = self._view.trend.stall_share(now, STALL_WINDOW_S)
        return {
            "memory_model": "unified" if thresholds.unified else "discrete",
            "total_bytes": thresholds.total_bytes,
            "available_bytes": level.available,
            "cma_free_bytes": level.cma_free,
            "swap_free_bytes": level.swap_free,
            "swap_room_bytes": swap_room(level),
            "arc_bytes": level.arc,
            "driver_accounting": accounting.value if accounting else None,
            "warn_bytes": thresholds.warn_bytes,
            "reserve_bytes": thresholds.reserve_bytes,
            "floor_bytes": thresholds.floor_bytes,
            "stall_share": stall,
            "breakdown": self._view.breakdown.parts(),
        }

    def nvml(self, now: float) -> NvmlStatus:
        nvml = self._view.nvml
        return {
            "available": not nvml.reading.error,
            "stale": nvml.stale(now),
            "age_s": None if nvml.reading.error else round(now - nvml.answered_at, 1),
            "driver": nvml.reading.driver or None,
            "devices": [self._device(device, now) for device in nvml.reading.devices],
        }
