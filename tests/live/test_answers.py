"""A job that asks the driver how much memory there is gets its own room. The GPU is simulated."""

import os
import signal

import pytest

from tests.live.programs import program
from tests.live.rig import SPARK_BYTES, wait_for
from watchdogd.base.units import GIB, MIB
from watchdogd.daemon.tracer.messages import LEASE_S

OUT_OF_MEMORY = 2
ROOM = 99 * GIB - 192 * MIB  # of a host with 100 GiB available: less the reserve, and the margin of a job that grows
ASK = "cuda.memory_info()"
TOTAL = "cuda.get('cuDeviceTotalMem_v2', 0)"
LIMIT = '[[limit]]\nuser = "*"\nsize = "60GiB"\n'


def test_free_counts_the_page_cache_and_leaves_out_the_reserve_and_cma_and_all_of_it_can_be_had(rig):
    rig.simulate(host_cache=80 * GIB, host_cma=4 * GIB)
    worker = rig.worker()
    assert worker.run(ASK) == [20 * GIB, SPARK_BYTES]
    rig.start()
    free, total = worker.run(ASK)
    assert (free, total, worker.run(TOTAL)) == (rig.status()["room"]["bytes"], SPARK_BYTES, SPARK_BYTES)
    assert 90 * GIB < free <= ROOM - 4 * GIB
    assert worker.run(f"code_of(cuda.alloc, {free} + GIB // 2), code_of(cuda.alloc, {free})") == [OUT_OF_MEMORY, 0]
    assert worker.run(ASK)[0] == 0


def test_under_a_limit_the_total_is_the_limit_from_the_first_call_and_free_is_what_its_sharers_leave(rig):
    rig.start(config=LIMIT)
    first = rig.worker()
    assert first.run(f"{TOTAL}, {ASK}") == [60 * GIB, [60 * GIB, 60 * GIB]]
    first.run("block = cuda.alloc(25 * GIB)")
    second = rig.worker()
    assert second.run(ASK) == [35 * GIB, 60 * GIB]
    first.run("cuda.free(block)")
    assert second.run(ASK) == [60 * GIB, 60 * GIB]
    rig.gpu.take(70 * GIB)
    assert second.run(ASK) == [ROOM - 70 * GIB, 60 * GIB]
    assert rig.status()["gate"]["held"] == 0 and rig.process(second.pid)["calls"]["calls"] <= 1


def test_the_total_is_never_more_than_the_hardware_has(rig):
    rig.start("--process-limit=500G")
    assert rig.worker().run(f"{TOTAL}, {ASK}") == [SPARK_BYTES, [ROOM, SPARK_BYTES]]


@pytest.mark.parametrize(("limit", "seen"), [("200G", [70 * GIB, 80 * GIB]), ("30G", [20 * GIB, 30 * GIB])])
def test_on_a_discrete_gpu_only_a_limit_lowers_the_drivers_answer(rig, limit, seen):
    rig.simulate(model="discrete")
    rig.start(f"--process-limit={limit}")
    assert rig.worker().run(f"cuda.alloc(10 * GIB); {ASK}") == seen


def test_a_null_pointer_and_an_error_are_left_alone(rig):
    rig.start(config=LIMIT)
    worker = rig.worker()
    worker.run("free, total, info = ctypes.c_size_t(7), ctypes.c_size_t(7), cuda.lib.cuMemGetInfo_v2")
    both = "ctypes.byref(free), ctypes.byref(total)"
    assert worker.run(f"cuda.fail_next(201); info({both}), free.value, total.value") == [201, 7, 7]
    assert worker.run("info(None, None), info(ctypes.byref(free), None), free.value, total.value") == [
        0,
        0,
        60 * GIB,
        7,
    ]
    assert worker.run("free.value = 7; info(None, ctypes.byref(total)), free.value, total.value") == [0, 7, 60 * GIB]


