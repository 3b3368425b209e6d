"""Keeps the kernel's headroom, limits and per-process rules true."""

import asyncio
import collections
import contextlib
import ctypes
import itertools
import math
import time
from collections.abc import Iterable, Iterator, Mapping

from watchdogd.base import proc, tasks
from watchdogd.base.text import printable
from watchdogd.daemon.gate import limits as group_limits
from watchdogd.daemon.gate.budgets import Budgets
from watchdogd.daemon.gate.limits import Group, limit_title
from watchdogd.daemon.gate.places import Places
from watchdogd.daemon.gate.rules import Headroom, margin_bytes, settle
from watchdogd.daemon.mode import Mode
from watchdogd.daemon.view.forecast import is_growing
from watchdogd.daemon.view.view import HostView
from watchdogd.host.memory import room_for_call, uncharged_by_probes
from watchdogd.host.model import Process
from watchdogd.host.room import Allowance
from watchdogd.host.selectors import is_protected, priority
from watchdogd.host.sensors import cgroups
from watchdogd.kernel.layout import (
    ID,
    METERS,
    METERS_PER_PROCESS,
    METERS_PER_TERMS,
    PLACE,
    TERMS,
    Flag,
    Hold,
    Meter,
    Rules,
)
from watchdogd.kernel.ledger import Ledger
from watchdogd.protocol.status import LimitStatus

_NO_RETURNS = Flag.NO_RETURNS.value
_LONGEST_CALL_S = 3.0  # all of a DGX Spark, at 45 GiB/s
_LEARN_EVERY_S = 0.002


def _signed(value: int) -> int:
    return ctypes.c_int64(value).value


class _Reading:
    """A reading of a meter's room, begun now. Calls go on meanwhile, so each bound takes the counters that are safe."""

    def __init__(self, meter: Meter) -> None:
        self._meter, self._debited, self._credited = meter, meter.debited, meter.credited

    def settle(self, least: int, most: int) -> Headroom:
        """Sets the meter's ceiling from the room that was read."""
        meter = self._meter
        credited, debited = meter.credited, meter.debited
        low, high = _signed(self._debited - credited) + least, _signed(debited - self._credited) + most
        ceiling = meter.ceiling = settle(_signed(meter.ceiling), low, high)
        net = _signed(debited - credited)
        return Headroom(ceiling - net, high - net)


