"""Follows the sampled pages that a process has touched: Python's own objects, copies after a fork, plain mappings."""

import mmap
from collections import defaultdict
from collections.abc import Callable

from watchdogd.base.units import MIB
from watchdogd.daemon.leaks.layer_rules import PAGE_STRIDE_BYTES
from watchdogd.daemon.leaks.meters import ProcessMeter
from watchdogd.daemon.leaks.rules import Origin, Tally

_HUGE_PAGE_BYTES = 2 * MIB
# In an entry of /proc/PID/pagemap.
_PRESENT = 1 << 63
_SWAPPED = 1 << 62
_FILE_OR_SHARED = 1 << 61
_EXCLUSIVE = 1 << 56


class Pages:
    """No call tells of a page's end, so the pages are looked up now and then."""

    def __init__(self, meter: ProcessMeter, tally: Tally) -> None:
        self._meter = meter
        self._tally = tally
        # The line that first touches a page of malloc's heap need not be the one that keeps it, so those are apart.
        self.heap = Tally(tally.start)
        self._touched: dict[int, tuple[float, Origin]] = {}  # since the last survey, by address, the oldest first
        self._regions: dict[int, set[int]] = defaultdict(set)  # all samples, by the huge page that they would be in

    def touched(self, time: float, address: int, origin: Origin) -> None:
        self._touched.pop(address, None)
        self._touched[address] = (time, origin)
        self._regions[address - address % _HUGE_PAGE_BYTES].add(address)

    def survey(self, now: float, is_new_heap: Callable[[int], bool]) -> None:
        """Tally the new pages that are still there, and take off those that have gone."""
        sizes = {}
        gone = []
        for region, addresses in list(self._regions.items()):
            flags = self._meter.page_flags(region, _HUGE_PAGE_BYTES)
            for address in list(addresses):
                index = (address - region) // mmap.PAGESIZE
                if flags and _is_anonymous(flags[index]):
                    sizes[address] = PAGE_STRIDE_BYTES
                else:
                    addresses.remove(address)
                    gone.append(address)
            # One fault that has filled the whole region has brought in a huge page.
            if addresses == {region} and region in self._touched and all(entry & _EXCLUSIVE for entry in flags):
                sizes[region] = _HUGE_PAGE_BYTES
            if not addresses:
                del self._regions[region]

        for address, (time, origin) in self._touched.items():
            if address in sizes:
                tally = self.heap if is_new_heap(address) else self._tally
                tally.allocated(time, address, sizes[address], origin)
        self._touched.clear()
        for tally in (self._tally, self.heap):
            for address in filter(tally.holds, gone):
                tally.freed(now, address)


def _is_anonymous(entry: int) -> bool:
    return bool(entry & (_PRESENT | _SWAPPED)) and not entry & _FILE_OR_SHARED
