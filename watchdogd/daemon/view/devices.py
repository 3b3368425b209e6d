"""Folds the driver's own figures, from NVML or a Jetson's nvmap, into the processes'."""

import math
import time
from collections.abc import Coroutine, Mapping, Sequence
from typing import Any

from watchdogd.base import tasks
from watchdogd.config import Config
from watchdogd.daemon.alerts import Alerts
from watchdogd.daemon.view.blindness import Blindness
from watchdogd.daemon.view.environment import Environment
from watchdogd.daemon.view.gpu_search import GpuSearch
from watchdogd.daemon.view.tracker import Tracker
from watchdogd.host.actions.scope import Scope
from watchdogd.host.memory import other_bytes, pins_shared
from watchdogd.host.model import GpuUse, Process
from watchdogd.host.sensors import nvmap, platform
from watchdogd.host.sensors.nvml import Device, Instance, Nvml
from watchdogd.host.sensors.poller import Poller
from watchdogd.host.series import Series
from watchdogd.host.thresholds import noise_bytes
from watchdogd.kernel.layout import Account, Command
from watchdogd.kernel.ledger import Ledger

_BUSY_S, _CALM_S = 0.5, 5.0
# While a discrete GPU's last quarter is filling, so that a snapshot comes before the error.
FILLING_S, _FILLS_FOR_S = 0.1, 2.0
# One small file, and on a kernel too old for the probes the only way to tell who grows.
_NVMAP_BUSY_S = 0.1
# With probes, a new CUDA process announces itself, and the search is only for other users of a GPU.
_IDLE_S = 60.0
# The driver may still be loading when the daemon starts.
_TRIES_WHILE_IDLE = 5
# A helper that dies once says nothing about the processes, so their last figures stand for a while.
_FAILURES_TO_FORGET = 3
Figures = Mapping[int, Mapping[str, int | None]]  # each listed process's bytes, by the device's UUID


