"""The gate's judgement with no daemon: a real loop, view, reclaimer and kernel maps. The host is simulated."""

import asyncio
import contextlib
import os
import time
from types import SimpleNamespace

import pytest

from watchdogd.base import tasks
from watchdogd.base.units import GIB
from watchdogd.config import Config
from watchdogd.daemon.alerts import Alerts
from watchdogd.daemon.gate import judge as judge_module
from watchdogd.daemon.gate.budgets import Budgets
from watchdogd.daemon.gate.judge import AsyncPools, CallJudge
from watchdogd.daemon.gate.kernel_limits import KernelLimits
from watchdogd.daemon.gate.rules import Outcome
from watchdogd.daemon.giveway.giveway import GiveWay
from watchdogd.daemon.mode import Mode
from watchdogd.daemon.reclaim import evictor, free_lists, reclaimer
from watchdogd.daemon.view.tracker import Listeners
from watchdogd.daemon.view.view import HostView
from watchdogd.host.actions.reclaim import PAGE_CACHE_TOO, SHRINKERS
from watchdogd.host.actions.scope import Scope
from watchdogd.host.sensors.host import Host
from watchdogd.kernel.layout import Hold
from watchdogd.kernel.ledger import Ledger


class Orphan:
    """Holds memory until it is hurried. `on_end` says where the memory goes."""

    def __init__(self):
        self.size = 0
        self.on_end = None

    def reclaimable_bytes(self):
        return self.size

    def hurry(self):
        freed = tasks.Latch()
        self.size = 0
        if self.on_end:
            tasks.later(0.01, lambda: (self.on_end(), freed.set()))
        return [freed]


@pytest.fixture
def parts(rig, monkeypatch):
    """A host with 2 GiB above its reserve, and a worker whose calls are probed."""
    gpu = rig.simulate(available=100 * GIB)
    gpu.take(97 * GIB)
    monkeypatch.setattr(reclaimer, "drop_caches", lambda what: pytest.fail("this host's caches are not the test's"))
    with contextlib.closing(Ledger()) as ledger, gpu.libcuda.open("rb") as library:
        links, _ = ledger.attach(library.fileno())
        worker = rig.worker(prefix=["sh", "-c", '"$@"; :', "sh"])  # the tracker ignores its own children
        worker.run("cuda.free(cuda.alloc(MIB))")
        config = Config(proc_root=gpu.proc_root, memory_model="unified", reclaim=False, reclaim_deadline_s=20)
        monkeypatch.setattr(ledger, "is_held", lambda hold: True)  # no thread makes these calls
        loop = asyncio.new_event_loop()

        async def build():
            mode = Mode(config)
            alerts = Alerts(False)
            orphan = Orphan()
            listeners = Listeners(wake=lambda: None, gpu_process_died=lambda process: None)
            view = HostView(config, Host(gpu.proc_root), ledger, Scope(os.getpid()), alerts, listeners)
            monkeypatch.setattr(view, "ask_driver", lambda busy: None)
            giver = reclaimer.Reclaimer(mode, view, alerts, orphan)
            limits = KernelLimits(mode, view, ledger, Budgets(view, ledger))
            no_shims = SimpleNamespace(shim_of=lambda process: None)
            no_stops = SimpleNamespace(signalled_at=float("-inf"))
            give_way = GiveWay(mode, view, no_shims, no_stops, None, None)  # there is no other job to give way
            gate_judge = CallJudge(mode, view, ledger, limits, giver, give_way)

            async def judge(size, within_s):
                hold = Hold(0, worker.pid, worker.pid, 0, time.monotonic_ns(), size, size, 0, 0, 0, 0)
                verdict = await gate_judge.judge(view.tracker.enrol(worker.pid), hold, time.monotonic() + within_s)
                return verdict.outcome

            def judge_now(size, within_s=20):
                return loop.run_until_complete(judge(size, within_s))

            return SimpleNamespace(
                loop=loop, gpu=gpu, mode=mode, view=view, orphan=orphan, reclaimer=giver, judge=judge_now
            )

        yield loop.run_until_complete(build())
        for link in links:
            os.close(link)


def test_a_call_is_judged_by_the_room_and_costs_no_orphan_when_that_settles_it(parts):
    parts.orphan.size = 4 * GIB
    assert (parts.judge(GIB), parts.judge(50 * GIB), parts.orphan.size) == (Outcome.ADMIT, Outcome.REFUSE, 4 * GIB)


def test_an_orphan_makes_room(parts):
    parts.orphan.size = 4 * GIB
    parts.orphan.on_end = lambda: parts.gpu.give(4 * GIB)
    assert parts.judge(5 * GIB) == Outcome.ADMIT


def test_an_orphan_that_will_not_go_delays_the_refusal_only_until_the_deadline(parts):
    parts.orphan.size = 4 * GIB
    assert (parts.judge(5 * GIB, within_s=2), parts.orphan.size) == (Outcome.REFUSE, 0)


def test_a_pause_during_the_reclaim_lets_the_call_go(parts):
    parts.orphan.size = 4 * GIB
    parts.orphan.on_end = lambda: setattr(parts.mode, "paused_until", float("inf"))
    assert parts.judge(5 * GIB) == Outcome.LET_GO


