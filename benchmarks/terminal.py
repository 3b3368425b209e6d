"""How often a job's first refusal sends it to the background of an interactive bash."""

import os
import signal
import sys
import time
from collections.abc import Iterator

from benchmarks.common import Row, bench_rig
from tests.live.terminal import Terminal
from tests.live.test_terminal import JOB
from watchdogd.units import GIB

_TRIES = 20


def measure() -> Iterator[Row]:
    cases = (
        ("far from any limit", 100, False),
        ("near the reserve, and so escorted", 10, False),
        ("far from any limit, under exec", 100, True),
    )
    for name, available_gib, wrapped in cases:
        with bench_rig(available=available_gib * GIB) as rig:
            rig.start()
            prefix = f"{sys.executable} -m watchdogd exec {' '.join(rig.folders)} -- " * wrapped
            lost = 0
            for _ in range(_TRIES):
                terminal = Terminal(rig)
                terminal.type(f"{prefix}{sys.executable} {rig.write('job.py', JOB)}\n")
                pid = int(terminal.expect(r"pid (\d+) \.")[1])
                time.sleep(0.2)
                terminal.type("go\n")
                lost += "Stopped" in terminal.expect(r"(?s).*code 2")[0]
                os.kill(pid, signal.SIGKILL)
                terminal.close()
            yield Row(name, f"{lost} of {_TRIES}")