def _nearly_full(devices: Sequence[Device]) -> set[tuple[str, int]]:
    """With how full, in steps that are more than noise."""
    parts: list[Device | Instance] = [*devices, *(part for device in devices for part in device.instances)]
    sizes = ((part.uuid, part.used_bytes or 0, part.total_bytes) for part in parts)
    return {(uuid, used // noise_bytes(total)) for uuid, used, total in sizes if total and 4 * used > 3 * total}


class Devices:
    """Asks the driver, and knows from its answers what kind of GPU the host has.

    Starting NVML initialises every GPU that nobody has open, and shutting it tears them down. So it is asked once at
    start, and after that only while some process has a GPU open. Its last answer stands meanwhile.
    """

    def __init__(self, ledger: Ledger | None, tracker: Tracker, alerts: Alerts, config: Config, scope: Scope) -> None:
        self._ledger, self._tracker, self._alerts = ledger, tracker, alerts
        self._environment = Environment.of(config.proc_root, scope)
        self.model = config.memory_model
        sys = platform.sys_root(config.proc_root)
        self._board = platform.read_board(sys)
        self._devices: Sequence[Device] = ()
        self._asked_with: dict[int, Account] = {}
        self._listed: dict[int, Process | None] = {}
        self._filled_at = -math.inf
        self._pins_shared = True  # as the driver's source has it, until a process shows otherwise
        self.nvml = Nvml()
        self._search = GpuSearch(self._is_another_user_of_the_gpu)
        self._blindness = Blindness(ledger, tracker, scope, alerts, config.skip_libcuda) if ledger else None
        self._nvmap = Poller("nvmap", lambda: nvmap.read(sys)) if self._board.tegra else None
        self.by_nvmap = self._board.tegra

    @property
    def unified(self) -> bool:
        return self._board.is_unified(self._devices, self.model)

    @property
    def discrete(self) -> Sequence[Device]:
        """The GPUs that have memory of their own, as NVML last gave them."""
        return () if self.unified else self.nvml.reading.devices

    def is_filling(self, now: float) -> bool:
        return now - self._filled_at < _FILLS_FOR_S

    def bytes_by_index(self, process: Process) -> dict[int, int]:
        """The GPUs that the process is on."""
        using = process.gpu.on_gpus if process.gpu else {}
        return {d.index: int(using[d.uuid].latest) for d in self._devices if d.uuid in using}

    def fullest_of(self, process: Process) -> Device | None:
        """Of the discrete GPUs that it is on, or else the only one."""
        using = [d for d in self.discrete if len(self.discrete) == 1 or d.index in self.bytes_by_index(process)]
        return min(using, key=lambda d: (d.total_bytes or 0) - (d.used_bytes or 0), default=None)

    def questions(self, now: float, busy: bool) -> list[Coroutine[Any, None, Figures | None]]:
        """Those that are due."""
        due = []
        in_use = self._is_in_use()
        calm_s = _CALM_S if in_use or not self._ledger else _IDLE_S
        if self.by_nvmap:
            nvml_s = _IDLE_S
        elif self.is_filling(now):
            nvml_s = FILLING_S
        else:
            nvml_s = _BUSY_S if busy else calm_s
        if self.nvml.is_due(now, nvml_s):
            if in_use or (self.nvml.reading.error and self.nvml.failures < _TRIES_WHILE_IDLE):
                due.append(self._ask_nvml())
            elif self._search.is_due(now, max(nvml_s, self._search.rest_s(busy))):
                due.append(self._ask_nvml_if_a_gpu_is_open())
        if not in_use and self.nvml.is_due(now, 0):
            self.nvml.dismiss_helper()
        if self._blindness:
            self._blindness.expire(now)
        if self._nvmap and self.by_nvmap and self._nvmap.is_due(now, _NVMAP_BUSY_S if busy else calm_s):
            due.append(self._ask_nvmap(self._nvmap))
        for name, source in (("NVML", self.nvml), ("nvmap", self._nvmap)):
            if source and source.stale(now):
                problem = f"{name} is not answering, so its figures are stale. Decisions go on."
                self._alerts.degraded(name.lower(), problem)
        return due

    def enrol(self, figures: Figures) -> None:
        self._listed = {pid: self._owner_of(pid) for pid in figures}
        for pid, owner in self._listed.items():
            if owner and (process := self._tracker.enrol(pid)) and process.gpu:
                process.gpu.listed = True

    def fold(self, now: float, figures: Figures) -> None:
        for process in self._tracker.gpu_processes:
            if gpu := process.gpu:
                using = figures.get(process.pid, {})
                gpu.listed, gpu.devices = bool(using), tuple(filter(None, using))
                # What it has when first listed is no growth.
                gpu.on_gpus = {uuid: gpu.on_gpus.get(uuid) or Series(using[uuid] or 0) for uuid in gpu.devices}
                for uuid, series in gpu.on_gpus.items():
                    if (size := using[uuid] or 0) != series.latest:
                        series.record(now, size)
                if sizes := [size for size in using.values() if size is not None]:
                    self._reconcile(process, gpu, sum(sizes))
                else:
                    gpu.nvml_bytes, gpu.other_bytes = None, 0
        if self._blindness and not self.by_nvmap:  # nvmap does not tell graphics from CUDA
            tasks.spawn(self._blindness.check(self.nvml.reading.devices))

    def _is_in_use(self) -> bool:
        """Count NVML's last list too: it takes one more answer to learn what a process that ended has freed."""
        return bool(self._tracker.gpu_processes) or any(device.processes for device in self.nvml.reading.devices)

    def _is_another_user_of_the_gpu(self, pid: int) -> bool:
        return pid != self.nvml.helper_pid and self._environment.lives_here(pid)

    def _accounts(self) -> dict[int, Account]:
        return {process.pid: process.gpu.account for process in self._tracker.gpu_processes if process.gpu}

    async def _ask_nvml_if_a_gpu_is_open(self) -> Figures | None:
        if await self._search.ask() and self.nvml.is_due(time.monotonic(), 0):
            return await self._ask_nvml()
        return None

    async def _ask_nvml(self) -> Figures | None:
        before, reading = self._accounts(), await self.nvml.ask()
        if not self._is_in_use():
            self.nvml.dismiss_helper()
        if reading.devices:
            if not self.unified and _nearly_full(reading.devices) - _nearly_full(self._devices):
                self._filled_at = self.nvml.answered_at
            self._learn(reading.devices)
        if self.by_nvmap:
            self._alerts.degraded("nvml", None)  # it has no memory figures on this board, so nothing is lost
            return None
        self._alerts.degraded("nvmap", None)
        problem = (
            f"NVML is unavailable: {reading.error}. Contexts and processes older than the daemon go uncounted. "
            "Check that nvidia-smi works, and set memory.model if the one in use is wrong."
        )
        self._alerts.degraded("nvml", problem if reading.error else None)
        self._asked_with = before
        figures: dict[int, dict[str, int | None]] = {}
        for device in reading.devices:
            for pid, size in device.processes.items():
                figures.setdefault(pid, {})[device.uuid] = size
        return None if 0 < self.nvml.failures < _FAILURES_TO_FORGET else figures

    async def _ask_nvmap(self, source: Poller[nvmap.Table]) -> Figures | None:
        before, table = self._accounts(), await source.ask()
        if not self.by_nvmap:
            return None
        problem = f"Cannot read {table.error}, so only the probes count GPU memory. Mount debugfs, and run as root."
        self._alerts.degraded("nvmap", problem if table.error else None)
        self._asked_with, uuid = before, next((device.uuid for device in self.nvml.reading.devices), "")
        return {pid: {uuid: size} for pid, size in table.sizes.items()}

    def _learn(self, devices: Sequence[Device]) -> None:
        self._devices = devices
        self.by_nvmap = self._board.tegra and nvmap.replaces_nvml(devices)
        doubts = self._board.assumed_discrete(devices) if self.model == "auto" else []
        problem = "NVML gives no memory total for {}, which is taken for a discrete GPU. Set memory.model to be sure."
        self._alerts.degraded("model", problem.format(doubts[0].name) if doubts else None)

    def _owner_of(self, pid: int) -> Process | None:
        """The driver can go on listing a dead PID, whose bytes are not those of the next process to get it."""
        found = self._tracker.table.find(pid)
        return found if found and (self._listed.get(pid, found) is found or found.holds_gpu) else None

    def _reconcile(self, process: Process, gpu: GpuUse, size: int) -> None:
        first = gpu.nvml_bytes is None
        before, after = self._asked_with.get(process.pid, Account()), gpu.account
        # If the ledger moved while the driver was asked, the difference may be a passing allocation.
        steady = before.calls == after.calls and not after.in_flight
        gpu.nvml_bytes = size
        if steady and self.unified and (shared := pins_shared(process)) is not None:
            self._pins_shared = shared
        gpu.pins_shared = self._pins_shared
        other = min(other_bytes(process, account, self.unified, self.by_nvmap) for account in (before, after))
        gpu.other_bytes = other if steady or first else min(other, gpu.other_bytes)
        member = self._tracker.members.get(process)
        if first and member and not member.is_new:
            member.driver_before = gpu.other_bytes  # found, not grown
        if steady and self._ledger and after.pool_spare > other:
            self._ledger.command(Command.CAP_POOL, process.pid, 0, other)  # the pool has given some back
