"""`show`: print one incident with its evidence."""

import argparse
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from watchdogd import NAME
from watchdogd.base.errors import WatchdogError
from watchdogd.base.text import printable
from watchdogd.base.units import format_size
from watchdogd.commands.incidents import as_json, readable
from watchdogd.commands.leaks import print_watch
from watchdogd.commands.options import add_json
from watchdogd.commands.render import breakdown_rows, clock, holder_rows, place_facts, print_json, print_table, title_of
from watchdogd.config import Config
from watchdogd.evidence import incidents, leaks
from watchdogd.evidence.artefacts import call_sites, text_artefacts
from watchdogd.evidence.incidents import Incident
from watchdogd.evidence.wording import layout

_MOST_SITES = 10


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("id", metavar="ID", nargs="?", help="Default: the latest.")
    add_json(parser)


def find(state_dir: Path, wanted: str | None) -> Incident:
    """Read the incident with that id, or with None the latest that this user may read."""
    if wanted is None:
        if latest := next(readable(state_dir), None):
            return latest
        hint = incidents.withheld(state_dir) or f"`{NAME} snapshot PID` makes one."
        raise WatchdogError(f"no incidents in {state_dir}", hint)
    if wanted not in incidents.stored_ids(state_dir):
        raise WatchdogError(f"there is no incident {wanted!r}", f"`{NAME} incidents` lists them.")
    return incidents.read(state_dir, wanted)


def run(arguments: argparse.Namespace, config: Config) -> None:
    incident = find(config.state_dir, arguments.id)
    if arguments.json:
        print_json(as_json(config.state_dir, incident))
    else:
        print_incident(config.state_dir, incident)


def print_incident(state_dir: Path, incident: Incident) -> None:
    folder = incidents.incidents_dir(state_dir) / incident.id
    heading = f"Incident {incident.id}: {incident.label} at {clock(incident.time)}"
    if incident.last_time:
        heading += f", until {clock(incident.last_time)}"
    print(heading, end="\n\n")
    print(layout.for_terminal(incident), end="\n\n")
    _print_facts(incident, folder)
    _print_candidates(incident)
    _print_memory(incident, folder)
    _print_artefacts(incident, folder)


def _print_facts(incident: Incident, folder: Path) -> None:
    process = incident.process
    facts = [(name.capitalize(), process[name]) for name in ("command", "user", "job") if process.get(name) is not None]
    for label, value in facts + place_facts(process):
        print(f"{label:<10} {printable(str(value))}")
    print(f"{'Evidence':<10} {folder}\n")


def _print_candidates(incident: Incident) -> None:
    """Print the jobs that could have caused a shortage, in the order in which they were ranked."""
    rows = [_candidate_row(candidate) for candidate in incident.details.get("candidates", ())]
    if unseen_bytes := incident.details.get("unseen_bytes"):
        rows.append(("memory that no job shows", None, None, format_size(unseen_bytes), None, None, ""))
    if rows:
        print_table(("CANDIDATES", "RANK", ">GROWING", ">LATELY", ">TOOK LAST", ">HOLDS", ""), rows)
        print()


def _candidate_row(candidate: Mapping[str, Any]) -> tuple[str | None, ...]:
    """Make a row of a stored candidate, which may lack any field."""
    figures = ("past_peak_bytes", "recent_bytes", "grown_bytes", "host_bytes")
    sizes = [format_size(candidate[figure]) if candidate.get(figure) else None for figure in figures]
    remarks = []
    if candidate.get("was_refused"):
        remarks.append("was refused")
    if candidate.get("found_by_pausing"):
        remarks.append("found by pausing")
    if not candidate.get("may_end", True):
        remarks.append("may not be ended")
    label = candidate.get("label") or f"{title_of(candidate)} (PID {candidate.get('job', '?')})"
    return (label, candidate.get("standing"), *sizes, ", ".join(remarks))


def _print_memory(incident: Incident, folder: Path) -> None:
    """Print where the memory was: by job, by part of RAM, and by line."""
    if holders := incident.details.get("holders"):
        print_table(("LARGEST HOLDERS", "USER", ">GPU", ">RAM"), holder_rows(holders))
        print()
    if parts := incident.host.get("breakdown"):
        print_table(("RAM", ">SIZE", ">SHARE"), breakdown_rows(parts))
        print()
    if watch := leaks.read(folder):
        print_watch(watch)
        print()
    if sites := call_sites(folder):
        rows = [(format_size(site.bytes or 0), f"{site}  {site.source}") for site in sites[:_MOST_SITES]]
        print_table((">HOLDS", "CALL SITE"), rows)
        print()


def _print_artefacts(incident: Incident, folder: Path) -> None:
    rows = [(each.name, each.state, each.reason or format_size(each.bytes)) for each in incident.artefacts]
    if rows:
        print_table(("ARTEFACT", "STATE", ""), rows)
    for name, text in text_artefacts(folder, incident).items():
        print(f"\n{name}:\n{text.rstrip()}")
