"""Which process's line a collection gives."""

import subprocess
import sys
import time

import pytest

from watchdogd.base import proc
from watchdogd.daemon.incidents.collect import stacks
from watchdogd.daemon.incidents.collect.collection import Collection, Depth, Target
from watchdogd.daemon.incidents.store import Store
from watchdogd.evidence.incidents import Incident


@pytest.fixture
def pair(monkeypatch):
    """Start two processes, each of which seems to be at the line whose number is its PID."""

    def python_stacks(pid, *_):
        return f'Thread 0x1 (most recent call first):\n  File "/srv/job.py", line {pid} in main\n'

    monkeypatch.setattr(stacks, "python_stacks", python_stacks)
    command = [sys.executable, "-S", "-c", "import sys; sys.stdin.read()"]
    with (
        subprocess.Popen(command, stdin=subprocess.PIPE) as first,
        subprocess.Popen(command, stdin=subprocess.PIPE) as second,
    ):
        yield first, second


@pytest.mark.parametrize("first_has_ended", [True, False])
def test_another_process_gives_the_line_only_when_the_first_has_none(tmp_path, pair, first_has_ended):
    first, second = pair
    targets = [Target(proc.stat(process.pid)) for process in pair]
    if first_has_ended:
        first.kill()
        first.wait()
    incident = Incident(id="1", kind="stopped", time=0, summary="", uid=0, pid=first.pid)
    collection = Collection(Store(tmp_path, 1, 1), incident, 0, lambda *_: False)

    line = collection.gather(targets, Depth.OUTSIDE, time.monotonic() + 60)

    if first_has_ended:
        assert line is None
        assert collection.other_line.pid == second.pid
        assert collection.other_line.line.line == second.pid
    else:
        assert line.line == first.pid
        assert collection.other_line is None
