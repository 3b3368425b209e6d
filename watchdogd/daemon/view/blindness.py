"""Checks the ledger against NVML, and reports a gate that allocations get past unseen."""

import contextlib
import math
import os
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from watchdogd import NAME
from watchdogd.base import proc
from watchdogd.base.files import read_or_empty
from watchdogd.base.units import format_size
from watchdogd.daemon.alerts import Alerts
from watchdogd.daemon.view.blindness_rules import missed_bytes
from watchdogd.daemon.view.tracker import Tracker
from watchdogd.host.actions.scope import Scope
from watchdogd.host.model import Process
from watchdogd.host.sensors.nvml import Device
from watchdogd.kernel.layout import Flag
from watchdogd.kernel.ledger import Ledger

# The fault outlives the job that showed it, and the next job should not bring a new alert.
_SHOWN_FOR_S = 3600.0
_READ_MAPS_WITHIN_S = 5.0
_INODE_COLUMN = 4  # of /proc/PID/maps


class Blindness:
    def __init__(self, ledger: Ledger, tracker: Tracker, scope: Scope, alerts: Alerts, skipped: Sequence[Path]) -> None:
        self._ledger = ledger
        self._tracker = tracker
        self._scope = scope
        self._alerts = alerts
        self._skipped = skipped
        self._suspects: set[Process] = set()  # those with missed memory at the last reading
        self._should_be_probed: dict[Process, bool] = {}  # a cache, for as long as a process stays a suspect
        self._seen_at = -math.inf

    async def check(self, devices: Sequence[Device]) -> None:
        """Compare the ledger with the latest reading. A process is reported after two mismatches in a row."""
        if self._ledger.shared.flags & Flag.NO_RETURNS:
            return  # there is no ledger
        missed = self._missed_by_process(devices)
        repeated = missed.keys() & self._suspects
        self._suspects = set(missed)
        for process in self._should_be_probed.keys() - repeated:
            del self._should_be_probed[process]

        for process in repeated:
            if process not in self._should_be_probed:
                self._should_be_probed[process] = False  # meanwhile, so that one stuck process takes one thread
                read = partial(self._is_meant_to_be_probed, process.pid)
                answer = await self._tracker.inspector.readers.attempt(_READ_MAPS_WITHIN_S, read)
                self._should_be_probed[process] = bool(answer)
            if self._should_be_probed.get(process):
                self._report(process, missed[process])

    def _missed_by_process(self, devices: Sequence[Device]) -> dict[Process, int]:
        """Find the compute processes, probed since their start, that have memory which the probes missed."""
        graphics_pids = {pid for device in devices for pid in device.graphics_pids}
        missed = {}
        for process in self._tracker.gpu_processes:
            if not process.gpu or process.pid in graphics_pids or self._tracker.is_older(process):
                continue
            if size := missed_bytes(process.gpu):
                missed[process] = size
        return missed

    def expire(self, now: float) -> None:
        if now - self._seen_at > _SHOWN_FOR_S:
            self._alerts.degraded("blind", None)

    def _report(self, process: Process, size: int) -> None:
        self._seen_at = time.monotonic()
        if "blind" in self._alerts.missing:
            return
        message = (
            f"The gate is blind: {process.label} got {format_size(size)} of GPU memory that NVML shows and the probes "
            "did not count. Such allocations cannot be refused, so one large call can exhaust the host. "
            f"Run `sudo {NAME} doctor`, and look in the journal for a libcuda that could not be probed."
        )
        self._alerts.show_in_status("blind", message)
        self._alerts.send("blind", message, {"pid": process.pid, "title": process.title(), "bytes": size})

    def _is_meant_to_be_probed(self, pid: int) -> bool:
        """Tell whether a process is in scope and maps no file of probes.skip_libcuda. Its mmap lock can block this."""
        skipped = set()
        for path in self._skipped:
            with contextlib.suppress(OSError):
                skipped.add(os.stat(path).st_ino)
        maps = read_or_empty(f"/proc/{proc.live_thread(pid)}/maps").splitlines()
        mapped = {int(line.split()[_INODE_COLUMN]) for line in maps if b"libcuda" in line}
        return bool(maps) and self._scope.contains(pid) and not mapped & skipped
