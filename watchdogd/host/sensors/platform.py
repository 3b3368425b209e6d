"""What kind of host this is, and above all whether its GPU memory is its RAM."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from watchdogd.base import proc
from watchdogd.host.sensors.nvml import Device
from worker_shim.visible import UNIFIED_NAME

# The GB20B die: GB10 is 2e12, and the N1X parts lie around it.
_GB20B_PCI_ID = re.compile(rb"0x2e[0-3][0-9a-f]")


class Board(NamedTuple):
    """What can be told while NVML is absent or hangs."""

    tegra: bool = False
    gb20b: bool = False

    def is_unified(self, devices: Sequence[Device] = (), model: str = "auto") -> bool:
        """Whether GPU memory is RAM: as `model` says, or else as the hardware shows."""
        if model != "auto":
            return model == "unified"
        if self.gb20b or any(map(_is_integrated, devices)):
            return True
        # A Tegra board can drive a discrete card in place of its own GPU, as IGX does.
        return self.tegra and not any(map(_has_own_memory, devices))

    def doubts(self, devices: Sequence[Device]) -> list[Device]:
        """The devices that were taken for discrete without evidence."""
        return [] if self.is_unified(devices) else [device for device in devices if not _has_own_memory(device)]


def _is_integrated(device: Device) -> bool:
    # A missing total proves nothing: a MIG parent, a permission error and a GPU that needs a reset give none either.
    return bool(UNIFIED_NAME.search(device.name)) or (device.total_bytes == 0 and not device.instances)


def _has_own_memory(device: Device) -> bool:
    return bool(device.total_bytes or device.instances)


def sys_root(proc_root: Path) -> Path:
    return proc_root.parent / "sys"


def read_board(sys: Path) -> Board:
    return Board(
        tegra=b"nvidia,tegra" in proc.read(f"{sys}/firmware/devicetree/base/compatible"),
        gb20b=any(
            proc.read(f"{device}/vendor").strip() == b"0x10de" and _GB20B_PCI_ID.match(proc.read(f"{device}/device"))
            for device in sys.glob("bus/pci/devices/*")
        ),
    )
