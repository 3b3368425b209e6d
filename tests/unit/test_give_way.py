"""Who is ended for a call of higher rank."""

import os
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from watchdogd.base import proc
from watchdogd.config import Priority, Selector
from watchdogd.daemon.giveway.rules import Neighbour, Shortfall, Surplus, victims
from watchdogd.host.model import Process
from watchdogd.host.selectors import priority
from watchdogd.host.sensors.cgroups import Placement


class Job(SimpleNamespace):
    __hash__ = object.__hash__
    __eq__ = object.__eq__


def neighbour(size, level=0, is_lower=True, may_end=True, is_idle=False):
    return Neighbour(Job(host_bytes=size, gpu_bytes=size), size, level, is_lower, may_end, is_idle=is_idle)


def sizes_ended(short, *neighbours):
    return sorted(victim.job.host_bytes for victim in victims(neighbours, [Shortfall(short)]))


def test_one_job_that_suffices_goes_before_several_and_an_idle_one_before_a_busy_one():
    assert sizes_ended(3, neighbour(1), neighbour(1), neighbour(1), neighbour(9), neighbour(50)) == [9]
    assert sizes_ended(3, neighbour(9), neighbour(50, is_idle=True)) == [50]
    assert sizes_ended(20, neighbour(9), neighbour(50, level=1)) == [50]


def test_the_ranks_of_a_run_count_together():
    ranks = [neighbour(10) for _ in range(3)]
    run = [rank._replace(takes_along=frozenset(other.job for other in ranks) - {rank.job}) for rank in ranks]
    assert sizes_ended(25, *run, neighbour(20)) == [10]
    assert sizes_ended(8, *run, neighbour(20)) == [20]
    assert sizes_ended(35, *run, neighbour(20)) == [10, 20]


def test_jobs_that_share_a_guarantee_go_last_and_can_give_no_more_than_is_beyond_it():
    owners = [neighbour(size)._replace(surplus=Surplus("user ada", 40)) for size in (29, 31)]
    assert sizes_ended(41, *owners) == []
    assert sizes_ended(30, *owners) == [31]
    assert sizes_ended(30, *owners, neighbour(50, level=1)) == [50]


@pytest.mark.parametrize(
    ("cgroup", "level", "matches"),
    [
        ("/system.slice/server.service", "high", True),
        ("/user.slice/user-1000.slice/user@1000.service/app.slice/server.service", "high", False),
        ("/user.slice/user-1000.slice/user@1000.service/app.slice/server.service", "low", True),
    ],
)
def test_a_user_cannot_raise_a_jobs_rank_by_naming_a_unit_of_their_own(cgroup, level, matches):
    process = Process(proc.stat(os.getpid()), placement=Placement(cgroup=cgroup))
    assert (priority(process, [Priority(Selector("unit", "server.service"), level)]) == level) == matches


NEIGHBOURS = st.builds(neighbour, st.integers(1, 40), st.integers(0, 2), st.booleans(), st.booleans(), st.booleans())


@given(st.lists(NEIGHBOURS, max_size=7), st.integers(1, 100))
def test_only_lower_jobs_go_and_only_if_that_is_enough_and_each_of_them_is_needed(neighbours, short):
    chosen = victims(neighbours, [Shortfall(short)])
    allowed = [each for each in neighbours if each.is_lower and each.may_end]
    freed = sum(each.job.host_bytes for each in chosen)
    assert bool(chosen) == (sum(each.job.host_bytes for each in allowed) >= short) == (freed >= short)
    for victim in chosen:
        assert victim in allowed and freed - victim.job.host_bytes < short
        assert sum(each.job.host_bytes for each in allowed if each.level < victim.level) < short
