"""Looks up users' names and ids. A directory service can block, so the daemon's loop must not call these."""

import functools
import pwd

from watchdogd.base.text import printable


def look_up_user(uid: int) -> str:
    """Return the user's name, or the uid as text if there is no such account."""
    try:
        return printable(pwd.getpwuid(uid).pw_name)
    except (KeyError, OverflowError):
        return str(uid)


@functools.lru_cache(maxsize=1024)
def user_name(uid: int) -> str:
    """Look up a user's name only once, for callers that name the same users many times."""
    return look_up_user(uid)


def user_id(name: str) -> int:
    """Return the uid for a name or a number. Raise ValueError for an unknown name."""
    if name.isdecimal():
        return int(name)
    try:
        return pwd.getpwnam(name).pw_uid
    except KeyError:
        raise ValueError(f"there is no user {name!r}") from None
