"""The gate under load, and failing open. `make stress` runs these at full size."""

import os
import random
import signal
import time

import pytest

from tests.live.rig import state_of, wait_for
from tests.live.test_ledger import MODEL, kinds

FULL = bool(os.environ.get("GPU_WATCHDOGD_FULL"))
PROCESSES = THREADS = 8
RUNS_ON_WITHIN_S = 5

pytestmark = [pytest.mark.timeout(900), pytest.mark.alone]


def crowd(rig, model="gb10"):
    rig.simulate(model=model)
    rig.start("--process-limit=60GiB")
    workers = [rig.worker() for _ in range(PROCESSES)]
    for index, worker in enumerate(workers):
        worker.run(f"""
            {MODEL}; from ledger_model import Glutton
            players = [Glutton(cuda, 100 * {index} + i) for i in range({THREADS})]
        """)
    return workers


def test_every_verdict_is_right_and_the_ledger_is_exact(rig):
    workers = crowd(rig)
    calls = 0
    while calls < (100_000 if FULL else 10_000):
        for worker in workers:
            worker.start("together(players, 100)")  # a call that fits and is refused raises
        expected = [worker.result() for worker in workers]
        calls = sum(process["calls"]["calls"] for process in rig.status()["processes"] if process["job"] > 1)
    verdicts = [worker.run("[sum(p.refused for p in players), sum(p.escaped for p in players)]") for worker in workers]
    refused, escaped = map(sum, zip(*verdicts, strict=True))
    print(f"{calls} calls, {refused} refused, {escaped} escaped")
    assert refused > calls / 20
    assert escaped == 0
    assert [kinds(rig, worker) for worker in workers] == expected
    assert rig.status()["gate"]["refused"] == refused
    for worker in workers:
        assert state_of(worker.pid) in "RS"
        assert rig.process(worker.pid)["in_flight_bytes"] == 0


def victims(rig, which):
    helpers = rig.status()["helpers"]
    return [{"daemon": rig.daemon.pid, **helpers}[name] for name in which.split("+")]


@pytest.mark.parametrize(
    ("number", "which"),
    [
        (signal.SIGKILL, "daemon"),
        (signal.SIGSTOP, "daemon"),
        (signal.SIGKILL, "daemon+tracer"),
        (signal.SIGSTOP, "daemon+tracer"),
        (signal.SIGKILL, "tracer"),
        (signal.SIGSTOP, "tracer"),
    ],
    ids=lambda value: getattr(value, "name", value),
)
def test_every_worker_runs_on_when_the_guard_dies_or_hangs(rig, number, which):
    moments = random.Random(f"{number}{which}")
    slowest_s = 0
    workers = crowd(rig, "discrete")  # on unified memory, such a call would rightly get its job stopped
    for worker in workers:
        worker.run("""
            def play(player):
                while not stop.is_set():
                    # While the gate is open a huge call gets through, and leaves no room for the others.
                    assert code_of(player.play, 1) in (0, 2)
                    time.sleep(0.002)
            stop = threading.Event()
            threads = [threading.Thread(target=play, args=(player,)) for player in players]
            [thread.start() for thread in threads]
        """)
    for _ in range(8 if FULL else 1):
        refused = rig.status()["gate"]["refused"]
        wait_for(lambda: rig.status()["gate"]["refused"] > refused + 100)  # noqa: B023
        pids = victims(rig, which)
        time.sleep(moments.random() * 0.3)
        for pid in pids:
            os.kill(pid, number)
        struck_at = time.monotonic()
        for worker in workers:
            # 40 moves take nearly every thread through a call that the gate would hold.
            worker.start("""
                marks = [player.made + 40 for player in players]
                while any(player.made < mark for player, mark in zip(players, marks)):
                    time.sleep(0.01)
                time.monotonic()
            """)
        slowest_s = max(slowest_s, *(worker.result() - struck_at for worker in workers))
        if number == signal.SIGSTOP:
            for pid in filter(state_of, pids):
                os.kill(pid, signal.SIGCONT)
        elif "daemon" in which:
            rig.daemon.wait()
            rig.start("--process-limit=60GiB")
    print(f"every thread had run on after {slowest_s:.1f} s")
    assert slowest_s < RUNS_ON_WITHIN_S
    for worker in workers:
        assert worker.run("alive = all(t.is_alive() for t in threads); stop.set(); [t.join() for t in threads]; alive")
