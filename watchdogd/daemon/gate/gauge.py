"""Memory in a process's async pools, which could serve its call although MemAvailable does not show it."""

from watchdogd.daemon.view.view import HostView
from watchdogd.host.attribution import driver_bytes, unnamed_bytes
from watchdogd.host.model import Process


class PoolGauge:
    def __init__(self, view: HostView) -> None:
        self._view = view
        self._idle_bytes: int | None = None

    def calibrate(self) -> None:
        """Follows the least that is ever unexplained. That is the driver's and the firmware's own, and in no pool."""
        if (unexplained := self._unexplained()) > 0 or not self._view.tracker.gpu_processes:
            self._idle_bytes = max(0, unexplained if self._idle_bytes is None else min(unexplained, self._idle_bytes))

    def held_bytes(self, process: Process) -> int:
        """What the process's async pools can still be holding, going by RAM that nothing else explains."""
        if not process.gpu:
            return 0
        account, older = process.gpu.account, self._view.tracker.is_older(process)
        present = self._unexplained() + process.gpu.other_bytes - (self._idle_bytes or 0)
        return max(0, present if older else min(present, account.pool_peak - account.pool))

    def _unexplained(self) -> int:
        view = self._view
        return unnamed_bytes(view.host.meminfo()) - driver_bytes(view.tracker.gpu_processes, view.thresholds.unified)
