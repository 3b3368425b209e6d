"""The host's memory and pressure, from /proc."""

import functools
import mmap
import os
import re
import weakref
from pathlib import Path
from typing import NamedTuple

from watchdogd.base.errors import WatchdogError
from watchdogd.base.proc import read_whole
from watchdogd.host.sensors import cma, numa
from watchdogd.host.sensors.platform import sys_root
from watchdogd.host.sensors.zones import per_cpu_surplus

_FIELD = re.compile(rb"^([\w()]+):\s+(\d+) kB", re.MULTILINE)
_AVAILABLE = re.compile(rb"MemAvailable:\s+(\d+)")
_SWAP_FREE = re.compile(rb"SwapFree:\s+(\d+)")
_CMA_FREE = re.compile(rb"CmaFree:\s+(\d+)")
_FILE_PAGES = re.compile(rb"ctive\(file\):\s+(\d+)")
_SWAPPABLE_PAGES = re.compile(rb"ctive\(anon\):\s+(\d+)")
_COMPRESSED_PAGES = re.compile(rb"nr_zspages (\d+)")
_OOM_KILLS = re.compile(rb"oom_kill (\d+)")
_ARC = re.compile(rb"(?m)^(size|c_min) +\d+ +(\d+)")
_FULL_TOTAL = re.compile(rb"full .*total=(\d+)")
# None of these counts reclaim inside one cgroup's limit.
_HOST_RECLAIM = re.compile(rb"^(?:allocstall\w*|compact_stall|pgscan_kswapd) (\d+)", re.MULTILINE)


class Level(NamedTuple):
    """The little that is read on every pass of the loop."""

    available: int  # MemAvailable, less `cma_free`
    swap_free: int = 0
    disk_swap_free: int = 0  # zram is left out: it is RAM
    # Both are 0 unless GPU memory is RAM.
    cma_free: int = 0
    cma_cache: int = 0  # the most page cache that can lie in the CMA area. Evicting it would show how much does
    swappable: int = 0  # in RAM, and on the lists from which the kernel swaps. A locked page is not
    arc: int = 0  # what ZFS's cache has above its minimum. MemAvailable leaves it out

    @property
    def spare(self) -> int:
        """It falls as memory is taken, and not as pages move to swap or the ARC grows."""
        return self.available + self.swap_free + self.arc


class Pressure(NamedTuple):
    stalled_s: float  # PSI's "full" total
    reclaims: int


def parse_meminfo(data: bytes) -> dict[str, int]:
    return {name.decode(): int(size) * 1024 for name, size in _FIELD.findall(data)}


def parse_disk_swap_free(data: bytes) -> int:
    rows = (line.split() for line in data.splitlines()[1:])
    disks = (row for row in rows if len(row) >= 5 and row[-3].isdigit() and row[-2].isdigit())
    return sum(max(0, int(row[-3]) - int(row[-2])) for row in disks if b"/zram" not in row[0]) * 1024


def _sum(pattern: re.Pattern[bytes], data: bytes) -> int:
    return sum(map(int, pattern.findall(data)))


def _open(path: Path) -> int | None:
    try:
        fd = os.open(path, os.O_RDONLY)
        os.pread(fd, 1, 0)
    except OSError:
        return None
    return fd


