"""The order of the stopper's steps. Its collaborators are mocks, and the host is that of policy_host.py."""

import asyncio
from unittest.mock import MagicMock

from tests.unit.policy_host import Host
from watchdogd.base.units import GIB, MIB
from watchdogd.config import Config
from watchdogd.daemon.mode import Mode
from watchdogd.daemon.stop.stopper import Stopper


def test_a_taker_is_frozen_before_any_other_job_is_looked_at():
    host = Host(GIB)
    bystander = host.job("server", device=80 * GIB)
    taker = host.job("trainer")
    steps = []

    def may_end(process):
        if process is bystander:
            steps.append("looked at the bystander")
        return True

    view = MagicMock(trend=host.trend, thresholds=host.thresholds, jobs=host.jobs)
    freezer = MagicMock(keep=lambda _now, frozen: steps.append(frozen))
    stopper = Stopper(Mode(Config()), view, MagicMock(), MagicMock(), freezer, MagicMock(may_end=may_end))

    async def fall_to_the_floor():
        for size in (0, 600 * MIB):
            steps.clear()
            host.fault(taker, size)
            host.now += 1
            host.sense()
            stopper.update(host.now, is_gate_armed=True, unrefused_bytes={})

    asyncio.run(fall_to_the_floor())
    assert steps[:2] == [{taker}, "looked at the bystander"]
