"""The memory cases that users have reported, at their real size."""

import itertools
import random

import pytest

from tests.unit.policy_host import Host
from watchdogd.base.units import GIB, MIB
from watchdogd.daemon.ending.victims import victims, victims_of_run
from watchdogd.daemon.gate.rules import Outcome
from watchdogd.daemon.view.trend import CALM_SLEEP_S


def refused(host, process, size):
    return lambda: host.allocate(process, size) == Outcome.REFUSE


def run_to_the_floor(host, process, bytes_per_s=GIB):
    return host.run(120, lambda: host.fault(process, bytes_per_s // 100))


def ended_by(host, stop):
    job = stop.verdict.victim
    return victims_of_run(job, job.members, stop.verdict.cause.continuing, host.now, host.thresholds.noise_bytes)


def test_a_start_up_that_keeps_going_is_refused_and_then_left_alone():
    host = Host(29 * GIB, swap=16 * GIB)
    server = host.job("vllm")
    host.run(30, refused(host, server, 20 * MIB), every=20 / 3072)
    assert GIB <= host.available < 1.25 * GIB + 20 * MIB
    host.run(60)
    assert host.log == []


def test_a_server_that_lives_near_the_reserve_is_left_alone():
    host = Host(int(116.5 * GIB), swap=16 * GIB)
    rng = random.Random(4)
    server = host.job("vllm")
    host.run(115 / 45, refused(host, server, 256 * MIB), every=0.25 / 45)
    assert host.available == 1.5 * GIB

    def serve():
        host.fault(server, host.available - rng.randrange(1536, 1946) * MIB)

    host.run(6 * 3600, serve, every=2)
    assert host.log == []
    assert host.trend.sleep_s(host.now) >= 0.1


def test_page_cache_is_not_a_shortage():
    host = Host(7 * GIB)
    server = host.job("vllm", device=100 * GIB)
    assert host.allocate(server, 2 * GIB) == Outcome.ADMIT  # more than the 1.2 GiB that is free
    host.run(3600, every=1)
    assert host.log == []


def test_a_creeping_batch_job_is_refused_and_the_servers_still_allocate():
    host = Host(19 * GIB, swap=16 * GIB)
    servers = [host.job("server", device=32 * GIB, anonymous=16 * MIB) for _ in range(3)]
    batch = host.job("batch", anonymous=17 * MIB)
    host.run(3600, refused(host, batch, 10 * MIB), every=1)
    assert host.now - 1000 == pytest.approx(1800, rel=0.05)
    assert host.log == []
    assert [host.allocate(server, 32 * MIB) for server in servers] == [Outcome.ADMIT] * 3


def test_the_cache_server_with_the_larger_rss_is_never_the_victim():
    host = Host(30 * GIB)
    server = host.job("vllm", device=77 * GIB, anonymous=int(1.8 * GIB))
    cache = host.job("redis", gpu=False, anonymous=3 * GIB)

    def grow():
        server.gpu.other_bytes += 10 * MIB
        host.available -= 10 * MIB
        host.fault(cache, MIB)

    stop = host.run(60, grow)
    assert stop.verdict.victim is server.job
    assert [suspect.job for suspect in stop.choice.ranking[:2]] == [server.job, cache.job]
    assert host.thresholds.floor_bytes <= host.available < host.thresholds.reserve_bytes


@pytest.mark.parametrize("swap", [0, 16 * GIB])
def test_all_the_compilers_go_and_their_server_stays(swap):
    host = Host(40 * GIB, swap=swap)
    server = host.job("vllm", device=70 * GIB)
    compilers = [host.child(server, "cicc") for _ in range(16)]
    # Each has the CPU for a while, so that most do not grow in the last stretch.
    turns = itertools.cycle([compiler for compiler in compilers for _ in range(10)])
    stop = host.run(60, lambda: host.fault(next(turns), int(16 * 5.7 * GIB / 6000)))
    assert stop.verdict.victim is server.job
    assert host.thresholds.floor_bytes * 0.9 <= host.available + host.swap < host.thresholds.reserve_bytes

    chosen = ended_by(host, stop)
    in_last_stretch = victims(
        stop.verdict.victim, stop.verdict.victim.members, host.now - 0.3, host.now, host.thresholds.noise_bytes
    )
    assert set(chosen) == set(in_last_stretch) == set(compilers)


@pytest.mark.parametrize(("load_gib", "after_s"), [(15, 20), (30, 20), (30, 50), (30, 56), (10, 90)])
def test_a_worker_that_loaded_while_its_sibling_leaked_stays(load_gib, after_s):
    host = Host(60 * GIB)
    pool = host.job("pool")
    leaker = host.child(pool, "one")
    loader = host.child(pool, "other")
    host.run(after_s, lambda: host.fault(leaker, 5 * MIB))
    host.fault(loader, load_gib * GIB)
    stop = run_to_the_floor(host, leaker, 500 * MIB)
    assert ended_by(host, stop) == [leaker]


def test_short_lived_compilers_go_and_not_the_server_that_grew_a_little_throughout():
    host = Host(60 * GIB)
    server = host.job("server")
    compilers = []
    stop = None
    while not stop:
        compilers.append(host.child(server, "cicc"))
        step = lambda: (host.fault(compilers[-1], 5 * MIB), host.fault(server, MIB // 4))  # noqa: E731
        stop = host.run(10, step)
    assert stop.verdict.cause.continuing.bytes > 40 * GIB
    assert compilers[-1] in ended_by(host, stop)
    assert server not in ended_by(host, stop)


def test_a_stall_brings_reclaim_and_then_stops_the_grower():
    host = Host(9 * GIB)
    host.job("server", device=90 * GIB)
    grower = host.job("trainer")
    host.run(20)
    host.stall_share = 0.5
    stop = host.run(30, refused(host, grower, MIB // 2))
    assert host.reclaims == 1
    assert (stop.verdict.victim, stop.fall.is_stall) == (grower.job, True)
    assert host.available > 8 * GIB


def test_a_call_that_is_stuck_in_the_stall_counts_as_growth():
    host = Host(20 * GIB)
    grower = host.job("trainer")
    grower.gpu.account = grower.gpu.account._replace(in_flight=16 * GIB)
    host.stall_share = 0.5

    def take_pages():
        host.available -= 4 * MIB

    assert host.run(30, take_pages).verdict.victim is grower.job


@pytest.mark.parametrize("relief", ["reclaim cures it", "one cgroup thrashes", "the load had ended"])
def test_a_stall_that_is_not_the_growers_doing_stops_nobody(relief):
    host = Host(12 * GIB)
    grower = host.job("trainer")
    host.run(3, refused(host, grower, 10 * MIB))
    host.run(5)
    host.stall_share = 0.5
    host.reclaiming = relief != "one cgroup thrashes"
    step = refused(host, grower, 0 if relief == "the load had ended" else MIB // 4)
    assert host.run(20, lambda: step() or host.reclaims == 1) is None
    assert host.reclaims == host.reclaiming
    host.stall_share *= relief != "reclaim cures it"
    assert host.run(40, step) is None


def test_the_pool_is_reclaimed_before_a_refusal_and_a_kill_that_frees_nothing_is_the_last():
    host = Host(2 * GIB)
    neighbour = host.job("server", device=40 * GIB)
    culprit = host.job("trainer", device=64 * GIB)
    assert run_to_the_floor(host, culprit).verdict.victim is culprit.job
    host.end(culprit.job, returned_bytes=host.thresholds.floor_bytes - 10 * MIB - host.available)
    assert host.run(60, lambda: host.fault(neighbour, 1024)) is None

    assert host.allocate(neighbour, 8 * GIB, reclaimable=64 * GIB, pooled=64 * GIB) == Outcome.RECLAIM
    assert host.allocate(neighbour, 80 * GIB, reclaimable=64 * GIB, pooled=64 * GIB) == Outcome.REFUSE


def test_thresholds_scale_to_a_small_board_and_zram_is_not_room():
    host = Host(3 * GIB, total=8 * GIB, zram=4 * GIB)
    limits = host.thresholds
    assert (limits.reserve_bytes, limits.floor_bytes) == (8 * GIB // 40, 8 * GIB // 80)
    job = host.job("detector")
    assert run_to_the_floor(host, job, 200 * MIB).verdict.victim is job.job
    assert limits.floor_bytes <= host.available < limits.reserve_bytes


def test_a_discrete_gpu_is_filled_freely_and_only_pinned_memory_counts():
    host = Host(28 * GIB, total=32 * GIB, unified=False)
    trainer = host.job("trainer")
    host.run(8, refused(host, trainer, GIB), every=0.1)
    assert (trainer.gpu_bytes, trainer.job.host_bytes, host.log) == (80 * GIB, 0, [])
    assert host.allocate(trainer, 30 * GIB, "pinned") == Outcome.REFUSE
    assert not host.thresholds.may_stop


@pytest.mark.parametrize("neighbour_grows", [False, True])
def test_no_second_victim_while_the_first_lingers_unless_it_grows_itself(neighbour_grows):
    host = Host(4 * GIB)
    neighbour = host.job("server", device=40 * GIB)
    culprit = host.job("trainer")
    host.run(1, lambda: host.fault(neighbour, 10 * MIB))
    assert run_to_the_floor(host, culprit).verdict.victim is culprit.job
    culprit.job.record_stop(host.now)
    host.judge.start_afresh(host.now)
    second = host.run(20, lambda: host.fault(neighbour, MIB * neighbour_grows))
    assert (second and second.verdict.victim) == (neighbour.job if neighbour_grows else None)


def test_a_load_that_landed_at_the_reserve_is_not_blamed_for_a_later_fall():
    host = Host(101 * GIB)
    server = host.job("server")
    culprit = host.job("trainer")
    host.run(1)
    assert host.allocate(server, 100 * GIB) == Outcome.ADMIT
    host.run(0.1)
    assert run_to_the_floor(host, culprit).verdict.victim is culprit.job


def test_one_large_step_from_nvml_is_not_taken_for_a_rate():
    host = Host(100 * GIB)
    server = host.job("server")
    host.run(1)
    server.gpu.other_bytes = 95 * GIB
    host.available = 5 * GIB
    assert host.run(5) is None


def test_memory_that_an_async_free_leaves_in_its_pool_is_not_growth_when_nvml_reports_it():
    host = Host(100 * GIB)
    server = host.job("server")
    host.allocate(server, 90 * GIB, "pool")
    server.gpu.account = server.gpu.account._replace(pool=0, pool_spare=90 * GIB)
    host.run(5)
    server.gpu.other_bytes = 90 * GIB
    host.run(2)
    assert (server.job.host_bytes, server.job.growth.change_since(host.now - 3).total) == (90 * GIB, 0)


def test_a_fall_that_no_job_explains_is_reported_and_then_left_alone():
    host = Host(2 * GIB)
    host.job("server", device=100 * GIB)
    host.run(1)
    host.available = 300 * MIB
    host.run(3600, every=0.5)
    assert len({ruling.opened_at for ruling in host.log}) == 1 and host.log[-1].is_over
    assert host.log[0].choice.ranking[0].job is None and not any(ruling.verdict for ruling in host.log)


def test_with_no_gate_a_call_in_flight_is_blamed_before_it_returns():
    host = Host(20 * GIB)
    host.gated = False
    culprit = host.job("trainer")
    culprit.gpu.account = culprit.gpu.account._replace(in_flight=400 * GIB)

    def take_pages():
        host.available -= 30 * MIB

    assert host.run(7, take_pages).verdict.victim is culprit.job


@pytest.mark.parametrize("bytes_per_s", [10 * MIB, GIB, 8 * GIB])
def test_the_loop_sleeps_when_calm_and_still_reaches_the_floor_first(bytes_per_s):
    host = Host(10 * GIB if bytes_per_s >= GIB else GIB)
    culprit = host.job("trainer")
    host.run(60, every=0.1)
    assert host.trend.sleep_s(host.now) == (CALM_SLEEP_S if bytes_per_s >= GIB else 0.1)
    assert run_to_the_floor(host, culprit, bytes_per_s)
    assert host.available >= host.thresholds.floor_bytes


@pytest.mark.parametrize(("step_bytes", "sleep_s"), [(32 * MIB, 0.01), (16 * MIB, 0.02), (MIB, 0.1)])
def test_the_first_sign_of_a_burst_at_the_floor_brings_the_next_pass_forward(step_bytes, sleep_s):
    host = Host(560 * MIB)
    job = host.job("trainer")
    host.run(60, every=0.1)
    host.fault(job, step_bytes)
    host.run(0.01)
    assert host.trend.sleep_s(host.now) == pytest.approx(sleep_s)


def test_a_host_that_wobbles_under_its_floor_stays_cheap():
    host = Host(250 * MIB)
    host.run(60, every=0.1)
    passes_before = host.passes
    for host.available in (230 * MIB, 250 * MIB) * 10:
        host.run(1, every=0.001)
    assert host.log == []
    assert host.passes - passes_before < 20 * 12


@pytest.mark.parametrize("may_end", [True, False])
def test_a_taker_is_paused_before_the_suspects_are_ranked(may_end):
    host = Host(2 * GIB)
    host.job("server", device=80 * GIB)
    culprit = host.job("trainer", may_end=may_end)

    def grow_until_the_first_ruling():
        host.fault(culprit, 10 * MIB)
        return bool(host.log)

    host.run(10, grow_until_the_first_ruling)
    assert len(host.log) == 1
    assert host.paused_at_once == ([culprit.job] if may_end else [])


def test_a_host_that_falls_back_to_where_it_was_is_not_flat():
    host = Host(600 * MIB)
    host.run(40, every=0.1)
    for host.available in (8 * GIB, 600 * MIB):
        host.run(3, every=0.1)
    assert host.trend.sleep_s(host.now) < 0.02
    host.run(31, every=0.1)
    assert host.trend.sleep_s(host.now) == 0.1


@pytest.mark.parametrize("locked", [True, False])
def test_swap_is_room_only_for_pages_that_can_go_there(locked):
    host = Host(62 * GIB, swap=16 * GIB)
    host.job("desktop", gpu=False, anonymous=3 * GIB)
    loader = host.job("loader")
    stop = host.run(35, lambda: host.fault(loader, 20 * MIB, locked))  # 68 GiB in all
    if locked:
        assert stop.verdict.victim is loader.job
        assert host.available >= host.thresholds.floor_bytes * 0.9
    else:
        assert not stop
        assert host.available == 0 < host.swap


def test_pages_that_come_back_from_swap_do_not_stop_the_load_that_the_gate_sent_them_there_for():
    host = Host(9 * GIB, swap=16 * GIB)
    loader = host.job("loader", anonymous=20 * GIB)
    host.run(1)
    assert host.allocate(loader, 7 * GIB + 900 * MIB) == Outcome.ADMIT

    def read_back():
        host.available = host.available - 10 * MIB
        host.swappable = host.swappable + 10 * MIB

    host.run(1, read_back)
    assert host.available < host.thresholds.floor_bytes
    assert host.log == []


@pytest.mark.parametrize(("stall_share", "stopped"), [(0.5, False), (0.95, True)])
def test_a_load_that_is_going_to_swap_may_stall_the_host_but_not_halt_it(stall_share, stopped):
    host = Host(2 * GIB, swap=64 * GIB)
    loader = host.job("loader", anonymous=100 * GIB)
    host.stall_share = stall_share
    assert bool(host.run(40, lambda: host.fault(loader, 5 * MIB))) == stopped


@pytest.mark.parametrize("stages_on", [False, True])
def test_a_loader_that_has_turned_from_staging_to_the_gate_is_left_to_the_gate(stages_on):
    host = Host(12 * GIB)
    loader = host.job("loader")
    host.run(1.2, lambda: host.fault(loader, 80 * MIB))
    host.run(0.1, refused(host, loader, 256 * MIB))
    host.available = 700 * MIB  # as when the kernel refills its per-CPU lists
    assert host.victim(3, lambda: host.fault(loader, 80 * MIB * stages_on)) is None  # the kernel took as much
    assert host.paused == ([loader.job] if stages_on else [])
    assert host.available > host.thresholds.floor_bytes - 80 * MIB


def test_a_buffer_that_follows_a_large_call_and_ends_above_the_floor_is_left_alone():
    host = Host(4 * GIB + 1040 * MIB)
    server = host.job("server")
    host.run(5)
    assert host.allocate(server, 4 * GIB) == Outcome.ADMIT
    host.run(0.02)
    host.run(0.05, lambda: host.fault(server, 60 * MIB))
    host.run(3)
    assert host.available == 740 * MIB
    assert host.log == []


def test_small_calls_through_the_gate_do_not_hide_a_runaways_speed():
    host = Host(12 * GIB)
    trainer = host.job("trainer")
    leaker = host.child(trainer, "loader")
    sizes = itertools.cycle((2 * MIB, 0))

    def step():
        host.fault(leaker, 80 * MIB)
        trainer.gpu.account = trainer.gpu.account._replace(device=next(sizes))

    assert host.run(10, step)
    assert host.available > host.thresholds.floor_bytes + 4 * 80 * MIB
