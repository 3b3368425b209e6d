"""`snapshot`: have the daemon dump one process now, and print the incident's folder."""

import argparse
import sys
from pathlib import Path

from watchdogd.commands.incidents import as_json
from watchdogd.commands.options import add_json, pid
from watchdogd.commands.render import print_json
from watchdogd.config import Config
from watchdogd.evidence import incidents
from watchdogd.evidence.wording import layout
from watchdogd.protocol.control import Request, ask


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("pid", metavar="PID", type=pid, help="The process, by its PID on the host.")
    add_json(parser)


def run(arguments: argparse.Namespace, config: Config) -> None:
    answer = ask(config.runtime_dir, Request("snapshot", arguments.pid))
    state_dir = Path(answer["state_dir"])
    incident = incidents.read(state_dir, answer["id"])
    if arguments.json:
        print_json(as_json(state_dir, incident))
        return
    print(layout.for_terminal(incident), file=sys.stderr)
    for artefact in incident.artefacts:
        if artefact.state != "present":
            print(f"{artefact.name} is {artefact.state}: {artefact.reason}", file=sys.stderr)
    print(incidents.incidents_dir(state_dir) / incident.id)
