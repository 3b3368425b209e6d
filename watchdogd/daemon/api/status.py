"""The answer to `status`, gathered from the features. Asking senses the host, and decides nothing."""

import math
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from watchdogd import __version__
from watchdogd.base.text import printable
from watchdogd.daemon.alerts import Alerts
from watchdogd.daemon.api.queue import Queue
from watchdogd.daemon.blackbox.flight_recorder import FlightRecorder
from watchdogd.daemon.gate.gate import Gate
from watchdogd.daemon.gate.new_job import NewJobTerms
from watchdogd.daemon.incidents.incidents import Incidents
from watchdogd.daemon.libraries.libraries import Libraries
from watchdogd.daemon.mode import Mode
from watchdogd.daemon.orphans.reaper import Reaper
from watchdogd.daemon.sockets.control import Client
from watchdogd.daemon.sockets.server import CONTAINED_ROOT
from watchdogd.daemon.stop.stopper import Stopper
from watchdogd.daemon.tracer.link import TracerLink
from watchdogd.daemon.view.reports import Reports
from watchdogd.daemon.view.view import HostView
from watchdogd.host.room import free_on_device, free_on_host, grant
from watchdogd.host.sensors.nvml import Device, Instance
from watchdogd.kernel.ledger import Ledger
from watchdogd.protocol.control import Request
from watchdogd.protocol.status import GateStatus, JobStatus, LimitUse, ProbesStatus, ProcessStatus, RoomStatus, Status

# However many users ask, the loop builds a status this often at most. Root always gets a fresh one.
_FRESH_S = 0.1
_NO_GATE = GateStatus(
    armed=False, method=None, headroom_bytes=None, held=0, refused=0, recovered=0, limits=[], guarantees=[]
)
_CONFIG_PROBLEM = "The config file is not all in force. Run this as root to see why."
Entry = TypeVar("Entry", ProcessStatus, JobStatus)


@dataclass
class StatusSource:
    """Builds the status. It only reads from its parts, and every feature that has something to report is one."""

    mode: Mode
    view: HostView
    reports: Reports
    alerts: Alerts
    incidents: Incidents
    reaper: Reaper
    stopper: Stopper
    recorder: FlightRecorder
    tracer: TracerLink
    queue: Queue
    ledger: Ledger | None
    gate: Gate | None
    libraries: Libraries | None
    _started_at: float = field(default_factory=time.monotonic)
    _cached: Status | None = None
    _cached_at: float = -math.inf

    async def handle(self, request: Request, client: Client) -> None:
        status = self._build() if client.uid == 0 else for_user(self.recent(), client.uid)
        terms = NewJobTerms()
        if self.gate:
            terms = await self.gate.terms_for(client, request.program)
        client.reply({**status, "room": _room_for(client.uid, terms, self.view)})

    def recent(self) -> Status:
        """Return a status that may be a moment old. It is shared, so the caller must not change it."""
        if not self._cached or time.monotonic() - self._cached_at > _FRESH_S:
            self._cached = self._build()
            self._cached_at = time.monotonic()
        return self._cached

    def _build(self) -> Status:
        view = self.view
        reports = self.reports
        now = time.monotonic()
        view.sample(now)
        view.refresh()
        processes = [process for process in view.tracker.members if process.gpu or self.incidents.shim_of(process)]
        processes.sort(key=lambda process: -process.gpu_bytes)
        jobs = sorted(view.tracker.jobs, key=lambda job: -job.host_bytes)
        return {
            "version": __version__,
            "pid": os.getpid(),
            "time": time.time(),
            "started": round(time.time() - (now - self._started_at)),
            "dry_run": self.mode.config.dry_run,
            "paused": self.mode.paused_until is not None,
            "resumes_in_s": self.mode.resumes_in_s(now),
            "paused_jobs": [job.root.pid for job in self.stopper.paused],
            "recorder": self.recorder.report(),
            "host": reports.host(now),
            "processes": [reports.process(process, now) for process in processes],
            "jobs": [reports.job(job, now) for job in jobs],
            "users": reports.users(),
            "waiting": self.queue.report(),
            "nvml": reports.nvml(now),
            "probes": self._probes(),
            "gate": self.gate.report() if self.gate else _NO_GATE,
            "helpers": {
                "tracer": self.tracer.pid,
                "nvml": view.nvml.helper_pid,
            },
            "orphans": self.reaper.orphan_count,
            "incident_counts": dict(self.incidents.counts),
            "dry_run_counts": dict(self.incidents.dry_run_counts),
            "missing": dict(self.alerts.missing),
            "room": None,  # it differs for each client
        }

    def _probes(self) -> ProbesStatus:
        if not self.ledger or not self.libraries:
            return {"loader": None, "libraries": [], "lost": 0}
        paths = [library.path for library in self.libraries.attached]
        return {"loader": self.ledger.loader, "libraries": paths, "lost": self.ledger.shared.lost}


