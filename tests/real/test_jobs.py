"""Jobs of several processes: a DataLoader's workers, torchrun's ranks and a Jupyter kernel."""

import json

import psutil

from tests.live.rig import wait_for
from tests.real.bench import line_of
from watchdogd.base.units import GIB, MIB


def test_pinned_batches_are_counted_and_the_loaders_workers_are_one_job_with_it(bench):
    bench.start_with_room(16 * GIB)
    job = bench.job("loader.py", shim=True)
    facts = job.said()
    assert bench.ledger_bytes(facts["pid"], "pinned") == facts["pinned"] >= 64 * MIB
    workers = {child.pid for child in psutil.Process(facts["pid"]).children()}
    (members,) = (
        pids for each in bench.status()["jobs"] if facts["pid"] in (pids := {m["pid"] for m in each["members"]})
    )
    assert len(workers) == 2 and workers <= members
    assert job.finish() == 0
    bench.assert_no_incident()


def test_a_loader_that_keeps_its_pinned_batches_gets_an_error_from_the_pinning_thread(bench):
    bench.start_with_room(1 * GIB)
    job = bench.job("loader.py", "--keep")
    assert job.finish() == 1 and "in pin memory thread" in job.errors and "out of memory" in job.errors
    incident = bench.refusal(None)
    assert incident.details["allocation"] == "pinned" and "pin_memory" in bench.stacks_of(incident)


def start_ranks(bench, leaking):
    job = bench.job("-m", "torch.distributed.run", "--nproc-per-node=2", "--standalone", "ranks.py", leaking, shim=True)
    pids = {facts["rank"]: facts["pid"] for facts in (job.said(), job.said())}
    wait_for(lambda: len({bench.known(pid)["job"] for pid in pids.values()}) == 1, "the ranks to be one job")
    (bench.folder / "go").touch()
    return job, pids


def test_two_ranks_are_one_job_and_finish(bench):
    bench.start_with_room(16 * GIB)
    assert start_ranks(bench, "none")[0].finish() == 0
    bench.assert_no_incident()


def test_the_rank_that_leaks_is_the_one_refused(bench):
    bench.start_with_room(3 * GIB)
    job, pids = start_ranks(bench, 1)
    assert job.finish() == 1 and "[rank1]: torch.OutOfMemoryError" in job.errors
    line = bench.refusal(pids[1]).line
    assert (line.file, line.line) in (line_of("ranks.py", "activations = "), line_of("ranks.py", ".backward()"))
    assert not bench.incidents(pid=pids[0]) and not bench.incidents("orphan")


class Notebook:
    def __init__(self, bench):
        self.front_end = bench.job("notebook.py", shim=True)
        self.pid = self.front_end.said()["pid"]
        assert self.run("import torch; kept = []") is None

    def run(self, cell):
        """The name of its error, if any."""
        return self.front_end.ask(json.dumps(cell))["error"]


def test_a_kernel_is_counted_and_left_alone(bench):
    bench.start_with_room(16 * GIB)
    notebook = Notebook(bench)
    assert notebook.run("kept.append(torch.ones(1 << 28, device='cuda'))") is None
    assert bench.ledger_bytes(notebook.pid) == GIB and bench.known(notebook.pid)["shim"]
    assert notebook.front_end.finish() == 0
    bench.assert_no_incident()


def test_a_cell_that_leaks_gets_an_error_and_the_kernel_keeps_its_variables(bench):
    bench.start_with_room(3 * GIB)
    notebook = Notebook(bench)
    assert notebook.run("while True:\n    kept.append(torch.ones(1 << 26, device='cuda'))") == "OutOfMemoryError"
    incident = bench.refusal(notebook.pid)
    assert f"ipykernel_{notebook.pid}" in incident.line.file and incident.line.line == 2
    assert notebook.run("assert len(kept) > 4; kept.clear(); torch.ones(1 << 26, device='cuda')") is None
    assert notebook.front_end.finish() == 0
