"""The view of the host as JSON, for `status` and for incidents."""

from collections import Counter, defaultdict
from collections.abc import Iterable

from watchdogd.base import proc
from watchdogd.base.text import printable
from watchdogd.daemon.mode import Mode
from watchdogd.daemon.sockets.shims import Shims
from watchdogd.daemon.view.forecast import forecast, forecast_device, shown_rate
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
    NvmlStatus,
    ProcessStatus,
    UserStatus,
)


def identity_of(process: Process) -> Identity:
    """Who the process is. That is read off the loop, so one that has just been found may lack some of it."""
    place, details = process.placement, process.namesake.details
    return {
        "name": process.name,
        "title": process.placed_title(private=True),
        "public_title": process.placed_title(),
        "notebook": (details and details.notebook) or None,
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
    return None if not job or job.idle_s is None else round(job.idle_s)


class Reports:
    def __init__(self, mode: Mode, view: HostView, shims: Shims) -> None:
        self._mode, self._view, self._shims = mode, view, shims

    def process(self, process: Process, now: float) -> ProcessStatus:
        gpu = process.gpu or GpuUse()
        account, usage = gpu.account, process.usage
        link = self._shims.link(process.stat)
        torch = None
        if link and link.torch:
            tensors, reserved = link.torch
            torch = {
                "tensors_bytes": tensors,
                "cache_bytes": max(0, reserved - tensors),
                "outside_bytes": max(0, gpu.bytes - reserved),
            }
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
            "calls": {name: getattr(account, name) for name in ("calls", "failed", "held", "arrays", "graph_nodes")},
            "exact": not account.lost,
            "protected": is_protected(process, self._mode.config.protected),
            "shim": link is not None,
            "torch": torch,
        }

    def _growth_rate(self, process: Process, now: float) -> int:
        series = [process.growth] if self._view.thresholds.unified or not process.gpu else process.gpu.on_gpus.values()
        return self._rate(filter(None, series), now)

    def _rate(self, series: Iterable[Series], now: float) -> int:
        return sum(shown_rate(now, each, self._view.thresholds.noise_bytes) for each in series)

    def _gpus(self, processes: Iterable[Process]) -> list[GpuShare]:
        sizes: Counter[int] = Counter()
        for process in processes:
            sizes.update(self._view.devices.bytes_by_index(process))
        return [{"index": index, "bytes": size} for index, size in sorted(sizes.items())]

    def _device(self, device: Device, now: float) -> DeviceStatus:
        jobs = self._view.tracker.jobs if self._view.devices.discrete and device.processes else ()
        outlooks = {job: outlook.seconds_left for job in jobs if (outlook := forecast_device(now, job, device))}
        first = min(outlooks, key=outlooks.__getitem__, default=None)
        return {
            "index": device.index,
            "uuid": device.uuid,
            "name": device.name,
            "total_bytes": device.total_bytes,
            "used_bytes": device.used_bytes,
            "seconds_to_exhaustion": round(outlooks[first], 2) if first else None,
            "growing_job": first.root.pid if first else None,
        }

    def job(self, job: Job, now: float) -> JobStatus:
        outlook = forecast(now, job, self._view.trend)
        growth = self._rate((job.growth.measured, job.growth.guessed), now)
        if not self._view.thresholds.unified:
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
            "seconds_to_exhaustion": round(outlook.seconds_left, 2) if outlook else None,
            "age_s": age_s(job.root),
            "idle_s": _idle_s(job),
            "gpus": self._gpus(job.members),
            "members": [
                {
                    "pid": p.pid,
                    "name": p.name,
                    "title": p.title(),
                    "gpu_bytes": p.gpu_bytes,
                    "host_bytes": p.footprint.total,
                }
                for p in job.members[:256]
                if p.footprint
            ],
        }

    def users(self) -> list[UserStatus]:
        """By process, since a job under sudo has more than one."""
        owned: defaultdict[int, list[Process]] = defaultdict(list)
        for process in self._view.tracker.members:
            owned[process.uid].append(process)
        totals = (
            UserStatus(
                uid=uid,
                user=next((p.user for p in own if p.user != str(uid)), str(uid)),
                jobs=len({p.job for p in own}),
                gpu_bytes=sum(p.gpu_bytes for p in own),
                host_bytes=sum(p.footprint.total for p in own if p.footprint),
            )
            for uid, own in owned.items()
        )
        return sorted(totals, key=lambda total: (-total["gpu_bytes"], -total["host_bytes"]))

    def host(self, now: float) -> HostStatus:
        level, thresholds = self._view.trend.level, self._view.thresholds
        stall = self._view.trend.stall_share(now, STALL_WINDOW_S) if self._view.host.has_pressure else None
        return {
            "memory_model": "unified" if thresholds.unified else "discrete",
            "total_bytes": thresholds.total_bytes,
            "available_bytes": level.available,
            "cma_free_bytes": level.cma_free,
            "swap_free_bytes": level.swap_free,
            "swap_room_bytes": swap_room(level),
            "arc_bytes": level.arc,
            "driver_accounting": accounting.value if (accounting := self._view.residency.accounting) else None,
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
