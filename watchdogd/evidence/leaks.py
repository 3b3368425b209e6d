"""What a leak watch found. It is stored with an incident as leaks.json."""

import logging
from pathlib import Path

import msgspec

from watchdogd.base.units import format_duration, format_size
from watchdogd.evidence.incidents import Line
from watchdogd.evidence.stored import read_json

LEAKS = "leaks.json"
FORMAT_VERSION = 1
# How long a watch may take.
SHORTEST_S = 1
LONGEST_S = 120
_MOST_FRAMES = 256  # twice what the probes record of a stack
log = logging.getLogger(__name__)


class Stack(msgspec.Struct):
    bytes: int
    frames: list[int]  # of the watch's `frames`, the innermost first
    own: int  # the place of the site's line among them


class Site(msgspec.Struct):
    line: Line  # with the bytes that it allocated during the watch, and keeps
    blocks: int
    growth_bytes_per_s: int  # 0 unless it leaks
    stacks: list[Stack]  # the largest first


class Watch(msgspec.Struct, kw_only=True):
    version: int = FORMAT_VERSION
    pid: int
    seconds: float
    tensors: int  # how many were allocated
    driver_calls: int  # allocations that were not for torch's pool
    notes: list[str] = []
    sites: list[Site] = []  # those that leak first, the fastest at the top
    frames: list[Line] = []

    @property
    def leak(self) -> Site | None:
        return next((site for site in self.sites if site.growth_bytes_per_s), None)

    def verdict(self) -> str:
        watched = f"A watch of {format_duration(self.seconds)}"
        if self.leak:
            found = f"{watched} found a line that keeps {format_size(self.leak.growth_bytes_per_s)}/s."
        elif self.seconds < SHORTEST_S:
            found = f"{watched} was too short to tell."
        elif self.tensors or self.driver_calls:
            found = f"{watched} found no leak."
        else:
            found = f"{watched} saw no GPU allocation."
        return " ".join([found, *self.notes])


def read(folder: Path) -> Watch | None:
    """Read the watch that is stored with an incident, if any. A damaged one is reported and left out."""
    path = folder / LEAKS
    if not path.exists():
        return None
    try:
        record = read_json(path)
        if record.get("version") != FORMAT_VERSION:
            log.warning(f"Skipped: {path} has version {record.get('version')!r}. Read it with a newer release.")
            return None
        watch = msgspec.convert(record, Watch)
        _check_stacks(watch)
    except (OSError, ValueError) as error:
        log.warning(f"Skipped: {path} is damaged: {error}")
        return None
    return watch


def _check_stacks(watch: Watch) -> None:
    """Raise ValueError if a stack could not be printed or drawn."""
    for site in watch.sites:
        if not site.stacks:
            raise ValueError("a site has no stack")
        for stack in site.stacks:
            if stack.bytes <= 0 or not 0 <= stack.own < len(stack.frames) <= _MOST_FRAMES:
                raise ValueError("a stack's size or length is out of range")
            if not all(0 <= number < len(watch.frames) for number in stack.frames):
                raise ValueError("a stack names a frame that is not there")
