"""Asks the driver, through NVML or a Jetson's nvmap, and adds its figures to those of the processes."""

import math
import os
import time
from collections.abc import Callable, Coroutine, Mapping, Sequence
from typing import Any

from watchdogd.base import proc, tasks
from watchdogd.config import Config
from watchdogd.daemon.alerts import Alerts
from watchdogd.daemon.view.blindness import Blindness
from watchdogd.daemon.view.environment import Environment
from watchdogd.daemon.view.nvml_poller import NvmlPoller
from watchdogd.daemon.view.tracker import Tracker
from watchdogd.host.actions.scope import Scope
from watchdogd.host.memory import other_bytes, pins_shared
from watchdogd.host.model import GpuUse, Process
from watchdogd.host.sensors import details, nvmap, platform
from watchdogd.host.sensors.nvml import Device, Instance
from watchdogd.host.sensors.poller import Poller
from watchdogd.host.series import Series
from watchdogd.host.thresholds import noise_bytes
from watchdogd.kernel.layout import Account, Command
from watchdogd.kernel.ledger import Ledger

# How often the driver is asked while memory moves, and while it does not.
_BUSY_S = 0.5
_CALM_S = 5.0
# While a discrete GPU's last quarter is filling, so that a snapshot comes before the error.
FILLING_S = 0.1
_FILLS_FOR_S = 2.0  # how long after its last change such a GPU still counts as filling
_NEARLY_FULL_SHARE = 0.75
# One small file, and on a kernel too old for the probes the only way to tell who grows.
_NVMAP_BUSY_S = 0.1
# With probes, a new CUDA process announces itself, and the search is only for other users of a GPU.
_IDLE_S = 60.0
# The driver may still be loading when the daemon starts.
_TRIES_WHILE_IDLE = 5
# A helper that dies once says nothing about the processes, so their last figures stand for a while.
_FAILURES_TO_FORGET = 3
# A search for open GPUs may read every descriptor on the host, so it is held to a share of one core.
_BUSY_SEARCH_CPU_SHARE = 0.1
_CALM_SEARCH_CPU_SHARE = 0.002

Figures = Mapping[int, Mapping[str, int | None]]  # each listed process's bytes, by the device's UUID
Query = Coroutine[Any, None, Figures | None]  # asks the driver, and gives None if there is nothing to apply


