"""One look at a Jetson's GPU memory by process, for the commands. The daemon polls through nvmap.Nvmap."""

import contextlib
import queue
from collections.abc import Sequence
from pathlib import Path

from watchdogd.base import proc
from watchdogd.base.workers import start_thread
from watchdogd.host.sensors import nvmap, platform
from watchdogd.host.sensors.nvml import Device

_DEADLINE_S = 3.0


def sizes(proc_root: Path, devices: Sequence[Device]) -> dict[int, int] | None:
    """Bytes by PID. None where NVML has the figures, and where nvmap's cannot be had, as without root."""
    sys = platform.sys_root(proc_root)
    # The table has the host's PIDs.
    if not (platform.read_board(sys).tegra and nvmap.replaces_nvml(devices) and proc.in_host_pid_namespace()):
        return None
    answers: queue.SimpleQueue[nvmap.Table] = queue.SimpleQueue()
    start_thread("nvmap", lambda: answers.put(nvmap.read(sys)))
    with contextlib.suppress(queue.Empty):
        table = answers.get(timeout=_DEADLINE_S)
        return None if table.error else table.sizes
    return None
