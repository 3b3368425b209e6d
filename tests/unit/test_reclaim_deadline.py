"""However slow its steps, a held call's reclaim ends by one deadline. The clock and the steps are models."""

from types import SimpleNamespace
from unittest.mock import MagicMock

from watchdogd.config import Config
from watchdogd.daemon.cases import Once
from watchdogd.daemon.gatekeeper import Gatekeeper, _Round
from watchdogd.daemon.reclaimer import Reclaimer
from watchdogd.units import GIB, MIB


def test_a_drain_a_reclaim_and_a_second_drain_share_the_deadline(monkeypatch):
    now, timers, orphan = [0.0], [], Once()
    monkeypatch.setattr("time.monotonic", lambda: now[0])
    for module in ("free_lists", "reclaimer"):
        monkeypatch.setattr(f"watchdogd.daemon.{module}.Workers", MagicMock())
    context = SimpleNamespace(
        config=Config(reclaim=False, reclaim_deadline_s=2.0),
        acting=True,
        idle_unnamed=None,
        limits=SimpleNamespace(noise_bytes=MIB),
        host=SimpleNamespace(listed_bytes=lambda: GIB),
        loop=SimpleNamespace(later=lambda delay_s, _: timers.append(now[0] + delay_s)),
    )
    keeper, round_ = Gatekeeper.__new__(Gatekeeper), _Round(1, [], 2.0)
    keeper._reclaimer = Reclaimer(context, SimpleNamespace(reclaimable_bytes=lambda: GIB, hurry=lambda: [orphan]))
    keeper._reclaim(round_, GIB)
    now[0] = 1.0
    keeper._reclaim(round_, GIB)
    now[0] = 1.75
    orphan.fire()
    assert timers == [1.0, 2.0, 2.0]
