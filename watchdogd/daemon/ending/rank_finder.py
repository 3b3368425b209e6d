"""Keeps track of which ranks are connected, and finds those that go with an incident's victims."""

import math
import time
from collections.abc import Collection

from watchdogd.base import tasks
from watchdogd.config.values import PRIORITIES
from watchdogd.daemon.ending import ranks
from watchdogd.daemon.mode import Mode
from watchdogd.daemon.view.trend import RECENT_S
from watchdogd.daemon.view.view import HostView
from watchdogd.host.model import Process
from watchdogd.host.selectors import first_rule, priority
from watchdogd.host.sensors.process_groups import read_members

_READ_EVERY_S = 2.0
READ_WITHIN_S = 1.0
_STALE_AFTER_S = 10.0  # an actor may leave one run and join another


class RankFinder:
    """Reads the ranks' connections on a thread. ranks.py has the rule."""

    def __init__(self, mode: Mode, view: HostView) -> None:
        self._mode = mode
        self._view = view
        self._asked_at = -math.inf
        self._read_at = -math.inf
        self._connected: list[Process] = []

    def update(self, now: float) -> None:
        """Read ahead while the host is low and falling. An urgent stop cannot wait, and its victim's sockets close."""
        if now - self._read_at > _STALE_AFTER_S:
            self._record([])
        trend = self._view.trend
        thresholds = self._view.thresholds
        is_low = trend.level.available < thresholds.warn_bytes
        is_falling = trend.fall_since(now - RECENT_S) > thresholds.noise_bytes
        if is_low and is_falling and now - self._asked_at >= _READ_EVERY_S:
            tasks.spawn(self.read())

    async def read(self) -> None:
        """Read the connections afresh. If that is late, the last reading stands."""
        groups = ranks.lookalikes(self._view.tracker.gpu_processes)
        if not groups:
            return
        self._asked_at = time.monotonic()
        stats = [process.stat for group in groups for process in group]
        members = await self._view.read_processes(READ_WITHIN_S, lambda: read_members(stats))
        if members is not None:
            self._read_at = time.monotonic()
            self._record([run for group in groups for run in ranks.connected_runs(group, members)])

    def _record(self, runs: list[set[Process]]) -> None:
        for process in self._connected:
            process.record_connected_ranks(())
        self._connected = []
        for run in runs:
            for process in run:
                process.record_connected_ranks(run)
                self._connected.append(process)

    def going_with(self, victims: Collection[Process]) -> list[Process]:
        """List the other ranks of the victims' runs, except those that the config sets above the victims."""
        others = ranks.other_ranks(victims, self._view.tracker.gpu_processes)
        return [rank for rank in others if not all(self._stands_above(rank, victim) for victim in victims)]

    def _stands_above(self, rank: Process, victim: Process) -> bool:
        """Tell whether a rank has a higher priority than the victim, or a guarantee that the victim is not under."""
        config = self._mode.config
        guarantee = first_rule(config.guarantees, rank)
        if guarantee and guarantee != first_rule(config.guarantees, victim):
            return True
        level = PRIORITIES.index(priority(rank, config.priorities))
        return level > PRIORITIES.index(priority(victim, config.priorities))
