"""`leaks`: watch a job, and print the lines that keep memory."""

import argparse
import os
import signal
import sys
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import TypeVar

import msgspec

from watchdogd import NAME
from watchdogd.base.errors import WatchdogError
from watchdogd.base.text import printable
from watchdogd.base.units import format_size
from watchdogd.commands.options import add_json, add_value, pid
from watchdogd.commands.render import counted, print_json
from watchdogd.config import Config, values
from watchdogd.daemon.incidents.collect.stacks import is_users
from watchdogd.daemon.leaks.launch import MAX_MEMBERS, UPDATE_EVERY_S, Launch
from watchdogd.daemon.leaks.messages import Means
from watchdogd.evidence.incidents import Line
from watchdogd.evidence.leaks import LONGEST_S, MEMORY_NAMES, SHORTEST_S, Site, Watch
from watchdogd.host.jobs import job_root, subtree
from watchdogd.host.roles import Roles
from watchdogd.host.sensors.table import ProcessTable
from watchdogd.protocol.control import NoDaemon, Request, ask

_MOST_SITES = 10
_MOST_CALLERS = 3
_ANSWER_WITHIN_S = 30  # beyond the watch itself, for loading its probes and reading the stacks
_PROGRESS_EVERY_S = 0.5
_CLEAR_LINE = "\r\033[K"
_BLOCKS = {
    "torch": "tensors",
    "pool": "JAX's or CuPy's arrays",
    "cuda": "blocks from CUDA",
    "numpy": "NumPy arrays",
    "malloc": "blocks from malloc",
    "mmap": "mappings",
    "pages": "pages that it was first to touch, such as those of Python's objects",
}
T = TypeVar("T")


def _span(text: object) -> float:
    parse = values.duration(LONGEST_S)
    seconds = parse(text)
    if seconds < SHORTEST_S:
        raise ValueError(f"a watch takes at least {SHORTEST_S}s")
    return float(seconds)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("pid", metavar="PID", type=pid, help="Any process of the job, by its PID on the host.")
    explanation = "How long to watch. By default, until it has seen enough rounds of the job's loop, or Ctrl-C."
    add_value(parser, "--for", "DURATION", _span, explanation, dest="span")
    add_json(parser)


def run(arguments: argparse.Namespace, config: Config) -> None:
    try:
        watch, incident = _watch_through_daemon(arguments.pid, arguments.span, config)
    except NoDaemon:
        if os.geteuid() != 0:
            raise
        watch = _watch_alone(arguments.pid, arguments.span, config)
        incident = None
    if arguments.json:
        print_json({**msgspec.to_builtins(watch), "incident": incident})
        return
    print_watch(watch)
    if incident and _sites_to_show(watch):
        print(f"\n`{NAME} report {incident}` draws this as a flame graph.", file=sys.stderr)


def _watch_through_daemon(pid: int, seconds: float | None, config: Config) -> tuple[Watch, str | None]:
    """Return the daemon's watch, and the id of its incident."""

    def progress(is_interrupted: bool) -> Watch | None:
        if is_interrupted:
            ask(config.runtime_dir, Request("leaks_finish"))
        elif sys.stderr.isatty():
            so_far: Watch | None = msgspec.convert(
                ask(config.runtime_dir, Request("leaks_progress"))["watch"], Watch | None
            )
            return so_far
        return None

    request = Request("leaks", pid, seconds)
    deadline_s = (seconds or LONGEST_S) + _ANSWER_WITHIN_S
    answer = _with_progress(lambda: ask(config.runtime_dir, request, deadline_s), progress, _PROGRESS_EVERY_S)
    return msgspec.convert(answer["watch"], Watch), answer["id"]


