"""How much of a discrete GPU's memory is said to have come back, given NVML's answers."""

import asyncio
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from watchdogd.base.units import GIB, MIB
from watchdogd.daemon.ending.returns import Returns

DEAD_PID = 100


class View:
    """A host on which NVML lists 7 GiB under a dead parent, then gives each of `answers`, and then hangs."""

    def __init__(self, answers):
        self._answers = list(answers)
        self._gpu = SimpleNamespace(processes={DEAD_PID: 7 * GIB})
        self.devices = SimpleNamespace(discrete=[self._gpu])
        self.thresholds = SimpleNamespace(unified=False, noise_bytes=MIB)
        self.host = SimpleNamespace(level=lambda: SimpleNamespace(swap_free=0))
        self.in_flight_bytes = 0
        self.jobs = []

    def refresh(self):
        pass

    async def unused_bytes(self, within_s):
        return 0

    async def await_driver(self, within_s):
        if not self._answers:
            return False
        self._gpu.processes = self._answers.pop(0)
        return True


@pytest.mark.parametrize(
    ("answers", "returned_bytes"),
    [
        pytest.param([{}], 7 * GIB, id="freed at once"),
        pytest.param([{DEAD_PID: 7 * GIB}, {}], 7 * GIB, id="the first answer is out of date"),
        pytest.param([{DEAD_PID: 7 * GIB}, {DEAD_PID: 2 * GIB}], 5 * GIB, id="some is never freed"),
        pytest.param([], None, id="no answer"),
    ],
)
def test_the_last_answer_says_what_came_back(answers, returned_bytes):
    fork = Mock(gpu=None, first_parent=Mock(pid=DEAD_PID, alive=False))

    async def measure():
        returns = Returns(View(answers), [fork])
        return await returns.measure()

    assert asyncio.run(measure()).gpu_bytes == returned_bytes
