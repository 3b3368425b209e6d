"""`leaks`: watch a process for a few seconds, and print the lines that keep GPU memory."""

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
from watchdogd.evidence.leaks import LONGEST_S, SHORTEST_S, Site, Watch
from watchdogd.protocol.control import NoDaemon, Request, ask

_MOST_SITES = 10
_MOST_CALLERS = 3
_ANSWER_WITHIN_S = 30  # beyond the watch itself, for loading its probes and reading the stacks


def _span(text: object) -> float:
    parse = values.duration(LONGEST_S)
    seconds = parse(text)
    if seconds < SHORTEST_S:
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
        watch = msgspec.convert(answer["watch"], Watch)
        incident = answer["id"]
    except NoDaemon:
        if os.geteuid() != 0:
            raise
        watch = launch.watch(arguments.pid, arguments.span, config.loader)  # root needs no daemon for this
        incident = None
    if arguments.json:
        print_json({**msgspec.to_builtins(watch), "incident": incident})
        return
    print_watch(watch)
    if incident and watch.sites:
        print(f"\n`{NAME} report {incident}` draws this as a flame graph.", file=sys.stderr)


def print_watch(watch: Watch) -> None:
    """Print the verdict, and then each of the user's own lines that keeps memory."""
    print(printable(watch.verdict()))
    if watch.sites:
        print(f"\n{'KEPT':>10}  {'GROWTH':>12}  LINE")
    for site in watch.sites[:_MOST_SITES]:
        growth = f"{format_size(site.growth_bytes_per_s)}/s" if site.growth_bytes_per_s else "none"
        print(f"{format_size(site.line.bytes or 0):>10}  {growth:>12}  {printable(str(site.line))}")
        for text in _context(site, watch):
            print(f"{'':28}{printable(text)}")


def _context(site: Site, watch: Watch) -> list[str]:
    """List what goes below a site: its source text, the library that it calls, and its callers."""
    stack = site.stacks[0]
    frames = [watch.frames[number] for number in stack.frames]
    lines = []
    if site.line.source:
        lines.append(f"  {site.line.source}")
    library_frames = frames[: stack.own]
    if library_frames:
        innermost = str(library_frames[0]).rpartition("-packages/")[2]
        noun = "frame" if len(library_frames) == 1 else "frames"
        lines.append(f"through {len(library_frames)} library {noun}, to {innermost}")
    callers = [frame for frame in frames[stack.own + 1 :] if is_users(frame)]
    lines += [f"called from {frame}" for frame in callers[:_MOST_CALLERS]]
    return lines
