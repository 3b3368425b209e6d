"""Ask all hosts side by side, once or again and again. No host waits for another."""

import asyncio
import signal
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, TypeVar

from watchdogd.commands.fleet.host import Question, RemoteHost
from watchdogd.commands.fleet.reports import HostReport

# Each login is a line in the host's log, and with a wrong key a step towards a ban.
_LONGEST_RETRY_S = 60.0
_FIRST_ANSWERS_S = 1.0  # between updates while a host has yet to answer, however long the interval
_CANCEL_AGAIN_S = 0.1
_Result = TypeVar("_Result")


def once(names: Sequence[str], question: Question) -> list[HostReport]:
    hosts = [RemoteHost(name, question) for name in names]
    return _run(hosts, [host.ask() for host in hosts])


def watch(
    names: Sequence[str], question: Question, interval_s: float, show: Callable[[list[HostReport]], None]
) -> None:
    """Show the latest report of each host after every interval, until a signal ends it."""
    hosts = [RemoteHost(name, question) for name in names]
    latest = [HostReport(name, "waiting") for name in names]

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
            if any(report.state == "waiting" for report in latest):
                await asyncio.sleep(min(interval_s, _FIRST_ANSWERS_S))
            else:
                await asyncio.sleep(interval_s)

    followers = [follow(index) for index in range(len(hosts))]
    _run(hosts, [*followers, present()])


def _run(hosts: list[RemoteHost], work: list[Coroutine[Any, Any, _Result]]) -> list[_Result]:
    """Run coroutines side by side until all end, one fails or a signal comes, and then close every connection.

    Each ssh has a session of its own, which the terminal's signals do not reach, so it must be ended here.
    """
    received: list[int] = []

    async def main() -> list[_Result]:
        tasks = [asyncio.create_task(coroutine) for coroutine in work]
        outcome = asyncio.create_task(asyncio.wait(tasks, return_when=asyncio.FIRST_EXCEPTION))

        def stop(number: int) -> None:
            received.append(number)
            outcome.cancel()

        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                asyncio.get_running_loop().add_signal_handler(number, stop, number)
        try:
            done, _ = await outcome
            return [task.result() for task in tasks if task in done]
        finally:
            await _cancel(tasks)
            await asyncio.gather(*(host.close() for host in hosts))

    try:
        return asyncio.run(main())
    except asyncio.CancelledError:
        raise SystemExit(128 + received[0]) from None


async def _cancel(tasks: list[asyncio.Task[_Result]]) -> None:
    """Cancel tasks until all have ended. Once is not enough: before Python 3.12, wait_for can swallow it."""
    while not all(task.done() for task in tasks):
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks, timeout=_CANCEL_AGAIN_S)
