"""All of RAM by part, and how much of it the driver keeps in its page pools."""

from watchdogd.daemon.view.tracker import Tracker
from watchdogd.host import attribution
from watchdogd.host.sensors.host import Host
from watchdogd.host.thresholds import noise_bytes


class Breakdown:
    """Where meminfo does not give the pools' size, it is what is unexplained beyond the least that ever was."""

    def __init__(self, host: Host, tracker: Tracker) -> None:
        self._host, self._tracker = host, tracker
        self._idle_bytes: int | None = None  # unexplained with the pools empty. None if the driver keeps none
        self._measured = False  # until the pools have been emptied once, all that is unexplained may be theirs
        self._reported = not host.meminfo().keys().isdisjoint(attribution.POOL_FIELDS)

    @property
    def has_pools(self) -> bool:
        return self._idle_bytes is not None

    def parts(self) -> dict[str, int]:
        host = self._host
        return attribution.breakdown(host.meminfo(), self._tracker.gpu_processes, host.unified, self._idle_bytes)

    def pooled_bytes(self, at_most: bool = False) -> int:
        if not (self.has_pools or self._reported):
            return 0
        parts, unmeasured = self.parts(), self.has_pools and not self._measured
        pooled = parts["driver_pool"] + (parts["unexplained"] if at_most and unmeasured else 0)
        return pooled if pooled >= noise_bytes(self._host.total) else 0

    def set_pools(self, present: bool) -> None:
        if present != self.has_pools:
            self._idle_bytes, self._measured = self._host.total if present else None, False
            self.follow_pools()

    def follow_pools(self) -> None:
        """Lowers the least unexplained. Not to 0, which means that the processes' figures are ahead of meminfo."""
        if self.has_pools:
            self._idle_bytes = self.parts()["unexplained"] or self._idle_bytes

    def pools_emptied(self, succeeded: bool) -> None:
        self._measured = True
        if succeeded and self.has_pools:
            self._idle_bytes = self._host.total
            self._idle_bytes = self.parts()["unexplained"]
