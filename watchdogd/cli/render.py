"""Printing for people and for scripts."""

import datetime
import sys
from collections.abc import Iterable, Sequence

import msgspec
from rich.console import Console
from rich.table import Table
from rich.text import Text

from watchdogd.text import printable
from watchdogd.units import format_size


def print_json(value: object) -> None:
    sys.stdout.flush()
    sys.stdout.buffer.write(msgspec.json.format(msgspec.json.encode(value, enc_hook=str)) + b"\n")


def console() -> Console:
    """Markup is off, since most of what is printed was written by other processes."""
    width = None if sys.stdout.isatty() else 1000
    return Console(markup=False, emoji=False, highlight=False, width=width)


def table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    """A column whose name starts with > is aligned right, and with * is the one that gives way."""
    result = Table(box=None, pad_edge=False, padding=(0, 1), header_style="bold")
    for name in columns:
        gives_way = name.startswith("*")
        justify = "right" if name.startswith(">") else "left"
        result.add_column(name.lstrip(">*"), justify=justify, no_wrap=not gives_way, overflow="fold")  # type: ignore[arg-type]
    for row in rows:
        result.add_row(*(Text("-" if cell is None else printable(str(cell))) for cell in row))
    return result


def print_table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    screen = console()
    with screen.capture() as captured:
        screen.print(table(columns, rows))
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))


def clock(timestamp: float) -> str:
    return datetime.datetime.fromtimestamp(timestamp).strftime("%Y-%m-%d %H:%M:%S")


def rate(bytes_per_s: float) -> str:
    return f"{'+' if bytes_per_s > 0 else ''}{format_size(bytes_per_s)}/s" if abs(bytes_per_s) >= 1024 else "flat"


def breakdown_rows(parts: dict[str, int]) -> list[tuple[str, str, str]]:
    total = sum(parts.values()) or 1
    return [
        (name.replace("gpu_", "GPU ").replace("_", " "), format_size(size), f"{size / total:.1%}")
        for name, size in parts.items()
        if size or name == "unexplained"
    ]
