"""Keeps true the figures by which the probes judge a call without asking the daemon.

A meter stands for the host's RAM, or for one limit. The probes debit and credit it, and hold a call that would take it
past its ceiling. The daemon sets the ceilings. It also tells the probes which meters to charge: in `rules` for a
process that it knows, and in `terms` for one that is yet to start in some place or under some budget.
"""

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
from watchdogd.base.units import LARGEST_SIZE
from watchdogd.daemon.gate import limits as group_limits
from watchdogd.daemon.gate.budgets import Budgets
from watchdogd.daemon.gate.guarantees import Guarantees
from watchdogd.daemon.gate.limits import Group, limit_title
from watchdogd.daemon.gate.places import Places
from watchdogd.daemon.gate.rules import Headroom, margin_bytes
from watchdogd.daemon.mode import Mode
from watchdogd.daemon.view.forecast import is_growing
from watchdogd.daemon.view.view import HostView
from watchdogd.host.memory import room_for_call, uncharged_by_probes
from watchdogd.host.model import Process
from watchdogd.host.room import Allowance
from watchdogd.host.selectors import first_rule, is_protected, priority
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
from watchdogd.protocol.limits import PROCESS
from watchdogd.protocol.status import LimitStatus

_NO_RETURNS = Flag.NO_RETURNS.value  # a plain number, since every pass tests it and a Flag is slow
_LONGEST_CALL_S = 3.0  # all of a DGX Spark, at 45 GiB/s
_POLL_S = 0.002  # short, since a thread is held meanwhile
_HOST_SLOT = 0  # in the table of meters. In a list of meters, 0 marks the end.
# The probes wake the daemon once calls have taken the largest of these parts. The less room is left, the sooner.
_WAKE_PARTS_OF_NOISE = 2
_WAKE_PARTS_OF_WAY_TO_WARNING = 4
_WAKE_PARTS_OF_HEADROOM = 16


def _signed(value: int) -> int:
    """Read a sum of the probes' 64-bit counters, which wrap around, as a signed number."""
    return ctypes.c_int64(value).value


def _net_bytes(meter: Meter) -> int:
    return _signed(meter.debited - meter.credited)


class _MeterReading:
    """A reading of a meter's room, begun now. Calls go on while it is taken, so it gives only bounds."""

    def __init__(self, meter: Meter) -> None:
        self._meter = meter
        self._debited_before = meter.debited
        self._credited_before = meter.credited

    def set_ceiling(self, least_room: int, most_room: int) -> Headroom:
        """Set the meter's ceiling from the room that was read, moving it as little as the bounds allow."""
        meter = self._meter
        credited = meter.credited
        debited = meter.debited
        lowest = _signed(self._debited_before - credited) + least_room
        highest = _signed(debited - self._credited_before) + most_room
        ceiling = max(lowest, min(_signed(meter.ceiling), highest))
        meter.ceiling = ceiling
        net = _signed(debited - credited)
        return Headroom(ceiling - net, highest - net)


