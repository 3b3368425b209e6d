"""Memory in a process's async pools, which could serve its call although MemAvailable does not show it."""

from watchdogd.daemon.context import Context
from watchdogd.model import Process
from watchdogd.policy.attribution import driver_bytes, unnamed_bytes


class StreamPools:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._idle_bytes: int | None = None

    def calibrate(self) -> None:
        """The least that is ever unexplained is the driver's and the firmware's own, and in no pool."""
        if (unexplained := self._unexplained()) > 0 or not self._context.tracker.gpu_processes:
            self._idle_bytes = max(0, min(unexplained, self._idle_bytes or unexplained))

    def held_bytes(self, process: Process) -> int:
        """What the process's async pools can still be holding, going by RAM that nothing else explains."""
        if not process.gpu:
            return 0
        account, older = process.gpu.account, self._context.tracker.is_older(process)
        present = self._unexplained() + process.gpu.other_bytes - (self._idle_bytes or 0)
        return max(0, present if older else min(present, account.pool_peak - account.pool))

    def _unexplained(self) -> int:
        context = self._context
        return unnamed_bytes(context.host.meminfo()) - driver_bytes(
            context.tracker.gpu_processes, context.limits.unified
        )
