"""Warns of a job that is filling a discrete GPU, in time for a snapshot. It is never stopped: only it will fail."""

from watchdogd.daemon.incidents.incidents import Incidents
from watchdogd.daemon.leaks.watches import Watches
from watchdogd.daemon.mode import Mode
from watchdogd.daemon.view.forecast import Forecast, forecast_device, is_nearly_full
from watchdogd.daemon.view.view import HostView
from watchdogd.daemon.warn import causes
from watchdogd.daemon.warn.rules import EPISODE_S
from watchdogd.evidence import facts
from watchdogd.host.model import Job
from watchdogd.host.sensors.nvml import Device


class DeviceWarnings:
    """Gives each job one warning in an episode, when its growth will soon fill a GPU."""

    def __init__(self, mode: Mode, view: HostView, incidents: Incidents, watches: Watches) -> None:
        self._mode = mode
        self._view = view
        self._incidents = incidents
        self._watches = watches
        self._warned_at: dict[Job, float] = {}

    def update(self, now: float) -> None:
        self._warned_at = {job: at for job, at in self._warned_at.items() if now - at < EPISODE_S}
        if not self._mode.config.warn:
            return
        for device in self._view.devices.discrete:
            if device.processes:
                self._check_jobs(device, now)

    def _check_jobs(self, device: Device, now: float) -> None:
        config = self._mode.config
        for job in self._view.jobs:
            if job in self._warned_at or not is_nearly_full(job, device, config.warn_margin):
                continue
            forecast = forecast_device(now, job, device)
            if forecast and forecast.seconds_left <= config.warn_horizon_s:
                self._warned_at[job] = now
                self._warn(job, device, forecast, now - forecast.window_s)

    def _warn(self, job: Job, device: Device, forecast: Forecast, since: float) -> None:
        grown = {}
        for member in job.members:
            if member.gpu and device.uuid in member.gpu.on_gpus:
                grown[member] = member.gpu.on_gpus[device.uuid].since(since)
        grower = max(grown, key=lambda member: grown[member])
        unheld = self._view.unheld.explain_gpu(device, 0)
        gpu = facts.Gpu(device.index, device.uuid)
        cause = causes.of_growth(job, grower, forecast, forecast.room_bytes, unheld, gpu)
        incident = self._incidents.open(self._incidents.draft("warning", grower, cause))
        self._watches.conclude_warning(incident, grower, forecast.seconds_left)