class Host:
    """Keeps its files open, since opening one needs memory."""

    def __init__(self, proc_root: Path) -> None:
        self._root = proc_root
        self._meminfo = os.open(proc_root / "meminfo", os.O_RDONLY)
        self._pressure = _open(proc_root / "pressure/memory")
        self._vmstat = _open(proc_root / "vmstat")
        self._swaps = _open(proc_root / "swaps")
        for fd in filter(None, (self._meminfo, self._pressure, self._vmstat, self._swaps)):
            weakref.finalize(self, os.close, fd).atexit = False
        self._arcstats: int | None = None
        self.look_for_zfs()
        self._nodes = numa.cpu_nodes(sys_root(proc_root))
        self._last_pressure = Pressure(0, 0)
        self._last_swap = (0, 0)
        fields = self.meminfo()
        if not {"MemTotal", "MemAvailable"} <= fields.keys():
            raise WatchdogError(f"{proc_root}/meminfo lacks MemTotal or MemAvailable")
        self.total = fields["MemTotal"]
        self.unified = False  # set by whoever knows
        self._least_cma = max(fields.get("CmaTotal", 0), fields.get("CmaFree", 0)) if "CmaFree" in fields else None

    @functools.cached_property
    def cma_area(self) -> int:
        """Read once, and only from a kernel that has CMA: it walks its free lists to answer."""
        return 0 if self._least_cma is None else max(self._least_cma, cma.area_bytes(self._root))

    @property
    def has_pressure(self) -> bool:
        return self._pressure is not None

    @property
    def has_gpu_nodes(self) -> bool:
        """If so, every figure here leaves them out."""
        return self._nodes is not None

    def look_for_zfs(self) -> None:
        """Its module may be loaded at any time."""
        if self._arcstats is None:
            self._arcstats = _open(self._root / "spl/kstat/zfs/arcstats")

    def _arc(self) -> tuple[int, int]:
        """Its size, and how much of that it can give up."""
        if self._arcstats is None:
            return 0, 0
        try:
            sizes = dict(_ARC.findall(read_whole(self._arcstats)))
        except OSError:  # the module has been unloaded
            os.close(self._arcstats)
            self._arcstats, sizes = None, {}
        size = int(sizes.get(b"size", 0))
        return size, max(0, size - int(sizes.get(b"c_min", size)))

    def meminfo(self) -> dict[str, int]:
        """With three fields that it lacks: Arc, the part of that which is ArcReclaimable, and Zram."""
        data = os.pread(self._meminfo, 8192, 0)
        fields = parse_meminfo(data)
        if self._nodes and "MemAvailable" in fields:
            fields = self._nodes.narrow(fields) | {"MemAvailable": self._nodes.available(data, fields["MemAvailable"])}
        fields["Arc"], fields["ArcReclaimable"] = self._arc()
        if fields.get("SwapTotal") and self._vmstat is not None:
            compressed = _sum(_COMPRESSED_PAGES, read_whole(self._vmstat)) * mmap.PAGESIZE
            fields["Zram"] = max(0, compressed - fields.get("Zswap", 0))
        return fields

    def level(self) -> Level:
        data = os.pread(self._meminfo, 8192, 0)
        patterns = (_AVAILABLE, _SWAP_FREE, _CMA_FREE)
        available, swap, cma_free = (int(m[1]) * 1024 if (m := p.search(data)) else 0 for p in patterns)
        if self._nodes:
            available = self._nodes.available(data, available)
        if swap != self._last_swap[0]:
            on_disk = swap if self._swaps is None else parse_disk_swap_free(read_whole(self._swaps))
            self._last_swap = (swap, min(swap, on_disk))
        area = self.cma_area if self.unified else 0
        cache = area and min(max(0, area - cma_free), _sum(_FILE_PAGES, data) * 1024)
        cma_free, arc = area and min(cma_free, available), self._arc()[1]
        swappable = swap and _sum(_SWAPPABLE_PAGES, data) * 1024
        return Level(available - cma_free, *self._last_swap, cma_free, cache, swappable, arc)

    def listed_bytes(self) -> int:
        """Freed, but waiting on per-CPU lists."""
        return per_cpu_surplus(self._root, self._nodes.numbers if self._nodes else None)

    def pressure(self) -> Pressure:
        found = self._pressure is not None and _FULL_TOTAL.search(os.pread(self._pressure, 512, 0))
        if found and (stalled_s := int(found[1]) / 1e6) != self._last_pressure.stalled_s:
            counters = b"" if self._vmstat is None else read_whole(self._vmstat)
            self._last_pressure = Pressure(stalled_s, _sum(_HOST_RECLAIM, counters))
        return self._last_pressure

    def oom_kills(self) -> int:
        return 0 if self._vmstat is None else _sum(_OOM_KILLS, read_whole(self._vmstat))

    def pressure_trigger(self) -> int | None:
        """A descriptor that polls as urgent when the host starts to stall."""
        if self._root != Path("/proc"):
            return None
        # Without CAP_SYS_RESOURCE the window must be a multiple of 2 s.
        for trigger in (b"some 50000 500000\0", b"some 100000 2000000\0"):
            try:
                fd = os.open("/proc/pressure/memory", os.O_RDWR | os.O_NONBLOCK)
            except OSError:
                break
            try:
                os.write(fd, trigger)
            except OSError:
                os.close(fd)
            else:
                return fd
        return None

    def driver_has_pools(self) -> bool:
        """From 590 the driver keeps freed pages until a shrinker runs. Reading this may block."""
        try:
            parameters = (self._root / "driver/nvidia/params").read_bytes()
        except OSError:
            return False
        return re.search(rb"EnableSystemMemoryPools: (?:0x)?0*[1-9a-f]", parameters) is not None
