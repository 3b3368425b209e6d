import argparse
from pathlib import Path

from watchdogd import NAME
from watchdogd.base.errors import WatchdogError
from watchdogd.base.text import printable
from watchdogd.base.units import format_size
from watchdogd.commands.incidents import as_json, readable
from watchdogd.commands.leaks import print_watch
from watchdogd.commands.options import add_json
from watchdogd.commands.render import breakdown_rows, clock, holder_rows, place_facts, print_json, print_table
from watchdogd.config import Config
from watchdogd.evidence import incidents, leaks
from watchdogd.evidence.artefacts import call_sites, text_artefacts
from watchdogd.evidence.incidents import Incident
from watchdogd.evidence.wording import layout


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("id", metavar="ID", nargs="?", help="Default: the latest.")
    add_json(parser)


def find(state_dir: Path, wanted: str | None) -> Incident:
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
    folder, process = incidents.incidents_dir(state_dir) / incident.id, incident.process
    repeats = f", until {clock(incident.last_time)}" if incident.last_time else ""
    print(f"Incident {incident.id}: {incident.label} at {clock(incident.time)}{repeats}\n")
    print(layout.for_terminal(incident), end="\n\n")
    facts = [(name.capitalize(), process[name]) for name in ("command", "user", "job") if process.get(name) is not None]
    for label, value in facts + place_facts(process):
        print(f"{label:<10} {printable(str(value))}")
    print(f"{'Evidence':<10} {folder}\n")
    if holders := incident.details.get("holders"):
        print_table(("LARGEST HOLDERS", "USER", ">GPU", ">RAM"), holder_rows(holders))
        print()
    if parts := incident.host.get("breakdown"):
        print_table(("RAM", ">SIZE", ">SHARE"), breakdown_rows(parts))
        print()
    if watch := leaks.read(folder):
        print_watch(watch)
        print()
    if sites := call_sites(folder)[:10]:
        print_table((">HOLDS", "CALL SITE"), ((format_size(s.bytes or 0), f"{s}  {s.source}") for s in sites))
        print()
    if incident.artefacts:
        rows = ((a.name, a.state, a.reason or format_size(a.bytes)) for a in incident.artefacts)
        print_table(("ARTEFACT", "STATE", ""), rows)
    for name, text in text_artefacts(folder, incident).items():
        print(f"\n{name}:\n{text.rstrip()}")
