import argparse
import sys
from typing import Any

from watchdogd import NAME
from watchdogd.base import proc
from watchdogd.base.text import printable
from watchdogd.base.units import format_duration, format_size
from watchdogd.commands.options import add_json, pid
from watchdogd.commands.reap import survey
from watchdogd.commands.render import place_of, print_json, print_table
from watchdogd.config import Config
from watchdogd.host.actions.scope import Scope
from watchdogd.host.orphans import Orphan, Verdict
from watchdogd.host.roles import is_system_program
from watchdogd.host.selectors import is_protected


def add_arguments(parser: argparse.ArgumentParser) -> None:
    explanation = "List only this process's descendants."
    parser.add_argument("--only-under", metavar="PID", type=pid, default=argparse.SUPPRESS, help=explanation)
    add_json(parser)


def run(arguments: argparse.Namespace, config: Config) -> None:
    scope, found = Scope(config.only_under), survey.take(config)
    if found.reading.error and found.has_gpu:
        problem = printable(found.reading.error)
        print(f"{NAME}: NVML is unavailable ({problem}), so sizes may be missing.", file=sys.stderr)
    listed: dict[str, list[dict[str, Any]]] = {verdict.value: [] for verdict in Verdict}
    for orphan in found.orphans:
        if scope.contains(orphan.root.pid) and not is_system_program(orphan.root):
            listed[orphan.verdict.value].append(_entry(orphan, found, config))
    for entries in listed.values():
        entries.sort(key=lambda entry: (-entry["gpu_bytes"], entry["pid"]))
    if arguments.json:
        return print_json(listed)
    if listed["orphans"]:
        _print(listed["orphans"])
        print(f"\n`{NAME} reap` ends these.")
    else:
        print("There are no orphans.")
    for key, heading in (("doubtful", "Doubtful, and so left alone"), ("detached", "Detached on purpose")):
        if listed[key]:
            print(f"\n{heading}:")
            _print(listed[key])
    return None


def _entry(orphan: Orphan, found: survey.Survey, config: Config) -> dict[str, Any]:
    root, launcher, place = orphan.root, orphan.launcher, orphan.root.placement
    opened = {device.uuid for member in orphan.members for device in found.opened(member)}
    # What a dead parent left behind, for as long as a fork has its descriptors.
    dead = [held for pid, held in found.ghosts.items() if not launcher or pid == launcher.pid]
    pinned = sum(size for held in dead for uuid, size in held.items() if uuid in opened) if root.stat.forked else 0
    return {
        "pid": root.pid,
        "name": root.name,
        "title": root.title(),
        "command": root.command or root.name,
        "gpu_bytes": sum(member.gpu_bytes for member in orphan.members),
        "pinned_bytes": pinned,
        "age_s": max(0, proc.ticks_now() - root.stat.start) / proc.TICKS_PER_S,
        "user": root.user,
        "launcher": {"pid": launcher.pid, "name": launcher.name} if launcher else None,
        "unit": place and place.unit,
        "container": place and place.container,
        "container_name": place and place.container_name,
        "slurm_job": place and place.slurm_job,
        "pod": place and place.pod,
        "members": [member.pid for member in orphan.members],
        "protected": is_protected(root, config.protected),
        "reason": orphan.reason,
    }


def _print(entries: list[dict[str, Any]]) -> None:
    print_table((">PID", "NAME", ">GPU", ">AGE", "STARTED BY", "WHY"), map(_row, entries))


def _row(entry: dict[str, Any]) -> tuple[object, ...]:
    place = place_of(entry)
    pins = not entry["gpu_bytes"] and entry["pinned_bytes"]
    return (
        entry["pid"],
        entry["title"],
        f"pins {format_size(pins)}" if pins else format_size(entry["gpu_bytes"]),
        format_duration(entry["age_s"]),
        entry["user"] + (f" in {place}" if place else ""),
        entry["reason"] + "; it is protected" * entry["protected"],
    )
