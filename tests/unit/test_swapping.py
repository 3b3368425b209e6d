"""When pages may be sent to swap to make room."""

import pytest

from watchdogd.base.units import GIB
from watchdogd.config import Config
from watchdogd.daemon.reclaim.rules import swappable_bytes
from watchdogd.daemon.view.trend import Trend
from watchdogd.host.sensors.host import Level, Pressure
from watchdogd.host.thresholds import Thresholds

LEVEL = Level(available=GIB, swap_free=16 * GIB, disk_swap_free=16 * GIB, swappable=40 * GIB)


@pytest.mark.parametrize(
    ("stall_share", "pages_in_per_s", "pages_out_per_s", "room_bytes"),
    [(0.15, 100, 50_000, 16 * GIB), (0.15, 0, 0, 16 * GIB), (0.01, 500, 500, 16 * GIB), (0.15, 40_000, 50_000, 0)],
    ids=["a load writes to swap", "the stall is not swap's", "a little comes back", "the host thrashes"],
)
def test_swap_is_room_unless_the_host_stalls_on_what_comes_back(
    stall_share, pages_in_per_s, pages_out_per_s, room_bytes
):
    trend = Trend(Thresholds.of(Config(), 120 * GIB, True), LEVEL, Pressure(0, 0))
    for now in range(1, 21):
        trend.observe(now, LEVEL, Pressure(now * stall_share, now, now * pages_in_per_s, now * pages_out_per_s))
    assert swappable_bytes(20, trend) == room_bytes
