"""The gate under load, and failing open. `make stress` runs these at full size."""

import itertools
import os
import random
import signal
import time

import pytest

from tests.live.rig import NO_EVIDENCE, state_of, wait_for
from tests.live.test_ledger import MODEL, kinds

FULL = bool(os.environ.get("GPU_WATCHDOGD_FULL"))
PROCESSES = THREADS = 8
RUNS_ON_WITHIN_S = 5
ROUNDS = 8 if FULL else 1
SIGNALS = (signal.SIGKILL, signal.SIGSTOP)
VICTIMS = (["daemon"], ["daemon", "tracer"], ["tracer"])
MOMENTS = random.Random(0)

pytestmark = [pytest.mark.timeout(1800), pytest.mark.alone, pytest.mark.stress]


def start(rig, config=""):
    # The daemon takes this priority by itself, but only after its imports, which a crowd would drag out.
    rig.start("--process-limit=60GiB", config=config, prefix=["nice", "-n", "-10"])


def crowd(rig):
    workers = [rig.worker() for _ in range(PROCESSES)]
    for index, worker in enumerate(workers):
        worker.run(f"""
            {MODEL}; from ledger_model import Glutton
            players = [Glutton(cuda, 100 * {index} + i) for i in range({THREADS})]
        """)
    return workers


def test_every_verdict_is_right_and_the_ledger_is_exact(rig):
    start(rig)
    workers = crowd(rig)
    calls = 0
    while calls < (100_000 if FULL else 5_000):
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


def strike(rig, number, names):
    """Signal these parts of the guard at a random moment while it is refusing calls, and return their PIDs."""
    refused = rig.status()["gate"]["refused"]
    wait_for(lambda: rig.status()["gate"]["refused"] > refused + 100, "the gate to refuse")
    parts = rig.status()["helpers"] | {"daemon": rig.daemon.pid}
    pids = [parts[name] for name in names]
    time.sleep(MOMENTS.random() * 0.3)
    for pid in pids:
        os.kill(pid, number)
    return pids


def seconds_to_run_on(workers):
    began_at = time.monotonic()
    for worker in workers:
        # 40 moves take nearly every thread through a call that the gate would hold.
        worker.start("""
            marks = [player.made + 40 for player in players]
            while any(player.made < mark for player, mark in zip(players, marks)):
                time.sleep(0.01)
            time.monotonic()
        """)
    return max(worker.result() for worker in workers) - began_at


def test_every_worker_runs_on_when_the_guard_dies_or_hangs(rig):
    config = "" if FULL else NO_EVIDENCE
    rig.simulate(model="discrete")  # on unified memory, such a call would rightly get its job stopped
    start(rig, config)
    workers = crowd(rig)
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
    for _, number, names in itertools.product(range(ROUNDS), SIGNALS, VICTIMS):
        pids = strike(rig, number, names)
        took_s = seconds_to_run_on(workers)
        print(f"{number.name} to the {' and the '.join(names)}: every thread had run on after {took_s:.1f} s")
        assert took_s < RUNS_ON_WITHIN_S
        if number == signal.SIGSTOP:
            for pid in filter(state_of, pids):
                os.kill(pid, signal.SIGCONT)
        elif "daemon" in names:
            rig.daemon.wait()
            start(rig, config)
    for worker in workers:
        assert worker.run("alive = all(t.is_alive() for t in threads); stop.set(); [t.join() for t in threads]; alive")
