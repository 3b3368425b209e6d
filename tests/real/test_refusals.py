"""What a refusal looks like from torch's allocators, and what is reported of it."""

import pytest

from tests.live.rig import wait_for
from tests.real.bench import line_of
from watchdogd.base.units import GIB, MIB


def only_refusal(bench):
    incident = bench.refusal(None)
    bench.stop()
    assert [each.count for each in bench.incidents("refused")] == [1]
    return incident


def test_a_refusal_inside_backward_names_the_users_line(bench):
    bench.start_with_room(3 * GIB)
    job = bench.job("tensors.py", "backward", 2048)
    assert job.finish() == 1 and "torch.OutOfMemoryError" in job.errors
    incident = bench.refusal(None)
    assert (incident.line.file, incident.line.line) == line_of("tensors.py", "loss.backward()")


def test_a_backward_pass_that_fits_is_left_alone(bench):
    bench.start_with_room(16 * GIB)
    assert bench.job("tensors.py", "backward", 2048).finish() == 0
    bench.assert_no_incident()


@pytest.mark.parametrize("allocator", ["native", "expandable"])
def test_a_refusal_that_torch_cures_by_freeing_its_cache_is_counted_and_no_more(bench, allocator):
    bench.start_with_room(32 * GIB, "--process-limit=3G")
    job = bench.job("tensors.py", "refill", 2048, allocator=allocator, shim=True)
    assert (job.said()["retries"], job.finish()) == (2, 0)
    gate = bench.status()["gate"]
    assert (gate["refused"], gate["recovered"]) == (2, 2)
    bench.assert_no_incident()


@pytest.mark.parametrize("shim", [False, True])
def test_a_tensor_that_arrives_in_pieces_is_reported_as_one_request(bench, shim):
    bench.start_with_room(3 * GIB)
    job = bench.job("tensors.py", "survive", 50 * 1024, allocator="expandable", shim=shim)
    assert job.said()["error"]
    bench.refusal(None)  # a smaller tensor before the alert would make it a back-off
    assert job.ask()["size"] == 64 * MIB
    wait_for(lambda: only_refusal(bench).details["size_is_exact"] == shim, "torch's figure, which comes with its dump")
    incident = only_refusal(bench)
    assert (incident.line.file, incident.line.line) == line_of("tensors.py", "torch.ones(count")
    assert (incident.details["call_bytes"], incident.details["size_is_exact"]) == (20 * MIB, shim)
    if shim:
        assert incident.details["size_bytes"] == 50 * GIB and "asked for 50.0 GiB in pieces" in bench.log
    else:
        assert 2 * GIB < incident.details["headroom_bytes"] < incident.details["size_bytes"] <= 3 * GIB + 20 * MIB
        assert "asked for at least" in incident.summary


def test_a_tensor_in_pieces_that_fits_is_left_alone(bench):
    bench.start_with_room(16 * GIB)
    job = bench.job("tensors.py", "hold", 2000, allocator="expandable")
    facts = job.said()
    assert bench.ledger_bytes(facts["pid"], "vmm") == facts["reserved"] == 2000 * MIB
    assert job.finish() == 0
    bench.assert_no_incident()


def test_an_error_with_no_cache_to_free_is_one_refusal(bench):
    bench.start_with_room(3 * GIB)
    job = bench.job("tensors.py", "survive", 50 * 1024)
    assert job.said()["error"]
    assert only_refusal(bench).details["size_bytes"] == 50 * GIB
    assert "| count: " not in bench.log
