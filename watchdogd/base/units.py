"""Sizes and durations, as people type and read them."""

import re
from dataclasses import dataclass
from fractions import Fraction

KIB, MIB, GIB, TIB = (1 << shift for shift in (10, 20, 30, 40))
LARGEST_SIZE = 1 << 52

_QUANTITY = re.compile(r"(\d{1,20}(?:\.\d{0,20})?|\.\d{1,20})\s*([a-z%]*)", re.ASCII)
_BYTES = {"": 1, "b": 1} | {
    prefix + suffix: size
    for prefix, size in zip("kmgt", (KIB, MIB, GIB, TIB), strict=True)
    for suffix in ("", "b", "i", "ib")
}
_SECONDS = {"ms": 0.001, "": 1} | {
    name: seconds
    for names, seconds in (
        ("s sec secs second seconds", 1),
        ("m min mins minute minutes", 60),
        ("h hr hour hours", 3600),
        ("d day days", 86400),
        ("w week weeks", 604800),
    )
    for name in names.split()
}


@dataclass(frozen=True)
class Size:
    """A number of bytes, or a percentage of a total that is known later."""

    amount: float
    percent: bool = False

    def of(self, total_bytes: int) -> int:
        return int(total_bytes * self.amount / 100 if self.percent else self.amount)


def _split(text: str) -> tuple[Fraction, str] | None:
    found = _QUANTITY.fullmatch(" ".join(text.lower().split()))
    return (Fraction(found[1]), found[2]) if found else None


def parse_size(text: str) -> Size:
    """Every unit is binary, as in systemd and Docker: 8G, 8gb and 8 GiB are the same."""
    number, unit = _split(text) or (Fraction(), "?")
    if unit == "%":
        if number > 100:
            raise ValueError(f"{text!r} is more than 100%")
        return Size(float(number), percent=True)
    if unit not in _BYTES:
        raise ValueError(f"{text!r} is not a size such as 512MiB, 1.5G or 2%")
    if not unit and 0 < number < MIB:
        raise ValueError(f"{text!r} needs a unit, such as {text.strip()}GiB or {text.strip()}MiB")
    if number * _BYTES[unit] > LARGEST_SIZE:
        raise ValueError(f"{text!r} is more than {format_size(LARGEST_SIZE)}")
    return Size(int(number * _BYTES[unit]))


def parse_duration(text: str) -> float:
    """Several parts add up, as in 1h30m. Each then needs its unit."""
    parts = [_split(part) or (Fraction(), "?") for part in re.split(r"(?<=[a-zA-Z])\s*(?=\d)", text, maxsplit=8)]
    if not all(unit in _SECONDS and (unit or len(parts) == 1) for _, unit in parts):
        raise ValueError(f"{text!r} is not a duration such as 500ms, 2s, 10m or 1h30m")
    return float(sum(number * _SECONDS[unit] for number, unit in parts))


def format_size(size: float) -> str:
    for name, unit in (("TiB", TIB), ("GiB", GIB), ("MiB", MIB), ("KiB", KIB)):
        if abs(size) >= unit:
            return f"{size / unit:.1f} {name}"
    return f"{size:.0f} B"


def format_room(size: int) -> str:
    """Rounded down, so that whoever asks for what it says gets it."""
    unit = next((unit for unit in (TIB, GIB, MIB, KIB) if size >= unit), 1)
    return format_size(size * 10 // unit * unit / 10)


def format_duration(seconds: float) -> str:
    for name, unit in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * unit:
            return f"{seconds / unit:.0f} {name}"
    return f"{seconds:.0f} s" if seconds >= 10 else f"{seconds:.2g} s"
