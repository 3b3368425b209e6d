"""`top`: its flags and its start."""

import argparse
import sys

from watchdogd import NAME
from watchdogd.base.errors import WatchdogError
from watchdogd.commands.options import add_user, typed
from watchdogd.commands.top.jobs import ORDERS, JobList
from watchdogd.config import Config, values

_FASTEST_S = 0.1  # the daemon builds a user's status no more often
_SLOWEST_S = 3600


def _interval(text: str) -> float:
    seconds = float(values.duration(_SLOWEST_S)(text))
    if seconds < _FASTEST_S:
        raise ValueError(f"{text!r} is less than 100ms")
    return seconds


def add_arguments(parser: argparse.ArgumentParser) -> None:
    explanation = "The column to sort by. Default: ram, or gpu on a discrete GPU."
    parser.add_argument("--sort", choices=sorted(ORDERS), help=explanation)
    explanation = "The time between updates. Default: 1s."
    parser.add_argument("--interval", metavar="TIME", type=typed(_interval), default=1.0, help=explanation)
    add_user(parser)


def run(arguments: argparse.Namespace, config: Config) -> None:
    # Imported here, so that --help and completion need neither curses nor rich.
    from watchdogd.commands.top.feed import Feed
    from watchdogd.commands.top.screen import show

    if not (sys.stdin.isatty() and sys.stdout.isatty()):
        raise WatchdogError("top needs a terminal", f"Use `ssh -t`, or `{NAME} status` in a script.")
    feed = Feed(config, arguments.interval, arguments.uid)
    is_discrete = feed.status["host"]["memory_model"] == "discrete"
    default_order = "gpu" if is_discrete else "ram"
    show(feed, JobList(arguments.sort or default_order))
