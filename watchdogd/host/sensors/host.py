"""Reads the host's memory and memory pressure from /proc.

MemAvailable is the starting point, but it is not quite what a GPU can take. It leaves out ZFS's cache (the ARC) and
the per-CPU free lists, which can be had. It counts the CMA area and, on Grace, the GPUs' own memory, which cannot.
"""

import functools
import mmap
import os
import re
import weakref
from collections.abc import Container
from pathlib import Path
from typing import NamedTuple

from watchdogd.base.errors import WatchdogError
from watchdogd.base.files import read_or_empty, read_whole
from watchdogd.base.text import decode
from watchdogd.host.sensors import numa
from watchdogd.host.sensors.platform import sys_root

# These two files are read on every pass, and are short enough to take in one call.
_MEMINFO_BYTES = 8192
_PRESSURE_BYTES = 512

# /proc/meminfo
_FIELD = re.compile(rb"^([\w()]+):\s+(\d+) kB", re.MULTILINE)
_AVAILABLE = re.compile(rb"MemAvailable:\s+(\d+)")
_SWAP_FREE = re.compile(rb"SwapFree:\s+(\d+)")
_CMA_FREE = re.compile(rb"CmaFree:\s+(\d+)")
_FILE_LISTS = re.compile(rb"ctive\(file\):\s+(\d+)")  # Active and Inactive
_ANONYMOUS_LISTS = re.compile(rb"ctive\(anon\):\s+(\d+)")
# /proc/vmstat
_COMPRESSED_PAGES = re.compile(rb"nr_zspages (\d+)")
_SWAPPED_IN = re.compile(rb"pswpin (\d+)")
_SWAPPED_OUT = re.compile(rb"pswpout (\d+)")
_OOM_KILLS = re.compile(rb"oom_kill (\d+)")
# None of these counts reclaim inside one cgroup's limit.
_HOST_RECLAIM = re.compile(rb"^(?:allocstall\w*|compact_stall|pgscan_kswapd) (\d+)", re.MULTILINE)
# /proc/zoneinfo
_ZONE_NODE = re.compile(rb"(?:Node )?(\d{1,4}),")
_LOW_WATERMARK = re.compile(rb"\n +low +(\d+)")
_PER_CPU_LIST = re.compile(rb"count: +(\d+)\s+high: +\d+\s+batch: +(\d+)(?:\s+high_min: +(\d+))?")
_MIN_LIST_BATCHES = 4  # the kernel lets a list hold at least this many batches
# Other files.
_PAGES_PER_BLOCK = re.compile(r"Pages per block: +(\d+)")
_ARC_FIELD = re.compile(rb"^(size|c_min) +\d+ +(\d+)", re.MULTILINE)
_FULL_STALL_US = re.compile(rb"full .*total=(\d+)")
_POOLS_ENABLED = re.compile(rb"EnableSystemMemoryPools: (?:0x)?0*[1-9a-f]")

# Wake at this many microseconds of stall in this window. Without CAP_SYS_RESOURCE the window must be a multiple of 2 s.
_PRESSURE_TRIGGERS = (b"some 50000 500000\0", b"some 100000 2000000\0")


class Level(NamedTuple):
    """The few figures that are read on every pass of the loop, in bytes."""

    available: int  # MemAvailable, less `cma_free`
    swap_free: int = 0
    disk_swap_free: int = 0  # zram is left out, since it is RAM
    # The next two are 0 unless GPU memory is RAM.
    cma_free: int = 0
    cma_cache: int = 0  # the most page cache that can lie in the CMA area. No counter says how much does
    swappable: int = 0  # in RAM, and on the lists from which the kernel swaps. A locked page is not
    arc: int = 0  # what ZFS's cache has above its minimum

    @property
    def available_with_swap(self) -> int:
        """Add free swap and ZFS's ARC. The sum falls as memory is taken, but not as pages only move to those two."""
        return self.available + self.swap_free + self.arc