def test_a_view_rule_and_a_pause_each_leave_the_drivers_answer_and_the_limit_still_holds(rig):
    rig.start(config=LIMIT + '[[view]]\nname = "old.py"\nsees = "driver"')
    old = program(rig, "old.py")
    new = rig.worker()
    assert old.run(f"{TOTAL}, {ASK}") == [SPARK_BYTES, [100 * GIB, SPARK_BYTES]]
    assert old.run("code_of(cuda.alloc, 61 * GIB)") == OUT_OF_MEMORY
    assert new.run(TOTAL) == 60 * GIB
    assert rig.cli("pause").returncode == 0
    assert new.run(f"{TOTAL}, {ASK}") == [SPARK_BYTES, [100 * GIB, SPARK_BYTES]]


def test_an_answer_that_is_a_little_low_is_left_as_it_is(rig):
    rig.simulate(host_cache=2 * GIB)
    rig.start()
    worker = rig.worker()
    rig.known(worker.pid)
    wait_for(lambda: worker.run(ASK)[0] == 98 * GIB, "the probe to have the process's rules")
    rig.daemon.send_signal(signal.SIGSTOP)
    assert worker.run(f"[{ASK} for _ in range(100)][-1]") == [98 * GIB, SPARK_BYTES]


@pytest.mark.parametrize("stuck", ["daemon", "tracer"])
def test_with_a_stuck_daemon_or_tracer_the_drivers_answer_stands_and_is_never_written_later(rig, stuck):
    status = rig.start(config=LIMIT)
    worker = rig.worker()
    assert worker.run(TOTAL) == 60 * GIB
    pid = status["pid"] if stuck == "daemon" else status["helpers"]["tracer"]
    os.kill(pid, signal.SIGSTOP)
    ask = "total = ctypes.c_size_t(); cuda.call('cuDeviceTotalMem_v2', ctypes.byref(total), 0); total.value"
    assert worker.run(ask) == SPARK_BYTES
    rig.daemon.send_signal(signal.SIGCONT)
    wait_for(lambda: worker.run(TOTAL) == 60 * GIB, "the gate to be back", deadline_s=40 * LEASE_S)
    assert worker.run("total.value") == SPARK_BYTES


def test_many_threads_each_get_their_answer_and_none_is_stopped_or_interrupted(rig):
    rig.start(config=LIMIT)
    worker = rig.worker()
    answers = worker.run(f"""
        libc, errors, answers = ctypes.CDLL(None), [], set()
        event = ctypes.create_string_buffer(16)
        poll = libc.epoll_create1(0)
        threading.Thread(target=lambda: errors.append(libc.epoll_wait(poll, event, 1, -1)), daemon=True).start()

        def ask():
            for _ in range(50):
                answers.add({ASK})
                os.kill(os.getpid(), signal.SIGWINCH)  # ignored, unless the main thread is being traced

        threads = [threading.Thread(target=ask) for _ in range(7)]
        [thread.start() for thread in threads]
        ask()
        [thread.join() for thread in threads]
        list(answers), errors
    """)
    assert answers == [[[60 * GIB, 60 * GIB]], []]


@pytest.mark.parametrize("is_loading", [True, False], ids=["loading", "waiting for room"])
def test_room_that_the_daemon_makes_is_hidden_from_a_job_that_is_loading(rig, is_loading):
    rig.start(config='[[priority]]\nuser = "nobody"\nlevel = "low"')
    rig.gpu.take(10 * GIB)
    low = rig.worker()
    low.run("os.setuid(65534); cuda.alloc(60 * GIB)")
    wait_for(lambda: rig.process(low.pid)["uid"] == 65534)
    server = rig.worker()
    before, _ = server.run(ASK)
    if is_loading:
        server.run("weights = cuda.alloc(GIB)")
    rig.worker().run("cuda.free(cuda.alloc(50 * GIB))")
    rig.incident("stopped", low.pid, "ended")
    after, _ = server.run(ASK)
    if is_loading:
        assert before - GIB < after < before
        rig.gpu.give(10 * GIB)
        assert server.run(ASK)[0] == pytest.approx(before + 9 * GIB, abs=64 * MIB)
    else:
        assert after == ROOM - 10 * GIB
