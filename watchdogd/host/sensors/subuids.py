"""Finds the user to whom /etc/subuid gives a subordinate uid. Rootless containers give one user 65,536 uids."""

import contextlib
import functools
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from watchdogd.base.text import decode
from watchdogd.base.users import user_id, user_name

QuotaOwner = Callable[[int], int]  # the type of Subuids.quota_owner
_UIDS_PER_CONTAINER = 65536
_CACHED_UIDS = 1024  # the file may have a line for each of thousands of users

# A failure is not cached, since a directory service may yet come up.
_cached_user_id = functools.cache(user_id)


class Owner(NamedTuple):
    uid: int
    name: str


class _Range(NamedTuple):
    uids: range
    owner: Owner | None  # None if that is root or unknown


class Subuids:
    """The host's subordinate uids. It knows none until the first refresh."""

    def __init__(self, proc_root: Path) -> None:
        self._path = proc_root.parent / "etc/subuid"  # a simulated host has its own /etc beside its /proc
        self._lookup = _cached_lookup([])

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
            self._lookup = _cached_lookup(ranges)


def _cached_lookup(ranges: list[_Range]) -> Callable[[int], Owner | None]:
    """Bind the ranges to a cache of their own, so that a refresh in another thread replaces both at once."""
    lookup = functools.partial(_find_owner, ranges)
    return functools.lru_cache(_CACHED_UIDS)(lookup)


def _find_owner(ranges: list[_Range], uid: int) -> Owner | None:
    for uids, owner in ranges:
        if uid not in uids:
            continue
        if owner:
            return owner
        # A container must not get root's freedom from quotas, so each container's worth of uids stands for itself.
        first = uid - (uid - uids.start) % _UIDS_PER_CONTAINER
        return Owner(first, str(first))
    return None


def parse(text: str) -> list[_Range]:
    """List the ranges in /etc/subuid, and skip any line that is not one."""
    ranges = []
    for line in text.splitlines():
        try:
            name, first, count = line.strip().split(":")
            start = int(first)
            end = start + int(count)
        except ValueError:
            continue
        uids = range(max(1, start), end)  # root's uid is never another user's
        ranges.append(_Range(uids, _owner_named(name)))
    return ranges


def _owner_named(name: str) -> Owner | None:
    try:
        uid = _cached_user_id(name)
    except ValueError:
        return None
    if uid == 0:
        return None
    return Owner(uid, user_name(uid))
