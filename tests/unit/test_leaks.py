"""What counts as a leak, from a job's allocations and frees alone."""

import itertools
import random
from collections import deque

import pytest

from watchdogd.daemon.incidents.open_incidents import OpenIncident
from watchdogd.daemon.leaks.rules import TICKS, Tally, growth_per_tick
from watchdogd.evidence.incidents import Incident, Line

MIB = 1 << 20


class Job:
    """Its loop runs `step` and then makes a larger tensor that it soon drops."""

    def __init__(self):
        self.tally = Tally()
        self._addresses = itertools.count(1 << 40, 1 << 32)
        self.sites = {name: [self.tally.new_holder()] for name in ("step", "scratch")} | {"?": [self.tally.unknown]}

    def make(self, size, site="step"):
        address = next(self._addresses)
        self.tally.allocated(address, size, True, self.sites[site][0])
        return address, size

    def made_earlier(self, size):
        return next(self._addresses), size

    def drop(self, block):
        self.tally.freed(*block, True)

    def growth(self, step, every=1):
        for tick in range(TICKS):
            scratch = self.make(500 * MIB, "scratch")
            if tick % every == 0:
                step()
            self.tally.tick()
            self.drop(scratch)
        return growth_per_tick(self.sites, TICKS)


@pytest.mark.parametrize("every", [1, 3, 6])
def test_blocks_that_pile_up_leak_at_their_rate(every):
    job = Job()
    assert job.growth(lambda: job.make(MIB), every) == {"step": pytest.approx(MIB / every, rel=0.1)}


def test_one_block_that_is_replaced_by_ever_larger_ones_leaks():
    job = Job()
    blocks = [job.made_earlier(100 * MIB)]

    def step():
        blocks.append(job.make(blocks[0][1] + MIB))
        job.drop(blocks.pop(0))

    assert job.growth(step) == {"step": pytest.approx(MIB, rel=0.1)}


def test_a_load_that_ends_is_no_leak():
    job = Job()
    left = iter(range(TICKS // 3))
    assert job.growth(lambda: next(left, None) is None or job.make(MIB)) == {}


@pytest.mark.parametrize("length", [1, 8, 500])
@pytest.mark.parametrize("spread", [0, MIB], ids=["equal", "mixed"])
def test_a_full_buffer_that_turns_over_is_no_leak(length, spread):
    for seed in range(40):
        job = Job()
        rng = random.Random(seed)
        buffer = deque(job.made_earlier(MIB + rng.randint(0, spread)) for _ in range(length))

        def step(job=job, rng=rng, buffer=buffer):
            buffer.append(job.make(MIB + rng.randint(0, spread)))
            job.drop(buffer.popleft())

        assert job.growth(step) == {}, seed


def test_the_call_that_grows_torchs_pool_is_not_blamed_for_it():
    job = Job()

    def step():
        address, _ = job.made_earlier(0)
        job.tally.allocated(address, 20 * MIB, False, job.sites["scratch"][0])
        job.tally.allocated(address, MIB, True, job.sites["step"][0])

    assert job.growth(step) == {"step": pytest.approx(MIB)}
    assert job.tally.driver_calls == 0


@pytest.mark.parametrize(("details", "function"), [({"leak_bytes_per_s": MIB}, "leak"), ({}, "sleep")])
def test_a_late_dump_does_not_replace_the_line_that_leaks(details, function):
    record = Incident(id="1", kind="warning", pid=1, uid=0, time=0, summary="", details=details)
    record.line = Line("train.py", 1, "leak")
    OpenIncident(record, None).found(Line("train.py", 2, "sleep"))
    assert record.line.function == function
