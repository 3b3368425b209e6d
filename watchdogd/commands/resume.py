"""`resume`: let a paused daemon act again."""

import argparse
import sys

from watchdogd.config import Config
from watchdogd.protocol.control import Request, ask


def run(arguments: argparse.Namespace, config: Config) -> None:
    answer = ask(config.runtime_dir, Request("resume"))
    message = "Resumed." if answer["was_paused"] else "It was not paused."
    if answer["dry_run"]:
        message += " It still only reports: it was installed with --observe, or dry_run is set."
    print(message, file=sys.stderr)