def _nearly_full(devices: Sequence[Device]) -> set[tuple[str, int]]:
    """Return the UUID of each GPU or MIG device that is nearly full, with its use in steps larger than noise.

    Two such sets differ if one of those devices has changed by a step, which shows that it is filling.
    """
    found = set()
    for device in devices:
        parts: list[Device | Instance] = [device, *device.instances]
        for part in parts:
            used_bytes = part.used_bytes or 0
            if part.total_bytes and used_bytes > _NEARLY_FULL_SHARE * part.total_bytes:
                found.add((part.uuid, used_bytes // noise_bytes(part.total_bytes)))
    return found


def _figures_by_pid(devices: Sequence[Device]) -> Figures:
    figures: dict[int, dict[str, int | None]] = {}
    for device in devices:
        for pid, size in device.processes.items():
            figures.setdefault(pid, {})[device.uuid] = size
    return figures


def _record_sizes(now: float, gpu: GpuUse, sizes: Mapping[str, int | None]) -> None:
    """Record which GPUs a process is on, and its bytes on each."""
    gpu.listed = bool(sizes)
    gpu.devices = tuple(uuid for uuid in sizes if uuid)
    on_gpus = {}
    for uuid in gpu.devices:
        size = sizes[uuid] or 0
        series = gpu.on_gpus.get(uuid) or Series(size)  # what a process has when first listed is no growth
        series.record_if_changed(now, size)
        on_gpus[uuid] = series
    gpu.on_gpus = on_gpus


class _GpuSearch(Poller[bool]):
    """Finds out whether any process that `is_relevant` has a GPU open, without asking the driver."""

    def __init__(self, is_relevant: Callable[[int], bool]) -> None:
        super().__init__("gpu search", self._search)
        self._is_relevant = is_relevant
        self._cpu_s = 0.0

    def rest_s(self, busy: bool) -> float:
        """Return the least time between two searches."""
        share = _BUSY_SEARCH_CPU_SHARE if busy else _CALM_SEARCH_CPU_SHARE
        return self._cpu_s / share

    def _search(self) -> bool:
        if os.geteuid() != 0 or not proc.in_host_pid_namespace():
            return True  # some processes are hidden from us, and only NVML can tell
        started = time.thread_time()
        found = any(self._is_relevant(pid) and _has_gpu_open(pid) for pid in proc.pids())
        self._cpu_s = time.thread_time() - started
        return found


def _has_gpu_open(pid: int) -> bool:
    devices = details.open_devices(proc.live_thread(pid))
    return details.Details(devices=devices).opened_a_gpu


class Devices:
    """Asks the driver, and knows from its answers what kind of GPU the host has.

    Starting NVML initialises every GPU that nobody has open, and shutting it tears them down. So it is asked once at
    start, and after that only while some process has a GPU open. Its last answer stands meanwhile.
    """

    def __init__(self, ledger: Ledger | None, tracker: Tracker, alerts: Alerts, config: Config, scope: Scope) -> None:
        self._ledger = ledger
        self._tracker = tracker
        self._alerts = alerts
        self._environment = Environment.of(config.proc_root, scope)
        self._memory_model = config.memory_model
        sys_root = platform.sys_root(config.proc_root)
        self._board = platform.read_board(sys_root)
        self._devices: Sequence[Device] = ()  # from the last answer that had any
        self._accounts_when_asked: dict[int, Account] = {}
        self._owners: dict[int, Process | None] = {}  # of the PIDs in the last answer
        self._filled_at = -math.inf
        self._pins_shared = True  # as the driver's source has it, until a process shows otherwise
        self.nvml = NvmlPoller()
        self._search = _GpuSearch(self._is_another_user_of_the_gpu)
        self._blindness: Blindness | None = None
        if ledger:
            self._blindness = Blindness(ledger, tracker, scope, alerts, config.skip_libcuda)
        self._nvmap: Poller[nvmap.Table] | None = None
        if self._board.tegra:
            self._nvmap = Poller("nvmap", lambda: nvmap.read(sys_root))
        self.by_nvmap = self._board.tegra  # whether the processes' figures come from nvmap, and not from NVML

    def configure(self, config: Config) -> None:
        self._memory_model = config.memory_model

    @property
    def unified(self) -> bool:
        return self._board.is_unified(self._devices, self._memory_model)

    @property
    def discrete(self) -> Sequence[Device]:
        """The GPUs that have memory of their own, as NVML last gave them."""
        return () if self.unified else self.nvml.reading.devices

    def is_filling(self, now: float) -> bool:
        return now - self._filled_at < _FILLS_FOR_S

    def bytes_by_index(self, process: Process) -> dict[int, int]:
        """Return a process's bytes on each GPU that it uses, by the GPU's index."""
        if not process.gpu:
            return {}
        on_gpus = process.gpu.on_gpus
        return {device.index: int(on_gpus[device.uuid].latest) for device in self._devices if device.uuid in on_gpus}

    def fullest_of(self, process: Process) -> Device | None:
        """Return the discrete GPU with the least free memory among those that a process uses, or the only one."""
        candidates = self.discrete
        if len(candidates) > 1:
            used = self.bytes_by_index(process)
            candidates = [device for device in candidates if device.index in used]
        return min(candidates, key=lambda device: (device.total_bytes or 0) - (device.used_bytes or 0), default=None)

    def due_queries(self, now: float, busy: bool) -> list[Query]:
        """Return the queries of NVML and nvmap that are due, which the caller must run.

        Also end NVML's helper while no GPU is in use, and report a source that has gone silent.
        """
        queries = []
        in_use = self.is_in_use()
        calm_s = _CALM_S if in_use or not self._ledger else _IDLE_S
        nvml_s = self._nvml_period_s(now, busy, calm_s)
        if self.nvml.is_due(now, nvml_s):
            should_retry = self.nvml.reading.error and self.nvml.failures < _TRIES_WHILE_IDLE
            if in_use or should_retry:
                queries.append(self._ask_nvml())
            elif self._search.is_due(now, max(nvml_s, self._search.rest_s(busy))):
                queries.append(self._ask_nvml_if_a_gpu_is_open())
        if not in_use and self.nvml.may_ask():
            self.nvml.dismiss_helper()

        nvmap_s = _NVMAP_BUSY_S if busy else calm_s
        if self._nvmap and self.by_nvmap and self._nvmap.is_due(now, nvmap_s):
            queries.append(self._ask_nvmap(self._nvmap))

        if self._blindness:
            self._blindness.expire(now)
        if self.nvml.stale(now):
            self._report_stale("NVML")
        if self._nvmap and self._nvmap.stale(now):
            self._report_stale("nvmap")
        return queries

    def enrol(self, figures: Figures) -> None:
        """Have the tracker follow each process in the driver's answer."""
        self._owners = {pid: self._owner_of(pid) for pid in figures}
        for pid, owner in self._owners.items():
            if not owner:
                continue
            process = self._tracker.enrol(pid)
            if process and process.gpu:
                process.gpu.listed = True

    def apply(self, now: float, figures: Figures) -> None:
        """Update every GPU process from the driver's answer."""
        for process in self._tracker.gpu_processes:
            gpu = process.gpu
            if not gpu:
                continue
            sizes = figures.get(process.pid, {})
            _record_sizes(now, gpu, sizes)
            known_sizes = [size for size in sizes.values() if size is not None]
            before = self._account_when_asked(process, gpu)
            if not known_sizes:
                gpu.nvml_bytes = None
                gpu.other_bytes = 0
            elif before is not None:
                self._reconcile(process, gpu, sum(known_sizes), before)
        if self._blindness and not self.by_nvmap:  # nvmap does not tell graphics from CUDA
            tasks.spawn(self._blindness.check(self.nvml.reading.devices))

    def _nvml_period_s(self, now: float, busy: bool, calm_s: float) -> float:
        if self.by_nvmap:
            return _IDLE_S
        if self.is_filling(now):
            return FILLING_S
        return _BUSY_S if busy else calm_s

    def _report_stale(self, source: str) -> None:
        self._alerts.degraded(source.lower(), f"{source} is not answering, so its figures are stale. Decisions go on.")

    def is_in_use(self) -> bool:
        """Tell whether any process uses a GPU.

        NVML's last list counts too, since it takes one more answer to learn what a process that ended has freed.
        """
        return bool(self._tracker.gpu_processes) or any(device.processes for device in self.nvml.reading.devices)

    def _is_another_user_of_the_gpu(self, pid: int) -> bool:
        return pid != self.nvml.helper_pid and self._environment.lives_here(pid)

    def _accounts(self) -> dict[int, Account]:
        return {process.pid: process.gpu.account for process in self._tracker.gpu_processes if process.gpu}

    async def _ask_nvml_if_a_gpu_is_open(self) -> Figures | None:
        if await self._search.ask() and self.nvml.may_ask():
            return await self._ask_nvml()
        return None

    async def _ask_nvml(self) -> Figures | None:
        accounts = self._accounts()
        reading = await self.nvml.ask()
        if not self.is_in_use():
            self.nvml.dismiss_helper()
        if reading.devices:
            self._record_devices(reading.devices)
        if self.by_nvmap:
            self._alerts.degraded("nvml", None)  # it has no memory figures on this board, so nothing is lost
            return None

        self._alerts.degraded("nvmap", None)
        problem = None
        if reading.error:
            problem = (
                f"NVML is unavailable: {reading.error}. Contexts and processes older than the daemon go uncounted. "
                "Check that nvidia-smi works, and set memory.model if the one in use is wrong."
            )
        self._alerts.degraded("nvml", problem)
        self._accounts_when_asked = accounts
        if 0 < self.nvml.failures < _FAILURES_TO_FORGET:
            return None
        return _figures_by_pid(reading.devices)

    async def _ask_nvmap(self, source: Poller[nvmap.Table]) -> Figures | None:
        accounts = self._accounts()
        table = await source.ask()
        if not self.by_nvmap:
            return None
        problem = None
        if table.error:
            problem = f"Cannot read {table.error}, so only the probes count GPU memory. Mount debugfs, and run as root."
        self._alerts.degraded("nvmap", problem)
        self._accounts_when_asked = accounts
        devices = self.nvml.reading.devices
        uuid = devices[0].uuid if devices else ""
        return {pid: {uuid: size} for pid, size in table.sizes.items()}

    def _record_devices(self, devices: Sequence[Device]) -> None:
        """Keep NVML's list of GPUs, which tells the memory model and whether one of them is filling."""
        if not self.unified and _nearly_full(devices) - _nearly_full(self._devices):
            self._filled_at = self.nvml.answered_at
        self._devices = devices
        self.by_nvmap = self._board.tegra and nvmap.replaces_nvml(devices)
        problem = None
        if self._memory_model == "auto" and (assumed := self._board.assumed_discrete(devices)):
            problem = (
                f"NVML gives no memory total for {assumed[0].name}, which is taken for a discrete GPU. "
                "Set memory.model to be sure."
            )
        self._alerts.degraded("model", problem)

    def _owner_of(self, pid: int) -> Process | None:
        """Return the process that a listed PID stands for, if it still runs.

        The driver can go on listing a dead PID, whose bytes are not those of the next process to get it.
        """
        process = self._tracker.find(pid)
        if not process:
            return None
        is_reused = pid in self._owners and self._owners[pid] is not process
        if is_reused and not process.holds_gpu:
            return None
        return process

    def _account_when_asked(self, process: Process, gpu: GpuUse) -> Account | None:
        """Return a process's account as it was when the driver was asked.

        Return None if the answer may be about another program. Each program gets an account id of its own at its
        first call, and a process that was found since the question may have run any program meanwhile.
        """
        before = self._accounts_when_asked.get(process.pid)
        if before is None:
            is_new = self._ledger is not None and not self._tracker.is_older(process)
            return None if is_new else Account()
        return before if before.id == gpu.account.id else None

    def _reconcile(self, process: Process, gpu: GpuUse, size: int, before: Account) -> None:
        """Work out how much of the driver's figure for a process is missing from the ledger."""
        is_first = gpu.nvml_bytes is None
        after = gpu.account
        # If the ledger moved while the driver was asked, the difference may be a passing allocation.
        is_steady = _calls_with_sizes(before) == _calls_with_sizes(after) and not after.in_flight
        gpu.nvml_bytes = size
        if is_steady and self.unified:
            shared = pins_shared(process)
            if shared is not None:
                self._pins_shared = shared
        gpu.pins_shared = self._pins_shared

        other = min(other_bytes(process, account, self.unified, self.by_nvmap) for account in (before, after))
        if is_steady or is_first:
            gpu.other_bytes = other
        else:
            gpu.other_bytes = min(other, gpu.other_bytes)
        if is_first and self._tracker.is_older(process):
            self._tracker.members[process].discount_driver_memory(gpu.other_bytes)
        if is_steady and self._ledger and after.pool_spare > other:
            self._ledger.command(Command.CAP_POOL, process.pid, 0, other)  # the pool has given some back


def _calls_with_sizes(account: Account) -> int:
    """Count a process's calls but for arrays and graph nodes, whose memory only the driver's figure can show."""
    return account.calls - account.arrays - account.graph_nodes
