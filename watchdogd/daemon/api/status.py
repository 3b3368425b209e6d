"""The answer to `status`, gathered from the features. Asking senses the host, and decides nothing."""

import os
import time
from dataclasses import dataclass, field
from typing import TypeVar

from watchdogd import __version__
from watchdogd.daemon.alerts import Alerts
from watchdogd.daemon.api.room import room_for
from watchdogd.daemon.blackbox.flight_recorder import FlightRecorder
from watchdogd.daemon.gate.gate import Gate
from watchdogd.daemon.gate.newcomers import Terms
from watchdogd.daemon.incidents.incidents import Incidents
from watchdogd.daemon.libraries.libraries import Libraries
from watchdogd.daemon.mode import Mode
from watchdogd.daemon.orphans.reaper import Reaper
from watchdogd.daemon.sockets.control import Client
from watchdogd.daemon.sockets.server import CONTAINED_ROOT
from watchdogd.daemon.tracer.link import TracerLink
from watchdogd.daemon.view.reports import Reports
from watchdogd.daemon.view.view import HostView
from watchdogd.kernel.ledger import Ledger
from watchdogd.protocol.control import Request
from watchdogd.protocol.status import GateStatus, JobStatus, ProcessStatus, Status

# However many users ask, the loop builds a status this often at most. Root always gets a fresh one.
_FRESH_S = 0.1
_NO_GATE = GateStatus(armed=False, method=None, headroom_bytes=None, held=0, refused=0, recovered=0, limits=[])
_CONFIG_PROBLEM = "The config file is not all in force. Run this as root to see why."
Entry = TypeVar("Entry", ProcessStatus, JobStatus)


@dataclass
class StatusSource:
    mode: Mode
    view: HostView
    reports: Reports
    alerts: Alerts
    incidents: Incidents
    reaper: Reaper
    recorder: FlightRecorder
    tracer: TracerLink
    ledger: Ledger | None
    gate: Gate | None
    libraries: Libraries | None
    _started_at: float = field(default_factory=time.monotonic)
    _latest: tuple[float, Status] | None = None

    async def handle(self, _: Request, client: Client) -> None:
        status = for_user(self.recent(), client.uid) if client.uid else self._build()
        terms = await self.gate.terms_for(client) if self.gate else Terms()
        client.reply({**status, "room": room_for(client.uid, terms, self.view)})

    def recent(self) -> Status:
        if not self._latest or time.monotonic() - self._latest[0] > _FRESH_S:
            status = self._build()
            self._latest = (time.monotonic(), status)
        return self._latest[1]

    def _build(self) -> Status:
        view, reports, gate, ledger, now = self.view, self.reports, self.gate, self.ledger, time.monotonic()
        view.sample(now)
        view.refresh()
        shown = [p for p in view.tracker.members if p.gpu or self.incidents.shim_of(p)]
        return {
            "version": __version__,
            "pid": os.getpid(),
            "time": time.time(),
            "started": round(time.time() - (now - self._started_at)),
            "dry_run": self.mode.config.dry_run,
            "paused": self.mode.paused_until is not None,
            "resumes_in_s": self.mode.resumes_in_s(now),
            "recorder": self.recorder.report(),
            "host": reports.host(now),
            "processes": [reports.process(p, now) for p in sorted(shown, key=lambda p: -p.gpu_bytes)],
            "jobs": [reports.job(job, now) for job in sorted(view.tracker.jobs, key=lambda job: -job.host_bytes)],
            "users": reports.users(),
            "nvml": reports.nvml(now),
            "probes": {
                "loader": ledger.loader if ledger else None,
                "libraries": [library.path for library in self.libraries.attached] if self.libraries else [],
                "lost": ledger.shared.lost if ledger else 0,
            },
            "gate": gate.report() if gate else _NO_GATE,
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


def for_user(status: Status, uid: int) -> Status:
    """Hides other users' command lines and notebooks, and the config. Their sizes and names are public, as in top."""
    shown = status.copy()
    shown["processes"] = [
        p if p["uid"] == uid else {**_public(p, uid), "command": None, "notebook": None} for p in status["processes"]
    ]
    shown["jobs"] = [job if job["uid"] == uid else _public(job, uid) for job in status["jobs"]]
    for job in shown["jobs"] if uid == CONTAINED_ROOT else ():
        job["members"] = [{**member, "title": member["name"]} for member in job["members"]]
    shown["missing"] = {
        name: _CONFIG_PROBLEM if name.startswith("config") else text for name, text in status["missing"].items()
    }
    return shown


def _public(entry: Entry, reader: int) -> Entry:
    """A container's `ps` shows nothing of the host."""
    shown = entry.copy()
    shown["title"] = shown["public_title"] = entry["name"] if reader == CONTAINED_ROOT else entry["public_title"]
    return shown
