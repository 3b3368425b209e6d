"""Parses and formats sizes and durations, as people type and read them."""

import re
from dataclasses import dataclass

KIB = 1 << 10
MIB = 1 << 20
GIB = 1 << 30
TIB = 1 << 40
LARGEST_SIZE = 1 << 52  # beyond any host's RAM, and still exact as a float

_MINUTE_S = 60
_HOUR_S = 60 * _MINUTE_S
_DAY_S = 24 * _HOUR_S

_BYTES_PER_UNIT = {
    **dict.fromkeys(["", "b"], 1),
    **dict.fromkeys(["k", "kb", "ki", "kib"], KIB),
    **dict.fromkeys(["m", "mb", "mi", "mib"], MIB),
    **dict.fromkeys(["g", "gb", "gi", "gib"], GIB),
    **dict.fromkeys(["t", "tb", "ti", "tib"], TIB),
}
_SECONDS_PER_UNIT: dict[str, float] = {
    "us": 0.000001,
    "ms": 0.001,
    **dict.fromkeys(["", "s", "sec", "secs", "second", "seconds"], 1),
    **dict.fromkeys(["m", "min", "mins", "minute", "minutes"], _MINUTE_S),
    **dict.fromkeys(["h", "hr", "hour", "hours"], _HOUR_S),
    **dict.fromkeys(["d", "day", "days"], _DAY_S),
    **dict.fromkeys(["w", "week", "weeks"], 7 * _DAY_S),
}
_PRINTED_UNITS = {"TiB": TIB, "GiB": GIB, "MiB": MIB, "KiB": KIB}

_QUANTITY = re.compile(r"(?P<number>\d{1,20}(?:\.\d{0,20})?|\.\d{1,20})\s*(?P<unit>[a-z%]*)", re.ASCII)
_BETWEEN_PARTS = re.compile(r"(?<=[a-zA-Z])\s*(?=\d)")  # where a number follows a unit, as in 1h30m
_NANOSECOND_DIGITS = 9  # rounding to these makes 1.1h exactly 3960 s
_MAX_DURATION_PARTS = 9  # more than there are units, so that only nonsense is cut short


@dataclass(frozen=True)
class Size:
    """A number of bytes, or a percentage of a total that is known later."""

    amount: float
    percent: bool = False

    def of(self, total_bytes: int) -> int:
        """Return the size in bytes, taking a percentage to be of `total_bytes`."""
        if self.percent:
            return int(total_bytes * self.amount / 100)
        return int(self.amount)


def parse_size(text: str) -> Size:
    """Parse a size or a percentage. Every unit is binary, as in systemd and Docker: 8G, 8gb and 8 GiB are the same."""
    quantity = _match_quantity(text)
    if not quantity or quantity["unit"] not in (*_BYTES_PER_UNIT, "%"):
        raise ValueError(f"{text!r} is not a size such as 512MiB, 1.5G or 2%")
    number = float(quantity["number"])
    unit = quantity["unit"]
    if unit == "%":
        if number > 100:
            raise ValueError(f"{text!r} is more than 100%")
        return Size(number, percent=True)
    # Someone who types a bare 8 does not mean eight bytes.
    if not unit and 0 < number < MIB:
        raise ValueError(f"{text!r} needs a unit, such as {text.strip()}GiB or {text.strip()}MiB")
    size = number * _BYTES_PER_UNIT[unit]
    if size > LARGEST_SIZE:
        raise ValueError(f"{text!r} is more than {format_size(LARGEST_SIZE)}")
    return Size(int(size))


def parse_duration(text: str) -> float:
    """Parse a duration into seconds. A bare number is seconds. Several parts add up, as in 1h30m, and need units."""
    problem = f"{text!r} is not a duration such as 500ms, 2s, 10m or 1h30m"
    parts = _BETWEEN_PARTS.split(text, maxsplit=_MAX_DURATION_PARTS - 1)
    seconds = 0.0
    for part in parts:
        quantity = _match_quantity(part)
        if not quantity or quantity["unit"] not in _SECONDS_PER_UNIT:
            raise ValueError(problem)
        if len(parts) > 1 and not quantity["unit"]:
            raise ValueError(problem)
        seconds += float(quantity["number"]) * _SECONDS_PER_UNIT[quantity["unit"]]
    return round(seconds, _NANOSECOND_DIGITS)


def _match_quantity(text: str) -> re.Match[str] | None:
    """Match a number and its unit, in any case and with any kind of space."""
    normalised = " ".join(text.lower().split())
    return _QUANTITY.fullmatch(normalised)


def format_size(size: float) -> str:
    for name, unit in _PRINTED_UNITS.items():
        if abs(size) >= unit:
            return f"{size / unit:.1f} {name}"
    return f"{size:.0f} B"


def format_room(size: int) -> str:
    """Format free memory, rounded down, so that a request for the printed amount fits."""
    for unit in _PRINTED_UNITS.values():
        if size >= unit:
            tenths = size * 10 // unit
            return format_size(tenths * unit / 10)
    return format_size(size)


def format_duration(seconds: float) -> str:
    """Format a duration in the largest unit of which it has at least two."""
    for name, unit_s in (("d", _DAY_S), ("h", _HOUR_S), ("min", _MINUTE_S)):
        if seconds >= 2 * unit_s:
            return f"{seconds / unit_s:.0f} {name}"
    if seconds >= 10:
        return f"{seconds:.0f} s"
    return f"{seconds:.2g} s"
