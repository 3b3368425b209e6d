"""The daemon's one view of the host. The features read it, and ask here when they need it fresher.

A feature may use HostView and the parts that it names in public, such as `view.tracker`, but nothing inside those.
"""

import math
import time
from collections.abc import Callable
from typing import TypeVar

from watchdogd.base import tasks
from watchdogd.base.workers import Workers
from watchdogd.config import Config
from watchdogd.daemon.alerts import Alerts
from watchdogd.daemon.view.breakdown import Breakdown
from watchdogd.daemon.view.devices import Devices, Query
from watchdogd.daemon.view.environment import Environment
from watchdogd.daemon.view.residency import Residency
from watchdogd.daemon.view.sharing import Sharing
from watchdogd.daemon.view.tracker import Listeners, Tracker
from watchdogd.daemon.view.trend import Trend
from watchdogd.daemon.view.unheld import Unheld
from watchdogd.host.actions.scope import Scope
from watchdogd.host.memory import unswappable, without_unswappable
from watchdogd.host.model import Job, Process
from watchdogd.host.roles import Roles
from watchdogd.host.sensors.host import Host
from watchdogd.host.sensors.subuids import Owner, Subuids
from watchdogd.host.thresholds import Thresholds
from watchdogd.kernel.ledger import Ledger

_BUSY_FOR_S = 2.0  # after memory last moved, the driver is asked at the faster rate for this long
_ZONES_WITHIN_S = 0.25
_DRIVER_POLL_S = 0.05
T = TypeVar("T")