class Pressure(NamedTuple):
    """Counters since boot, which rise while the host struggles for memory."""

    stalled_s: float  # PSI's "full" total
    reclaims: int
    swapped_in_pages: int = 0
    swapped_out_pages: int = 0


class _Arc(NamedTuple):
    size: int = 0
    reclaimable: int = 0


class Host:
    """The host's memory. The files that the loop reads are kept open, since opening one needs memory."""

    def __init__(self, proc_root: Path) -> None:
        self._root = proc_root
        self._meminfo_fd = os.open(proc_root / "meminfo", os.O_RDONLY)
        self._pressure_fd = _open_if_readable(proc_root / "pressure/memory")
        self._vmstat_fd = _open_if_readable(proc_root / "vmstat")
        self._swaps_fd = _open_if_readable(proc_root / "swaps")
        for fd in (self._meminfo_fd, self._pressure_fd, self._vmstat_fd, self._swaps_fd):
            if fd is not None:
                closer = weakref.finalize(self, os.close, fd)
                closer.atexit = False  # another thread may still be reading then
        self._arcstats_fd: int | None = None
        self.look_for_zfs()
        self._cpu_nodes = numa.cpu_nodes(sys_root(proc_root))
        self._last_pressure = Pressure(0, 0)
        self._last_swap_free = 0
        self._last_disk_swap_free = 0

        fields = self.meminfo()
        if "MemTotal" not in fields or "MemAvailable" not in fields:
            raise WatchdogError(f"{proc_root}/meminfo lacks MemTotal or MemAvailable")
        self.total = fields["MemTotal"]
        self.unified = False  # whether GPU memory is RAM. The owner sets this once it knows the GPUs
        self._has_cma = "CmaFree" in fields
        self._cma_in_meminfo = max(fields.get("CmaTotal", 0), fields.get("CmaFree", 0))

    @functools.cached_property
    def cma_area(self) -> int:
        """Measure the contiguous memory area (CMA), which takes only movable pages, and so never a GPU's.

        CmaTotal omits what kexec handover sets aside, 9 GiB on a Spark with Linux 7.0. /proc/pagetypeinfo has it, but
        only root can read that file. The kernel walks its free lists to answer, so it is read once at most.
        """
        if not self._has_cma:
            return 0
        pagetypeinfo = decode(read_or_empty(self._root / "pagetypeinfo"))
        return max(self._cma_in_meminfo, parse_cma_area(pagetypeinfo))

    @property
    def has_pressure(self) -> bool:
        return self._pressure_fd is not None

    @property
    def has_gpu_nodes(self) -> bool:
        """Tell whether the GPUs' memory shows as NUMA nodes, as on Grace. Every figure here leaves those out."""
        return self._cpu_nodes is not None

    def look_for_zfs(self) -> None:
        """Begin to read the ARC's size if ZFS is there now. Its module may be loaded at any time."""
        if self._arcstats_fd is None:
            self._arcstats_fd = _open_if_readable(self._root / "spl/kstat/zfs/arcstats")

    def meminfo(self) -> dict[str, int]:
        """Read /proc/meminfo in bytes, without any NUMA node that is a GPU's memory.

        Three fields are added: `Arc` is ZFS's cache, `ArcReclaimable` is what that could give back, and on a host
        with swap, `Zram` is the RAM that zram's compressed pages take.
        """
        data = os.pread(self._meminfo_fd, _MEMINFO_BYTES, 0)
        fields = parse_meminfo(data)
        if self._cpu_nodes and "MemAvailable" in fields:
            available = self._cpu_nodes.available(data, fields["MemAvailable"])
            fields = self._cpu_nodes.narrow(fields)
            fields["MemAvailable"] = available
        arc = self._arc()
        fields["Arc"] = arc.size
        fields["ArcReclaimable"] = arc.reclaimable
        if fields.get("SwapTotal") and self._vmstat_fd is not None:
            compressed = _sum(_COMPRESSED_PAGES, self._vmstat()) * mmap.PAGESIZE
            fields["Zram"] = max(0, compressed - fields.get("Zswap", 0))  # zswap's pages are in the same counter
        return fields

    def level(self) -> Level:
        """Read how much memory is left. This runs on every pass, so it parses only the fields that it needs."""
        data = os.pread(self._meminfo_fd, _MEMINFO_BYTES, 0)
        available = _field_bytes(_AVAILABLE, data)
        if self._cpu_nodes:
            available = self._cpu_nodes.available(data, available)

        cma_free = 0
        cma_cache = 0
        if self.unified and self.cma_area:
            cma_free = _field_bytes(_CMA_FREE, data)
            cma_used = max(0, self.cma_area - cma_free)
            cma_cache = min(cma_used, _sum(_FILE_LISTS, data) * 1024)
            cma_free = min(cma_free, available)

        swap_free = _field_bytes(_SWAP_FREE, data)
        swappable = 0
        if swap_free:
            swappable = _sum(_ANONYMOUS_LISTS, data) * 1024
        return Level(
            available=available - cma_free,
            swap_free=swap_free,
            disk_swap_free=self._disk_swap_free(swap_free),
            cma_free=cma_free,
            cma_cache=cma_cache,
            swappable=swappable,
            arc=self._arc().reclaimable,
        )

    def _disk_swap_free(self, swap_free: int) -> int:
        """Return how much of the free swap is on a disk. /proc/swaps is read only when the total has changed."""
        if self._swaps_fd is None:
            return swap_free
        if swap_free != self._last_swap_free:
            on_disk = parse_disk_swap_free(read_whole(self._swaps_fd))
            self._last_swap_free = swap_free
            self._last_disk_swap_free = min(swap_free, on_disk)
        return self._last_disk_swap_free

    def _arc(self) -> _Arc:
        if self._arcstats_fd is None:
            return _Arc()
        try:
            stats = dict(_ARC_FIELD.findall(read_whole(self._arcstats_fd)))
        except OSError:  # the module has been unloaded
            os.close(self._arcstats_fd)
            self._arcstats_fd = None
            return _Arc()
        size = int(stats.get(b"size", 0))
        minimum = int(stats.get(b"c_min", size))
        return _Arc(size, reclaimable=max(0, size - minimum))

    def per_cpu_free_bytes(self) -> int:
        """Return the free memory that per-CPU lists have beyond their usual length. MemAvailable does not count it.

        From Linux 6.7 a CPU's own free list grows to hundreds of MiB after a burst of frees, and then shrinks by
        a few MiB a second. Just after a job frees its cache, that can be all of the memory that it freed.
        """
        nodes = self._cpu_nodes.numbers if self._cpu_nodes else None
        return parse_per_cpu_surplus(read_or_empty(self._root / "zoneinfo"), nodes)

    def pressure(self) -> Pressure:
        """Read the counters of stalls and reclaim. /proc/vmstat is long, so it is read only after a stall."""
        if self._pressure_fd is None:
            return self._last_pressure
        total = _FULL_STALL_US.search(os.pread(self._pressure_fd, _PRESSURE_BYTES, 0))
        if total:
            stalled_s = int(total[1]) / 1e6
            if stalled_s != self._last_pressure.stalled_s:
                vmstat = self._vmstat()
                counts = [_sum(pattern, vmstat) for pattern in (_HOST_RECLAIM, _SWAPPED_IN, _SWAPPED_OUT)]
                self._last_pressure = Pressure(stalled_s, *counts)
        return self._last_pressure

    def oom_kills(self) -> int:
        """Return how many processes the kernel's OOM killer has killed since boot."""
        return _sum(_OOM_KILLS, self._vmstat())

    def _vmstat(self) -> bytes:
        if self._vmstat_fd is None:
            return b""
        return read_whole(self._vmstat_fd)

    def pressure_trigger(self) -> int | None:
        """Open a descriptor that polls as urgent when the host starts to stall. Return None if there can be none."""
        if self._root != Path("/proc"):
            return None
        for trigger in _PRESSURE_TRIGGERS:
            try:
                fd = os.open("/proc/pressure/memory", os.O_RDWR | os.O_NONBLOCK)
            except OSError:
                return None
            try:
                os.write(fd, trigger)
            except OSError:
                os.close(fd)
            else:
                return fd
        return None

    def driver_has_pools(self) -> bool:
        """Tell whether the driver keeps freed pages until a shrinker runs, as it can from 590. This may block."""
        return bool(_POOLS_ENABLED.search(read_or_empty(self._root / "driver/nvidia/params")))


