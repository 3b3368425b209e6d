"""Users' names and ids. A directory service can block, so the decision loop never asks."""

import functools
import pwd

from watchdogd.base.text import printable


@functools.lru_cache(1024)
def user_name(uid: int) -> str:
    try:
        return printable(pwd.getpwuid(uid).pw_name)
    except (KeyError, OverflowError):
        return str(uid)


def user_id(name: str) -> int:
    try:
        return int(name) if name.isdecimal() else pwd.getpwnam(name).pw_uid
    except KeyError:
        raise ValueError(f"there is no user {name!r}") from None
