"""`incidents`: list the stored incidents. Other commands share its `--since` and its way of reading them."""

import argparse
import contextlib
import datetime
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from watchdogd.base.units import parse_duration
from watchdogd.base.users import user_name
from watchdogd.commands.options import add_json, add_user, add_value
from watchdogd.commands.render import clock, print_json, print_table, title_of
from watchdogd.config import Config
from watchdogd.evidence import incidents
from watchdogd.evidence.incidents import Incident
from watchdogd.evidence.stored import LATEST_TIME
from watchdogd.evidence.wording import layout


def moment(text: str) -> float:
    """Read an age or a date as a Unix time. One beyond any record, such as 999999d, is taken as the furthest."""
    return min(max(0.0, _unbounded_moment(text)), LATEST_TIME)


def _unbounded_moment(text: str) -> float:
    if not text.strip().isdecimal():  # a year or a Unix time would pass for an age in seconds
        with contextlib.suppress(ValueError):
            return time.time() - parse_duration(text.strip().removeprefix("-").removesuffix("ago"))
    try:
        return datetime.datetime.fromisoformat(text.strip().replace("Z", "+00:00")).timestamp()
    except (ValueError, OverflowError):
        raise ValueError(f"{text!r} is neither an age such as 2h nor a time such as '2026-01-31 14:00'") from None


def add_since(parser: argparse.ArgumentParser, default: str | None = None) -> None:
    add_value(parser, "--since", "TIME", moment, "From this time, or this long ago.", default=default)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_since(parser)
    add_user(parser)
    add_json(parser)


def readable(state_dir: Path) -> Iterator[Incident]:
    """Yield the incidents that this user may read, newest first, and report damaged ones on stderr."""
    return incidents.readable(state_dir, lambda error: print(f"Skipped: {error}", file=sys.stderr))


def as_json(state_dir: Path, incident: Incident) -> dict[str, Any]:
    record: dict[str, Any] = msgspec.to_builtins(incident)
    return record | {"path": str(incidents.incidents_dir(state_dir) / incident.id)}


def run(arguments: argparse.Namespace, config: Config) -> None:
    since = arguments.since or 0
    found = []
    for incident in readable(config.state_dir):
        last_time = incident.last_time or incident.time
        if last_time >= since and incident.concerns(arguments.uid):
            found.append(incident)
    if arguments.json:
        print_json([as_json(config.state_dir, incident) for incident in found])
    elif found:
        print_table((">ID", "TIME", "KIND", ">PID", "NAME", "USER", "LINE"), map(_row, found))
    else:
        whose = "" if arguments.uid is None else f" of {user_name(arguments.uid)}"
        when = "" if arguments.since is None else " for that time"
        text = f"No incidents{whose} in {config.state_dir}{when}. {incidents.withheld(config.state_dir)}"
        print(text.rstrip(), file=sys.stderr)


def _row(incident: Incident) -> tuple[object, ...]:
    title = title_of(incident.process)
    user = incident.process.get("user")
    line = layout.line_for_table(incident.kind, incident.line)
    return incident.id, clock(incident.time), incident.label, incident.pid, title, user, line
