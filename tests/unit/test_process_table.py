"""The table of processes, over a made-up /proc."""

import contextlib
import os

from watchdogd.base import proc
from watchdogd.host.sensors.table import ProcessTable


def test_a_fork_that_has_its_pid_before_proc_shows_it_is_found_once_it_is_done(monkeypatch):
    own = proc.stat(os.getpid())
    shown = set()
    newest = 100
    monkeypatch.setattr(proc, "pids", lambda: sorted(shown))
    monkeypatch.setattr(proc, "stat", lambda pid: own._replace(pid=pid, ppid=0) if pid in shown else None)
    monkeypatch.setattr(os, "pread", lambda *_: f"0.00 0.00 0.00 1/{len(shown)} {newest}\n".encode())

    with contextlib.closing(ProcessTable()) as table:
        newest = 102
        shown.add(102)
        assert [process.pid for process in table.refresh()] == [102]
        assert table.refresh() == []
        shown.add(101)
        assert [process.pid for process in table.refresh()] == [101]
        assert not table.behind


def test_cpu_time_is_read_finer_than_a_tick():
    readings = {proc.cpu_seconds(os.getpid()) for _ in range(20)}
    assert len(readings) == 20
