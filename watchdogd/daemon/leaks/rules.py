"""Which allocations stay alive, and whether that is a leak.

A loop's own memory comes and goes, so only a line's floor counts: the bytes that it has not given back since.
The line leaks if its floor rises in each of three successive fifths of the watch, by more blocks or by ever larger
ones, and not merely as older blocks are freed. So neither a load that ends nor a full cache that turns over is a leak.
"""

import itertools
import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

TICKS = 60  # a watch of any length is sampled this many times
# Shares of the watch. Before the first mark the loop is still freeing what it had. After the last, what it makes
# may be about to go.
_MARKS = (0.1, 0.3, 0.5, 0.7)
_KEPT_FROM = 0.85  # what stays alive from this share of the watch on is reported as kept
_GAIN_PER_REPLACED = 2  # a gain must be this many times the older memory that was freed, or it is only turnover
K = TypeVar("K", bound=Hashable)


class Tick(NamedTuple):
    """What a stack or a line held during one tick."""

    low: int = 0  # the fewest bytes that were alive
    blocks: int = 0  # how many blocks those were
    largest: int = 0  # of the blocks that were allocated
    replaced: int = 0  # bytes from before the watch that were freed, and that these seem to stand in for


@dataclass(slots=True, eq=False)
class Holder:
    """The blocks that one stack has allocated."""

    ticks: list[Tick] = field(default_factory=list)
    live: int = 0  # bytes
    blocks: int = 0
    # The figures of the tick that is under way:
    low: int = 0
    low_blocks: int = 0
    largest: int = 0
    replaced: int = 0

    def add(self, size: int) -> None:
        self.live += size
        self.blocks += 1
        self.largest = max(self.largest, size)

    def remove(self, size: int) -> None:
        self.live -= size
        self.blocks -= 1
        if self.live < self.low:
            self.low = self.live
            self.low_blocks = self.blocks

    def end_tick(self) -> None:
        self.ticks.append(Tick(self.low, self.low_blocks, self.largest, self.replaced))
        self.low = self.live
        self.low_blocks = self.blocks
        self.largest = 0
        self.replaced = 0


class Tally:
    """Follows every allocation of a watch. A block is a tensor in torch's pool, or a range from the driver."""

    def __init__(self) -> None:
        self.holders: list[Holder] = []
        self.ticks = 0
        self.tensors = 0
        self.driver_calls = 0
        self.unknown = self.new_holder()  # for blocks whose stack was not read
        self._tensors: dict[int, tuple[Holder, int]] = {}  # with their sizes, by address
        self._ranges: dict[int, tuple[Holder, int]] = {}
        self._new_ranges: dict[int, None] = {}  # those since the last tensor, which may yet prove to be torch's pool
        self._last_of_size: dict[int, Holder] = {}
        self._last_range = (self.unknown, 0)

    def new_holder(self) -> Holder:
        holder = Holder([Tick()] * self.ticks)
        self.holders.append(holder)
        return holder

    def allocated(self, address: int, size: int, is_tensor: bool, holder: Holder) -> None:
        table = self._tensors if is_tensor else self._ranges
        if address in table:  # its free was missed
            self.freed(address, 0, is_tensor)
        if is_tensor:
            self.tensors += 1
            if self._new_ranges:
                self._forget_pool(address, size)
        else:
            self.driver_calls += 1
            self._new_ranges[address] = None
            self._last_range = (holder, size)
        table[address] = (holder, size)
        self._last_of_size[size] = holder
        holder.add(size)

    def freed(self, address: int, size: int, is_tensor: bool) -> None:
        """Record a free. The size is 0 where the call does not give it."""
        table = self._tensors if is_tensor else self._ranges
        if address not in table:
            self._freed_older_block(size)
            return
        end = address + max(size, 1)
        while address < end and address in table:  # one unmapping can cover several ranges
            holder, length = table.pop(address)
            holder.remove(length)
            if is_tensor:
                break
            address += length

    def tick(self) -> None:
        self.ticks += 1
        for holder in self.holders:
            holder.end_tick()

    def ticks_to_peak(self) -> int:
        """Count the ticks until most was held. A process frees everything as it ends, which says nothing of a leak."""
        totals = []
        for index in range(self.ticks):
            totals.append(sum(holder.ticks[index].low for holder in self.holders))
        return totals.index(max(totals)) + 1 if totals else 0

    def _freed_older_block(self, size: int) -> None:
        """Credit a block from before the watch to the stack that seems to be replacing it: the last with that size."""
        if size:
            holder = self._last_of_size.get(size, self.unknown)
        else:
            holder, size = self._last_range
        holder.replaced += size

    def _forget_pool(self, address: int, size: int) -> None:
        """Stop counting the new ranges in which this tensor lies. They were only torch's pool growing."""
        for start in self._new_ranges.keys() & self._ranges.keys():
            _, length = self._ranges[start]
            if start < address + size and address < start + length:
                self.freed(start, 0, is_tensor=False)
                self._ranges[start] = (Holder(), length)  # kept, so that its free is not taken for an older block's
                self._last_range = (self.unknown, 0)
                self.driver_calls -= 1
        self._new_ranges.clear()


