"""The hardware watchdog, from sysfs and systemd. Opening its device would arm it, so nothing here does."""

import re
from pathlib import Path
from typing import NamedTuple

from watchdogd.base import proc
from watchdogd.base.children import ChildFailed, output_of
from watchdogd.base.text import decode, printable

_CARD_RESET = 0x20  # WDIOF_CARDRESET
_SPAN = re.compile(r"(\d{1,12}(?:\.\d{1,9})?)(us|ms|s|min|h|d)\b", re.ASCII)
_SECONDS = {"us": 1e-6, "ms": 1e-3, "s": 1, "min": 60, "h": 3600, "d": 86400}
# systemd feeds it by half time, so with a third left the feeder is late.
_LATE_SHARE = 1 / 3


class Watchdog(NamedTuple):
    name: str
    armed: bool
    timeout_s: float | None = None
    left_s: float | None = None  # few drivers tell. sbsa_gwdt does, i6300esb does not
    caused_boot: bool = False
    folder: Path | None = None

    @property
    def reset_is_near(self) -> bool:
        if not self.armed or not self.timeout_s or self.left_s is None:
            return False
        return self.left_s < self.timeout_s * _LATE_SHARE


def parse_span(text: str) -> float | None:
    """As systemd prints it: `1min 30s`. Off is `0` or `infinity`."""
    return sum(float(number) * _SECONDS[unit] for number, unit in _SPAN.findall(text)) or None


def _number(path: Path) -> int | None:
    text = proc.read(str(path)).strip()
    return int(text) if text.isdigit() and len(text) < 12 else None


def read(folder: Path) -> Watchdog | None:
    """None on a kernel without CONFIG_WATCHDOG_SYSFS."""
    if not (state := proc.read(f"{folder}/state").strip()):
        return None
    name = printable(decode(proc.read(f"{folder}/identity")).strip()) or folder.name
    caused_boot = bool((_number(folder / "bootstatus") or 0) & _CARD_RESET)
    armed = state == b"active"
    left_s = _number(folder / "timeleft") if armed else None
    return Watchdog(name, armed, _number(folder / "timeout") or None, left_s, caused_boot, folder)


def from_sysfs(sys_root: Path) -> Watchdog | None:
    """Of several, the one that would reset the host first."""
    found = filter(None, map(read, sorted((sys_root / "class/watchdog").glob("watchdog*"))))
    return min(found, key=lambda w: (not w.armed, not w.caused_boot and not w.armed, w.timeout_s or 0), default=None)


def from_systemd() -> Watchdog | None:
    try:
        answer = output_of(["systemctl", "show", "--value", "--property=RuntimeWatchdogUSec"], 30)
    except ChildFailed:
        return None
    timeout_s = parse_span(decode(answer))
    return Watchdog("RuntimeWatchdogSec", True, timeout_s) if timeout_s else None


def find(sys_root: Path = Path("/sys")) -> Watchdog | None:
    """sysfs has the timeout that the hardware accepted, and systemd only the one that it asked for."""
    has_device = any((sys_root / "class/watchdog").glob("watchdog*"))
    return from_sysfs(sys_root) or (from_systemd() if has_device else None)
