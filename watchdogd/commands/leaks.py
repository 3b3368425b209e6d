import argparse
import os
import sys

import msgspec

from watchdogd import NAME
from watchdogd.base.text import printable
from watchdogd.base.units import format_size
from watchdogd.commands.options import add_json, add_value, pid
from watchdogd.commands.render import print_json
from watchdogd.config import Config, values
from watchdogd.daemon.incidents.collect.stacks import is_users
from watchdogd.daemon.leaks import launch
from watchdogd.evidence.leaks import LONGEST_S, SHORTEST_S, Watch
from watchdogd.protocol.control import NoDaemon, Request, ask

_MOST_SITES, _MOST_CALLERS = 10, 3
_ANSWER_WITHIN_S = 30


def _span(text: object) -> float:
    if (seconds := values.duration(LONGEST_S)(text)) < SHORTEST_S:
        raise ValueError(f"a watch takes at least {SHORTEST_S}s")
    return float(seconds)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("pid", metavar="PID", type=pid, help="The process, by its PID on the host.")
    explanation = "How long to watch. It must cover ten rounds of the job's loop."
    add_value(parser, "--for", "DURATION", _span, explanation, default="5s", dest="span")
    add_json(parser)


def run(arguments: argparse.Namespace, config: Config) -> None:
    try:
        request = Request("leaks", arguments.pid, arguments.span)
        answer = ask(config.runtime_dir, request, arguments.span + _ANSWER_WITHIN_S)
        watch, incident = msgspec.convert(answer["watch"], Watch), answer["id"]
    except NoDaemon:
        if os.geteuid():
            raise
        watch, incident = launch.watch(arguments.pid, arguments.span, config.loader), None
    if arguments.json:
        return print_json({**msgspec.to_builtins(watch), "incident": incident})
    print_watch(watch)
    if incident and watch.sites:
        print(f"\n`{NAME} report {incident}` draws this as a flame graph.", file=sys.stderr)
    return None


def print_watch(watch: Watch) -> None:
    """Each line of the user's own, with its callers and the library's frames below it."""
    print(printable(watch.verdict()))
    if watch.sites:
        print(f"\n{'KEPT':>10}  {'GROWTH':>12}  LINE")
    for site in watch.sites[:_MOST_SITES]:
        growth = f"{format_size(site.growth_bytes_per_s)}/s" if site.growth_bytes_per_s else "none"
        stack = site.stacks[0]
        frames = [watch.frames[number] for number in stack.frames]
        below = [f"  {site.line.source}"] * bool(site.line.source)
        if inner := frames[: stack.own]:
            last = str(inner[0]).rpartition("-packages/")[2]
            below.append(f"through {len(inner)} library frame{'s' * (len(inner) > 1)}, to {last}")
        callers = filter(is_users, frames[stack.own + 1 :])
        below += [f"called from {frame}" for frame in callers][:_MOST_CALLERS]
        print(f"{format_size(site.line.bytes or 0):>10}  {growth:>12}  {printable(str(site.line))}")
        for text in below:
            print(f"{'':28}{printable(text)}")
