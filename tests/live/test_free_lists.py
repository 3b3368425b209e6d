"""Freed pages that wait on per-CPU lists, with the real daemon. The lists, the host and the GPU are simulated."""

import mmap

import pytest

from tests.live.rig import state_of, wait_for
from tests.live.test_guard import AVAILABLE, TOTAL, assert_running, grow_to_the_floor, grower, start
from tests.live.test_orphans import orphan
from tests.live.trees import caught_up, gone, lone_engine
from watchdogd.base.units import GIB, MIB
from watchdogd.daemon.orphans import reaper


def zoneinfo(size):
    return f"count: {100 + size // mmap.PAGESIZE} high: 9 batch: 1 high_min: 100"


class Lists:
    """The kernel's side: a write to stat_refresh hands the lists' pages to MemAvailable."""

    def __init__(self, gpu):
        self._gpu = gpu
        self._size = 0
        self._refresh = gpu.proc_root / "sys/vm/stat_refresh"
        self._refresh.parent.mkdir(parents=True)

    def show(self, size):
        self._size = size
        draft = self._gpu.proc_root / "draft"
        draft.write_text(zoneinfo(size))
        draft.replace(self._gpu.proc_root / "zoneinfo")

    def hold(self, size):
        self.show(size)
        self._gpu.take(size)

    def await_drain(self):
        wait_for(self._refresh.exists, "the drain")
        self._gpu.give(self._size)
        self.show(0)
        self._refresh.unlink()


@pytest.mark.parametrize("reclaim", ["true", "false"])
def test_they_serve_a_held_call(rig, reclaim):
    lists = Lists(rig.simulate(available=10 * GIB))
    lists.hold(6 * GIB)
    rig.start(config=f"memory.reclaim = {reclaim}\ngate.reclaim_deadline = '10s'")
    worker = rig.worker()
    worker.start("code_of(cuda.alloc, 12 * GIB), code_of(cuda.alloc, 6 * GIB)")
    lists.await_drain()
    assert worker.result() == [2, 0]


def test_an_orphans_pages_serve_a_held_call_although_they_land_there(rig, monkeypatch):
    lists = Lists(rig.simulate(available=10 * GIB))
    patient = rig.with_figures(reaper, RETURN_S=30)
    rig.start("--orphan-grace=10m", config="gate.reclaim_deadline = '30s'", prefix=patient)
    worker = rig.worker()
    tree = orphan(rig, lone_engine(mib=6 << 10))
    gone([tree["top"]])
    caught_up(rig)
    # Either of these would pass the pages through MemAvailable first.
    rig.gpu.hang()
    monkeypatch.setattr(rig.gpu._host, "settle", lambda: None)
    worker.start("code_of(cuda.alloc, 6 * GIB)")
    gone([tree["engine"]])
    lists.hold(6 * GIB)
    monkeypatch.undo()
    rig.gpu.settle()
    lists.await_drain()
    assert worker.result() == 0


def test_a_job_at_the_floor_runs_on_if_they_make_up_the_reserve(rig):
    lists = Lists(rig.simulate(total=TOTAL, available=AVAILABLE + 64 * MIB))
    lists.hold(64 * MIB)
    rig.start(config="warn.enabled = false\ngate.reclaim_deadline = '10s'")
    job = grower(rig)
    grow_to_the_floor(rig, job.pid)
    wait_for(lambda: state_of(job.pid) == "t", "the freeze")
    lists.await_drain()
    rig.incident("warning", job.pid, "runs on")
    assert_running(job)


def test_what_came_back_includes_them(rig):
    start(rig)
    free = f"open({str(rig.gpu.proc_root / 'zoneinfo')!r}, 'w').write({zoneinfo(64 * MIB)!r})"
    culprit = grower(rig, f"signal.signal(signal.SIGTERM, lambda *_: ({free}, os._exit(0)))")
    grow_to_the_floor(rig, culprit.pid)
    assert rig.incident("stopped", culprit.pid, "came back").details["returned_bytes"] == 64 * MIB
