"""One process of a watched job: its probes, what they have seen, and how it has grown."""

import contextlib
import operator
import time
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import cast

from watchdogd.base import proc
from watchdogd.daemon.leaks import pace_rules
from watchdogd.daemon.leaks.balance_rules import Books, balance, measure
from watchdogd.daemon.leaks.bound_rules import Signs
from watchdogd.daemon.leaks.floor_rules import Account, FloorTrend
from watchdogd.daemon.leaks.frames import Frames
from watchdogd.daemon.leaks.layer_rules import ALWAYS_ON, LEVELS, ON_DEMAND, RANGES, Layer
from watchdogd.daemon.leaks.messages import GpuFigures
from watchdogd.daemon.leaks.meters import Mappings, ProcessMeter
from watchdogd.daemon.leaks.pace_rules import Spent
from watchdogd.daemon.leaks.pages import Pages
from watchdogd.daemon.leaks.probes import Probes
from watchdogd.daemon.leaks.program import Program
from watchdogd.daemon.leaks.python import Frame
from watchdogd.daemon.leaks.ram_files import RamFiles
from watchdogd.daemon.leaks.rules import Origin
from watchdogd.daemon.leaks.switch import Switch
from watchdogd.daemon.leaks.trace import Trace
from watchdogd.evidence.leaks import Memory

_LAST_ROUND_S = 0.3  # torch's total is taken to rest at its least of this long, while the probes are out
_SURVEY_EVERY_S = 0.2
_SURVEY_SHARE = 0.02  # of the time. A survey walks page tables, and the process cannot map memory meanwhile.
_DESCRIPTOR_COST_S = 1e-5  # what it takes the switch to look at one


