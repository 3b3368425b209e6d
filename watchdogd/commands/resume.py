import argparse
import sys

from watchdogd.config import Config
from watchdogd.protocol.control import Request, ask


def run(arguments: argparse.Namespace, config: Config) -> None:
    answer = ask(config.runtime_dir, Request("resume"))
    still = " It still only reports: it was installed with --observe, or dry_run is set." * answer["dry_run"]
    print(("Resumed." if answer.get("was_paused", True) else "It was not paused.") + still, file=sys.stderr)
