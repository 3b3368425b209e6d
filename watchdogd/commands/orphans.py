"""`orphans` lists the GPU processes that have lost their parent, by verdict. It ends nothing."""

import argparse
import sys
from typing import Any

from watchdogd import NAME
from watchdogd.base import proc
from watchdogd.base.text import printable
from watchdogd.base.units import format_duration, format_size
from watchdogd.commands.options import add_json, pid
from watchdogd.commands.reap.survey import Survey, take_survey
from watchdogd.commands.render import place_of, print_json, print_table
from watchdogd.config import Config
from watchdogd.host.actions.scope import Scope
from watchdogd.host.orphans import Orphan, OrphanVerdict
from watchdogd.host.roles import is_system_program
from watchdogd.host.selectors import is_protected

Entry = dict[str, Any]  # one orphan, as --json shows it

_HEADINGS = {OrphanVerdict.DOUBTFUL: "Doubtful, and so left alone", OrphanVerdict.DETACHED: "Detached on purpose"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    # A flag that has a setting's name overrides that setting in the config that `run` gets.
    explanation = "List only this process's descendants."
    parser.add_argument("--only-under", metavar="PID", type=pid, default=argparse.SUPPRESS, help=explanation)
    add_json(parser)


def run(arguments: argparse.Namespace, config: Config) -> None:
    scope = Scope(config.only_under)
    survey = take_survey(config)
    if survey.reading.error and survey.has_gpu:
        problem = printable(survey.reading.error)
        print(f"{NAME}: NVML is unavailable ({problem}), so sizes may be missing.", file=sys.stderr)

    by_verdict: dict[OrphanVerdict, list[Entry]] = {verdict: [] for verdict in OrphanVerdict}
    for orphan in survey.orphans:
        if scope.contains(orphan.root.pid) and not is_system_program(orphan.root):
            by_verdict[orphan.verdict].append(_entry(orphan, survey, config))
    for entries in by_verdict.values():
        entries.sort(key=_largest_first)

    if arguments.json:
        print_json({verdict.value: entries for verdict, entries in by_verdict.items()})
    else:
        _print_lists(by_verdict)


def _entry(orphan: Orphan, survey: Survey, config: Config) -> Entry:
    root = orphan.root
    place = root.placement
    launcher = None
    if orphan.dead_parent:
        launcher = {"pid": orphan.dead_parent.pid, "name": orphan.dead_parent.name}
    age_ticks = max(0, proc.ticks_now() - root.stat.start)
    return {
        "pid": root.pid,
        "name": root.name,
        "title": root.title(),
        "command": root.command or root.name,
        "gpu_bytes": sum(member.gpu_bytes for member in orphan.members),
        "pinned_bytes": _pinned_bytes(orphan, survey),
        "age_s": age_ticks / proc.TICKS_PER_S,
        "user": root.user,
        "launcher": launcher,
        "unit": place and place.unit,
        "container": place and place.container,
        "container_name": place and place.container_name,
        "slurm_job": place and place.slurm_job,
        "pod": place and place.pod,
        "members": [member.pid for member in orphan.members],
        "protected": is_protected(root, config.protected),
        "reason": orphan.reason,
    }


def _pinned_bytes(orphan: Orphan, survey: Survey) -> int:
    """Add up a dead parent's GPU memory, which stays allocated for as long as a fork has the parent's descriptors."""
    if not orphan.root.stat.forked:
        return 0
    opened_uuids: set[str] = set()
    for member in orphan.members:
        opened_uuids.update(device.uuid for device in survey.opened_devices(member))
    total = 0
    for dead_pid, sizes in survey.unmatched.items():
        if not orphan.dead_parent or dead_pid == orphan.dead_parent.pid:
            total += sum(size for uuid, size in sizes.items() if uuid in opened_uuids)
    return total


def _largest_first(entry: Entry) -> tuple[int, int]:
    return -entry["gpu_bytes"], entry["pid"]


def _print_lists(by_verdict: dict[OrphanVerdict, list[Entry]]) -> None:
    if by_verdict[OrphanVerdict.ORPHAN]:
        _print_entries(by_verdict[OrphanVerdict.ORPHAN])
        print(f"\n`{NAME} reap` ends these.")
    elif by_verdict[OrphanVerdict.DOUBTFUL]:
        print("No process is certain to be an orphan.")
    else:
        print("There are no orphans.")
    for verdict, heading in _HEADINGS.items():
        if by_verdict[verdict]:
            print(f"\n{heading}:")
            _print_entries(by_verdict[verdict])


def _print_entries(entries: list[Entry]) -> None:
    print_table((">PID", "NAME", ">GPU", ">AGE", "STARTED BY", "WHY"), map(_row, entries))


def _row(entry: Entry) -> tuple[object, ...]:
    size = format_size(entry["gpu_bytes"])
    if not entry["gpu_bytes"] and entry["pinned_bytes"]:
        size = f"pins {format_size(entry['pinned_bytes'])}"
    started_by = entry["user"]
    if place := place_of(entry):
        started_by += f" in {place}"
    why = entry["reason"]
    if entry["protected"]:
        why += "; it is protected"
    return entry["pid"], entry["title"], size, format_duration(entry["age_s"]), started_by, why