@pytest.mark.parametrize(("size", "orphan_left"), [(3 * GIB, 4 * GIB), (7 * GIB, 0)])
def test_free_lists_are_drained_before_an_orphan_goes_and_again_for_its_pages(parts, monkeypatch, size, orphan_left):
    listed = [2 * GIB]
    monkeypatch.setattr(parts.view.host, "per_cpu_free_bytes", lambda: sum(listed))
    monkeypatch.setattr(free_lists, "drain", lambda *_: parts.gpu.give(listed.pop()))
    parts.orphan.size = 4 * GIB
    parts.orphan.on_end = lambda: listed.append(4 * GIB)
    assert (parts.judge(size), parts.orphan.size, listed) == (Outcome.ADMIT, orphan_left, [])


def set_arc(parts, size):
    arcstats = parts.gpu.proc_root / "spl/kstat/zfs/arcstats"
    arcstats.parent.mkdir(parents=True, exist_ok=True)
    arcstats.write_text(f"c_min 4 0\nsize 4 {size}\n")
    parts.view.host.look_for_zfs()


@pytest.mark.parametrize(("arc_left", "sources"), [(0, "ZFS's ARC and the page cache"), (4 * GIB, "the page cache")])
def test_a_drop_of_the_page_cache_names_zfs_if_that_shrank_too(parts, monkeypatch, caplog, arc_left, sources):
    caplog.set_level("INFO")
    set_arc(parts, 4 * GIB)
    parts.mode.config = Config(proc_root=parts.gpu.proc_root)
    parts.orphan.on_end = lambda: None
    monkeypatch.setattr(reclaimer, "drop_caches", lambda what: set_arc(parts, arc_left))
    parts.loop.run_until_complete(parts.reclaimer.reclaim(GIB, stalled=True))
    assert f" from {sources}." in caplog.text


@pytest.mark.parametrize(
    ("size", "outcome", "arc_left"), [(5 * GIB, Outcome.ADMIT, 0), (8 * GIB, Outcome.REFUSE, 4 * GIB)]
)
def test_free_lists_are_drained_for_the_pages_that_zfs_gives_up(parts, monkeypatch, size, outcome, arc_left):
    set_arc(parts, 4 * GIB)
    listed = []

    def shrink_arc(what):
        listed.append(parts.view.host.level().arc)
        set_arc(parts, 0)

    parts.orphan.size = GIB  # so that a reclaim, which ends with a drain, comes before the eviction
    parts.orphan.on_end = lambda: parts.gpu.give(GIB)
    parts.mode.config = Config(proc_root=parts.gpu.proc_root, swap=False, reclaim_deadline_s=20, evict_deadline_s=20)
    monkeypatch.setattr(reclaimer, "drop_caches", lambda what: "")
    monkeypatch.setattr(evictor, "drop_caches", shrink_arc)
    monkeypatch.setattr(parts.view.host, "per_cpu_free_bytes", lambda: sum(listed))
    monkeypatch.setattr(free_lists, "drain", lambda *_: parts.gpu.give(listed.pop()))
    assert (parts.judge(size), parts.view.host.level().arc) == (outcome, arc_left)


@pytest.mark.parametrize(
    ("is_slow", "outcome", "orphan_left"), [(False, Outcome.ADMIT, 0), (True, Outcome.REFUSE, 4 * GIB)]
)
def test_an_orphan_is_hurried_after_an_eviction_only_if_the_call_can_still_wait(
    parts, monkeypatch, is_slow, outcome, orphan_left
):
    async def evict_in_vain(need_bytes, deadline, is_held):
        set_arc(parts, 0)
        parts.orphan.size = 4 * GIB
        if is_slow:
            await asyncio.sleep(deadline - time.monotonic())

    set_arc(parts, 4 * GIB)
    parts.orphan.on_end = lambda: parts.gpu.give(4 * GIB)
    parts.mode.config = Config(proc_root=parts.gpu.proc_root, swap=False, reclaim_deadline_s=5, evict_deadline_s=5)
    monkeypatch.setattr(reclaimer, "drop_caches", lambda what: "")
    monkeypatch.setattr(parts.reclaimer, "evict", evict_in_vain)
    assert (parts.judge(5 * GIB), parts.orphan.size) == (outcome, orphan_left)


def test_a_drop_of_the_page_cache_is_not_lost_behind_a_drop_of_the_pools(parts, monkeypatch):
    drops = []
    monkeypatch.setattr(reclaimer, "drop_caches", lambda what: drops.append(what) or "")
    parts.mode.config = Config(proc_root=parts.gpu.proc_root)
    parts.view.breakdown.set_pools(True)
    parts.gpu.take(GIB, "driver")

    async def reclaim_three_times():
        tasks.spawn(parts.reclaimer.reclaim(1))
        tasks.spawn(parts.reclaimer.reclaim(1))  # this one may join
        parts.orphan.on_end = lambda: None
        await parts.reclaimer.reclaim(GIB, stalled=True)

    parts.loop.run_until_complete(reclaim_three_times())
    assert drops == [SHRINKERS, PAGE_CACHE_TOO]


def test_the_least_unexplained_memory_stays_the_least_when_it_is_zero(parts, monkeypatch):
    pools = AsyncPools(parts.view)
    readings = iter([0, GIB, GIB])
    monkeypatch.setattr(judge_module, "unnamed_bytes", lambda meminfo: next(readings))
    monkeypatch.setattr(judge_module, "driver_bytes", lambda processes, unified: 0)
    pools.calibrate()
    pools.calibrate()
    parts.judge(GIB)
    (process,) = parts.view.tracker.gpu_processes
    process.gpu.account = process.gpu.account._replace(pool_peak=GIB)
    assert pools.held_bytes(process) == GIB