class KernelLimits:
    """Knows the host's headroom and each process's limits, and gives both to the probes."""

    def __init__(self, mode: Mode, view: HostView, ledger: Ledger, budgets: Budgets) -> None:
        self._mode = mode
        self._view = view
        self._ledger = ledger
        self._budgets = budgets
        self.guarantees = Guarantees(mode, view)
        self._shared = ledger.shared
        self._host_meter = ledger.shared.meters[_HOST_SLOT]
        self._places = Places(view, ledger)
        self._groups: dict[str, Group] = {}
        self._slots: dict[str, int] = {}  # of each group's meter
        self._written_terms: dict[bytes, bytes] = {}
        self._written_rules: dict[Process, bytes] = {}
        self._memory_maxes: dict[str, cgroups.MemoryMax | None] = {}
        self._reading_memory_maxes: asyncio.Future[None] | None = None
        self._recent_debits: collections.deque[tuple[float, int]] = collections.deque()
        self._limits_programs = False
        self._needs_names = False
        self.headroom = Headroom(0, 0)  # at the last sample
        self.configure()

    def configure(self) -> None:
        config = self._mode.config
        thresholds = self._view.thresholds
        self._limits_programs = any(limit.selector.by == "name" for limit in config.limits)
        selectors = config.selectors_by_key()
        self._needs_names = any(each.by == "name" for key in ("limit", "guarantee", "view") for each in selectors[key])
        self._ledger.set_flag(Flag.UNIFIED, thresholds.unified)
        self._ledger.set_flag(Flag.REPORT_ONLY, not self._mode.acting)
        self._ledger.set_flag(Flag.NEEDS_RULES, self._needs_placement)
        self._shared.process_limit = thresholds.process_limit_bytes
        self._shared.default_margin = margin_bytes("normal", True, thresholds)

    # The host.

    @contextlib.contextmanager
    def following_sample(self) -> Iterator[None]:
        """Set the host's meter from the sample that is taken inside this context."""
        shared = self._shared
        reading = _MeterReading(self._host_meter)
        in_flight_before = self._presumed_in_flight() if shared.flags & _NO_RETURNS else shared.host_in_flight
        yield
        level = self._view.trend.level
        thresholds = self._view.thresholds
        room = room_for_call(level) - thresholds.reserve_bytes
        in_flight = max(in_flight_before, shared.host_in_flight, 0)  # these may not have taken their pages yet
        self.headroom = reading.set_ceiling(room - in_flight, room)
        shared.wake_after = max(
            thresholds.noise_bytes // _WAKE_PARTS_OF_NOISE,
            (level.available - thresholds.warn_bytes) // _WAKE_PARTS_OF_WAY_TO_WARNING,
            min(self.headroom.bytes, thresholds.warn_bytes) // _WAKE_PARTS_OF_HEADROOM,
        )

    def read_host(self) -> Headroom:
        """Sample the host now, and return its headroom."""
        with self.following_sample():
            self._view.sample(time.monotonic())
        return self.headroom

    @property
    def host_room_bytes(self) -> int:
        """What the probe would allow now."""
        meter = self._host_meter
        return _signed(meter.ceiling - meter.debited + meter.credited)

    def _presumed_in_flight(self) -> int:
        """Sum what was debited lately. With no return probes, any of that may still be taking its pages."""
        now = time.monotonic()
        debited = self._host_meter.debited
        recent = self._recent_debits
        recent.append((now, debited))
        while len(recent) > 1 and recent[1][0] < now - _LONGEST_CALL_S:
            recent.popleft()
        _, debited_earlier = recent[0]
        return _signed(debited - debited_earlier)

    # What one process is held to.

    async def wait_for_rules(self, process: Process, deadline: float) -> None:
        """Wait until the process has rules for where it is now. Its user and cgroup are read off the loop."""
        while not self._has_rules(process):
            self._view.refresh()
            self.update(time.monotonic())
            if self._has_rules(process) or not process.gpu or time.monotonic() >= deadline:
                return
            await asyncio.sleep(_POLL_S)

    def _has_rules(self, process: Process) -> bool:
        account = self._ledger.account(process.pid)
        if not account or process not in self._written_rules:
            return False
        rules = Rules.from_buffer_copy(self._written_rules[process])
        return bool(rules.id == account.id and tuple(rules.place) == account.place)

    def margin(self, process: Process, now: float) -> int:
        """Return how many bytes before the reserve the process is refused."""
        growing = process.job is not None and is_growing(now, process.job, self._view.thresholds)
        return self.margin_if(process, growing)

    def margin_if(self, process: Process, growing: bool) -> int:
        """Return the margin that the process has while it is growing, or while it is not."""
        config = self._mode.config
        level = priority(process, config.priorities)
        # Protection takes away the margin, but does not exempt from the gate: an error is kinder than a dead host.
        if level == "normal" and config.protected and is_protected(process, config.protected):
            level = "high"
        return margin_bytes(level, growing, self._view.thresholds)

    def allowances(self, process: Process) -> list[Allowance]:
        """Return every limit on the process, with what is in use of it now."""
        found = []
        for group in self._groups.values():
            if group.is_limit and process in group.processes:
                used = self._used(group) + self._used_by_unlisted(group)
                found.append(group.allowance(used))
        process_limit = self._view.thresholds.process_limit_bytes
        if process_limit:
            alone = Group(PROCESS, process_limit, processes=[process])
            found.append(alone.allowance(self._used(alone)))
        return found

    def all_allowances(self) -> list[Allowance]:
        """Return every limit, and what the guarantees leave to whom, by the figures of the last pass."""
        groups = [group for group in self._groups.values() if group.is_limit or group.kept_bytes]
        if process_limit := self._view.thresholds.process_limit_bytes:
            groups += [Group(PROCESS, process_limit, processes=[each]) for each in self._view.tracker.gpu_processes]
        found = []
        for group in groups:
            used = group.charged_bytes + sum(map(group_limits.used_bytes, group.processes))
            found.append(group.allowance(used))
        return found

    def smallest_limit(self, process: Process) -> int:
        """Return the size of the smallest limit on the process, or LARGEST_SIZE if it has none."""
        return self._smallest_limit([group.name for group in self._groups.values() if process in group.processes])

    def sees_driver(self, process: Process) -> bool:
        """Tell whether a rule has the process see the driver's own figures in place of its room."""
        rule = first_rule(self._mode.config.views, process)
        return rule is not None and rule.sees == "driver"

    def allowances_of_child(
        self, example: Process, parent_pid: int, memory_maxes: Mapping[str, cgroups.MemoryMax | None]
    ) -> list[Allowance]:
        """Return the shared limits that a new process like the example would find, as a child of that parent."""
        groups = self._find_groups((*self._view.tracker.gpu_processes, example), memory_maxes)
        budget_names = self._budgets.names_for_child_of(parent_pid)
        own = [group for group in groups.values() if example in group.processes or group.name in budget_names]
        return [group.allowance(self._used(group)) for group in own]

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

    # Writing the limits into the kernel.

    async def learn_place(self, event: Hold) -> None:
        """Give the probes the limits of a place that they have reported."""
        await self._places.learn(event)
        if self._mode.config.cgroup_memory_max:
            await self._read_memory_maxes()
        self.update(time.monotonic())

    def update(self, now: float) -> None:
        """Bring the meters of the limits, the terms and the rules up to date."""
        is_reading = self._reading_memory_maxes is not None and not self._reading_memory_maxes.done()
        if self._mode.config.cgroup_memory_max and not is_reading:
            self._reading_memory_maxes = tasks.spawn(self._read_memory_maxes())
        self._places.forget_old(now)
        self._budgets.forget_ended()
        processes = self._processes_and_examples()
        self._groups = self._find_groups(processes) | self.guarantees.groups(processes, lambda: self.host_room_bytes)
        self._shared.host_spare = self._view.trend.level.arc + self._view.breakdown.pooled_bytes()
        limit_names: dict[Process, list[str]] = collections.defaultdict(list)
        for group in self._groups.values():
            for process in group.processes:
                limit_names[process].append(group.name)
        rooms = self._write_meters()
        self._write_terms(limit_names, rooms)
        self._write_rules(limit_names, rooms, now)

    def _write_meters(self) -> dict[str, int]:
        """Give each group a meter, while they last, and set its ceiling. Return the room on each, by name."""
        self._slots = {name: slot for name, slot in self._slots.items() if name in self._groups}
        free_slots = (slot for slot in range(_HOST_SLOT + 1, METERS) if slot not in self._slots.values())
        rooms = {}
        for group in self._groups.values():
            slot = self._slots.get(group.name) or next(free_slots, None)
            if slot:
                self._slots[group.name] = slot
                rooms[group.name] = self._set_ceiling(self._shared.meters[slot], group)
        return rooms

    def _set_ceiling(self, meter: Meter, group: Group) -> int:
        """Set the ceiling of a group's meter, and return the room under it."""
        highest = _net_bytes(meter) + group.limit_bytes
        meter.ceiling = min(_signed(meter.ceiling), highest)
        reading = _MeterReading(meter)
        left = group.limit_bytes - self._used(group)
        if _net_bytes(meter) + left > _signed(meter.ceiling):
            left -= self._used_by_unlisted(group)  # or raising the ceiling would give their bytes back
        return reading.set_ceiling(left, left).bytes

    def _write_terms(self, limit_names: Mapping[Process, list[str]], rooms: Mapping[str, int]) -> None:
        """Tell the probes which meters a new process is charged to, in each known place and under each budget."""
        names_by_key = {}
        for key, example in self._places.examples.items():
            # A probe cannot tell which program it is in, so a limit on one leaves every new process to the daemon.
            if self._knows_memory_max(example) and not self._limits_programs:
                names_by_key[key] = limit_names[example]
        for number, names in self._budgets.names_by_number().items():
            names_by_key[PLACE.pack(0, number)] = names
        terms = {}
        for key, names in names_by_key.items():
            terms[key] = TERMS.pack(True, *self._tightest_slots(names, rooms, METERS_PER_TERMS))

        table = self._ledger.maps["terms"]
        for key in self._written_terms.keys() - terms.keys():
            table.remove(key)
        for key, value in terms.items() - self._written_terms.items():
            table.put(key, value)
        self._written_terms = terms

    def _write_rules(self, limit_names: Mapping[Process, list[str]], rooms: Mapping[str, int], now: float) -> None:
        """Tell the probes the margin and the meters of each process whose limits are known."""
        earlier = self._written_rules
        self._written_rules = {}
        for process in self._view.tracker.gpu_processes:
            if not process.gpu or not self._knows_limits(process):
                continue
            account = process.gpu.account
            rules = Rules(account.id, uncharged_by_probes(process), self.margin(process, now))
            rules.place[:] = account.place
            rules.older = self._view.tracker.is_older(process)
            rules.total = self._smallest_limit(limit_names[process])
            rules.sees_driver = self.sees_driver(process)
            rules.meters[:] = self._tightest_slots(limit_names[process], rooms, METERS_PER_PROCESS)
            packed = bytes(rules)
            self._written_rules[process] = packed
            if earlier.get(process) != packed:
                self._ledger.maps["rules"].put(ID.pack(process.pid), packed)

    def _smallest_limit(self, names: list[str]) -> int:
        sizes = [self._groups[name].limit_bytes for name in names if self._groups[name].is_limit]
        return min([*sizes, self._view.thresholds.process_limit_bytes or LARGEST_SIZE])

    def _tightest_slots(self, names: list[str], rooms: Mapping[str, int], count: int) -> list[int]:
        """List `count` meters for the probes to follow, those with least room. A held call is judged against all."""
        tightest_first = sorted(rooms.keys() & names, key=lambda name: rooms[name])
        slots = sorted(self._slots[name] for name in tightest_first[:count])
        padding = [0] * (count - len(slots))
        return slots + padding

    # Who is under which limit, and how much they use.

    @property
    def _needs_placement(self) -> bool:
        config = self._mode.config
        return bool(config.limits or config.guarantees or config.views) or config.cgroup_memory_max

    def _knows_limits(self, process: Process) -> bool:
        if self._needs_names and not process.details and self._view.is_reading_details(process):
            return False
        if not self._needs_placement:
            return True
        return self._places.is_current(process) and self._knows_memory_max(process)

    def _knows_memory_max(self, process: Process) -> bool:
        if not self._mode.config.cgroup_memory_max:
            return True
        return process.placement is not None and process.placement.memory_cgroup in self._memory_maxes

    def _processes_and_examples(self) -> list[Process]:
        return [*self._view.tracker.gpu_processes, *self._places.examples.values()]

    def _find_groups(
        self, processes: Iterable[Process], fresh_maxes: Mapping[str, cgroups.MemoryMax | None] = {}
    ) -> dict[str, Group]:
        config = self._mode.config
        memory_maxes = {}
        if config.cgroup_memory_max:
            memory_maxes = {**self._memory_maxes, **fresh_maxes}
        configured = group_limits.groups(processes, config.limits, self._view.host.total, memory_maxes)
        return configured | self._budgets.groups()

    def _used(self, group: Group) -> int:
        used = group.charged_bytes
        for process in group.processes:
            self._view.tracker.recount(process)
            used += group_limits.used_bytes(process)
        return used

    def _used_by_unlisted(self, group: Group) -> int:
        """Sum what the probes charge to the group's meter for processes that are not yet known to be in it."""
        slot = self._slots.get(group.name)
        listed = {process.pid for process in group.processes if process.gpu}  # an example has none
        used = 0
        for key, value in self._ledger.maps["rules"].items():
            (pid,) = ID.unpack(key)
            if pid in listed:
                continue
            charged_slots = itertools.takewhile(bool, Rules.from_buffer_copy(value).meters)
            if slot not in charged_slots:
                continue
            account = self._ledger.account(pid)
            if account:
                used += account.counted
        return used

    async def _read_memory_maxes(self) -> None:
        paths: set[str] = set()
        for process in self._processes_and_examples():
            if process.placement:
                paths.update(proc.cgroup_and_parents(process.placement.memory_cgroup))

        def read() -> dict[str, cgroups.MemoryMax | None]:
            return {path: cgroups.memory_max(path) for path in paths}

        memory_maxes = await self._view.read_cgroups(math.inf, read)
        if memory_maxes is not None:
            self._memory_maxes = memory_maxes
