"""A Hugging Face model, trained and served by unmodified torch and transformers."""

import pytest

from tests.real.bench import JOBS, line_of
from watchdogd.base.units import GIB, MIB

ALLOCATORS = ("native", "expandable", "cudaMallocAsync")


@pytest.mark.parametrize("allocator", ALLOCATORS)
def test_training_beside_a_server_is_counted_exactly_and_left_alone(bench, allocator):
    bench.start_with_room(16 * GIB)
    server, trainer = (bench.job(script, allocator=allocator, shim=True) for script in ("serve.py", "train.py"))
    server.said()
    assert trainer.said()["weights"] > 300 * MIB
    for facts in (trainer.ask(), server.ask("Is anyone there?")):
        # A pool's spare memory is the driver's own, and no call shows it.
        assert bench.ledger_bytes(facts["pid"]) == facts["allocated" if allocator == "cudaMallocAsync" else "reserved"]
    assert (trainer.finish(), server.finish(), bench.status()["gate"]["held"]) == (0, 0, 0)
    bench.assert_no_incident()


@pytest.mark.parametrize("allocator", ALLOCATORS)
def test_a_leaking_loop_gets_torchs_error_while_the_server_answers_on(bench, allocator):
    bench.start_with_room(4 * GIB)
    server, trainer = bench.job("serve.py"), bench.job("train.py", "--leak", allocator=allocator, shim=True)
    server.said()
    started = trainer.said()
    trainer.process.stdin.write(b"go\n")
    while trainer.process.poll() is None:
        assert server.ask("Is anyone there?")["new_tokens"] == 8
    assert trainer.finish() == 1 and "\ntorch.OutOfMemoryError: " in trainer.errors
    assert server.ask("And now?")["new_tokens"] == 8

    incident = bench.refusal(started["pid"])
    assert {each.pid for each in bench.incidents()} == {started["pid"]}
    call = incident.dumped_line  # a watch may have found the leak in time
    assert incident.line.file == call.file == str(JOBS / "train.py")
    assert f'File "{call.file}", line {call.line}, in train' in trainer.errors
    if allocator == "cudaMallocAsync":  # torch has no snapshot of it
        assert "cudaMallocAsync" in next(a.reason for a in incident.artefacts if a.name == "snapshot.pickle")
    else:
        seen = bench.job("visualise.py", bench.artefact(incident, "snapshot.pickle")).said()
        assert seen["allocated"] > started["allocated"] + 500 * MIB


def test_with_recording_the_snapshot_names_the_line_that_keeps_the_memory(bench):
    bench.start_with_room(4 * GIB)
    trainer = bench.job("train.py", "--leak", shim=True, TORCH_MEM_TRACE_DIR=bench.folder / "trace")
    pid = trainer.said()["pid"]
    assert trainer.finish() == 1
    file, line = line_of("train.py", "predictions.append")
    assert f"{file}:{line}" in "".join(bench.cli("show", bench.refusal(pid).id).stdout.split())
