"""What sources.py and source_reader.py say to each other, as JSON.

An incident waits for the reader to start, and msgspec or the incident's own types would double that time.
"""

import os
from typing import NamedTuple

from watchdogd.base import proc


class FileAccess(NamedTuple):
    """Where a process looks for files, and as whom. It outlasts the process, which a stop or a refusal ends."""

    pid: int
    parent: int
    start: int
    uid: int
    gid: int
    groups: list[int]
    root: list[str]  # as root_of() gives it
    cwd: str
    history: str  # IPython's record of the cells that it has run
    notebook: str


class Place(NamedTuple):
    file: str
    line: int


class Text(NamedTuple):
    """What the reader found at a place. The fields are those of an incident's Line."""

    source: str = ""
    blanked_source: str = ""
    notebook: str = ""
    cell: int | None = None
    execution_count: int | None = None


def root_of(pid: int) -> list[str]:
    """Return a process's mount namespace, and its root folder there. Reading these links asks no file system."""
    task = proc.live_thread(pid)
    return [os.readlink(f"/proc/{task}/ns/mnt"), os.readlink(f"/proc/{task}/root")]
