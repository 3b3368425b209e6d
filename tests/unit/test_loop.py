"""The loop, its coroutines and its threads, with real descriptors and children."""

import errno
import math
import os
import socket
import threading
import time

import pytest

from watchdogd.base.loop import Future
from watchdogd.base.workers import Busy, Workers
from watchdogd.daemon.tracer.link import TracerLink
from watchdogd.host.sensors.poller import Poller


def run(loop, future):
    async def main():
        assert await loop.within(30, future)
        return future.result()

    return loop.run(main())


def test_an_event_for_a_closed_descriptor_does_not_reach_the_next_owner_of_its_number(loop):
    first, second, woken = os.eventfd(1), os.eventfd(1), []

    def replace_the_other(own, other):
        for fd in (own, other):
            loop.unwatch(fd)
        os.dup2(silent := os.eventfd(0), other)
        os.close(silent)
        loop.watch(other, lambda: woken.append(other))

    loop.watch(first, lambda: replace_the_other(first, second))
    loop.watch(second, lambda: replace_the_other(second, first))
    run(loop, loop.sleep(0.05))
    assert not woken
    for fd in (first, second):
        os.eventfd_write(fd, 1)
    run(loop, loop.sleep(0))
    assert len(set(woken)) == 1  # its own event does
    os.close(first), os.close(second)


def test_a_threads_error_reaches_the_coroutine_that_waits_and_unwinds_it(loop):
    steps = []

    async def story():
        try:
            steps.append(await Workers(loop, "test").run(lambda: 7))
            await Workers(loop, "test").run(lambda: 1 / 0)
        finally:
            steps.append("undone")

    with pytest.raises(ZeroDivisionError):
        loop.run(story())
    assert steps == [7, "undone"]


def test_an_error_that_nobody_waits_for_is_logged_and_the_loop_runs_on(loop, caplog):
    async def story():
        await loop.sleep(0)
        raise KeyError("lost")

    loop.spawn(story())
    run(loop, loop.sleep(0.01))
    assert [record.exc_info[0] for record in caplog.records] == [KeyError]


def test_a_wait_that_times_out_leaves_the_work_running(loop):
    late = Future()
    assert not loop.run(loop.within(0.01, late))
    loop.later(0, lambda: late.set("result"))
    assert run(loop, late) == "result"


def test_a_full_pool_says_so_at_once(loop):
    release, pool = threading.Event(), Workers(loop, "test", backlog=1)
    with pytest.raises(Busy):
        for _ in range(3):
            pool.submit(release.wait)
            pool.run(int)
    release.set()
    pool.drain(30)


def test_a_reading_that_raises_is_asked_for_again(loop):
    poller = Poller(loop, "test", lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        loop.run(poller.ask())
    assert poller.is_due(time.monotonic(), 0) and not poller.stale(math.inf)


def test_a_tracer_that_could_not_get_its_channel_is_started_again(loop, monkeypatch):
    failures, socketpair = [MemoryError(), OSError(errno.EMFILE, "Too many open files")], socket.socketpair

    def failing_once(**options):
        if failures:
            raise failures.pop()
        return socketpair(**options)

    monkeypatch.setattr(socket, "socketpair", failing_once)
    helper = TracerLink(loop, None)
    loop.run(loop.until(lambda: helper.ready, time.monotonic() + 30, 0.01))
    assert helper.ready and not failures
    helper.close()
