"""Which user a subordinate uid belongs to. Rootless containers give one user 65,536 uids."""

import contextlib
import functools
import pwd
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from watchdogd.base.text import decode
from watchdogd.base.users import user_name

QuotaOwner = Callable[[int], int]
_PER_CONTAINER = 65536


class Owner(NamedTuple):
    uid: int
    name: str


_Ranges = list[tuple[range, Owner | None]]


def parse(text: str) -> _Ranges:
    """List each range of /etc/subuid with its owner, or with None if that is root or unknown."""
    ranges = []
    for line in text.splitlines():
        with contextlib.suppress(ValueError):
            name, first, count = line.strip().split(":")
            owner = None
            with contextlib.suppress(KeyError):  # a directory service may yet come up
                if uid := _uid_of(name):
                    owner = Owner(uid, user_name(uid))
            ranges.append((range(max(1, int(first)), int(first) + int(count)), owner))
    return ranges


@functools.cache
def _uid_of(name: str) -> int:
    return int(name) if name.isdecimal() else pwd.getpwnam(name).pw_uid


def _find_owner(ranges: _Ranges, uid: int) -> Owner | None:
    for uids, owner in ranges:
        if uid not in uids:
            continue
        if owner:
            return owner
        # A container must not get root's freedom from quotas, so each container's worth of uids stands for itself.
        first = uid - (uid - uids.start) % _PER_CONTAINER
        return Owner(first, str(first))
    return None


class Subuids:
    def __init__(self, proc_root: Path) -> None:
        self._path = proc_root.parent / "etc/subuid"
        self._lookup: Callable[[int], Owner | None] = lambda _: None

    def owner(self, uid: int) -> Owner | None:
        """Return the user who was given this uid, or None if it is not a subordinate one."""
        return self._lookup(uid)

    def quota_owner(self, uid: int) -> int:
        """Return the uid whose share of a per-user quota this uid takes."""
        owner = self.owner(uid)
        return owner.uid if owner else uid

    def refresh(self) -> None:
        """Read the file again. That can block, on the disk or a directory service."""
        with contextlib.suppress(OSError):
            ranges = parse(decode(self._path.read_bytes()))
            self._lookup = functools.lru_cache(1024)(functools.partial(_find_owner, ranges))
