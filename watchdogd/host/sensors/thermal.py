"""Finds the hottest thermal zone. Reading one runs firmware, so the daemon's loop must not do it."""

from pathlib import Path
from typing import NamedTuple

from watchdogd.base.files import read_or_empty

_HOT_WITHIN_C = 15  # of the critical temperature, at which the kernel shuts the host down
_HOT_C = 90  # where the firmware names no critical temperature
_IMPLAUSIBLE_MILLI_C = 200_000


class Temperature(NamedTuple):
    celsius: float
    critical: float | None = None

    @property
    def hot(self) -> bool:
        if self.critical:
            return self.celsius >= self.critical - _HOT_WITHIN_C
        return self.celsius >= _HOT_C


class Zones:
    """The host's thermal zones."""

    def __init__(self, sys_root: Path) -> None:
        zones = (sys_root / "class/thermal").glob("thermal_zone*")
        self._critical_by_zone = {zone: _critical_celsius(zone) for zone in zones}

    def hottest(self) -> Temperature | None:
        """Read every zone, and return the hottest. One that is near its own critical temperature comes first."""
        readings = []
        for zone, critical in self._critical_by_zone.items():
            celsius = parse_celsius(read_or_empty(zone / "temp"))
            if celsius:
                readings.append(Temperature(celsius, critical))
        return max(readings, key=lambda reading: (reading.hot, reading.celsius), default=None)


def parse_celsius(data: bytes) -> float | None:
    """Parse thousandths of a degree. Return None for 0, absolute zero and whatever else a missing sensor reports."""
    try:
        thousandths = int(data)
    except ValueError:
        return None
    if not 0 < thousandths < _IMPLAUSIBLE_MILLI_C:
        return None
    return round(thousandths / 1000, 1)


def _critical_celsius(zone: Path) -> float | None:
    for type_file in zone.glob("trip_point_*_type"):
        if read_or_empty(type_file).strip() == b"critical":
            temperature_file = zone / type_file.name.replace("type", "temp")
            return parse_celsius(read_or_empty(temperature_file))
    return None
