"""Warns of a job that is filling a discrete GPU, in time for a snapshot. It is never stopped: only it will fail."""

from watchdogd.daemon.incidents.incidents import Incidents
from watchdogd.daemon.leaks.watches import Watches
from watchdogd.daemon.mode import Mode
from watchdogd.daemon.stop import causes
from watchdogd.daemon.stop.judge import EPISODE_S
from watchdogd.daemon.view.forecast import Forecast, forecast_device, is_nearly_full
from watchdogd.daemon.view.view import HostView
from watchdogd.evidence import facts
from watchdogd.host.model import Job
from watchdogd.host.sensors.nvml import Device


class DeviceWarnings:
    def __init__(self, mode: Mode, view: HostView, incidents: Incidents, watches: Watches) -> None:
        self._mode, self._view, self._incidents, self._watches = mode, view, incidents, watches
        self._warned_at: dict[Job, float] = {}

    def update(self, now: float) -> None:
        config = self._mode.config
        self._warned_at = {job: at for job, at in self._warned_at.items() if now - at < EPISODE_S}
        for device in self._view.devices.discrete if config.warn else ():
            for job in self._view.jobs if device.processes else ():
                if job not in self._warned_at and is_nearly_full(job, device, config.warn_margin):
                    outlook = forecast_device(now, job, device)
                    if outlook and outlook.seconds_left <= config.warn_horizon_s:
                        self._warned_at[job] = now
                        self._warn(job, device, outlook, now - outlook.window_s)

    def _warn(self, job: Job, device: Device, outlook: Forecast, since: float) -> None:
        grown = {
            p: p.gpu.on_gpus[device.uuid].since(since) for p in job.members if p.gpu and device.uuid in p.gpu.on_gpus
        }
        grower = max(grown, key=grown.__getitem__)
        unheld = self._view.unheld.explain_gpu(device, 0)
        cause = causes.of_growth(job, grower, outlook, outlook.room_bytes, unheld, facts.Gpu(device.index, device.uuid))
        incident = self._incidents.open(self._incidents.draft("warning", grower, cause))
        self._watches.conclude_warning(incident, grower, outlook.seconds_left)
