"""One look at the host's processes and GPUs, for `orphans` and `reap`.

The daemon keeps the same model up to date from events, and never blocks. A command reads it all once, and may wait.
The sensors, the model and the rules of orphans are the daemon's own, in host/.
"""

import contextlib
import functools
import glob
import os
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from watchdogd.base import proc
from watchdogd.base.errors import WatchdogError
from watchdogd.config import Config
from watchdogd.evidence import parentage
from watchdogd.host.model import GpuUse, Process
from watchdogd.host.orphans import Orphan, OrphanVerdict, find_orphans, holders_and_ancestors
from watchdogd.host.roles import FORK, Roles
from watchdogd.host.sensors import cgroups, connections, details, jetson, nvml, platform
from watchdogd.host.sensors.listeners import WatchedSockets
from watchdogd.host.sensors.subuids import Subuids
from watchdogd.host.sensors.table import ProcessTable
from watchdogd.protocol.control import ask_status

# A stuck driver blocks NVML, and also whoever reads a process that is stuck in it. `reap` must work even then.
_NVML_DEADLINE_S = 10.0
_READ_DEADLINE_S = 5.0
# Several readers, so that a few stuck processes do not hide the rest.
_READER_THREADS = 8
# The daemon's figures are only an addition, so they are not worth a long wait.
_DAEMON_DEADLINE_S = 2.0
# How long a process must do no work to count as idle. The daemon watches for its whole grace period instead.
_IDLE_FOR_S = 3.0


@dataclass
class Survey:
    board: platform.Board
    reading: nvml.Reading
    processes: dict[int, Process]
    roles: Roles
    # What NVML lists for PIDs that are dead, reused or not of this namespace: bytes, by PID and then by GPU UUID.
    unmatched: dict[int, dict[str, int]] = field(default_factory=dict)

    @property
    def has_gpu(self) -> bool:
        if self.reading.absent:
            return bool(glob.glob("/dev/nvidia[0-9]*")) or self.board.is_unified()
        return bool(self.reading.devices or self.reading.error)

    def opened_devices(self, process: Process) -> list[nvml.Device]:
        if not process.details:
            return []
        return [device for device in self.reading.devices if f"nvidia{device.minor}" in process.details.devices]

    @functools.cached_property
    def orphans(self) -> list[Orphan]:
        """Every subtree that has lost its parent. This takes some seconds if a verdict hangs on whether one works."""
        candidates = holders_and_ancestors(self.processes.values(), self.roles)
        # Each step adds facts to the processes, so the verdicts are drawn again after it.
        judge = functools.partial(find_orphans, candidates, self.roles)
        for orphan in judge():
            if not orphan.certain and not orphan.dead_parent:
                self._infer_dead_parent(orphan)
        _read_connections(judge())
        orphans = judge()
        if any(orphan.unmeasured for orphan in orphans):
            time.sleep(_IDLE_FOR_S)
            _read_connections(orphans)
            orphans = judge()
        return orphans

    def _infer_dead_parent(self, orphan: Orphan) -> None:
        """Give a fork a dead parent if it has no context of its own, and NVML lists a dead PID on its GPU.

        Such a fork keeps that parent's memory allocated through the descriptors that it inherited.
        """
        root = orphan.root
        if orphan.role is not FORK or any(member.gpu for member in orphan.members):
            return
        uuids = {device.uuid for device in self.opened_devices(root)}
        dead_pids = [pid for pid, sizes in self.unmatched.items() if uuids & sizes.keys()]
        dead_leaders = [pid for pid in dead_pids if pid in (root.stat.group, root.stat.session)]
        # A fork whose session has lost its leader may have made itself a daemon on purpose.
        session_has_leader = not root.stat.session or root.stat.session in self.processes
        if dead_leaders:
            parent_pid = dead_leaders[0]
        # In a container, older drivers list the host's PIDs, which all look dead.
        elif dead_pids and session_has_leader and proc.in_host_pid_namespace():
            parent_pid = dead_pids[0]
        else:
            return
        stat = root.stat._replace(pid=parent_pid, comm="a GPU process", flags=0)
        root.first_parent = Process(stat, alive=False, used_gpu=True)