def for_user(status: Status, uid: int) -> Status:
    """Hide other users' command lines and notebooks, and the config. Their sizes and names are public, as in top."""
    shown = status.copy()
    shown["processes"] = [_process_for(process, uid) for process in status["processes"]]
    shown["jobs"] = [_job_for(job, uid) for job in status["jobs"]]
    shown["missing"] = {
        name: _CONFIG_PROBLEM if name.startswith("config") else text for name, text in status["missing"].items()
    }
    return shown


def _process_for(process: ProcessStatus, reader: int) -> ProcessStatus:
    if process["uid"] == reader:
        return process
    shown = _with_public_title(process, reader)
    shown["command"] = None
    shown["notebook"] = None
    return shown


def _job_for(job: JobStatus, reader: int) -> JobStatus:
    if job["uid"] == reader:
        return job
    shown = _with_public_title(job, reader)
    if reader == CONTAINED_ROOT:
        shown["members"] = [{**member, "title": member["name"]} for member in job["members"]]
    return shown


def _with_public_title(entry: Entry, reader: int) -> Entry:
    """Copy an entry with the title that another user may see."""
    title = entry["public_title"]
    if reader == CONTAINED_ROOT:  # a container's `ps` shows nothing of the host
        title = entry["name"]
    shown = entry.copy()
    shown["title"] = title
    shown["public_title"] = title
    return shown


def _room_for(uid: int, terms: NewJobTerms, view: HostView) -> RoomStatus | None:
    """Work out how much a client could allocate now. Return None while a discrete GPU's memory is unknown."""
    free_bytes = _free_bytes(view, terms)
    if free_bytes is None:
        return None
    granted = grant(free_bytes, terms.allowances)
    limits = [
        LimitUse(name=printable(limit.name), limit_bytes=limit.limit_bytes, used_bytes=limit.used_bytes)
        for limit in terms.allowances
    ]
    return {
        "uid": 0 if uid == CONTAINED_ROOT else uid,
        "bytes": granted.bytes,
        "free_bytes": free_bytes,
        "limit": printable(granted.allowance.name) if granted.allowance else None,
        "limits": limits,
        "process_limit_bytes": terms.process_limit_bytes or None,
        "others_guarantees_bytes": terms.others_guarantees_bytes,
    }


def _free_bytes(view: HostView, terms: NewJobTerms) -> int | None:
    """Return what the host has to give, or with discrete GPUs, what the emptiest GPU or MIG device has."""
    if view.thresholds.unified and terms.host_bytes is not None:
        return terms.host_bytes
    if view.thresholds.unified:
        kept_bytes = view.thresholds.reserve_bytes + max(0, view.in_flight_bytes)
        return free_on_host(view.trend.level, kept_bytes, view.breakdown.pooled_bytes())
    free = []
    for gpu in view.devices.discrete:
        parts: Sequence[Device | Instance] = gpu.instances or [gpu]
        free += [free_on_device(part) for part in parts if part.total_bytes]
    return max(free, default=None)
