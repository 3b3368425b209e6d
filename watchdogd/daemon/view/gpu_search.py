"""Finds out whether any process has a GPU open, without asking the driver."""

import os
import time
from collections.abc import Callable

from watchdogd.base import proc
from watchdogd.host.sensors import details
from watchdogd.host.sensors.poller import Poller

# A search may read every descriptor on the host, so it is held to a share of one core.
_BUSY_CPU_SHARE = 0.1
_CALM_CPU_SHARE = 0.002


class GpuSearch(Poller[bool]):
    """`counts` says whether a PID is one to look for."""

    def __init__(self, counts: Callable[[int], bool]) -> None:
        super().__init__("gpu search", self._search)
        self._counts = counts
        self._cpu_s = 0.0

    def rest_s(self, busy: bool) -> float:
        """Return the least time between two searches."""
        return self._cpu_s / (_BUSY_CPU_SHARE if busy else _CALM_CPU_SHARE)

    def _search(self) -> bool:
        if os.geteuid() != 0 or not proc.in_host_pid_namespace():
            return True  # some processes are hidden from us, and only NVML can tell
        started = time.thread_time()
        found = any(_has_gpu_open(pid) and self._counts(pid) for pid in proc.pids())
        self._cpu_s = time.thread_time() - started
        return found


def _has_gpu_open(pid: int) -> bool:
    return details.Details(devices=details.open_devices(proc.live_thread(pid))).opened_a_gpu