class WatchedProcess:
    def __init__(self, stat: proc.Stat, program: Program, meter: ProcessMeter, probes: Probes, switch: Switch) -> None:
        """Put in the first probes."""
        self.pid = stat.pid
        self.program = program
        self.began_at = time.monotonic()
        self.has_ended = False
        self.notes = list(program.notes)
        self.pinned: set[Origin] = set()  # the stacks that ask the driver for pinned memory
        self.frames = Frames(program.image, program.interpreter)
        self.traces = {layer: Trace(layer, bool(program.libraries[layer])) for layer in Layer}
        self._is_fork = stat.forked
        self._meter = meter
        self._probes = probes
        self._switch = switch
        self._pages = Pages(meter, self.traces[Layer.PAGES].begin(self.began_at))
        self._accounts: dict[Memory, dict[Hashable, Account]] = defaultdict(dict)
        self._tensor_totals: dict[Hashable, Account] = {}  # by device
        # A page of the heap that a fork came with is a copy of its parent's, made by the line that touched it.
        self._inherited = meter.layout() if stat.forked else Mappings(0, [], {})
        self._gauges: dict[Hashable, Account] = {}  # its input and its address space, which are not memory
        self._resident_file_bytes = 0
        self._faulted_in_bytes = 0  # of mapped files, in all: a loader unmaps each shard before the next
        self._survey_at = 0.0
        self._first_cpu_times = meter.cpu_times()
        for layer in Layer:
            if layer not in ON_DEMAND:
                self._attach(layer)

    def _attach(self, layer: Layer) -> None:
        trace = self.traces[layer]
        if not trace.can_probe:
            return
        if self.program.is_rewritten(layer):
            self._give_up(layer, "the code there is not its file's")
            return
        try:
            self._switch.attach(self.pid, layer)
        except OSError as error:
            self._give_up(layer, str(error.strerror))
            return
        trace.is_on = True
        trace.begin(time.monotonic())  # only now, since a free could be missed while the probes went in

    def _give_up(self, layer: Layer, reason: str) -> None:
        self.traces[layer].can_probe = False
        if self._meter.usage():  # or else it has only ended
            self.notes.append(f"Its {layer.name.lower()} could not be probed: {reason}.")

    def record(self, layer: Layer, at: float, address: int, size: int, origin: Origin) -> None:
        """Take in an allocation, or with a size that is not positive a free."""
        tally = self.traces[layer].tally
        if not tally or at < tally.start:
            return
        if layer is Layer.PAGES:
            self._pages.touched(at, address, origin)
        elif size > 0:
            tally.allocated(at, address, size, origin)
        elif size and layer in RANGES:
            tally.unmapped(at, address, -size)
        else:
            tally.freed(at, address, -size)

    def record_tensor_total(self, at: float, device: int, total: int) -> None:
        if self.traces[Layer.TENSORS].tally:
            _record(self._tensor_totals, device, at, total)

    def sample(self, now: float, gpu: GpuFigures | None, ram_files: RamFiles) -> None:
        """Measure the process."""
        usage = self._meter.usage()
        if not usage:
            self.has_ended = True
            for layer, trace in self.traces.items():
                if trace.is_on:
                    self._detach(layer, now)
            return
        if gpu:
            _record(self._accounts["gpu"], "ledger", now, gpu.bytes)
        gpu = gpu or GpuFigures()
        _record(self._accounts["host"], "resident", now, usage.anonymous + usage.swapped - gpu.in_anonymous)
        _record(self._accounts["shared"], "resident", now, usage.shared - gpu.in_shared)
        _record(self._gauges, "mapped", now, self._meter.mapped_bytes())
        self._faulted_in_bytes += max(0, usage.file - self._resident_file_bytes)
        self._resident_file_bytes = usage.file
        if now >= self._survey_at:
            self._survey(now, ram_files)

    def _survey(self, now: float, ram_files: RamFiles) -> None:
        """Take the measures that cost more, the larger the process is."""
        began_s = time.thread_time()
        layout = self._meter.layout()
        files = []
        with contextlib.suppress(OSError):  # it has ended, or become another user's
            files = self._switch.list_open(self.pid)
            _record(self._gauges, "input", now, self._switch.count_read(self.pid) + self._faulted_in_bytes)
        unmapped_bytes = ram_files.unmapped_bytes(self.pid, files, self._meter.ram_devices, layout.file_bytes)
        _record(self._accounts["shared"], "held", now, layout.shared_bytes + unmapped_bytes)
        if self._is_fork:
            _record(self._accounts["host"], "private", now, self._meter.private_bytes())
        self._pages.survey(now, lambda address: layout.is_in_heap(address) and not self._inherited.is_in_heap(address))
        cost_s = time.thread_time() - began_s + len(files) * _DESCRIPTOR_COST_S
        self._survey_at = now + max(_SURVEY_EVERY_S, cost_s / _SURVEY_SHARE)

    def books(self, now: float) -> list[Books]:
        """Balance each kind of its memory."""
        evidence = {layer: trace.evidence(now) for layer, trace in self.traces.items()}
        accounts = {memory: list(self._accounts[memory].values()) for memory in LEVELS}

        # The tensors' total is seen only while the probes are in, and so at any point of a round. That can look like
        # growth but not like a trend, which is all that `balance` takes from it.
        handed_out = measure(self._tensor_totals.values(), now)
        evidence[Layer.TENSORS] = evidence[Layer.TENSORS]._replace(handed_out=handed_out)
        if driver := self.traces[Layer.DRIVER].tally:
            accounts["gpu"].append(driver.net)
        return [balance(memory, measure(accounts[memory], now), evidence) for memory in LEVELS]

    def signs(self, now: float) -> Signs:
        trends = {name: gauge.floor.trend(now) for name, gauge in self._gauges.items()}
        return Signs(trends.get("input", FloorTrend()), None if self._is_fork else trends.get("mapped"))

    def heap_grower(self, now: float) -> Frame | None:
        """Return the line under which malloc's heap grows fastest, if it grows steadily under any."""
        growers = [finding for finding in self._pages.heap.findings(now) if finding.bytes_per_s]
        if not growers:
            return None
        return cast(Frame, max(growers, key=lambda finding: finding.bytes_per_s).site)

    def pace(self, now: float, all_books: Sequence[Books], ends_at: float) -> None:
        """Put each layer's probes in or take them out, by what they have cost and what they are needed for."""
        counters = self._probes.counters(self.pid)
        for layer, trace in self.traces.items():
            if counters.lost[layer] > trace.lost and trace.tally and layer is not Layer.PAGES:
                self.notes.append("The job allocates faster than it could be followed, so some was not seen.")
                trace.end(now, is_whole=False)
                trace.begin(time.monotonic())
            trace.lost = counters.lost[layer]
        spent = Spent(counters.cost_s, now - self.began_at, ends_at - self.began_at, self._cpu_share())
        for books in all_books:
            for layer in books.explained_at.keys() - ALWAYS_ON:
                is_probing = self.traces[layer].is_on
                need = pace_rules.need_of(layer, books)
                should_probe = pace_rules.should_probe(need, is_probing, spent)
                if should_probe and not is_probing:
                    self._attach(layer)
                elif is_probing and not should_probe:
                    self._detach(layer, now)

    def _cpu_share(self) -> float:
        """Return how much the process has had of the CPU time that it wanted."""
        ran, waited = map(operator.sub, self._meter.cpu_times(), self._first_cpu_times)
        return ran / (ran + waited) if ran > 0 else 1

    def _detach(self, layer: Layer, now: float) -> None:
        trace = self.traces[layer]
        self._switch.detach(self.pid, layer)
        trace.is_on = False
        trace.end(now)
        self._probes.forget_samples(self.pid, layer)
        if layer is Layer.TENSORS:
            for total in self._tensor_totals.values():
                total.record(now, total.floor.at(now - _LAST_ROUND_S))


def _record(accounts: dict[Hashable, Account], name: Hashable, now: float, level: int) -> None:
    if name in accounts:
        accounts[name].record(now, level)
    else:
        accounts[name] = Account(now, level)
