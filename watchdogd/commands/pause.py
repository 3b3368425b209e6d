"""`pause`: have the daemon only report, for a time or until `resume`."""

import argparse
import sys

from watchdogd import NAME
from watchdogd.base.units import format_duration
from watchdogd.commands.options import add_value
from watchdogd.config import Config, values
from watchdogd.protocol.control import Request, ask


def add_arguments(parser: argparse.ArgumentParser) -> None:
    explanation = "How long, such as 30m. Default: until `resume` or a reboot."
    add_value(parser, "seconds", "TIME", values.duration(), explanation, nargs="?")


def run(arguments: argparse.Namespace, config: Config) -> None:
    ask(config.runtime_dir, Request("pause", seconds=arguments.seconds))
    span = f"until `{NAME} resume`" if arguments.seconds is None else f"for {format_duration(arguments.seconds)}"
    print(f"Paused {span}. The daemon still reports, but refuses and stops nothing.", file=sys.stderr)
