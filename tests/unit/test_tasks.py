"""Coroutines and worker threads on asyncio, with real threads and children."""

import asyncio
import errno
import functools
import math
import socket
import subprocess
import sys
import threading
import time

import pytest

from watchdogd.base import tasks
from watchdogd.base.workers import Busy, Workers
from watchdogd.daemon.tracer.link import TracerLink
from watchdogd.host.sensors.poller import Poller


def on_a_loop(test):
    @functools.wraps(test)
    def run(**fixtures):
        asyncio.run(test(**fixtures))

    return run


@on_a_loop
async def test_a_spawned_coroutine_runs_at_once_as_far_as_its_first_wait():
    steps = []
    latch = tasks.Latch()

    async def story(name):
        steps.append(f"{name} began")
        await latch
        await asyncio.sleep(0)
        return name

    both = [tasks.spawn(story("first")), tasks.spawn(story("second"))]
    assert steps == ["first began", "second began"]
    latch.set()
    latch.set()
    assert await asyncio.gather(*both) == ["first", "second"]


@on_a_loop
async def test_a_threads_error_reaches_the_coroutine_that_waits_and_unwinds_it():
    steps = []

    async def story():
        try:
            await Workers("test").run(lambda: 1 / 0)
        finally:
            steps.append("undone")

    with pytest.raises(ZeroDivisionError):
        await tasks.spawn(story())
    assert steps == ["undone"]


@pytest.mark.parametrize("waits_first", [False, True])
@on_a_loop
async def test_an_error_that_nobody_waits_for_is_logged_and_the_loop_runs_on(caplog, waits_first):
    async def story():
        if waits_first:
            await asyncio.sleep(0)
        raise KeyError("lost")

    tasks.spawn(story())
    await tasks.until(lambda: caplog.records, time.monotonic() + 30, 0.001)
    assert [record.exc_info[0] for record in caplog.records] == [KeyError]


@on_a_loop
async def test_a_wait_that_times_out_leaves_the_work_running():
    release = threading.Event()
    late = Workers("test").run(release.wait)
    assert not await tasks.within(0.01, late)
    release.set()
    assert await tasks.within(math.inf, late)
    assert late.result() is True


@on_a_loop
async def test_a_full_pool_says_so_at_once():
    release = threading.Event()
    pool = Workers("test", backlog=1)
    with pytest.raises(Busy):
        for _ in range(3):
            pool.submit(release.wait)
            pool.run(int)
    release.set()
    pool.drain(30)


@on_a_loop
async def test_a_reading_that_raises_is_asked_for_again():
    poller = Poller("test", lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        await poller.ask()
    assert poller.may_ask()
    assert not poller.stale(math.inf)


@on_a_loop
async def test_a_tracer_that_could_not_get_its_channel_is_started_again(monkeypatch):
    failures = [MemoryError(), OSError(errno.EMFILE, "Too many open files")]
    socketpair = socket.socketpair

    def failing_at_first(**options):
        if failures:
            raise failures.pop()
        return socketpair(**options)

    monkeypatch.setattr(socket, "socketpair", failing_at_first)
    link = TracerLink(None)
    await tasks.until(lambda: link.ready, time.monotonic() + 30, 0.01)
    assert link.ready
    assert not failures
    link.close()


def test_a_signal_arrives_behind_a_thousand_callbacks_from_other_threads():
    program = """if True:
        import asyncio, os, signal
        from watchdogd.base import tasks

        async def main():
            arrived = tasks.Latch()
            tasks.handle_signals({signal.SIGHUP: arrived.set})
            for _ in range(1000):
                asyncio.get_running_loop().call_soon_threadsafe(int)
            os.kill(os.getpid(), signal.SIGHUP)
            print(await tasks.within(30, arrived))

        asyncio.run(main())
    """
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "True\n"
