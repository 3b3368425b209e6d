"""Reads the hardware watchdog's state from sysfs and systemd. Opening its device would arm it, so nothing here does."""

from pathlib import Path
from typing import NamedTuple

from watchdogd.base.children import ChildFailed, output_of
from watchdogd.base.files import read_or_empty
from watchdogd.base.text import decode, printable
from watchdogd.base.units import parse_duration

_WDIOF_CARDRESET = 0x20  # in bootstatus, this watchdog reset the host
_LATE_SHARE = 1 / 3  # systemd feeds the watchdog by half time, so with a third left it is late
_SYSTEMCTL_DEADLINE_S = 30
_MAX_DIGITS = 11  # the kernel's figures are 32 bits wide


class Watchdog(NamedTuple):
    """A timer in the hardware that resets the host unless it is fed in time."""

    name: str
    armed: bool
    timeout_s: float | None = None
    left_s: float | None = None  # few drivers tell. sbsa_gwdt does, i6300esb does not
    caused_boot: bool = False
    folder: Path | None = None  # in sysfs

    @property
    def reset_is_near(self) -> bool:
        if not self.armed or not self.timeout_s or self.left_s is None:
            return False
        return self.left_s < self.timeout_s * _LATE_SHARE


def find(sys_root: Path = Path("/sys")) -> Watchdog | None:
    """Find the host's watchdog. Prefer sysfs, which has the timeout that the hardware really accepted."""
    if not _folders(sys_root):
        return None
    return from_sysfs(sys_root) or from_systemd()


def from_sysfs(sys_root: Path) -> Watchdog | None:
    """Return the watchdog that would reset the host first. With none armed, prefer one that caused this boot."""
    watchdogs = [watchdog for watchdog in map(read, _folders(sys_root)) if watchdog]
    armed = [watchdog for watchdog in watchdogs if watchdog.armed]
    caused_boot = [watchdog for watchdog in watchdogs if watchdog.caused_boot]
    candidates = armed or caused_boot or watchdogs
    return min(candidates, key=lambda watchdog: watchdog.timeout_s or 0, default=None)


def read(folder: Path) -> Watchdog | None:
    """Read a watchdog's folder in sysfs. Return None on a kernel without CONFIG_WATCHDOG_SYSFS."""
    state = read_or_empty(folder / "state").strip()
    if not state:
        return None
    armed = state == b"active"
    identity = decode(read_or_empty(folder / "identity")).strip()
    boot_status = _read_number(folder / "bootstatus") or 0
    return Watchdog(
        name=printable(identity) or folder.name,
        armed=armed,
        timeout_s=_read_number(folder / "timeout") or None,
        left_s=_read_number(folder / "timeleft") if armed else None,
        caused_boot=bool(boot_status & _WDIOF_CARDRESET),
        folder=folder,
    )


def from_systemd() -> Watchdog | None:
    """Ask systemd whether it has armed a watchdog."""
    try:
        answer = output_of(["systemctl", "show", "--value", "--property=RuntimeWatchdogUSec"], _SYSTEMCTL_DEADLINE_S)
        timeout_s = parse_duration(decode(answer))
    except (ChildFailed, ValueError):  # "infinity" is one way to say that it is off
        return None
    if timeout_s == 0:
        return None
    return Watchdog("RuntimeWatchdogSec", armed=True, timeout_s=timeout_s)


def _folders(sys_root: Path) -> list[Path]:
    return sorted((sys_root / "class/watchdog").glob("watchdog*"))


def _read_number(path: Path) -> int | None:
    text = read_or_empty(path).strip()
    if not text.isdigit() or len(text) > _MAX_DIGITS:
        return None
    return int(text)
