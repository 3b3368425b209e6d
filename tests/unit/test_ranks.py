"""Which processes count as one run, where the signs could mislead."""

import os

import pytest

from tests.unit.policy_host import new_process
from watchdogd.daemon.ending.ranks import are_one_distributed_job, connected_runs, other_ranks
from watchdogd.host.model import Job
from watchdogd.host.sensors.details import Details
from watchdogd.host.sensors.process_groups import GroupMember
from watchdogd.host.sensors.rank_variables import place_of

TORCH = {"MASTER_ADDR": "localhost", "MASTER_PORT": "29500", "WORLD_SIZE": "2"}


def process(environment, parent=None, gpu=True):
    made = new_process("python", parent, gpu)
    made.details = Details(rank_place=place_of(os.getpid(), environment))
    return made


def rank(number, **options):
    return process(TORCH | {"RANK": str(number)}, **options)


def job(*members):
    return Job(members[0], list(members))


def test_two_jobs_are_one_run_if_they_hold_its_ranks():
    first = job(rank(0))
    assert are_one_distributed_job(first, job(rank(1)))
    assert not are_one_distributed_job(first, job(process(TORCH | {"RANK": "1", "MASTER_PORT": "29501"})))
    assert not are_one_distributed_job(first, job(rank(1, gpu=False)))


@pytest.mark.parametrize(
    ("shared", "own", "is_run"),
    [
        (TORCH, "LOCAL_RANK", True),
        ({"PMIX_NAMESPACE": "prterun-host-7@1", "OMPI_COMM_WORLD_SIZE": "2"}, "OMPI_COMM_WORLD_RANK", True),
        ({"PMIX_NAMESPACE": "slurm.pmix.7.0"}, "PMIX_RANK", False),  # srun's tasks may be independent
        ({"WORLD_SIZE": "2"}, "RANK", False),  # shards, which never meet
        (TORCH | {"WORLD_SIZE": "1"}, "LOCAL_RANK", False),
        (TORCH | {"RANK": "0"}, "CUDA_VISIBLE_DEVICES", False),  # a container's variables, which all in it have
    ],
)
def test_variables_must_name_a_run_and_distinct_ranks(shared, own, is_run):
    first, second = (process(shared | {own: number}) for number in "01")
    assert other_ranks([first], [first, second]) == ([second] if is_run else [])


def test_a_ranks_helper_is_no_rank_and_does_not_hide_the_run():
    first = rank(0)
    helper = rank(0, parent=first)
    second = rank(1, parent=rank(1, gpu=False))  # started through a wrapper
    everyone = [first, helper, second]
    assert other_ranks([helper], everyone) == []
    assert other_ranks([first], everyone) == [second]


def test_a_name_that_two_runs_share_tells_nothing():
    everyone = [rank(0), rank(1), rank(0), rank(1)]
    assert other_ranks(everyone[:1], everyone) == []


def runs_of_a_connected_pair(first, second, stores):
    members = {first.pid: GroupMember({second.pid}, stores > 0), second.pid: GroupMember({first.pid}, stores > 1)}
    return connected_runs([first, second], members)


def test_connected_processes_are_two_runs_if_each_has_a_store_or_a_name_of_its_own():
    unnamed = process({})
    named = rank(1)
    assert runs_of_a_connected_pair(unnamed, named, stores=1) == [{unnamed, named}]
    assert runs_of_a_connected_pair(unnamed, named, stores=2) == []
    assert runs_of_a_connected_pair(process(TORCH | {"RANK": "0", "MASTER_PORT": "1"}), named, stores=0) == []
