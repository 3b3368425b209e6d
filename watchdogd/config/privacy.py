"""Keeps a config file's secrets from other users, and its other settings open to them.

A file with secrets is made private, and a public copy without them is written beside it. Other users' commands need
that copy: `reap` must know what is protected, and every command must know the folders.
"""

import json
import os
import stat
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from watchdogd.base.files import write_atomically
from watchdogd.config import values

SOURCE_KEY = "copy of"  # in a public copy, the stamp of the file that it was made from


def stamp(info: os.stat_result) -> str:
    """Describe a version of a file in terms that a user who may not read it can still check."""
    return f"{info.st_size} bytes, modified at {info.st_mtime_ns} ns"


def is_unchanged(source: Path, earlier_stamp: object) -> bool:
    try:
        return stamp(source.stat()) == earlier_stamp
    except OSError:  # as for a link into a folder of root's
        return False


def public_path(source: Path) -> Path:
    return source.with_name(f"{source.name}.public")


def is_open(info: os.stat_result) -> bool:
    """Tell whether anyone but the file's owner and root's group can read it."""
    if info.st_mode & stat.S_IROTH:
        return True
    return bool(info.st_mode & stat.S_IRGRP) and info.st_gid != 0


def make_private(fd: int) -> None:
    """Make a file private to its owner, if other users can read it."""
    info = os.fstat(fd)
    if is_open(info):
        os.fchmod(fd, info.st_mode & stat.S_IRWXU)


def write_public_copy(source: Path, read_as: os.stat_result, settings: Mapping[str, Any]) -> None:
    """Write a valid file's settings beside it, by their dotted keys and without the secrets.

    `read_as` is the file's state when the settings were read. A file that every user can read needs no copy.
    """
    path = public_path(source)
    if source.stat().st_mode & stat.S_IROTH:
        path.unlink(missing_ok=True)
        return
    if os.geteuid() != 0:  # only a copy of root's is trusted
        return
    public = _without_secrets(settings)
    public[SOURCE_KEY] = stamp(read_as)
    if public != read_public_copy(source):
        write_atomically(path, json.dumps(public, indent=2).encode())


def _without_secrets(settings: Mapping[str, Any]) -> dict[str, Any]:
    public = dict(settings)
    if public.get("notify.urls"):
        urls = values.urls(public["notify.urls"])
        # A Url prints as its scheme and stars. The numbers keep two with one scheme apart.
        public["notify.urls"] = [f"{url}{number}" for number, url in enumerate(urls, 1)]
    if public.get("hook.command"):
        public["hook.command"] = ["/***"]  # its arguments may hold a token
    if public.get("release"):
        public["release"] = [{**rule, "command": ["/***"]} for rule in public["release"]]
    return public


def read_public_copy(source: Path) -> dict[str, Any] | None:
    """Return the settings in a file's public copy, or None unless root has left a whole one."""
    try:
        fd = os.open(public_path(source), os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        with open(fd, "rb") as file:
            if os.fstat(fd).st_uid != 0:
                return None
            settings = json.load(file)
    except (OSError, ValueError, RecursionError):
        return None
    return settings if isinstance(settings, dict) else None
