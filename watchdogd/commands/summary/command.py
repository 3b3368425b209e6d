"""`summary`: its flags and its output."""

import argparse
import os
from collections.abc import Sequence

from watchdogd import NAME
from watchdogd.base.text import printable
from watchdogd.commands.incidents import add_since
from watchdogd.commands.options import add_json
from watchdogd.commands.render import clock, counted, print_json, print_table
from watchdogd.commands.summary import period
from watchdogd.commands.summary.cases import Case, cases
from watchdogd.config import Config
from watchdogd.protocol.control import status_if_any
from watchdogd.protocol.status import Status

# What the table calls a kind of incident, where the kind's own name would not do.
_OUTCOMES = {
    "orphan": "reaped",
    "warning": "warned",
    "failed": "failed by the driver",
    "killed": "killed by another",
    "shortage": "host ran short",
    "postmortem": "host went down",
    "gave_up": "gave up waiting",
    "backed_off": "backed off",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_since(parser, "7d")
    add_json(parser)


def run(arguments: argparse.Namespace, config: Config) -> None:
    stored = period.read(config.state_dir, arguments.since)
    status = status_if_any(config.runtime_dir)
    found = cases(stored.incidents, config)
    if arguments.json:
        document = {
            "since": arguments.since,
            "dry_run": status["dry_run"] if status else None,
            "unreadable": stored.unreadable,
            "pruned_at_most": stored.pruned_at_most,
            "cases": found,
        }
        print_json(document)
        return
    observing = status is not None and status["dry_run"]
    reported = [case for case in found if case.only_reported]
    happened = [case for case in found if not case.only_reported]

    print(f"Since {clock(arguments.since)}. {_daemon_state(status)}")
    _print_gaps(stored)
    if reported:
        _print_cases("WOULD HAVE BEEN", reported)
    elif observing or not found:
        _print_no_actions(stored, observing)
    if happened:
        _print_cases("HAPPENED", happened)
    _print_advice(found)
    _print_next_steps(found, observing)


def _daemon_state(status: Status | None) -> str:
    if not status:
        return "No daemon answers now."
    if status["dry_run"]:
        mode = "only observes"
    elif status["paused"]:
        mode = "is paused"
    else:
        mode = "acts"
    return f"The daemon {mode}, and last started at {clock(status['started'])}."


def _print_gaps(stored: period.Period) -> None:
    if stored.unreadable:
        why = f"`{NAME} incidents` says why." if os.geteuid() == 0 else "Run as root to see other users'."
        print(f"Left out: {counted(stored.unreadable, 'incident')} that could not be read. {why}")
    if stored.pruned_at_most:
        remedy = "Raise incidents.max_count and incidents.max_size to keep more."
        print(f"Left out: up to {counted(stored.pruned_at_most, 'incident')} no longer kept. {remedy}")


def _print_no_actions(stored: period.Period, observing: bool) -> None:
    verb = "would have been" if observing else "was"
    text = f"Nothing {verb} refused, stopped or reaped"
    if stored.unreadable or stored.pruned_at_most:
        text += ", by the incidents that are left"
    print(f"\n{text}.")


def _print_cases(heading: str, found: Sequence[Case]) -> None:
    rows = []
    for case in found:
        outcome = _OUTCOMES.get(case.kind, case.kind)
        rows.append((outcome, case.user, case.title, case.count, clock(case.last_time), case.incidents[0]))
    print()
    print_table((heading, "USER", "NAME", ">TIMES", "LAST", ">ID"), rows)


def _print_advice(found: Sequence[Case]) -> None:
    lines = [f"- {case.user}'s {case.title}: {case.advice.text}" for case in found if case.advice]
    if lines:
        print("\nIf these jobs should have run on:")
    for line in dict.fromkeys(lines):  # each once
        print(printable(line))


def _print_next_steps(found: Sequence[Case], observing: bool) -> None:
    steps = []
    if found:
        steps.append(f"`{NAME} show ID` tells of one.")
    if observing:
        steps.append(f"`sudo {NAME} install --no-observe` has the daemon act.")
    if steps:
        print()
        print(" ".join(steps))
