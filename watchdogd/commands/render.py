"""Tables, JSON and the wording of figures, for all commands."""

import datetime
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import msgspec

from watchdogd.base.text import printable
from watchdogd.base.units import KIB, format_size
from watchdogd.base.users import user_name
from watchdogd.host.sensors.cgroups import place_title
from watchdogd.protocol.limits import UNGUARANTEED, limited_uid
from watchdogd.protocol.status import JobStatus, ProcessStatus

_SHORT_CONTAINER_ID = 12  # characters, as in `docker ps`


def print_json(value: object) -> None:
    sys.stdout.flush()
    sys.stdout.buffer.write(msgspec.json.format(msgspec.json.encode(value, enc_hook=str)) + b"\n")


def print_table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a table, with every cell escaped and None as a dash. A column whose name starts with > is aligned right.

    It does not use rich, whose import would double the time that `status` takes.
    """
    lines = [[name.lstrip(">") for name in columns]]
    for row in rows:
        lines.append([_cell(value) for value in row])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        padded = []
        for name, cell, width in zip(columns, line, widths, strict=True):
            padded.append(cell.rjust(width) if name.startswith(">") else cell.ljust(width))
        print("  ".join(padded).rstrip())


def _cell(value: object) -> str:
    return "-" if value is None else printable(str(value))


def counted(count: int, noun: str) -> str:
    """Write a count with its noun, as in "1 record" or "1,800 records"."""
    if count == 1:
        return f"1 {noun}"
    return f"{count:,} {noun}s"


def clock(timestamp: float) -> str:
    return datetime.datetime.fromtimestamp(timestamp).strftime("%Y-%m-%d %H:%M:%S")


def is_flat(bytes_per_s: float) -> bool:
    return abs(bytes_per_s) < KIB


def rate(bytes_per_s: float) -> str:
    """Write a rate of growth with its sign, or "flat" if it is too small to matter."""
    if is_flat(bytes_per_s):
        return "flat"
    sign = "+" if bytes_per_s > 0 else ""
    return f"{sign}{format_size(bytes_per_s)}/s"


def holder_rows(holders: Iterable[Mapping[str, Any]]) -> list[tuple[str, ...]]:
    """Make rows of job, user, GPU memory and RAM from an incident's `holders`."""
    rows: list[tuple[str, ...]] = []
    for holder in holders:
        on_gpu = format_size(holder["gpu_bytes"])
        if holder.get("cache_bytes"):
            on_gpu += f" ({format_size(holder['cache_bytes'])} cache)"
        rows.append((holder["label"], holder["user"] or "", on_gpu, format_size(holder["host_bytes"])))
    return rows


def breakdown_rows(parts: dict[str, int]) -> list[tuple[str, str, str]]:
    """Make rows of name, size and share for the parts of RAM. Of the empty parts, only "unexplained" is shown."""
    total = sum(parts.values()) or 1
    rows = []
    for name, size in parts.items():
        if size or name == "unexplained":
            label = name.replace("gpu_", "GPU ").replace("_", " ")
            rows.append((label, format_size(size), f"{size / total:.1%}"))
    return rows


def title_of(stored: Mapping[str, Any]) -> str:
    """Name a process or a job of a stored incident, which may lack a title or even a name."""
    return str(stored.get("title") or stored.get("name") or "-")


def describe_limit(name: str) -> str:
    """Word a limit for people, with a user's name in place of the uid."""
    if name == UNGUARANTEED:
        return name
    uid = limited_uid(name)
    if uid is None:
        return f"the limit on {name}"
    return f"the limit on user {user_name(uid)}"


def place_of(process: Mapping[str, Any]) -> str | None:
    """Say where a process runs: its Slurm job, pod or container, or else its unit."""
    if process["slurm_job"] or process["pod"]:
        return place_title(process)
    if process["container"]:
        name = process["container_name"] or process["container"][:_SHORT_CONTAINER_ID]
        return f"container {name}"
    return process["unit"] or None


def place_facts(process: Mapping[str, Any]) -> list[tuple[str, str]]:
    """List all that a stored incident says of where its process ran, as labels and values."""
    labels = {"slurm_job": "Slurm job", "pod": "Pod", "unit": "Unit", "container": "Container"}
    return [(label, process[name]) for name, label in labels.items() if process.get(name)]


def gpus_of(entry: JobStatus | ProcessStatus) -> str:
    """List the indexes of the GPUs that a job or a process uses, as in "0,1"."""
    return ",".join(str(share["index"]) for share in entry["gpus"])
