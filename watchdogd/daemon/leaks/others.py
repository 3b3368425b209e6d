"""Measures the processes of a job that began during the watch, or were too many to probe."""

from collections.abc import Container, Mapping

from watchdogd.base import proc
from watchdogd.daemon.leaks.balance_rules import balance, measure
from watchdogd.daemon.leaks.floor_rules import Account
from watchdogd.daemon.leaks.messages import GpuFigures
from watchdogd.daemon.leaks.result import ProcessBooks
from watchdogd.evidence.leaks import Memory


class Others:
    """They have one account together, in which workers that come and go cancel out, and those that pile up do not."""

    def __init__(self) -> None:
        self._accounts: dict[Memory, Account] = {}
        self._inherited: dict[int, int] = {}  # what each fork had from its parent
        self._host: dict[int, int] = {}
        self._on_gpu: dict[int, int] = {}
        self._largest_pid = 0

    def sample(self, now: float, figures: Mapping[int, GpuFigures | None], probed: Container[int]) -> None:
        """Measure them. One that has been `probed` since stays at what it had then, and has its own books."""
        self._inherited = {pid: size for pid, size in self._inherited.items() if pid in figures}
        host = {}
        on_gpu = {}
        for pid, gpu in figures.items():
            stat = proc.stat(pid)
            usage = proc.usage(pid)
            if not stat or not usage:
                continue
            if pid in probed:
                host[pid] = self._host.get(pid, 0)
                on_gpu[pid] = self._on_gpu.get(pid, 0)
                continue
            gpu = gpu or GpuFigures()
            on_gpu[pid] = gpu.bytes
            host[pid] = usage.anonymous + usage.swapped - gpu.in_anonymous
            if stat.forked:
                host[pid] = max(0, host[pid] - self._inherited.setdefault(pid, host[pid]))
        self._host = host
        self._on_gpu = on_gpu
        self._largest_pid = max(host, key=lambda pid: host[pid] + on_gpu[pid], default=0)
        levels: dict[Memory, int] = {"gpu": sum(on_gpu.values()), "host": sum(host.values())}
        for memory, level in levels.items():
            self._accounts.setdefault(memory, Account(now, level)).record(now, level)

    def books(self, now: float) -> list[ProcessBooks]:
        if not self._largest_pid:
            return []
        books = [balance(memory, measure([account], now), {}) for memory, account in self._accounts.items()]
        return [ProcessBooks(self._largest_pid, books)]
