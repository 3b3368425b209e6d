"""Printing for people and for scripts."""

import datetime
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import msgspec

from watchdogd.base.text import printable
from watchdogd.base.units import format_duration, format_size
from watchdogd.base.users import user_name
from watchdogd.host.place_title import place_title


def print_json(value: object) -> None:
    sys.stdout.flush()
    sys.stdout.buffer.write(msgspec.json.format(msgspec.json.encode(value, enc_hook=str)) + b"\n")


def print_table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """A column whose name starts with > is aligned right. Not rich's: loading it would double `status`'s time."""
    lines = [[name.lstrip(">") for name in columns]]
    lines += [["-" if cell is None else printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        cells = zip(columns, line, widths, strict=True)
        print("  ".join(c.rjust(w) if name.startswith(">") else c.ljust(w) for name, c, w in cells).rstrip())


def clock(timestamp: float) -> str:
    return datetime.datetime.fromtimestamp(timestamp).strftime("%Y-%m-%d %H:%M:%S")


def rate(bytes_per_s: float) -> str:
    return f"{'+' if bytes_per_s > 0 else ''}{format_size(bytes_per_s)}/s" if abs(bytes_per_s) >= 1024 else "flat"


def age(seconds: int | None) -> str:
    """An older daemon gives none."""
    return "-" if seconds is None else format_duration(seconds)


def idleness(seconds: int | None) -> str:
    return "busy" if seconds == 0 else age(seconds)


def holder_rows(holders: Iterable[Mapping[str, Any]]) -> list[tuple[str, ...]]:
    return [(h["label"], h["user"] or "", format_size(h["gpu_bytes"]), format_size(h["host_bytes"])) for h in holders]


def breakdown_rows(parts: dict[str, int]) -> list[tuple[str, str, str]]:
    total = sum(parts.values()) or 1
    return [
        (name.replace("gpu_", "GPU ").replace("_", " "), format_size(size), f"{size / total:.1%}")
        for name, size in parts.items()
        if size or name == "unexplained"
    ]


def title_of(entry: Mapping[str, Any]) -> str:
    """An older daemon gives, and an older incident has, only the name."""
    return str(entry.get("title") or entry.get("name") or "-")


def limit_of(name: str) -> str:
    """A limit by the daemon's name for it, which has a user's id."""
    by, _, value = name.partition(" ")
    return f"the limit on {f'user {user_name(int(value))}' if by == 'user' and value.isdecimal() else name}"


def place_of(process: Mapping[str, Any]) -> str | None:
    """Its Slurm job, pod or container, or else its unit. An older daemon gives only the last two, and no names."""
    if process.get("slurm_job") or process.get("pod"):
        return place_title(process)
    if not process["container"]:
        return process["unit"] or None
    return f"container {process.get('container_name') or process['container'][:12]}"


def place_facts(process: Mapping[str, Any]) -> list[tuple[str, str]]:
    labels = {"slurm_job": "Slurm job", "pod": "Pod", "unit": "Unit", "container": "Container"}
    return [(label, process[name]) for name, label in labels.items() if process.get(name)]


def gpus_of(entry: Mapping[str, Any]) -> str:
    """The numbers of the GPUs that a job or a process is on. An older daemon gives none."""
    return ",".join(str(share["index"]) for share in entry.get("gpus", ()))