class KernelLimits:
    def __init__(self, mode: Mode, view: HostView, ledger: Ledger, budgets: Budgets) -> None:
        self._mode, self._view, self._ledger, self._budgets = mode, view, ledger, budgets
        self._shared, self._host = ledger.shared, ledger.shared.meters[0]
        self._places = Places(view, ledger)
        self._terms: dict[bytes, bytes] = {}
        self._slots: dict[str, int] = {}
        self._rules: dict[Process, bytes] = {}
        self._groups: dict[str, Group] = {}
        self._memory_maxes: dict[str, cgroups.MemoryMax | None] = {}
        self._reading_cgroups: asyncio.Future[None] | None = None
        self._debits: collections.deque[tuple[float, int]] = collections.deque()
        self.headroom = Headroom(0, 0)  # at the last sample
        self.configure()

    def configure(self) -> None:
        thresholds, ledger = self._view.thresholds, self._ledger
        ledger.set_flag(Flag.UNIFIED, thresholds.unified)
        ledger.set_flag(Flag.REPORT_ONLY, not self._mode.acting)
        ledger.set_flag(Flag.NEEDS_RULES, self._needs_placement)
        self._shared.process_limit = thresholds.process_limit_bytes
        self._shared.default_margin = margin_bytes("normal", True, thresholds)

    @contextlib.contextmanager
    def following_sample(self) -> Iterator[None]:
        """Sets the host's meter from the sample that is taken inside."""
        shared, reading = self._shared, _Reading(self._host)
        in_flight = self._presumed_in_flight() if shared.flags & _NO_RETURNS else shared.host_in_flight
        yield
        level, thresholds = self._view.trend.level, self._view.thresholds
        most = room_for_call(level) - thresholds.reserve_bytes
        self.headroom = reading.settle(most - max(in_flight, shared.host_in_flight, 0), most)
        to_warning, near = level.available - thresholds.warn_bytes, min(self.headroom.bytes, thresholds.warn_bytes)
        shared.wake_after = max(thresholds.noise_bytes // 2, to_warning // 4, near // 16)

    def read_host(self) -> Headroom:
        with self.following_sample():
            self._view.sample(time.monotonic())
        return self.headroom

    @property
    def host_room_bytes(self) -> int:
        """What the probe would allow now."""
        return _signed(self._host.ceiling - self._host.debited + self._host.credited)

    async def learn(self, process: Process, deadline: float) -> None:
        """Wait until the process has rules for where it is now. Its user and cgroup are read off the loop."""
        while not self._has_rules(process):
            self._view.refresh()
            self.update(time.monotonic())
            if self._has_rules(process) or not process.gpu or time.monotonic() >= deadline:
                return
            await asyncio.sleep(_LEARN_EVERY_S)

    def _has_rules(self, process: Process) -> bool:
        account = self._ledger.account(process.pid)
        if not account or process not in self._rules:
            return False
        rules = Rules.from_buffer_copy(self._rules[process])
        return bool(rules.id == account.id and tuple(rules.place) == account.place)

    async def learn_place(self, event: Hold) -> None:
        await self._places.learn(event)
        if self._mode.config.cgroup_memory_max:
            await self._read_cgroups()
        self.update(time.monotonic())

    def margin(self, process: Process, now: float) -> int:
        return self.margin_if(process, process.job is not None and is_growing(now, process.job, self._view.thresholds))

    def margin_if(self, process: Process, growing: bool) -> int:
        config, thresholds = self._mode.config, self._view.thresholds
        level = priority(process, config.priorities)
        if level == "normal" and config.protected and is_protected(process, config.protected):
            level = "high"
        return margin_bytes(level, growing, thresholds)

    def allowances(self, process: Process) -> list[Allowance]:
        groups = (group for group in self._groups.values() if process in group.processes)
        found = [Allowance(g.name, g.limit_bytes, self._used(g) + self._used_by_strangers(g)) for g in groups]
        if limit := self._view.thresholds.process_limit_bytes:
            found.append(Allowance("the process", limit, self._used(Group("", limit, processes=[process]))))
        return found

    def awaiting(self, example: Process, parent: int, maxes: Mapping[str, cgroups.MemoryMax | None]) -> list[Allowance]:
        """The shared limits that a new process like the example would find, as a child of that PID."""
        groups, budgets = (
            self._find_groups((*self._view.tracker.gpu_processes, example), maxes),
            self._budgets.over(parent),
        )
        own = (group for group in groups.values() if example in group.processes or group.name in budgets)
        return [Allowance(group.name, group.limit_bytes, self._used(group)) for group in own]

    def update(self, now: float) -> None:
        if self._mode.config.cgroup_memory_max and (not self._reading_cgroups or self._reading_cgroups.done()):
            self._reading_cgroups = tasks.spawn(self._read_cgroups())
        self._places.forget_old(now)
        self._budgets.forget_ended()
        processes, examples = self._view.tracker.gpu_processes, self._places.examples
        self._groups = self._find_groups((*processes, *examples.values()))
        self._slots = {name: slot for name, slot in self._slots.items() if name in self._groups}
        free = (slot for slot in range(1, METERS) if slot not in self._slots.values())
        rooms: dict[str, int] = {}
        names: dict[Process, list[str]] = collections.defaultdict(list)
        for group in self._groups.values():
            if slot := self._slots.get(group.name) or next(free, 0):
                self._slots[group.name], rooms[group.name] = slot, self._set_ceiling(slot, group)
            for process in group.processes:
                names[process].append(group.name)

        def tightest(among: list[str], most: int) -> list[int]:
            """The kernel follows these few. A held call is judged against them all."""
            slots = [self._slots[name] for name in sorted(rooms.keys() & among, key=rooms.__getitem__)[:most]]
            return sorted(slots) + [0] * (most - len(slots))

        waiting = {key: names[example] for key, example in examples.items() if self._knows_memory_max(example)}
        waiting |= {PLACE.pack(0, number): chain for number, chain in self._budgets.names().items()}
        self._set_terms({key: TERMS.pack(True, *tightest(among, METERS_PER_TERMS)) for key, among in waiting.items()})
        earlier, self._rules = self._rules, {}
        for process in processes:
            if process.gpu and self._knows_limits(process):
                rules = Rules(process.gpu.account.id, uncharged_by_probes(process), self.margin(process, now))
                rules.place[:] = process.gpu.account.place
                rules.older = self._view.tracker.is_older(process)
                rules.meters[:] = tightest(names[process], METERS_PER_PROCESS)
                self._rules[process] = bytes(rules)
                if earlier.get(process) != self._rules[process]:
                    self._ledger.maps["rules"].put(ID.pack(process.pid), self._rules[process])

    def _set_terms(self, terms: dict[bytes, bytes]) -> None:
        table = self._ledger.maps["terms"]
        for key in self._terms.keys() - terms.keys():
            table.remove(key)
        for key, value in terms.items() - self._terms.items():
            table.put(key, value)
        self._terms = terms

    def report(self) -> list[LimitStatus]:
        return [
            {
                "name": printable(group.name),
                "title": limit_title(group.name, group.processes[0]),
                "limit_bytes": group.limit_bytes,
                "used_bytes": self._used(group),
            }
            for group in self._find_groups(self._view.tracker.gpu_processes).values()
            if group.processes
        ]

    @property
    def _needs_placement(self) -> bool:
        return bool(self._mode.config.limits) or self._mode.config.cgroup_memory_max

    def _knows_limits(self, process: Process) -> bool:
        if not self._needs_placement:
            return True
        return self._places.is_current(process) and self._knows_memory_max(process)

    def _knows_memory_max(self, process: Process) -> bool:
        if not self._mode.config.cgroup_memory_max:
            return True
        return process.placement is not None and process.placement.memory_cgroup in self._memory_maxes

    def _find_groups(
        self, processes: Iterable[Process], fresh: Mapping[str, cgroups.MemoryMax | None] = {}
    ) -> dict[str, Group]:
        config, view = self._mode.config, self._view
        maxes = {**self._memory_maxes, **fresh} if config.cgroup_memory_max else {}
        return group_limits.groups(processes, config.limits, view.host.total, maxes) | self._budgets.groups()

    def _presumed_in_flight(self) -> int:
        """With no return probes, whatever was debited lately may still be taking its pages."""
        now, debited = time.monotonic(), self._host.debited
        self._debits.append((now, debited))
        while len(self._debits) > 1 and self._debits[1][0] < now - _LONGEST_CALL_S:
            self._debits.popleft()
        return _signed(debited - self._debits[0][1])

    def _set_ceiling(self, slot: int, group: Group) -> int:
        meter = self._shared.meters[slot]
        meter.ceiling = min(_signed(meter.ceiling), _signed(meter.debited - meter.credited) + group.limit_bytes)
        reading, left = _Reading(meter), group.limit_bytes - self._used(group)
        if _signed(meter.debited - meter.credited) + left > _signed(meter.ceiling):
            left -= self._used_by_strangers(group)  # or raising the ceiling would give their bytes back
        return reading.settle(left, left).bytes

    def _used_by_strangers(self, group: Group) -> int:
        """Sum what the probes charge to the group's meter for processes that are not yet known to be in it."""
        slot = self._slots.get(group.name)
        known = {process.pid for process in group.processes if process.gpu}  # an example has none
        used = 0
        for key, value in self._ledger.maps["rules"].items():
            (pid,) = ID.unpack(key)
            if pid in known or slot not in itertools.takewhile(bool, Rules.from_buffer_copy(value).meters):
                continue
            if account := self._ledger.account(pid):
                used += account.counted
        return used

    def _used(self, group: Group) -> int:
        for process in group.processes:
            self._view.tracker.recount(process)
        return group.charged_bytes + sum(map(group_limits.used_bytes, group.processes))

    async def _read_cgroups(self) -> None:
        places = (process.placement for process in (*self._view.tracker.gpu_processes, *self._places.examples.values()))
        paths = {path for place in places if place for path in proc.cgroup_and_parents(place.memory_cgroup)}
        maxes = await self._view.read_cgroups(math.inf, lambda: {path: cgroups.memory_max(path) for path in paths})
        if maxes is not None:
            self._memory_maxes = maxes
