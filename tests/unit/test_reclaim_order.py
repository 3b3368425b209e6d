"""The gatekeeper's turns of reclaim. A confined daemon never drains the kernel's lists, so the host is a model."""

from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest

from watchdogd.daemon.gatekeeper import Gatekeeper, _Round
from watchdogd.policy.gate import Outcome
from watchdogd.units import GIB


@pytest.mark.parametrize(
    ("listed", "asked", "steps", "outcome"),
    [
        (1, 1, ["drain"], Outcome.ADMIT),
        (0, 2, ["reclaim", "drain"], Outcome.ADMIT),
        (1, 3, ["drain", "reclaim", "drain"], Outcome.ADMIT),
        (1, 4, [], Outcome.REFUSE),
    ],
)
def test_an_orphans_pages_serve_a_held_call_although_they_land_on_per_cpu_lists(listed, asked, steps, outcome):
    host, taken = {"room": 0, "lists": listed * GIB, "orphan": 2 * GIB}, []

    def move(step, source, target):
        taken.append(step)
        host[target] += host[source]
        host[source] = 0

    keeper = Gatekeeper.__new__(Gatekeeper)
    keeper._context = MagicMock(host=SimpleNamespace(total=8 * GIB))
    keeper.meters = SimpleNamespace(read_host=lambda: [host["room"]] * 2, margin=lambda *_: 0, allowances=lambda _: [])
    keeper.slack = SimpleNamespace(
        free_list_bytes=lambda: host["lists"], drain_free_lists=lambda: move("drain", "lists", "room")
    )
    keeper._reclaimer = SimpleNamespace(
        reclaimable_bytes=lambda: host["orphan"],
        pooled_bytes=lambda: 0,
        reclaim=lambda _: move("reclaim", "orphan", "lists"),
    )
    hold, round_ = SimpleNamespace(size=asked * GIB, host_size=asked * GIB, kind=0), _Round(1, [], 1.0)
    while (found := keeper._judge(None, hold, 0.0, True, round_)[0].outcome) == Outcome.RECLAIM:
        keeper._reclaim(round_, hold.size)
    assert (taken, found) == (steps, outcome)
