"""A held call's turns of reclaim, at moments that no live test can pick. The clock and the host are models."""

from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest

from watchdogd.config import Config
from watchdogd.daemon.cases import Once
from watchdogd.daemon.gatekeeper import Gatekeeper, _Round
from watchdogd.daemon.reclaimer import Reclaimer
from watchdogd.policy.gate import Outcome
from watchdogd.sensors.host import Level
from watchdogd.units import GIB, MIB


@pytest.fixture
def model(monkeypatch):
    """A call of 1 GiB is held with 2 s to go, and an orphan has 1 GiB."""
    model = SimpleNamespace(now=0.0, available=0, listed=GIB, orphan=GIB, freed=Once(), timers=[])
    monkeypatch.setattr("time.monotonic", lambda: model.now)
    for module in ("free_lists", "reclaimer"):
        monkeypatch.setattr(f"watchdogd.daemon.{module}.Workers", MagicMock())
    keeper, round_ = Gatekeeper.__new__(Gatekeeper), _Round(1, [], 2.0)
    keeper._context = MagicMock(
        config=Config(reclaim=False, reclaim_deadline_s=2.0),
        idle_unnamed=None,
        limits=SimpleNamespace(noise_bytes=MIB),
        host=SimpleNamespace(total=8 * GIB, level=lambda: Level(model.available), listed_bytes=lambda: model.listed),
        loop=SimpleNamespace(later=lambda delay_s, _: model.timers.append(model.now + delay_s)),
    )
    reaper = SimpleNamespace(reclaimable_bytes=lambda: model.orphan, hurry=lambda: [model.freed])
    keeper._reclaimer = Reclaimer(keeper._context, reaper)
    keeper.meters = SimpleNamespace(
        read_host=lambda: [model.available] * 2, margin=lambda *_: 0, allowances=lambda _: []
    )
    hold = SimpleNamespace(size=GIB, host_size=GIB, kind=0)
    model.turn = lambda: keeper._reclaim(round_, GIB)
    model.outcome = lambda: keeper._judge(None, hold, model.now, True, round_)[0].outcome
    return model


def test_a_drain_a_reclaim_and_a_second_drain_share_the_deadline(model):
    model.turn()
    model.now = 1.0
    model.turn()
    model.now = 1.75
    model.freed.fire()
    assert (model.timers, model.outcome()) == ([1.0, 2.0, 2.0], Outcome.REFUSE)


def test_a_call_that_now_fits_does_not_wait_for_a_drain(model):
    model.listed = 0
    done = model.turn()
    assert not done.done
    model.available, model.listed = GIB, GIB
    model.freed.fire()
    assert (done.done, model.outcome()) == (True, Outcome.ADMIT)


def test_an_orphan_that_ends_just_after_the_first_drain_is_not_lost(model):
    model.turn()
    model.orphan = 0  # its pages are on the lists now
    assert model.outcome() == Outcome.RECLAIM
