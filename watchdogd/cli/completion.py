import argparse

from watchdogd.cli import build_parser
from watchdogd.config import Config
from watchdogd.usage.grammar import describe
from watchdogd.usage.shells import SHELLS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("shell", choices=list(SHELLS), help="The shell that will read the script.")
    parser.set_defaults(survives_bad_config=True)  # it may run at every login


def script(shell: str) -> str:
    return SHELLS[shell](*describe(build_parser()))


def run(arguments: argparse.Namespace, config: Config) -> None:
    print(script(arguments.shell), end="")
