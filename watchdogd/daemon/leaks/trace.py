"""What one layer's probes have seen of one process, over all the times that they were in."""

from collections import Counter

from watchdogd.daemon.leaks.balance_rules import Evidence, measure
from watchdogd.daemon.leaks.layer_rules import SAMPLE_BYTES, SAMPLED, Layer
from watchdogd.daemon.leaks.rules import Origin, Tally


class Trace:
    """Each time that the probes are put in, the tally starts afresh."""

    def __init__(self, layer: Layer, can_probe: bool) -> None:
        self.can_probe = can_probe
        self.is_on = False
        self.tally: Tally | None = None
        self.lost = 0  # events, as last counted
        self.past = Tally(0)  # has only the counts of earlier tallies
        self._layer = layer
        self._earlier = Evidence()

    def begin(self, now: float) -> Tally:
        self.tally = Tally(now, SAMPLE_BYTES if self._layer in SAMPLED else 0)
        return self.tally

    def end(self, now: float, is_whole: bool = True) -> None:
        """Drop the tally, and keep its findings unless it missed events."""
        if not self.tally:
            return
        if is_whole:
            self._earlier = self.evidence(now)._replace(is_current=False)
        self.past.allocations += self.tally.allocations
        self.past.rounds += self.tally.rounds
        self.tally = None

    def evidence(self, now: float) -> Evidence:
        """Give the present findings, or the earlier ones where only those have a leak."""
        if not self.tally:
            return self._earlier
        evidence = Evidence(self.tally.findings(now))
        if self._layer is Layer.POOLS:  # JAX takes its whole pool at the start, so nothing else shows it fill
            evidence = evidence._replace(handed_out=measure([self.tally.net], now))
        if evidence.has_leak or not self._earlier.has_leak:
            return evidence
        return self._earlier

    def counts(self) -> tuple[Counter[Origin], Counter[Origin]]:
        """Return each stack's allocations, and its rounds."""
        tally = self.tally or Tally(0)
        return self.past.allocations + tally.allocations, self.past.rounds + tally.rounds
