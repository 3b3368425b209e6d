"""One look at the host's processes and GPUs."""

import contextlib
import functools
import glob
import os
import threading
import time
from dataclasses import dataclass

from watchdogd.base import proc
from watchdogd.base.errors import WatchdogError
from watchdogd.config import Config
from watchdogd.evidence import parentage
from watchdogd.host.model import GpuUse, Process
from watchdogd.host.orphans import Orphan, Verdict, find_orphans, lineage
from watchdogd.host.roles import FORK, Roles
from watchdogd.host.sensors import cgroups, details, jetson, nvml, platform, ties
from watchdogd.host.sensors.subuids import Subuids
from watchdogd.host.sensors.table import ProcessTable
from watchdogd.protocol.control import ask_status

_NVML_DEADLINE_S = 10.0
_DETAILS_DEADLINE_S = 5.0
_DAEMON_DEADLINE_S = 2.0
_IDLE_FOR_S = 3.0
_READERS = 8


@dataclass
class Survey:
    board: platform.Board
    reading: nvml.Reading
    processes: dict[int, Process]
    roles: Roles
    # What NVML lists for PIDs that are dead, reused or not of this namespace: PID, then GPU UUID, then bytes.
    ghosts: dict[int, dict[str, int]]

    @property
    def has_gpu(self) -> bool:
        if not self.reading.absent:
            return bool(self.reading.devices or self.reading.error)
        return bool(glob.glob("/dev/nvidia[0-9]*")) or self.board.is_unified()

    def opened(self, process: Process) -> list[nvml.Device]:
        names = process.details.devices if process.details else frozenset()
        return [device for device in self.reading.devices if f"nvidia{device.minor}" in names]

    @functools.cached_property
    def orphans(self) -> list[Orphan]:
        """It takes a few seconds where a verdict hangs on whether a process works."""
        candidates = lineage(self.processes.values(), self.roles)
        for orphan in find_orphans(candidates, self.roles):
            if not orphan.certain and not orphan.launcher:
                self._infer_parent(orphan)
        _read_ties(find_orphans(candidates, self.roles))
        if any(orphan.unmeasured for orphan in find_orphans(candidates, self.roles)):
            time.sleep(_IDLE_FOR_S)
            _read_ties(find_orphans(candidates, self.roles))
        return find_orphans(candidates, self.roles)

    def _infer_parent(self, orphan: Orphan) -> None:
        """A fork with no context of its own, on a GPU where NVML lists a dead PID, is pinning that parent's memory."""
        root = orphan.root
        if orphan.role is not FORK or any(member.gpu for member in orphan.members):
            return
        uuids = {device.uuid for device in self.opened(root)}
        dead = [pid for pid, held in self.ghosts.items() if uuids & held.keys()]
        kin = [pid for pid in dead if pid in (root.stat.group, root.stat.session)]
        # In a container, older drivers list the host's PIDs, which all look dead. A daemon's session has no leader.
        plausible = proc.in_host_pid_namespace() and (not root.stat.session or root.stat.session in self.processes)
        for pid in (kin or dead * plausible)[:1]:
            stat = root.stat._replace(pid=pid, comm="a GPU process", flags=0)
            root.first_parent = Process(stat, alive=False, used_gpu=True)


def take(config: Config) -> Survey:
    if os.readlink("/proc/self") != str(os.getpid()):
        raise WatchdogError("/proc belongs to another PID namespace", "Mount this namespace's own.")
    board, reading = platform.read_board(platform.sys_root(config.proc_root)), nvml.read_once(_NVML_DEADLINE_S)
    roles = Roles(config.launchers, config.workers, config.only_under)
    with contextlib.closing(ProcessTable()) as table:
        survey = Survey(board, reading, table.processes, roles, {})
    _inspect(list(survey.processes.values()))
    for device in reading.devices:
        for pid, size in device.processes.items():
            if (process := survey.processes.get(pid)) and _could_hold(process):
                process.gpu = gpu = process.gpu or GpuUse(listed=True)
                gpu.other_bytes += size or 0
                gpu.devices += (device.uuid,)
            else:
                survey.ghosts.setdefault(pid, {})[device.uuid] = size or 0
    _add_nvmap(config, survey)
    _add_ledger(config, survey)
    subuids = Subuids(config.proc_root)
    if config.protect_users:
        subuids.refresh()
    for process in survey.processes.values():
        process.subuid_owner = subuids.owner(process.uid)
        process.used_gpu = bool(process.gpu or (process.details and process.details.opened_a_gpu))
    parentage.restore(config, survey.processes)
    return survey


def _could_hold(process: Process) -> bool:
    """NVML goes on listing a dead PID, and its next owner has no device open."""
    unreadable = not process.details or not details.pid_namespace(process.pid)
    return unreadable or process.holds_gpu


def _inspect(processes: list[Process]) -> None:
    """In threads, and not for ever: a process that is stuck in the driver can block whoever reads it."""
    for process in processes:
        process.usage, process.placement = proc.usage(process.pid), cgroups.placement(process.pid)
    waiting = iter(processes)

    def read() -> None:
        for process in waiting:
            found = details.inspect(process.pid)
            if found and found.argv and proc.is_running(process.pid, process.stat.start):
                process.details = found

    end = time.monotonic() + _DETAILS_DEADLINE_S
    readers = [threading.Thread(target=read, name="details", daemon=True) for _ in range(_READERS)]
    for reader in readers:
        reader.start()
    for reader in readers:
        reader.join(end - time.monotonic())


def _read_ties(orphans: list[Orphan]) -> None:
    members = [member for orphan in orphans if orphan.verdict is not Verdict.DETACHED for member in orphan.members]
    earlier, found = {member.stat: member.ties for member in members}, dict[int, ties.Ties]()
    reader = threading.Thread(target=lambda: found.update(ties.read(earlier)), name="ties", daemon=True)
    reader.start()
    reader.join(_DETAILS_DEADLINE_S)
    for member in members:
        member.ties = found.get(member.pid)


def _add_nvmap(config: Config, survey: Survey) -> None:
    """It also lists the clients of the cameras and codecs, which have no GPU open."""
    for pid, size in (jetson.sizes(config.proc_root, survey.reading.devices) or {}).items():
        if (process := survey.processes.get(pid)) and process.holds_gpu:
            process.gpu = process.gpu or GpuUse(listed=True)
            process.gpu.other_bytes = size


def _add_ledger(config: Config, survey: Survey) -> None:
    """A daemon's probes count what NVML does not: managed memory, and everything on Jetson Orin."""
    if not proc.in_host_pid_namespace():
        return
    with contextlib.suppress(WatchdogError, OSError):
        for entry in ask_status(config.runtime_dir, _DAEMON_DEADLINE_S)["processes"]:
            if entry["gpu_bytes"] and (process := survey.processes.get(entry["pid"])) and _could_hold(process):
                process.gpu = process.gpu or GpuUse()
                process.gpu.other_bytes = max(process.gpu.other_bytes, entry["gpu_bytes"])
