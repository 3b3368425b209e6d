"""Which allocations stay alive, and whether that is a leak.

A loop's own memory comes and goes, so only the floor counts: the bytes that have not been given back since.
"""

import itertools
import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

TICKS = 60
# Before the first mark the loop is still freeing what it had. After the last, what it makes may be about to go.
_MARKS = (0.1, 0.3, 0.5, 0.7)
_KEPT_FROM = 0.85
K = TypeVar("K", bound=Hashable)


class Tick(NamedTuple):
    low: int = 0  # the fewest bytes that were alive
    blocks: int = 0  # how many blocks those were
    largest: int = 0  # of the blocks that were allocated
    replaced: int = 0  # bytes from before the watch that were freed, and that these seem to stand in for


@dataclass(slots=True, eq=False)
class Holder:
    """The blocks of one stack."""

    ticks: list[Tick] = field(default_factory=list)
    live: int = 0
    blocks: int = 0
    low: int = 0
    low_blocks: int = 0
    largest: int = 0
    replaced: int = 0


class Tally:
    def __init__(self) -> None:
        self.holders: list[Holder] = []
        self.ticks = self.tensors = self.driver_calls = 0
        self.unknown = self.new_holder()
        self._tensors: dict[int, tuple[Holder, int]] = {}
        self._ranges: dict[int, tuple[Holder, int]] = {}
        self._recent: dict[int, None] = {}  # ranges that may yet prove to be torch's pool
        self._last_of_size: dict[int, Holder] = {}
        self._last_range = (self.unknown, 0)

    def new_holder(self) -> Holder:
        self.holders.append(holder := Holder([Tick()] * self.ticks))
        return holder

    def allocated(self, address: int, size: int, is_tensor: bool, holder: Holder) -> None:
        table = self._tensors if is_tensor else self._ranges
        if address in table:  # its free was missed
            self.freed(address, 0, is_tensor)
        if not is_tensor:
            self._recent[address], self._last_range = None, (holder, size)
        elif self._recent:
            self._forget_pool(address, size)
        table[address], self._last_of_size[size] = (holder, size), holder
        holder.live, holder.blocks, holder.largest = holder.live + size, holder.blocks + 1, max(holder.largest, size)
        self.tensors += is_tensor
        self.driver_calls += not is_tensor

    def freed(self, address: int, size: int, is_tensor: bool) -> None:
        """The size is 0 where the call does not give it. One unmapping can cover several ranges."""
        table, end = self._tensors if is_tensor else self._ranges, address + max(size, 1)
        if address not in table:
            holder, size = (self._last_of_size.get(size, self.unknown), size) if size else self._last_range
            holder.replaced += size
        while address < end and address in table:
            holder, size = table.pop(address)
            holder.live, holder.blocks, address = (
                holder.live - size,
                holder.blocks - 1,
                end if is_tensor else address + size,
            )
            if holder.live < holder.low:
                holder.low, holder.low_blocks = holder.live, holder.blocks

    def _forget_pool(self, address: int, size: int) -> None:
        """A range that the next tensor lies in was only the pool growing."""
        for start in self._recent.keys() & self._ranges.keys():
            if start < address + size and address < start + (length := self._ranges[start][1]):
                self.freed(start, 0, False)
                self._ranges[start], self._last_range = (Holder(), length), (self.unknown, 0)
                self.driver_calls -= 1
        self._recent.clear()

    def tick(self) -> None:
        self.ticks += 1
        for holder in self.holders:
            holder.ticks.append(Tick(holder.low, holder.low_blocks, holder.largest, holder.replaced))
            holder.low, holder.low_blocks, holder.largest, holder.replaced = holder.live, holder.blocks, 0, 0

    def ticks_to_peak(self) -> int:
        """A process frees everything as it ends, which says nothing of what it had kept."""
        totals = [sum(holder.ticks[index].low for holder in self.holders) for index in range(self.ticks)]
        return max(range(1, self.ticks + 1), key=lambda count: (totals[count - 1], -count), default=0)


def kept(holder: Holder, ticks: int) -> Tick:
    return min(holder.ticks[int(ticks * _KEPT_FROM) : ticks], default=Tick())


def growth_per_tick(sites: Mapping[K, Sequence[Holder]], ticks: int) -> dict[K, float]:
    """Of the sites that leak: their floor rises in each part of the watch, and not as older blocks go."""
    marks = [math.ceil(ticks * mark) for mark in _MARKS]
    if len({*marks}) < len(marks):
        return {}
    gains, unmatched = {}, 0
    for site, holders in sites.items():
        series = [_sum(column) for column in zip(*(holder.ticks[:ticks] for holder in holders), strict=True)]
        floors = [min(series[mark:]) for mark in marks]
        first, last, parts = floors[0], floors[-1], list(itertools.pairwise(marks))
        replaced = len(parts) * min(sum(tick.replaced for tick in series[start:end]) for start, end in parts)
        rises = all(earlier.low < later.low for earlier, later in itertools.pairwise(floors))
        # Batches of random length may rise a few times by chance, but gain neither in number nor past all earlier ones.
        piles_up = last.blocks - first.blocks >= len(parts)
        swells = last.low > last.blocks * max(tick.largest for tick in series[: marks[1]])
        gain = last.low - first.low if rises and (piles_up or swells) else 0
        unmatched += max(0, replaced - gain)
        if gain > 2 * replaced:
            gains[site] = gain - replaced
    if sum(gains.values()) <= 2 * unmatched:  # a buffer of mixed sizes that is turning over
        return {}
    return {site: gain / (marks[-1] - marks[0]) for site, gain in gains.items()}


def _sum(ticks: Iterable[Tick]) -> Tick:
    low, blocks, largest, replaced = zip(*ticks, strict=True)
    return Tick(sum(low), sum(blocks), max(largest), sum(replaced))
