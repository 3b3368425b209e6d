"""Whether this host's GPU memory is its RAM."""

import glob
import re
from collections.abc import Sequence

from watchdogd.sensors import proc
from watchdogd.sensors.nvml import Device

# N1X reports a small device total, so a missing total is not the whole test.
_UNIFIED_NAME = re.compile(r"\b(GB10|GB20B|N1X?|JMJWOA|Tegra|Xavier|Orin|Thor)\b", re.IGNORECASE)
_GB10_PCI_IDS = (b"0x10de", b"0x2e12")


def devices_are_unified(devices: Sequence[Device]) -> bool:
    return any(_UNIFIED_NAME.search(device.name) or not device.total_bytes for device in devices)


def board_is_unified() -> bool:
    """What can be told while NVML is absent or hangs."""
    return b"nvidia,tegra" in proc.read("/proc/device-tree/compatible") or any(
        tuple(proc.read(f"{device}/{name}").strip() for name in ("vendor", "device")) == _GB10_PCI_IDS
        for device in glob.glob("/sys/bus/pci/devices/*")
    )
