"""Looks up users and groups. A directory service can block, so the daemon's loop must not call these."""

import contextlib
import functools
import grp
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


def group_members(name: str) -> frozenset[int] | None:
    """Return the uids in the group with this name or number, or None if there is no such group."""
    try:
        group = grp.getgrgid(int(name)) if name.isdecimal() else grp.getgrnam(name)
    except (KeyError, OverflowError):
        return None
    members = {account.pw_uid for account in pwd.getpwall() if account.pw_gid == group.gr_gid}
    for member in group.gr_mem:
        with contextlib.suppress(KeyError):  # a group may still list an account that has gone
            members.add(pwd.getpwnam(member).pw_uid)
    return frozenset(members)


def login_environment(uid: int) -> dict[str, str]:
    """Return the few variables that a command of this user's needs."""
    env = {"PATH": "/usr/local/bin:/usr/bin:/bin"}
    with contextlib.suppress(KeyError):
        account = pwd.getpwuid(uid)
        env |= {"HOME": account.pw_dir, "USER": account.pw_name}
    return env