def _watch_alone(pid: int, seconds: float | None, config: Config) -> Watch:
    """Watch as root with no daemon. GPU memory is then measured only by the watch's own probes."""
    table = ProcessTable()
    roles = Roles(config.launchers, config.workers)
    process = table.find(pid)
    ourselves = table.find(os.getpid())
    if not process or not ourselves:
        raise WatchdogError(f"there is no process {pid}", "`status` lists the GPU processes.")
    # Whatever started both the job and this command is no part of the job.
    lineage = [process, *process.ancestors()]
    in_job = lineage[: lineage.index(job_root(process, roles)) + 1]
    our_ancestors = set(ourselves.ancestors())
    root = next((ancestor for ancestor in reversed(in_job) if ancestor not in our_ancestors), process)
    launch = Launch(pid, seconds or LONGEST_S, not seconds, Means(config.loader))

    def members() -> list[int]:
        table.refresh()
        return [member.pid for member in subtree(root, roles) if table.find(member.pid)][:MAX_MEMBERS]

    def progress(is_interrupted: bool) -> Watch | None:
        if is_interrupted:
            launch.finish()
        launch.update(dict.fromkeys(members()))
        return launch.so_far

    first_members = members()
    return _with_progress(lambda: launch.run(first_members), progress, UPDATE_EVERY_S)


def _with_progress(work: Callable[[], T], progress: Callable[[bool], Watch | None], every_s: float) -> T:
    """Do the work, and meanwhile show the result so far on a terminal. `progress` is told of Ctrl-C."""
    interruptions = []

    def interrupt(*_: object) -> None:
        interruptions.append(True)
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # a second one ends the command

    earlier_handler = signal.signal(signal.SIGINT, interrupt)
    so_far = None
    with ThreadPoolExecutor(1) as pool:
        outcome: Future[T] = pool.submit(work)
        while not wait([outcome], every_s).done:
            so_far = progress(bool(interruptions)) or so_far
            if sys.stderr.isatty():
                print(f"{_CLEAR_LINE}{_progress_line(so_far)}", end="", file=sys.stderr, flush=True)
    signal.signal(signal.SIGINT, earlier_handler)
    if sys.stderr.isatty():
        print(_CLEAR_LINE, end="", file=sys.stderr, flush=True)
    return outcome.result()


def _progress_line(watch: Watch | None) -> str:
    if not watch:
        return "Starting the watch: loading its probes."
    growth = f"+{format_size(watch.creep_bytes)}" if watch.creep_bytes else "no growth"
    if watch.books:
        growth = f"{MEMORY_NAMES[watch.books[0].memory]} +{format_size(watch.books[0].grown_bytes)}"
    return f"Watching: {watch.seconds:.0f} s, {counted(watch.rounds, 'round')}, {growth}. Ctrl-C ends it."


def print_watch(watch: Watch) -> None:
    """Print the verdict, and then each of the user's own lines that keeps memory."""
    print(printable(watch.verdict()))
    sites = _sites_to_show(watch)
    if sites:
        print(f"\n{'KEPT':>10}  {'GROWTH':>12}  LINE")
    for site in sites[:_MOST_SITES]:
        growth = f"{format_size(site.growth_bytes_per_s)}/s" if site.growth_bytes_per_s else "none"
        print(f"{format_size(site.line.bytes or 0):>10}  {growth:>12}  {printable(str(site.line))}")
        for text in _context(site, watch):
            print(f"{'':28}{printable(text)}")


def _sites_to_show(watch: Watch) -> list[Site]:
    """Beside a leak, or in a job that did not grow, the other lines hold only the loop's own memory."""
    if watch.leak or watch.books == []:
        return [site for site in watch.sites if site.growth_bytes_per_s]
    return watch.sites


def _context(site: Site, watch: Watch) -> list[str]:
    """List what goes below a site: its source text, its kind of memory, the library that it calls, and its callers."""
    lines = []
    if site.line.source:
        lines.append(f"  {site.line.source}")
    if site.allocator in _BLOCKS:
        place = f", in PID {site.pid}" if len(watch.pids) > 1 else ""
        lines.append(f"keeps {MEMORY_NAMES[site.memory]}{place}: {_BLOCKS[site.allocator]}")
    if site.library:
        lines.append(f"made by {_within_package(site.library)}")
    if site.modules:
        lines.append(f"in the module {' of '.join(site.modules)}")
    stack = site.stacks[0]
    callers = [watch.frames[number] for number in stack.frames[stack.own + 1 :]]
    lines += [f"called from {frame}" for frame in list(filter(is_users, callers))[:_MOST_CALLERS]]
    return lines


def _within_package(line: Line) -> str:
    return str(line).rpartition("-packages/")[2]
