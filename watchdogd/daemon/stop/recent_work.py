"""Tells which jobs were at work just before a shortage, since afterwards they are paused."""

from watchdogd.base import proc
from watchdogd.daemon.view.view import HostView
from watchdogd.host.model import Job
from watchdogd.host.series import Series

_WINDOW_S = 2.0  # long enough that a thaw or a heartbeat is not work
_READ_EVERY_S = 0.05


class RecentWork:
    """Follows the jobs' CPU time and their calls to the driver, while the host is below its warning level."""

    def __init__(self, view: HostView) -> None:
        self._view = view
        self._efforts: dict[Job, tuple[Series, Series]] = {}
        self._read_at = 0.0

    def update(self, now: float) -> None:
        if self._view.trend.level.available >= self._view.thresholds.warn_bytes:
            self._efforts = {}
            return
        if now - self._read_at < _READ_EVERY_S:
            return
        self._read_at = now
        earlier = self._efforts
        self._efforts = {}
        for job in self._view.jobs:
            cpu_s = sum(proc.cpu_clock(each.pid) for each in job.members if each.gpu or each is job.root)
            calls = sum(each.gpu.account.calls for each in job.members if each.gpu)
            self._efforts[job] = earlier.get(job) or (Series(cpu_s), Series(calls))
            for series, value in zip(self._efforts[job], (cpu_s, calls), strict=True):
                series.record(now, value)

    def measure(self, now: float) -> dict[Job, float]:
        """Return the share of a core that each job has lately used. A call to the driver counts as full work."""
        since = now - _WINDOW_S
        shares = {}
        for job, (cpu_s, calls) in self._efforts.items():
            shares[job] = 1.0 if calls.change_since(since) > 0 else cpu_s.change_since(since) / _WINDOW_S
        return shares
