"""Each process's GPU memory on a Jetson up to Orin, whose NVML has no figures, from nvmap's table in debugfs."""

import collections
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from watchdogd.host.sensors.nvml import Device

# `maps` has the same rows, but walks every page of every allocation to print the rest.
TABLE = "kernel/debug/nvmap/iovmm/clients"
# By column, since the kernel prints the process's name unescaped, and one with a newline could pose as a row.
_ROW = re.compile(rb"^\S.{17} (?s:.{18}) (?=[ \d]{8} ) *(\d+) +(\d{1,20})K$", re.MULTILINE)


class Table(NamedTuple):
    sizes: dict[int, int]
    error: str = ""


def parse_clients(data: bytes) -> dict[int, int]:
    """Bytes by PID. nvmap splits a shared buffer among its users, and a process may be several clients."""
    sizes: collections.Counter[int] = collections.Counter()
    for pid, kib in _ROW.findall(data):
        sizes[int(pid)] += int(kib) * 1024
    return {pid: size for pid, size in sizes.items() if pid and size}  # PID 0 is the kernel


def read(sys: Path) -> Table:
    """Takes the locks of every client, so it may block."""
    try:
        return Table(parse_clients((sys / TABLE).read_bytes()))
    except OSError as error:
        return Table({}, f"{sys / TABLE}: {error.strerror}")


def replaces_nvml(devices: Sequence[Device]) -> bool:
    """On a Tegra board. From Thor on, CUDA's memory bypasses nvmap, and NVML has the figures."""
    return all("nvgpu" in device.name for device in devices)
