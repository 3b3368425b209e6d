"""Finds out what kind of host this is, and above all whether its GPU memory is its RAM."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from watchdogd.base.files import read_or_empty
from watchdogd.host.sensors.nvml import Device
from worker_shim.visible import UNIFIED_NAME

_NVIDIA_PCI_VENDOR = b"0x10de"
# The GB20B die: GB10 is 2e12, and the N1X parts lie around it.
_GB20B_PCI_ID = re.compile(rb"0x2e[0-3][0-9a-f]")


class Board(NamedTuple):
    """What sysfs shows of the hardware, which can be told even while NVML is absent or hangs."""

    tegra: bool = False  # as in a Jetson
    gb20b: bool = False  # as in a DGX Spark

    def is_unified(self, devices: Sequence[Device] = (), model: str = "auto") -> bool:
        """Tell whether GPU memory is RAM: as `model` says, or else as the hardware shows."""
        if model != "auto":
            return model == "unified"
        if self.gb20b or any(map(_is_integrated, devices)):
            return True
        # A Tegra board can drive a discrete card in place of its own GPU, as IGX does.
        return self.tegra and not any(map(_has_own_memory, devices))

    def assumed_discrete(self, devices: Sequence[Device]) -> list[Device]:
        """List the devices that are taken for discrete only because nothing shows otherwise."""
        if self.is_unified(devices):
            return []
        return [device for device in devices if not _has_own_memory(device)]


def _is_integrated(device: Device) -> bool:
    if UNIFIED_NAME.search(device.name):
        return True
    # A missing total proves nothing: a MIG parent, a permission error and a GPU that needs a reset give none either.
    return device.total_bytes == 0 and not device.instances


def _has_own_memory(device: Device) -> bool:
    return bool(device.total_bytes or device.instances)


def sys_root(proc_root: Path) -> Path:
    """Return the /sys that belongs with a /proc. A simulated host has both in one folder."""
    return proc_root.parent / "sys"


def read_board(sys: Path) -> Board:
    compatible = read_or_empty(sys / "firmware/devicetree/base/compatible")
    pci_devices = sys.glob("bus/pci/devices/*")
    return Board(tegra=b"nvidia,tegra" in compatible, gb20b=any(map(_is_gb20b, pci_devices)))


def _is_gb20b(pci_device: Path) -> bool:
    if read_or_empty(pci_device / "vendor").strip() != _NVIDIA_PCI_VENDOR:
        return False
    return bool(_GB20B_PCI_ID.match(read_or_empty(pci_device / "device")))