def parse_meminfo(data: bytes) -> dict[str, int]:
    """Parse the sizes in /proc/meminfo into bytes."""
    return {name.decode(): int(kib) * 1024 for name, kib in _FIELD.findall(data)}


def parse_disk_swap_free(swaps: bytes) -> int:
    """Add up the free bytes in /proc/swaps, leaving out zram."""
    free_kib = 0
    for line in swaps.splitlines()[1:]:
        try:
            name, _type, *_, size_kib, used_kib, _priority = line.split()
        except ValueError:
            continue
        if b"/zram" not in name and size_kib.isdigit() and used_kib.isdigit():
            free_kib += max(0, int(size_kib) - int(used_kib))
    return free_kib * 1024


def parse_cma_area(pagetypeinfo: str) -> int:
    """Add up the bytes of the CMA blocks of every zone in /proc/pagetypeinfo."""
    _, _, rest = pagetypeinfo.partition("Number of blocks type")
    table, _, _ = rest.partition("\n\n")
    header, *zones = table.split("\n")
    block_types = header.split()
    pages_per_block = _PAGES_PER_BLOCK.search(pagetypeinfo)
    if not pages_per_block or "CMA" not in block_types:
        return 0
    # Each row begins with its node and zone, which the header lacks, so count the columns from the right.
    column = block_types.index("CMA") - len(block_types)
    blocks = sum(int(zone.split()[column]) for zone in zones if zone)
    return blocks * int(pages_per_block[1]) * mmap.PAGESIZE


