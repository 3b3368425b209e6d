"""Reading a stored JSON file, which may be damaged in any way."""

import stat
from pathlib import Path
from typing import Annotated, Any

import msgspec

from watchdogd.base.units import MIB

LATEST_TIME = 7030 * 365 * 86400  # in the year 8995, so that it is a date in every time zone
Time = Annotated[float, msgspec.Meta(ge=0, le=LATEST_TIME)]
# Far above anything that the daemon writes, and far below what would exhaust its memory or Python's stack.
_MAX_BYTES = 16 * MIB
_MAX_DEPTH = 32
_MAX_NUMBER = 1 << 64


def read_json(path: Path) -> dict[str, Any]:
    """Read a JSON object that is safe to walk, copy and do sums on. Raise ValueError with the cause if it is not."""
    info = path.stat()
    if not stat.S_ISREG(info.st_mode):
        raise ValueError("it is not a plain file")
    if info.st_size > _MAX_BYTES:
        raise ValueError("it is too large")
    try:
        record = msgspec.json.decode(path.read_bytes(), type=dict[str, Any])
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    _check_bounds(record, 0)
    return record


def _check_bounds(value: object, depth: int) -> None:
    if depth > _MAX_DEPTH:
        raise ValueError("it is nested too deeply")
    if isinstance(value, int | float) and abs(value) > _MAX_NUMBER:
        raise ValueError("a number is too large")
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        for inner in value:
            _check_bounds(inner, depth + 1)
