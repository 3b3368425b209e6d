"""Nothing reports a managed page being touched, so a change in unexplained memory stands in for it."""

from collections.abc import Callable, Collection, Mapping

from watchdogd.model import GpuUse, Process
from watchdogd.policy.attribution import driver_bytes, unnamed_bytes

_RECENT_S = 60.0


class ManagedPages:
    def __init__(self) -> None:
        self._unexplained: int | None = None
        self._others = self._swapped = 0

    def update(
        self,
        now: float,
        processes: Collection[Process],
        meminfo: Callable[[], Mapping[str, int]],
        unified: bool,
    ) -> bool:
        """Whether any process has managed memory."""
        uses = {process: process.gpu for process in processes if process.gpu}
        holders = {process: gpu for process, gpu in uses.items() if gpu.account.managed or gpu.managed_resident}
        if not holders:
            self._unexplained = None
            return False
        if any(gpu.account.in_flight for gpu in uses.values()):
            return True  # its pages are in meminfo and not yet in the ledger
        for gpu in holders.values():
            gpu.managed_resident = min(gpu.managed_resident, gpu.account.managed)
        resident = sum(gpu.managed_resident for gpu in holders.values())
        others = driver_bytes(uses, unified) - resident
        info = meminfo()
        unexplained = unnamed_bytes(info) - others - resident
        swapped = info.get("SwapTotal", 0) - info.get("SwapFree", 0)
        if self._unexplained is not None:
            # What another kind has just freed may sit in the driver's pools, and what was swapped out in zram.
            excused = max(0, self._others - others) + max(0, swapped - self._swapped)
            change = unexplained - self._unexplained
            unexplained -= _share(now, change - min(max(0, change), excused), holders)
        self._unexplained, self._others, self._swapped = unexplained, others, swapped
        return True


def _share(now: float, change: int, holders: Mapping[Process, GpuUse]) -> int:
    """Growth goes to a job only where no other could have caused it: a wrong guess could end a healthy one."""
    if change > 0:
        holders = {process: gpu for process, gpu in holders.items() if gpu.managed_resident < gpu.account.managed}
        if len({process.job for process in holders}) > 1:
            holders = {process: gpu for process, gpu in holders.items() if now - gpu.managed_at < _RECENT_S}
        if len({process.job for process in holders}) > 1:
            return 0
    shared = 0
    for gpu in holders.values():
        taken = max(-gpu.managed_resident, min(change - shared, gpu.account.managed - gpu.managed_resident))
        gpu.managed_resident += taken
        shared += taken
    return shared