def take_survey(config: Config) -> Survey:
    if os.readlink("/proc/self") != str(os.getpid()):
        raise WatchdogError("/proc belongs to another PID namespace", "Mount this namespace's own.")
    board = platform.read_board(platform.sys_root(config.proc_root))
    reading = nvml.read_once(_NVML_DEADLINE_S)
    roles = Roles(config.launchers, config.workers, config.only_under)
    with contextlib.closing(ProcessTable()) as table:
        survey = Survey(board, reading, table.processes, roles)
    _read_processes(list(survey.processes.values()))
    _add_nvml_sizes(survey)
    _add_jetson_sizes(survey, config)
    _add_daemon_sizes(survey, config)

    subuids = Subuids(config.proc_root)
    if config.protect_users:
        subuids.refresh()
    for process in survey.processes.values():
        process.subuid_owner = subuids.owner(process.uid)
        process.used_gpu = bool(process.gpu or (process.details and process.details.opened_a_gpu))
    parentage.restore(config, survey.processes)
    return survey


def _run_in_threads(function: Callable[[], None], count: int) -> None:
    """Run a function in some threads, and abandon those that are still blocked at the deadline."""
    deadline = time.monotonic() + _READ_DEADLINE_S
    threads = [threading.Thread(target=function, daemon=True) for _ in range(count)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(deadline - time.monotonic())


def _read_processes(processes: list[Process]) -> None:
    """Fill in each process's memory, cgroup and details. One that blocks its reader is left without details."""
    for process in processes:
        process.usage = proc.usage(process.pid)
        process.placement = cgroups.placement(process.pid)
    unread = iter(processes)

    def read_details() -> None:
        for process in unread:
            if found := details.inspect_running(process.stat):
                process.details = found

    _run_in_threads(read_details, _READER_THREADS)


@functools.cache
def _listeners() -> WatchedSockets:
    return WatchedSockets()


def _read_connections(orphans: list[Orphan]) -> None:
    """Read the connections and the activity of the members of each subtree that may be an orphan."""
    members: list[Process] = []
    for orphan in orphans:
        if orphan.verdict is not OrphanVerdict.DETACHED:
            members.extend(orphan.members)
    earlier = {member.stat: member.connections for member in members}
    readings: dict[int, connections.Connections] = {}

    def read() -> None:
        readings.update(connections.read(earlier, _listeners()))

    _run_in_threads(read, 1)
    for member in members:
        history = (member.connections or connections.Connections()).history
        member.connections = readings.get(member.pid, connections.Connections(history=history))


def _holder_of(pid: int, survey: Survey) -> Process | None:
    """Find the process behind a PID that is said to hold GPU memory.

    NVML goes on listing a dead PID, so a process that has no GPU open is only that PID's next owner.
    """
    process = survey.processes.get(pid)
    if not process:
        return None
    unreadable = not process.details or not details.pid_namespace(pid)
    if unreadable or process.holds_gpu:
        return process
    return None


def _add_nvml_sizes(survey: Survey) -> None:
    for device in survey.reading.devices:
        for pid, size in device.processes.items():
            process = _holder_of(pid, survey)
            if process:
                process.gpu = process.gpu or GpuUse(listed=True)
                process.gpu.other_bytes += size or 0
                process.gpu.devices += (device.uuid,)
            else:
                survey.unmatched.setdefault(pid, {})[device.uuid] = size or 0


def _add_jetson_sizes(survey: Survey, config: Config) -> None:
    sizes = jetson.sizes(config.proc_root, survey.reading.devices) or {}
    for pid, size in sizes.items():
        process = survey.processes.get(pid)
        # nvmap also lists the clients of the cameras and the codecs, which have no GPU open.
        if process and process.holds_gpu:
            process.gpu = process.gpu or GpuUse(listed=True)
            process.gpu.other_bytes = size


def _add_daemon_sizes(survey: Survey, config: Config) -> None:
    """Add what a daemon's probes count and NVML does not: managed memory, and everything on Jetson Orin."""
    # The daemon's PIDs are the host's.
    if not proc.in_host_pid_namespace():
        return
    try:
        status = ask_status(config.runtime_dir, _DAEMON_DEADLINE_S)
    except (WatchdogError, OSError):
        return
    for entry in status["processes"]:
        process = _holder_of(entry["pid"], survey)
        if process and entry["gpu_bytes"]:
            process.gpu = process.gpu or GpuUse()
            process.gpu.other_bytes = max(process.gpu.other_bytes, entry["gpu_bytes"])
