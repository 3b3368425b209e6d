"""Reads each process's GPU memory from nvmap's table in debugfs. A Jetson up to Orin has no figures in NVML."""

import collections
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from watchdogd.host.sensors.nvml import Device

# `maps` has the same rows, but walks every page of every allocation to print the rest.
TABLE = "kernel/debug/nvmap/iovmm/clients"
# A row has a client, a process's name, its PID and its size. It is matched by column, since the kernel prints the name
# unescaped, and one with a newline could pose as a row.
_ROW = re.compile(rb"^\S.{17} (?s:.{18}) (?=[ \d]{8} ) *(\d+) +(\d{1,20})K$", re.MULTILINE)


class Table(NamedTuple):
    sizes: dict[int, int]  # bytes by PID
    error: str = ""


def parse_clients(data: bytes) -> dict[int, int]:
    """Add up the table's bytes by PID. A process may be several clients, and a shared buffer is already split."""
    sizes: collections.Counter[int] = collections.Counter()
    for pid, kib in _ROW.findall(data):
        sizes[int(pid)] += int(kib) * 1024
    return {pid: size for pid, size in sizes.items() if pid and size}  # PID 0 is the kernel


def read(sys: Path) -> Table:
    """Read the table. The kernel takes the lock of every client to print it, so this may block."""
    path = sys / TABLE
    try:
        return Table(parse_clients(path.read_bytes()))
    except OSError as error:
        return Table({}, f"{path}: {error.strerror}")


def replaces_nvml(devices: Sequence[Device]) -> bool:
    """Tell whether a Tegra board's figures are in nvmap. From Thor on, CUDA bypasses nvmap, and NVML has them."""
    return all("nvgpu" in device.name for device in devices)
