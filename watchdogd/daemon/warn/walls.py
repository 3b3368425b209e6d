"""Lists the walls that each job can hit, with a forecast for each."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from watchdogd.daemon.gate.limits import used_bytes
from watchdogd.daemon.mode import Mode
from watchdogd.daemon.view.forecast import Forecast, forecast_gpu, forecast_host, forecast_limit
from watchdogd.daemon.view.view import HostView
from watchdogd.host.model import Job, Process
from watchdogd.host.room import Allowance
from watchdogd.host.series import Series


class Walls:
    def __init__(self, mode: Mode, view: HostView) -> None:
        self._mode = mode
        self._view = view
        self._counted: dict[Process, Series] = {}  # what counts against its limits, for each process that has any

    def forecasts(self, now: float, limits: Sequence[Allowance], dry_run_bytes: int) -> dict[Job, list[Forecast]]:
        """Forecast every job. `dry_run_bytes` is RAM that only a dry run has let processes take."""
        margin = self._mode.config.warn_margin
        found = {}
        for job in self._view.jobs:
            host = forecast_host(now, job, self._view.trend)
            found[job] = [replace(host, room_bytes=host.room_bytes + dry_run_bytes)]
            for device in self._view.devices.discrete:
                if forecast := forecast_gpu(now, job, device, margin):
                    found[job].append(forecast)

        self._record_sizes(now, limits)
        for limit in limits:
            for job, sizes in self._sizes_under(limit).items():
                if job in found and limit.limit_bytes > 0:
                    found[job].append(forecast_limit(now, sizes, limit, margin))
        return found

    def _record_sizes(self, now: float, limits: Sequence[Allowance]) -> None:
        earlier = self._counted
        self._counted = {}
        for process in {process for limit in limits for process in limit.processes if process.job}:
            size = used_bytes(process)
            series = earlier.get(process) or Series(size)
            series.record_if_changed(now, size)
            self._counted[process] = series

    def _sizes_under(self, limit: Allowance) -> dict[Job, list[Series]]:
        """Collect the sizes of each job that count against a limit. A cgroup's counts ordinary RAM too."""
        sizes = defaultdict(list)
        for process in limit.processes:
            if process.job:
                sizes[process.job].append(self._counted[process])
        if limit.counts_ram:
            for job in sizes:
                sizes[job].append(job.growth.anonymous)
        return sizes
