"""`resume`: let a paused daemon act again, and the jobs that it has paused run on."""

import argparse
import sys

from watchdogd.base.text import printable
from watchdogd.config import Config
from watchdogd.protocol.control import Request, ask


def run(arguments: argparse.Namespace, config: Config) -> None:
    answer = ask(config.runtime_dir, Request("resume"))
    message = "Resumed." if answer["was_paused"] else "It was not paused."
    if answer["jobs"]:
        message = f"Resumed {printable(', '.join(answer['jobs']))}. A job that takes more memory is paused again."
    if answer["dry_run"]:
        message += " It still only reports: it was installed with --observe, or dry_run is set."
    print(message, file=sys.stderr)
