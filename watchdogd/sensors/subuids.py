"""Whose share of a per-user limit a uid takes. Rootless containers give one user 65,536 uids."""

import contextlib
import functools
import pwd
from collections.abc import Callable
from pathlib import Path

from watchdogd.text import decode

ShareOf = Callable[[int], int]


def parse(text: str) -> list[tuple[range, int]]:
    """Each range of /etc/subuid, with its holder. Root has no limits, so its ranges stand for themselves."""
    ranges = []
    for line in text.splitlines():
        with contextlib.suppress(ValueError):
            name, first, count = line.strip().split(":")
            uids = range(max(1, int(first)), int(first) + int(count))
            ranges.append((uids, _uid_of(name) or uids.start))
    return ranges


def _uid_of(name: str) -> int:
    try:
        return int(name) if name.isdecimal() else pwd.getpwnam(name).pw_uid
    except KeyError:
        return 0


class Subuids:
    def __init__(self, proc_root: Path) -> None:
        self._path = proc_root.parent / "etc/subuid"
        self._text = ""
        self._holder: ShareOf = lambda uid: uid

    def share_of(self, uid: int) -> int:
        return self._holder(uid)

    def refresh(self) -> None:
        """Can block, on the disk or a directory service."""
        with contextlib.suppress(OSError):
            if (text := decode(self._path.read_bytes())) != self._text:
                self._text, ranges = text, parse(text)
                self._holder = functools.lru_cache(1024)(
                    lambda uid: next((holder for uids, holder in ranges if uid in uids), uid)
                )