class HostView:
    """Senses, and decides nothing."""

    def __init__(
        self,
        config: Config,
        host: Host,
        ledger: Ledger | None,
        scope: Scope,
        alerts: Alerts,
        listeners: Listeners,
    ) -> None:
        self._ledger = ledger
        self.host = host
        self.scope = scope
        self._subuids = Subuids(config.proc_root)
        self.environment = Environment.of(config.proc_root, scope)
        self.tracker = Tracker(ledger, scope, self.environment, self._subuids, listeners)
        self.devices = Devices(ledger, self.tracker, alerts, config, scope)
        self.nvml = self.devices.nvml
        self.breakdown = Breakdown(self.host, self.tracker)
        self.residency = Residency(self.host, self.tracker)
        self._sharing = Sharing(self.tracker)
        self.unheld = Unheld(self.host, self.tracker, self.breakdown, config.proc_root)
        self.host.unified = self.devices.unified
        self.thresholds = Thresholds.of(config, self.host.total, self.host.unified)
        self.trend = Trend(self.thresholds, self.host.level(), self.host.pressure())
        self.configure(config)
        self.moved_at = -math.inf  # when a process last called the driver, or the host's memory last changed
        self._activity = 0
        self._zones = Workers("zones", backlog=64)
        self._unswappable_bytes = 0

    def configure(self, config: Config) -> None:
        self.devices.configure(config)
        self.host.unified = self.devices.unified
        self.thresholds = Thresholds.of(config, self.host.total, self.host.unified)
        self.tracker.configure(Roles(config.launchers, config.workers, config.only_under))
        self.trend.thresholds = self.thresholds

    @property
    def jobs(self) -> list[Job]:
        """The jobs that take their memory from this host."""
        return [job for job in self.tracker.jobs if self.environment.lives_here(job.root.pid)]

    @property
    def roles(self) -> Roles:
        """What tells launchers, workers and hosts of jobs apart."""
        return self.tracker.roles

    @property
    def in_flight_bytes(self) -> int:
        return self._ledger.shared.host_in_flight if self._ledger else 0

    def size_of(self, job: Job) -> int:
        """Add up a job's memory, in RAM and on discrete GPUs."""
        return job.host_bytes if self.thresholds.unified else job.host_bytes + job.gpu_bytes

    def quota_owner(self, uid: int) -> int:
        """Return the user whose quota a uid counts against, which for a rootless container is its owner."""
        return self._subuids.quota_owner(uid)

    def subuid_owner(self, uid: int) -> Owner | None:
        """Return the user whose rootless containers have this uid."""
        return self._subuids.owner(uid)

    def reload_subuids(self) -> None:
        """Read /etc/subuid again. This blocks on the directory service, so call it on a thread."""
        self._subuids.refresh()

    def is_reading_details(self, process: Process) -> bool:
        return self.tracker.inspector.is_busy(process)

    async def read_processes(self, within_s: float, read: Callable[[], T]) -> T | None:
        """Read on a thread what may block on a process's mmap lock. Return None if that fails or is late."""
        return await self.tracker.inspector.readers.attempt(within_s, read)

    async def read_cgroups(self, within_s: float, read: Callable[[], T]) -> T | None:
        """Read cgroups on a thread that no stuck process can block. Return None if that fails or is late."""
        return await self.tracker.inspector.placer.attempt(within_s, read)

    def can_spare(self, size: int, kind: str) -> bool:
        """Tell whether an incident of this kind may have a helper that a job can do without.

        The helper must never take the host to the floor. For a warning, it must not get a job that still fits refused.
        """
        kept_bytes = self.thresholds.reserve_bytes if kind == "warning" else self.thresholds.floor_bytes
        return 2 * size <= self.trend.level.available - kept_bytes

    def sample(self, now: float) -> None:
        """Read the host's memory and pressure."""
        level = without_unswappable(self.host.level(), self._unswappable_bytes)
        self.trend.observe(now, level, self.host.pressure())

    def read_ledger(self) -> None:
        """Read the GPU processes' bytes, and nothing else of them."""
        self.tracker.read_ledger(time.monotonic())

    def refresh(self) -> None:
        """Read the processes and jobs, and ask the driver if that is due."""
        now = time.monotonic()
        self._read_processes_and_jobs(now)
        # Each process counts as one call more, so that its start or end changes the sum too.
        activity = sum(process.gpu.account.calls + 1 for process in self.tracker.gpu_processes if process.gpu)
        if activity != self._activity or abs(self.trend.fall_since(now - 1)) > self.thresholds.noise_bytes:
            self._activity = activity
            self.moved_at = now
        self.ask_driver(busy=now - self.moved_at < _BUSY_FOR_S)

    def _read_processes_and_jobs(self, now: float) -> None:
        """Read the processes, then their managed pages, and from both each job's growth."""
        self.tracker.update(now)
        self.residency.update(now, self.trend, self.devices.by_nvmap)
        self.tracker.count(now, self.thresholds.unified)
        self._sharing.update(now)
        if self.trend.level.disk_swap_free:  # the next sample takes this off what swap could give
            self._unswappable_bytes = sum(map(unswappable, self.tracker.members))
        else:
            self._unswappable_bytes = 0

    async def per_cpu_free_bytes(self, within_s: float = 0) -> int:
        """Read what is freed but waits on per-CPU lists. That takes the zones' locks, so it is done on a thread."""
        size = await self._zones.attempt(max(within_s, _ZONES_WITHIN_S), self.host.per_cpu_free_bytes)
        return size or 0

    async def unused_bytes(self, within_s: float = 0) -> int:
        """Read all unused RAM, to tell how much was freed. MemAvailable alone may not show that for a minute."""
        level = self.host.level()  # before the wait, for a caller that cannot stay for it
        per_cpu_bytes = await self.per_cpu_free_bytes(within_s)
        return level.available + level.cma_free + per_cpu_bytes

    async def await_driver(self, within_s: float) -> bool:
        """Wait for NVML's next answer. Return False if none comes in time.

        Once no process uses a GPU, NVML is left shut, and its last answer stands.
        """
        nvml = self.nvml
        asked_at = time.monotonic()

        def has_answered() -> bool:
            self.ask_driver(busy=True)
            is_current = nvml.answered_at > asked_at or not self.devices.is_in_use()
            return is_current and not nvml.reading.error

        await tasks.until(has_answered, asked_at + within_s, _DRIVER_POLL_S)
        return has_answered()

    def ask_driver(self, busy: bool) -> None:
        """Start the queries to the driver that are due. They are due sooner if the host is `busy`."""
        for query in self.devices.due_queries(time.monotonic(), busy):
            tasks.spawn(self._apply_answer(query))

    async def _apply_answer(self, query: Query) -> None:
        figures = await query
        if figures is None:
            return
        self.devices.enrol(figures)
        now = time.monotonic()
        self._read_processes_and_jobs(now)
        self.devices.apply(now, figures)
        self.unheld.note_listed(figures)
        if self.devices.is_filling(now):
            self.moved_at = now
            self.tracker.wake()
