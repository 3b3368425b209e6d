"""On Grace (GH200, GB200) each GPU's memory is a NUMA node without CPUs, and /proc/meminfo counts it as RAM."""

import os
import re
from collections.abc import Mapping
from pathlib import Path

from watchdogd.base import proc

_NVIDIA_SOC = b"jep106:036b:"
_NODE_FIELD = re.compile(rb" ([\w()]+): +(\d{1,20}) kB")
# What MemAvailable is made of, here and in /proc/meminfo. One pattern for few fields, since every pass reads them.
_SPARE = re.compile(rb"(?:MemFree|ctive\(file\)|KReclaimable): +(\d{1,20})")
_RANGE = re.compile(rb"(\d{1,4})(?:-(\d{1,4}))?")


def parse_list(data: bytes) -> set[int]:
    """As sysfs prints a set of nodes: `0-1,4`."""
    ranges = filter(None, map(_RANGE.fullmatch, data.strip().split(b",")))
    return {node for found in ranges for node in range(int(found[1]), int(found[2] or found[1]) + 1)}


def parse_node_meminfo(data: bytes) -> dict[str, int]:
    return {name.decode(): int(size) * 1024 for name, size in _NODE_FIELD.findall(data)}


def _spare_bytes(data: bytes) -> int:
    return sum(map(int, _SPARE.findall(data))) * 1024


class CpuNodes:
    """Reads the CPUs' nodes and not the GPUs', which come and go with the driver."""

    def __init__(self, folder: Path, numbers: set[int]) -> None:
        self.numbers = numbers
        self._fds = [os.open(folder / f"node{node}/meminfo", os.O_RDONLY) for node in sorted(numbers)]

    def available(self, meminfo: bytes, all_available: int) -> int:
        """Nodes have no MemAvailable, so the kernel's whole holdback is charged to these. That errs low."""
        held_back = max(0, _spare_bytes(meminfo) - all_available)
        return max(0, sum(_spare_bytes(os.pread(fd, 4096, 0)) for fd in self._fds) - held_back)

    def narrow(self, fields: Mapping[str, int]) -> dict[str, int]:
        """/proc/meminfo's fields, with these nodes' sums wherever a node has the field."""
        nodes = [parse_node_meminfo(os.pread(fd, 4096, 0)) for fd in self._fds]
        sums = {name: sum(node.get(name, 0) for node in nodes) for name in nodes[0]}
        result = {name: sums.get(name, size) for name, size in fields.items()}
        result["Cached"] = max(0, sums.get("FilePages", 0) - result.get("Buffers", 0) - result.get("SwapCached", 0))
        return result


def cpu_nodes(sys: Path) -> CpuNodes | None:
    """None on other hosts, where a node without CPUs (CXL, persistent memory) is RAM like any other."""
    if not any(proc.read(str(file)).startswith(_NVIDIA_SOC) for file in sys.glob("devices/soc*/soc_id")):
        return None
    folder = sys / "devices/system/node"
    with_cpus, possible = (parse_list(proc.read(f"{folder}/{name}")) for name in ("has_cpu", "possible"))
    if not with_cpus or possible <= with_cpus:
        return None
    return CpuNodes(folder, with_cpus)