def parse_per_cpu_surplus(zoneinfo: bytes, nodes: Container[int] | None = None) -> int:
    """Add up the bytes that the per-CPU lists in /proc/zoneinfo have beyond their usual length, on these nodes."""
    pages = 0
    for zone in zoneinfo.split(b"\nNode "):
        node = _ZONE_NODE.match(zone)
        if nodes is None or not node or int(node[1]) in nodes:
            pages += _surplus_pages(zone)
    return pages * mmap.PAGESIZE


def _surplus_pages(zone: bytes) -> int:
    lists = _PER_CPU_LIST.findall(zone)
    watermark = _LOW_WATERMARK.search(zone)
    low_pages = int(watermark[1]) if watermark else 0
    surplus = 0
    for count, batch, high_min in lists:
        # Linux 6.12 does not print high_min. It is the zone's low watermark, split among the CPUs.
        usual = max(low_pages // len(lists), _MIN_LIST_BATCHES * int(batch))
        if high_min:
            usual = int(high_min)
        surplus += max(0, int(count) - usual)
    return surplus


def _field_bytes(pattern: re.Pattern[bytes], meminfo: bytes) -> int:
    found = pattern.search(meminfo)
    return int(found[1]) * 1024 if found else 0


def _sum(pattern: re.Pattern[bytes], data: bytes) -> int:
    return sum(map(int, pattern.findall(data)))


def _open_if_readable(path: Path) -> int | None:
    """Open a file that the kernel may lack. With PSI switched off, its files can open and then fail to read."""
    try:
        fd = os.open(path, os.O_RDONLY)
    except OSError:
        return None
    try:
        os.pread(fd, 1, 0)
    except OSError:
        os.close(fd)
        return None
    return fd
