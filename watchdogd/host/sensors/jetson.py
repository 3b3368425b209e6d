"""One look at a Jetson's GPU memory by process, for the commands. The daemon polls nvmap itself."""

import queue
from collections.abc import Sequence
from pathlib import Path

from watchdogd.base import proc
from watchdogd.base.workers import start_thread
from watchdogd.host.sensors import nvmap, platform
from watchdogd.host.sensors.nvml import Device

_DEADLINE_S = 3.0


def sizes(proc_root: Path, devices: Sequence[Device]) -> dict[int, int] | None:
    """Read nvmap's bytes by PID. Return None where NVML has the figures, or nvmap's cannot be read."""
    sys_root = platform.sys_root(proc_root)
    if not platform.read_board(sys_root).tegra or not nvmap.replaces_nvml(devices):
        return None
    if not proc.in_host_pid_namespace():  # the table has the host's PIDs
        return None
    answers: queue.SimpleQueue[nvmap.Table] = queue.SimpleQueue()
    start_thread("nvmap", lambda: answers.put(nvmap.read(sys_root)))  # the driver can hang its reader
    try:
        table = answers.get(timeout=_DEADLINE_S)
    except queue.Empty:
        return None
    return None if table.error else table.sizes
