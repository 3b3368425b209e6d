"""Asking all hosts side by side, once or again and again. No host waits for another."""

import asyncio
import signal
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, TypeVar

from watchdogd.commands.fleet.host import Host, Question
from watchdogd.commands.fleet.reports import Report

# Each login is a line in the host's log, and with a wrong key a step towards a ban.
_LONGEST_RETRY_S = 60.0
_Result = TypeVar("_Result")


def once(names: Sequence[str], question: Question) -> list[Report]:
    hosts = [Host(name, question) for name in names]
    return _run(hosts, [host.ask() for host in hosts])


def watch(names: Sequence[str], question: Question, interval_s: float, show: Callable[[list[Report]], None]) -> None:
    """Shows the latest of each host after every interval, until a signal ends it."""
    hosts = [Host(name, question) for name in names]
    latest = [Report(name, "waiting") for name in names]

    async def follow(index: int) -> None:
        pause_s = interval_s
        while True:
            latest[index] = await hosts[index].ask()
            backed_off_s = max(interval_s, min(2 * pause_s, _LONGEST_RETRY_S))
            pause_s = interval_s if hosts[index].connected else backed_off_s
            await asyncio.sleep(pause_s)

    async def present() -> None:
        while True:
            show(latest)
            # The first answers should not wait for a long interval.
            waiting = any(report.state == "waiting" for report in latest)
            await asyncio.sleep(min(interval_s, 1) if waiting else interval_s)

    _run(hosts, [*map(follow, range(len(hosts))), present()])


def _run(hosts: list[Host], work: list[Coroutine[Any, Any, _Result]]) -> list[_Result]:
    """Each ssh has a session of its own, which the terminal's signals do not reach. So they are ended here."""
    received: list[int] = []

    async def main() -> list[_Result]:
        tasks = [asyncio.create_task(coroutine) for coroutine in work]
        outcome = asyncio.create_task(asyncio.wait(tasks, return_when=asyncio.FIRST_EXCEPTION))

        def stop(number: int) -> None:
            received.append(number)
            outcome.cancel()

        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) != signal.SIG_IGN:
                asyncio.get_running_loop().add_signal_handler(number, stop, number)
        try:
            done, _ = await outcome
            return [task.result() for task in tasks if task in done]
        finally:
            # Again and again: before Python 3.12, wait_for can swallow a cancellation.
            while pending := [task for task in tasks if task.cancel()]:
                await asyncio.wait(pending, timeout=0.1)
            await asyncio.gather(*(host.close() for host in hosts))

    try:
        return asyncio.run(main())
    except asyncio.CancelledError:
        raise SystemExit(128 + received[0]) from None
