"""Leaves the GPUs' memory out of the host's figures on Grace (GH200, GB200).

There each GPU's memory is a NUMA node without CPUs, and /proc/meminfo counts it as RAM.
"""

import os
import re
from collections.abc import Mapping
from pathlib import Path

from watchdogd.base.files import read_or_empty

_NVIDIA_SOC = b"jep106:036b:"  # NVIDIA's code as a manufacturer
_NODE_MEMINFO_BYTES = 4096  # sysfs gives at most a page
_NODE_FIELD = re.compile(rb" ([\w()]+): +(\d{1,20}) kB")
# What MemAvailable is made of, in a node's meminfo and in /proc/meminfo. One pattern is quick enough for every pass.
_FREE_OR_RECLAIMABLE = re.compile(rb"(?:MemFree|ctive\(file\)|KReclaimable): +(\d{1,20})")
_RANGE = re.compile(rb"(?P<first>\d{1,4})(?:-(?P<last>\d{1,4}))?")


class CpuNodes:
    """The NUMA nodes that have CPUs. These are read, and not the GPUs' nodes, which come and go with the driver."""

    def __init__(self, folder: Path, numbers: set[int]) -> None:
        self.numbers = numbers
        self._fds = [os.open(folder / f"node{node}/meminfo", os.O_RDONLY) for node in sorted(numbers)]

    def available(self, meminfo: bytes, all_available: int) -> int:
        """Estimate MemAvailable for these nodes, given the text of /proc/meminfo and its figure for all nodes.

        A node has no such field, so all that the kernel holds back is charged to these nodes. That errs low.
        """
        held_back = max(0, _free_or_reclaimable(meminfo) - all_available)
        on_these_nodes = sum(map(_free_or_reclaimable, self._read()))
        return max(0, on_these_nodes - held_back)

    def narrow(self, fields: Mapping[str, int]) -> dict[str, int]:
        """Replace each field of /proc/meminfo with these nodes' sum, wherever a node has that field."""
        nodes = [parse_node_meminfo(data) for data in self._read()]
        sums = {}
        for name in nodes[0]:
            sums[name] = sum(node.get(name, 0) for node in nodes)
        narrowed = {name: sums.get(name, size) for name, size in fields.items()}
        # A node has no Cached. The kernel works it out in this way.
        not_cached = narrowed.get("Buffers", 0) + narrowed.get("SwapCached", 0)
        narrowed["Cached"] = max(0, sums.get("FilePages", 0) - not_cached)
        return narrowed

    def _read(self) -> list[bytes]:
        return [os.pread(fd, _NODE_MEMINFO_BYTES, 0) for fd in self._fds]


def cpu_nodes(sys: Path) -> CpuNodes | None:
    """Find the CPUs' nodes on Grace. Return None elsewhere, where a node without CPUs (CXL, say) is ordinary RAM."""
    soc_ids = map(read_or_empty, sys.glob("devices/soc*/soc_id"))
    if not any(soc_id.startswith(_NVIDIA_SOC) for soc_id in soc_ids):
        return None
    folder = sys / "devices/system/node"
    with_cpus = parse_list(read_or_empty(folder / "has_cpu"))
    possible = parse_list(read_or_empty(folder / "possible"))
    if not with_cpus or possible <= with_cpus:
        return None
    return CpuNodes(folder, with_cpus)


def parse_list(data: bytes) -> set[int]:
    """Parse a set of nodes as sysfs prints it, such as `0-1,4`."""
    nodes: set[int] = set()
    for part in data.strip().split(b","):
        if found := _RANGE.fullmatch(part):
            first = int(found["first"])
            last = int(found["last"] or first)
            nodes.update(range(first, last + 1))
    return nodes


def parse_node_meminfo(data: bytes) -> dict[str, int]:
    """Parse the sizes in a node's meminfo into bytes."""
    return {name.decode(): int(kib) * 1024 for name, kib in _NODE_FIELD.findall(data)}


def _free_or_reclaimable(meminfo: bytes) -> int:
    return sum(map(int, _FREE_OR_RECLAIMABLE.findall(meminfo))) * 1024
