"""The hottest thermal zone. Reading one runs firmware, so this is not for the decision loop."""

import contextlib
from pathlib import Path
from typing import NamedTuple

_HOT_WITHIN_C = 15
# Where the firmware names no critical temperature.
_HOT_C = 90


class Temperature(NamedTuple):
    celsius: float
    critical: float | None = None

    @property
    def hot(self) -> bool:
        return self.celsius >= (self.critical - _HOT_WITHIN_C if self.critical else _HOT_C)


def parse_celsius(data: bytes) -> float | None:
    """Firmware reports absolute zero, 0 or worse for a sensor that is not there."""
    try:
        thousandths = int(data)
    except ValueError:
        return None
    return round(thousandths / 1000, 1) if 0 < thousandths < 200_000 else None


def _read(path: Path) -> bytes:
    with contextlib.suppress(OSError):
        return path.read_bytes()
    return b""


def _critical(zone: Path) -> float | None:
    for kind in zone.glob("trip_point_*_type"):
        if _read(kind).strip() == b"critical":
            return parse_celsius(_read(kind.with_name(kind.name.replace("type", "temp"))))
    return None


class Zones:
    def __init__(self, sys_root: Path) -> None:
        self._zones = {zone / "temp": _critical(zone) for zone in (sys_root / "class/thermal").glob("thermal_zone*")}

    def hottest(self) -> Temperature | None:
        found = (Temperature(c, limit) for path, limit in self._zones.items() if (c := parse_celsius(_read(path))))
        return max(found, key=lambda zone: (zone.hot, zone.celsius), default=None)
