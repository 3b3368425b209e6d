"""Keeps a config file's secrets from other users, and its other settings open to them.

Their commands need those settings: `reap` must know what is protected, and all must know the folders.
"""

import json
import os
import stat
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from watchdogd.config import values

SOURCE_KEY = "copy of"  # says which state of the file a copy has


def stamp(info: os.stat_result) -> str:
    return f"{info.st_size} bytes, modified at {info.st_mtime_ns} ns"


def is_unchanged(source: Path, copied_as: object) -> bool:
    try:
        return stamp(source.stat()) == copied_as
    except OSError:  # as for a link into a folder of root's
        return False


def public_path(source: Path) -> Path:
    return source.with_name(f"{source.name}.public")


def is_open(info: os.stat_result) -> bool:
    """Tell whether anyone but the file's owner and root's group can read it."""
    if info.st_mode & stat.S_IROTH:
        return True
    return bool(info.st_mode & stat.S_IRGRP) and info.st_gid != 0


def close(fd: int) -> None:
    info = os.fstat(fd)
    if is_open(info):
        os.fchmod(fd, info.st_mode & stat.S_IRWXU)


def write_public_copy(source: Path, read_as: os.stat_result, settings: Mapping[str, Any]) -> None:
    """Write a valid file's settings beside it, by their dotted keys. A file that all can read needs no copy."""
    path = public_path(source)
    info = source.stat()
    if info.st_mode & stat.S_IROTH:
        path.unlink(missing_ok=True)
        return
    if os.geteuid() != 0:
        return
    public = {**settings, SOURCE_KEY: stamp(read_as)}
    if urls := public.get("notify.urls"):
        public["notify.urls"] = [f"{url}{place}" for place, url in enumerate(values.urls(urls), 1)]
    if public.get("hook.command"):
        public["hook.command"] = ["/***"]  # its arguments may hold a token
    if public == read_public_copy(source):
        return
    with tempfile.NamedTemporaryFile("w", dir=path.parent, prefix=f".{path.name}", delete=False) as draft:
        try:
            json.dump(public, draft, indent=2)
            draft.flush()
            os.fchmod(draft.fileno(), 0o644)
            os.fsync(draft.fileno())
            os.replace(draft.name, path)
        finally:
            Path(draft.name).unlink(missing_ok=True)


def read_public_copy(source: Path) -> dict[str, Any] | None:
    """Return the settings, or None unless root has left a whole copy."""
    try:
        with open(os.open(public_path(source), os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
            if os.fstat(file.fileno()).st_uid != 0:
                return None
            settings = json.load(file)
    except (OSError, ValueError, RecursionError):
        return None
    return settings if isinstance(settings, dict) else None
