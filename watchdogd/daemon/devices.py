"""Folds NVML's answers, and what neither NVML nor the probes report, into the processes' figures."""

from watchdogd.daemon.tracker import Tracker
from watchdogd.kernel.layout import Account, Command
from watchdogd.loop import Loop
from watchdogd.outputs.alerts import Alerts
from watchdogd.policy.attribution import seen_by_nvml
from watchdogd.sensors import platform
from watchdogd.sensors.ledger import Ledger
from watchdogd.sensors.nvml import Nvml, Reading

_BUSY_S, _CALM_S = 0.5, 5.0
# Starting NVML wakes a sleeping GPU. With probes, a new process announces itself.
_IDLE_S = 60.0


class Devices:
    def __init__(self, loop: Loop, ledger: Ledger | None, tracker: Tracker, alerts: Alerts, model: str) -> None:
        self._ledger, self._tracker, self._alerts = ledger, tracker, alerts
        self.model = model
        self._detected = platform.board_is_unified()
        self._asked_with: dict[int, Account] = {}
        self.nvml = Nvml(loop, self._take)

    @property
    def unified(self) -> bool:
        return self._detected if self.model == "auto" else self.model == "unified"

    def poll(self, now: float, busy: bool) -> None:
        processes = self._tracker.gpu_processes
        age_s = _BUSY_S if busy else _CALM_S if processes or not self._ledger else _IDLE_S
        if self.nvml.ask_if_older(now, age_s):
            self._asked_with = {process.pid: process.gpu.account for process in processes if process.gpu}
        if self.nvml.stale(now):
            self._alerts.degraded("nvml", "NVML is not answering, so its figures are stale. Decisions go on.")

    def _take(self, reading: Reading) -> None:
        if reading.error:
            self._alerts.degraded(
                "nvml",
                f"NVML is unavailable: {reading.error}. Contexts and processes older than the daemon go uncounted. "
                "Check that nvidia-smi works, and set memory.model if the one in use is wrong.",
            )
        else:
            self._alerts.degraded("nvml", None)
            self._detected = self._detected or platform.devices_are_unified(reading.devices)
        for pid in {pid for device in reading.devices for pid in device.processes}:
            if (process := self._tracker.enrol(pid)) and process.gpu:
                process.gpu.listed = True
        self._tracker.read_ledger(self.nvml.answered_at)
        self._tracker.update(self.nvml.answered_at, self.unified)
        for process in self._tracker.gpu_processes:
            if not (gpu := process.gpu):
                continue
            using = [device for device in reading.devices if process.pid in device.processes]
            sizes = [size for device in using if (size := device.processes[process.pid]) is not None]
            first = gpu.nvml_bytes is None
            gpu.listed, gpu.devices = bool(using), tuple(device.uuid for device in using)
            if not sizes:
                gpu.nvml_bytes, gpu.other_bytes = None, 0
                continue
            before, after = self._asked_with.get(process.pid, Account()), gpu.account
            other = max(0, sum(sizes) - max(seen_by_nvml(account, self.unified) for account in (before, after)))
            # If the ledger moved while NVML was asked, the difference may be a passing allocation.
            steady = before.calls == after.calls and not after.in_flight
            gpu.nvml_bytes = sum(sizes)
            gpu.other_bytes = other if steady or first else min(other, gpu.other_bytes)
            member = self._tracker.members.get(process)
            if first and member and not member.is_new:
                member.driver_before = gpu.other_bytes  # found, not grown
            if steady and self._ledger and after.pool_spare > other:
                self._ledger.command(Command.CAP_POOL, process.pid, 0, other)  # the pool has given some back