def kept(holder: Holder, ticks: int) -> Tick:
    """Return the stack's floor near the end of a watch of this many ticks."""
    return min(holder.ticks[int(ticks * _KEPT_FROM) : ticks], default=Tick())


def growth_per_tick(sites: Mapping[K, Sequence[Holder]], ticks: int) -> dict[K, float]:
    """Find the sites that leak, and the bytes that each gains in a tick. A site is the stacks of one line."""
    marks = [math.ceil(ticks * mark) for mark in _MARKS]
    if len(set(marks)) < len(marks):
        return {}  # the watch was too short
    gains = {}
    unmatched_bytes = 0  # freed from before the watch, beyond what the same site gained
    for site, holders in sites.items():
        columns = zip(*(holder.ticks[:ticks] for holder in holders), strict=True)
        series = [_combine(column) for column in columns]
        gain = _floor_gain(series, marks)
        replaced = _steadily_replaced(series, marks)
        unmatched_bytes += max(0, replaced - gain)
        if gain > _GAIN_PER_REPLACED * replaced:
            gains[site] = gain - replaced
    if sum(gains.values()) <= _GAIN_PER_REPLACED * unmatched_bytes:
        return {}  # a buffer of mixed sizes that is turning over
    return {site: gain / (marks[-1] - marks[0]) for site, gain in gains.items()}


def _floor_gain(series: Sequence[Tick], marks: Sequence[int]) -> int:
    """Return how far the floor rose from the first mark to the last, or 0 unless it rose as a leak's does."""
    floors = [min(series[mark:]) for mark in marks]
    if any(later.low <= earlier.low for earlier, later in itertools.pairwise(floors)):
        return 0
    first = floors[0]
    last = floors[-1]
    # Batches of random length may rise a few times by chance, but gain neither in number nor past all earlier ones.
    gains_blocks = last.blocks - first.blocks >= len(marks) - 1
    largest_early_block = max(tick.largest for tick in series[: marks[1]])
    blocks_grow = last.low > last.blocks * largest_early_block
    return last.low - first.low if gains_blocks or blocks_grow else 0


def _steadily_replaced(series: Sequence[Tick], marks: Sequence[int]) -> int:
    """Estimate the older bytes that turned over, by the part of the watch with fewest, so that one free is none."""
    parts = []
    for start, end in itertools.pairwise(marks):
        parts.append(sum(tick.replaced for tick in series[start:end]))
    return len(parts) * min(parts)


def _combine(ticks: Iterable[Tick]) -> Tick:
    """Add up one tick of several stacks."""
    low, blocks, largest, replaced = zip(*ticks, strict=True)
    return Tick(sum(low), sum(blocks), max(largest), sum(replaced))
