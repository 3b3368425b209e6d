"""What `leaks` prints around its result."""

import argparse
import sys
import threading

import msgspec
import pytest

from watchdogd.base.units import MIB
from watchdogd.commands import leaks
from watchdogd.config import Config
from watchdogd.evidence.incidents import Line
from watchdogd.evidence.leaks import Balance, Site, Stack, Watch

GROWTH = Balance(memory="host", pid=1, grown_bytes=5 * MIB, growth_bytes_per_s=MIB, unexplained_bytes=0)


def watch_with(**fields):
    return Watch(pid=1, pids=[1], seconds=10, rounds=40, tensors=0, driver_calls=0, **fields)


@pytest.mark.parametrize("is_terminal", [True, False])
def test_a_terminal_is_shown_the_start_and_then_the_result_so_far(monkeypatch, capsys, is_terminal):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    answers = [None, watch_with(books=[GROWTH]), None]
    all_given = threading.Event()

    def progress(_):
        if answers:
            return answers.pop(0)
        return all_given.set()

    leaks._with_progress(all_given.wait, progress, 0.001)
    lines = capsys.readouterr().err.split("\r\033[K")
    if is_terminal:
        assert lines[1] == "Starting the watch: loading its probes."
        assert set(lines[2:-1]) == {"Watching: 10 s, 40 rounds, host memory +5.0 MiB. Ctrl-C ends it."}
        assert lines[-1] == ""
    else:
        assert lines == [""]


@pytest.mark.parametrize("is_leak", [True, False])
def test_a_flame_graph_is_offered_only_below_lines(monkeypatch, capsys, is_leak):
    line = Line("train.py", 1, "step")
    site = Site(line, 1, MIB if is_leak else 0, [Stack(MIB, [0], 0)])
    watch = watch_with(books=[GROWTH] if is_leak else [], sites=[site], frames=[line])
    monkeypatch.setattr(leaks, "ask", lambda *_: {"watch": msgspec.to_builtins(watch), "id": "7"})
    leaks.run(argparse.Namespace(pid=1, span=None, json=False), Config())
    assert ("flame graph" in capsys.readouterr().err) == is_leak


@pytest.mark.parametrize(("span", "cause"), [("0.1s", "at least 1s"), ("1h", "limit of 120s")])
def test_a_watch_that_is_too_short_or_too_long_is_refused(capsys, span, cause):
    parser = argparse.ArgumentParser()
    leaks.add_arguments(parser)
    with pytest.raises(SystemExit, match="2"):
        parser.parse_args(["1", f"--for={span}"])
    assert cause in capsys.readouterr().err
