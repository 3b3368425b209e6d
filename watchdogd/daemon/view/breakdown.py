"""All of RAM by part, and how much of it the driver keeps in its page pools."""

from watchdogd.daemon.view.tracker import Tracker
from watchdogd.host import attribution
from watchdogd.host.sensors.host import Host
from watchdogd.host.thresholds import noise_bytes


class Breakdown:
    """Splits RAM into parts. Where meminfo does not give the size of the driver's pools, it is estimated.

    The estimate is the unexplained memory minus its lowest observed value, which is called the baseline here.
    """

    def __init__(self, host: Host, tracker: Tracker) -> None:
        self._host = host
        self._tracker = tracker
        self._baseline_bytes: int | None = None  # None if the driver keeps no pools
        self._was_emptied = False  # until the pools have been emptied once, all unexplained memory may be theirs
        self._in_meminfo = any(name in attribution.POOL_FIELDS for name in host.meminfo())

    @property
    def has_pools(self) -> bool:
        return self._baseline_bytes is not None

    def parts(self) -> dict[str, int]:
        meminfo = self._host.meminfo()
        return attribution.breakdown(meminfo, self._tracker.gpu_processes, self._host.unified, self._baseline_bytes)

    def pooled_bytes(self, at_most: bool = False) -> int:
        """Estimate what the driver's pools hold, or with `at_most` what they could hold. Noise counts as 0."""
        if not self.has_pools and not self._in_meminfo:
            return 0
        parts = self.parts()
        pooled = parts["driver_pool"]
        if at_most and self.has_pools and not self._was_emptied:
            pooled += parts["unexplained"]
        if pooled < noise_bytes(self._host.total):
            return 0
        return pooled

    def set_pools(self, present: bool) -> None:
        """Record whether the driver keeps pools, and start the estimate afresh if that has changed."""
        if present == self.has_pools:
            return
        self._baseline_bytes = self._host.total if present else None
        self._was_emptied = False
        self.follow_pools()

    def follow_pools(self) -> None:
        """Lower the baseline to the memory that is unexplained now, if that is less."""
        if not self.has_pools:
            return
        unexplained = self.parts()["unexplained"]
        if unexplained:  # 0 only means that the processes' figures are ahead of meminfo
            self._baseline_bytes = unexplained

    def pools_emptied(self, succeeded: bool) -> None:
        """Record an attempt to empty the pools. After a success, all that is still unexplained is the baseline."""
        self._was_emptied = True
        if succeeded and self.has_pools:
            self._baseline_bytes = self._host.total  # so that parts() counts nothing as pooled
            self._baseline_bytes = self.parts()["unexplained"]
