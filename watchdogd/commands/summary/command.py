import argparse
import os
from collections.abc import Sequence

from watchdogd import NAME
from watchdogd.base.text import printable
from watchdogd.commands.incidents import add_since
from watchdogd.commands.options import add_json
from watchdogd.commands.render import clock, print_json, print_table
from watchdogd.commands.summary import period
from watchdogd.commands.summary.cases import Case, cases
from watchdogd.config import Config
from watchdogd.protocol.control import status_if_any
from watchdogd.protocol.status import Status

_WHAT = {
    "orphan": "reaped",
    "warning": "warned",
    "failed": "failed by the driver",
    "killed": "killed by another",
    "shortage": "host ran short",
    "postmortem": "host went down",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_since(parser, "7d")
    add_json(parser)


def run(arguments: argparse.Namespace, config: Config) -> None:
    read, status = period.read(config.state_dir, arguments.since), status_if_any(config.runtime_dir)
    found = cases(read.incidents)
    if arguments.json:
        gaps = {"unreadable": read.unreadable, "pruned_at_most": read.pruned_at_most}
        return print_json({"since": arguments.since, "dry_run": status and status["dry_run"], **gaps, "cases": found})
    print(f"Since {clock(arguments.since)}. {_daemon(status)}", *_gaps(read), sep="\n")
    observing = status is not None and status["dry_run"]
    if reported := [case for case in found if case.only_reported]:
        _print_cases("WOULD HAVE BEEN", reported)
    elif not found or observing:
        among = ", by the incidents that are left" * bool(read.unreadable or read.pruned_at_most)
        print(f"\nNothing {'would have been' if observing else 'was'} refused, stopped or reaped{among}.")
    if happened := [case for case in found if not case.only_reported]:
        _print_cases("HAPPENED", happened)
    if advice := [f"- {case.user}'s {case.title}: {case.advice.text}" for case in found if case.advice]:
        print("\nIf these jobs should have run on:", *map(printable, dict.fromkeys(advice)), sep="\n")
    steps = [f"`{NAME} show ID` tells of one."] * bool(found)
    if observing:
        steps.append(f"`sudo {NAME} install --no-observe` has the daemon act.")
    if steps:
        print("", " ".join(steps), sep="\n")
    return None


def _daemon(status: Status | None) -> str:
    if not status:
        return "No daemon answers now."
    mode = "only observes" if status["dry_run"] else "is paused" if status["paused"] else "acts"
    return f"The daemon {mode}, and last started at {clock(status['started'])}."


def _gaps(read: period.Period) -> list[str]:
    gaps = []
    if read.unreadable:
        why = "Run as root to see other users'." if os.geteuid() else f"`{NAME} incidents` says why."
        gaps.append(f"Left out: {_incidents(read.unreadable)} that could not be read. {why}")
    if read.pruned_at_most:
        remedy = "Raise incidents.max_count and incidents.max_size to keep more."
        gaps.append(f"Left out: up to {_incidents(read.pruned_at_most)} no longer kept. {remedy}")
    return gaps


def _incidents(count: int) -> str:
    return f"{count} incident{'s' * (count != 1)}"


def _print_cases(heading: str, found: Sequence[Case]) -> None:
    print()
    print_table(
        (heading, "USER", "NAME", ">TIMES", "LAST", ">ID"),
        ((_WHAT.get(c.kind, c.kind), c.user, c.title, c.count, clock(c.last_time), c.incidents[0]) for c in found),
    )
