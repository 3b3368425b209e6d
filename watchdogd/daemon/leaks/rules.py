"""The bytes that each line keeps, and whether that is a leak.

A line's floor is the least that it has held since each moment, and it leaks if that rises steadily.
So neither a load that ends nor a full cache that turns over is a leak.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple

from watchdogd.daemon.leaks.floor_rules import ROUND_S, Account, Floor, FloorTrend

# How often a leak's floor must have risen. Blocks that stay alive prove it soon. Where each block replaces the last,
# batches of random length raise the floor 1.7 times on average, and this often in one watch of 2,000.
_RISES_BY_LASTING_BLOCKS = 3
_RISES_BY_LARGER_BLOCKS = 8
_RISES_TO_BE_SURE = 3  # more than those
_SIZE_CLASS_BITS = 5  # a block's size, as malloc records it, is a little more than was asked for
_MOST_BLOCKS = 200_000  # any more are not followed


@dataclass(frozen=True, eq=False)
class Origin:
    """A stack that allocates."""

    site: Hashable  # the line that answers for it, or None if the stack was not read
    frames: tuple[Hashable, ...] = ()


class Finding(NamedTuple):
    """What one line keeps."""

    site: Hashable
    kept: dict[Origin, int]  # bytes
    blocks: int
    bytes_per_s: float  # 0 unless it leaks
    is_sure: bool  # whether more rounds would add nothing


class _Holder:
    """The blocks of one line."""

    def __init__(self, start: float) -> None:
        self.floor = Floor(start)
        self.replaced = Floor(start)  # the bytes from before the tally that were freed, and that these stand in for
        self.blocks: dict[int, _Block] = {}  # by address, the oldest first


class _Block(NamedTuple):
    holder: _Holder
    origin: Origin
    size: int
    weight: int  # the bytes that this sample stands for
    born: float


class Tally:
    """Follows the blocks of one allocator in one process. A block smaller than `sample_bytes` stands for that much."""

    def __init__(self, start: float, sample_bytes: int = 0) -> None:
        self.start = start
        self.net = Account(start, 0)  # of all lines together
        self.allocations: Counter[Origin] = Counter()
        self.rounds: Counter[Origin] = Counter()  # in how many each has allocated a block that is always sampled
        self._sample_bytes = sample_bytes
        self._holders: dict[Hashable, _Holder] = {}
        self._blocks: dict[int, _Block] = {}
        self._round_ends: dict[Origin, float] = defaultdict(float)
        self._last_of_class: dict[int, _Holder] = {}
        self._last_of_magnitude: dict[int, _Holder] = {}

    def allocated(self, time: float, address: int, size: int, origin: Origin) -> None:
        if address in self._blocks:  # its free was missed
            self._remove(time, address)
        if len(self._blocks) >= _MOST_BLOCKS:
            return
        holder = self._holders.get(origin.site)
        if not holder:
            holder = self._holders[origin.site] = _Holder(self.start)
        weight = max(size, self._sample_bytes)
        self._blocks[address] = holder.blocks[address] = _Block(holder, origin, size, weight, time)
        self._change(time, holder, weight)
        self._last_of_class[_size_class(size)] = holder
        self._last_of_magnitude[size.bit_length()] = holder
        self.allocations[origin] += weight // size
        if weight == size and time >= self._round_ends[origin]:
            self._round_ends[origin] = time + ROUND_S
            self.rounds[origin] += 1

    def freed(self, time: float, address: int, size: int = 0) -> None:
        """Record a free. The size is 0 where it is not known."""
        if address in self._blocks:
            self._remove(time, address)
        else:
            self._freed_older_block(time, size)

    def unmapped(self, time: float, address: int, size: int) -> None:
        """Record the end of a range, which can cover several blocks."""
        end = address + size
        while address < end and address in self._blocks:
            address += self._remove(time, address)

    def holds(self, address: int) -> bool:
        return address in self._blocks

    def findings(self, now: float) -> list[Finding]:
        """List the lines that keep memory."""
        findings = [_judge(site, holder, now) for site, holder in self._holders.items() if site and holder.blocks]
        return [finding for finding in findings if finding.kept]

    def _remove(self, time: float, address: int) -> int:
        block = self._blocks.pop(address)
        del block.holder.blocks[address]
        self._change(time, block.holder, -block.weight)
        return block.size

    def _change(self, time: float, holder: _Holder, change: int) -> None:
        holder.floor.record(time, holder.floor.level + change)
        self.net.record(time, self.net.floor.level + change)

    def _freed_older_block(self, time: float, size: int) -> None:
        """Take a block from before the tally off the line that seems to be replacing it."""
        if size:
            holder = self._last_of_class.get(_size_class(size)) or self._last_of_magnitude.get(size.bit_length())
        else:
            # With no size to go by, the line that has made most blocks is the likeliest to be replacing old ones.
            holder = max(self._holders.values(), key=lambda holder: len(holder.blocks), default=None)
            if holder and holder.blocks:
                size = next(reversed(holder.blocks.values())).size
        if holder and size:
            weight = max(size, self._sample_bytes)
            holder.replaced.record(time, holder.replaced.level + weight)
            self._change(time, holder, -weight)


def _size_class(size: int) -> int:
    dropped_bits = max(0, size.bit_length() - _SIZE_CLASS_BITS)
    return size >> dropped_bits << dropped_bits


def _judge(site: Hashable, holder: _Holder, now: float) -> Finding:
    trend = holder.floor.trend(now)
    replaced_bytes = holder.replaced.at(trend.end) - holder.replaced.at(trend.start)
    is_turnover = trend.gain <= replaced_bytes
    grows = trend.is_rising and trend.is_steady and not is_turnover
    spare_rises = trend.rises - _rises_needed(holder, trend) if grows else -1
    bytes_per_s = trend.bytes_per_s if spare_rises >= 0 else 0

    # The oldest blocks make up the floor.
    floor_bytes = holder.floor.at(trend.end) + holder.replaced.at(trend.end)
    kept: dict[Origin, int] = defaultdict(int)
    blocks = 0
    for block in holder.blocks.values():
        if floor_bytes <= 0:
            break
        kept[block.origin] += min(block.weight, floor_bytes)
        blocks += block.weight // block.size
        floor_bytes -= block.weight
    return Finding(site, kept, blocks, bytes_per_s, spare_rises >= _RISES_TO_BE_SURE)


def _rises_needed(holder: _Holder, trend: FloorTrend) -> int:
    """Say how many rises of a line's floor prove a leak: fewer if half of its gain is in blocks that still live."""
    lasting = [block for block in holder.blocks.values() if trend.start <= block.born <= trend.end]
    has_one_for_each_rise = len(lasting) >= _RISES_BY_LASTING_BLOCKS
    lasting_bytes = sum(block.weight for block in lasting)
    if has_one_for_each_rise and lasting_bytes >= trend.gain / 2:
        return _RISES_BY_LASTING_BLOCKS
    return _RISES_BY_LARGER_BLOCKS
